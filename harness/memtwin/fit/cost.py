"""What a layout adds to the arithmetic of a step. It ranks layouts, and predicts no step time.

docs/fit.md explains each term, and docs/accuracy.md how the constants were chosen.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from memtwin.gpus import Cluster
from memtwin.megatron.job import Job, Parallel
from memtwin.megatron.twin.layout import layer_kinds
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees

HALF_SPEED_SIDE = 300
"""A matrix product with a side this short waits as long for its operands as it takes to multiply them."""
LAUNCH_SECONDS = 5e-6
"""What a matrix product or a collective costs however small it is."""
EXPOSED = 0.15
"""The share of EP, PP and DP traffic that is not hidden behind computation. A layer waits for all of TP's and CP's."""
STALL = 0.017
"""The share of its time for which a stage is late by chance. Each stage's delays hold up all the others."""

WHOLE_LAYERS = "full"


class Split(NamedTuple):
    """How the layers are dealt to the pipeline's stages."""

    chunks: int
    first: int
    most: int
    last: int
    """Layers on the first stage, on the one that has most, and on the last."""
    flags: tuple[str, ...]

    @classmethod
    def of(cls, stages: Sequence[int], chunks: int, flags: tuple[str, ...] = ()) -> Self:
        return cls(chunks, stages[0], max(stages), stages[-1], flags)


class Candidate(NamedTuple):
    tensor: int
    context: int
    pipeline: int
    expert: int
    expert_tensor: int
    fsdp: bool
    split: Split
    micro_batch: int
    recompute: tuple[str, ...] = ()
    """Megatron's names of modules, or `WHOLE_LAYERS`."""


class Cost(NamedTuple):
    """Each is a time, over that of the step's arithmetic alone."""

    bubble: float
    uneven_stages: float
    recompute: float
    small_matrices: float
    tensor_traffic: float
    context_traffic: float
    expert_traffic: float
    pipeline_traffic: float
    data_traffic: float

    @property
    def total(self) -> float:
        return 1 + sum(self)


class CostModel:
    """Takes the model as so many mean layers, with the matrices that the twin's modules have."""

    def __init__(self, job: Job, cluster: Cluster) -> None:
        settings = self.settings = job.settings
        self.cluster, self.world_size = cluster, job.world_size
        # With an expert rank for each expert, a layer's tree has one of them.
        model = Model.of(replace(job, parallel=Parallel(expert=settings.num_experts or 1)), 0)
        self.elements: defaultdict[str, float] = defaultdict(float)
        self.matrices: defaultdict[str, float] = defaultdict(float)
        """Of a mean layer: `dense`, one `expert`, and the dense ones that each choice of recompute runs again."""
        self.attending = self.routed = 0.0
        """The shares of layers with attention, and with experts."""
        for kind, count in Counter(layer_kinds(settings)).items():
            share = count / settings.num_layers
            for path, module in Trees(model).layer(kind).named_modules():
                self.attending += share * path.endswith(".core_attention")
                for matrix in (each for each in module.parameters if len(each.shape) == 2):
                    for part in ["expert"] if matrix.is_expert else ["dense", _recomputed_as(path, kind.feed_forward)]:
                        self.elements[part] += share * matrix.elements
                        self.matrices[part] += share
            self.routed += share * (kind.feed_forward == "moe")
        self.trained = 0 if settings.lora_rank else 1
        """The share of the weights that have gradients. Adapters are too small to count."""
        self.item, self.gradient_item = model.item, 4 if settings.accumulate_allreduce_grads_in_fp32 else model.item
        self.key_width = model.groups * (model.key_channels + model.value_channels)

        self.operation = 1 / (cluster.teraflops * 1e12)
        self.product = 2 * self.operation / (4 if settings.fp4 else 2 if settings.fp8 else 1)
        """Seconds for a row to meet one element of a layer's matrix."""
        head_width = settings.num_attention_heads * (model.key_channels + model.value_channels)
        self.attention = self.attending * settings.seq_length * head_width * self.operation
        active = self.elements["dense"] + settings.moe_router_topk * self.elements["expert"]
        self.layer = active * self.product + self.attention
        """Seconds of a token's forward pass."""
        self.vocabulary = settings.padded_vocab_size * settings.hidden_size
        predictions = settings.mtp_num_layers or 0
        self.head = predictions + (1 + predictions) * 2 * self.vocabulary * self.operation / self.layer
        """The work behind the last layer, in layers."""

    def __call__(self, layout: Candidate) -> Cost:
        settings = self.settings
        tensor, context, pipeline, expert, expert_tensor, fsdp, split, micro_batch, again = layout
        data = self.world_size // (tensor * context * pipeline)
        micro_batches = max(settings.global_batch_size // (micro_batch * data), 1)
        tokens = micro_batch * settings.seq_length / context
        own_tokens, hidden = tokens / tensor, settings.hidden_size * self.item
        local_experts = (settings.num_experts or 0) / expert

        # One layer's forward pass of one micro-batch. The backward pass takes twice as long, and sends as much.
        arithmetic = own_tokens * self.layer
        expert_rows = own_tokens * settings.moe_router_topk
        on_experts = expert_rows * self.elements["expert"] * self.product
        dense_weights = self.elements["dense"] / tensor
        expert_weights = self.elements["expert"] * local_experts / expert_tensor
        rows = tokens * self.matrices["dense"] + expert_rows * expert_tensor * self.matrices["expert"]
        operands = dense_weights + expert_weights + rows * settings.hidden_size
        launches = self.matrices["dense"] + self.matrices["expert"]
        small = HALF_SPEED_SIDE * operands * self.product + launches * LAUNCH_SECONDS
        tensor_traffic = 4 * self._gather(tokens * hidden, tensor, 1)
        tensor_traffic += 2 * self.routed * self._gather(expert_rows * expert_tensor * hidden, expert_tensor, 1)
        keys = tokens * context * self.key_width * self.item / tensor
        context_traffic = self.attending * self._gather(keys, context, tensor)
        expert_traffic = 2 * self.routed * self._dispatch(own_tokens * hidden, expert, expert_tensor)
        traffic = tensor_traffic + context_traffic + expert_traffic

        if WHOLE_LAYERS in again:
            recompute = arithmetic + small + traffic
        else:
            recompute = own_tokens * self.product * sum(self.elements[module] for module in again)
            recompute += len(again) * HALF_SPEED_SIDE * own_tokens * settings.hidden_size * self.product
            recompute += ("core_attn" in again) * own_tokens * self.attention
            recompute += ("moe" in again) * (on_experts + expert_traffic)

        # One micro-batch through the slowest stage.
        layers = (settings.num_layers + self.head) / pipeline
        slowest = max(split.most, split.last + self.head)
        layer = 3 * (arithmetic + small) + 2 * traffic + recompute
        sends = 2 * split.chunks * self._send(own_tokens * hidden, pipeline)
        bubble = (slowest * layer + sends) * (pipeline - 1) / (split.chunks * micro_batches)

        # Weights are gathered and gradients reduced once a step, but FSDP does so for each micro-batch.
        gathered = self.item * (2 if fsdp else self.trained)
        moved = settings.num_layers / pipeline * (gathered + self.gradient_item * self.trained)
        sharding = self._gather(moved * dense_weights, data * context, tensor, EXPOSED)
        expert_data = self.world_size // (pipeline * expert * expert_tensor)
        sharding += self._gather(moved * expert_weights, expert_data, expert * expert_tensor, EXPOSED)

        ideal = 3 * arithmetic
        return Cost(
            bubble=bubble / (layers * ideal),
            uneven_stages=max(slowest / layers - 1, 0) * layer / ideal + STALL * (pipeline - 1),
            recompute=recompute / ideal,
            small_matrices=3 * small / ideal,
            tensor_traffic=2 * tensor_traffic / ideal,
            context_traffic=2 * context_traffic / ideal,
            expert_traffic=2 * expert_traffic / ideal,
            pipeline_traffic=sends / (layers * ideal),
            data_traffic=sharding / (1 if fsdp else micro_batches) / (layers * ideal),
        )

    def _gather(self, size: float, ranks: int, stride: int, exposed: float = 1) -> float:
        """An all-gather or a reduce-scatter of `size` bytes. Each GPU of a domain takes its share over the network."""
        near = self._in_domain(ranks, stride)
        return self._seconds(size * (1 - 1 / near), size / near * (1 - near / ranks), exposed)

    def _dispatch(self, size: float, ranks: int, stride: int) -> float:
        """Tokens go to each of their experts, and cross the network once for each other domain that has one."""
        topk, near = self.settings.moe_router_topk, self._in_domain(ranks, stride)
        domains = ranks // near
        return self._seconds(size * topk * (1 - 1 / near), size * (domains - 1) * (1 - (1 - 1 / domains) ** topk))

    def _send(self, size: float, stages: int) -> float:
        if stages == 1:
            return 0
        return self._seconds(size, 0) if self.world_size <= self.cluster.nvlink_domain else self._seconds(0, size)

    def _seconds(self, inside: float, outside: float, exposed: float = EXPOSED) -> float:
        if not inside and not outside:
            return 0
        return LAUNCH_SECONDS + exposed * (inside / self.cluster.inside + outside / self.cluster.outside) / 1e9

    def _in_domain(self, ranks: int, stride: int) -> int:
        """How many of a group share an NVLink domain, if its members are `stride` ranks apart and split evenly."""
        most = max(1, min(ranks, self.cluster.nvlink_domain // stride))
        return next(count for count in range(most, 0, -1) if ranks % count == 0)


def _recomputed_as(path: str, feed_forward: str) -> str:
    if path.startswith("mlp"):
        return feed_forward
    return "mla_up_proj" if "_up_proj" in path else "other"
