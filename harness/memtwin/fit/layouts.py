"""The ways in which a model can be laid out on a cluster, and the flags that say each."""

import math
from collections.abc import Collection, Iterator
from itertools import groupby, product
from typing import Any, NamedTuple

from memtwin.megatron.job.argv import Flags
from memtwin.megatron.job.assumed import number

TENSOR, CONTEXT, PIPELINE = "--tensor-model-parallel-size", "--context-parallel-size", "--pipeline-model-parallel-size"
EXPERT, EXPERT_TENSOR = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
MICRO_BATCH, GLOBAL_BATCH = "--micro-batch-size", "--global-batch-size"
INTERLEAVING = ("--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank")
SPLIT = (
    *INTERLEAVING,
    *("--pipeline-model-parallel-layout", "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"),
    *("--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"),
)
RECOMPUTE = (
    *("--recompute-granularity", "--recompute-activations", "--recompute-method", "--recompute-num-layers"),
    "--recompute-modules",
)
SEARCHED = (TENSOR, CONTEXT, PIPELINE, EXPERT, EXPERT_TENSOR, MICRO_BATCH, *SPLIT, *RECOMPUTE)
FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"

GPUS_IN_NODE = 8
FEWEST_TOKENS_IN_CONTEXT_RANK = 2048
MOST_STAGES = 64
MOST_CHUNKS = 8
MICRO_BATCH_SIZES = (1, 2, 4, 8)
ASSUMED_SEQUENCES_PER_GPU = 4
BUBBLE_STEP = 0.05


class Change(NamedTuple):
    flags: tuple[str, ...]
    remove: tuple[str, ...] = ()
    """The job's own flags that have to go."""

    @property
    def overrides(self) -> list[str]:
        """As `load_job` takes them."""
        return [*(word for name in self.remove for word in (name, "null")), *self.flags]

    def to_dict(self) -> dict[str, Any]:
        return {"flags": list(self.flags), "remove": list(self.remove)}


class Layout(NamedTuple):
    recompute: int
    """An index into `Space.recomputes`."""
    tensor: int
    context: int
    pipeline: int
    chunks: int
    experts: tuple[int, int]
    """EP and expert TP."""
    micro_batch: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.tensor, self.context, self.pipeline


class Space:
    """The choices that are open for one job. Whether Megatron takes a combination is for `load_job` to say."""

    def __init__(self, given: Flags, fixed: Collection[str], world_size: int) -> None:
        self.given, self.fixed, self.world_size = given, fixed, world_size
        self.layers = number(given, "--num-layers", number(given, "--encoder-num-layers"))
        self.length = number(given, "--seq-length", number(given, "--encoder-seq-length"))
        self.expert_count = number(given, "--num-experts", 0)
        self.global_batch = number(given, GLOBAL_BATCH, ASSUMED_SEQUENCES_PER_GPU * world_size)
        self.splits = not any(name in fixed for name in SPLIT)
        self.recomputes = [""] if any(name in fixed for name in RECOMPUTE) else self._recomputes()

    def shapes(self) -> Iterator[tuple[int, int, int]]:
        """TP, CP and PP."""
        heads = number(self.given, "--num-attention-heads")
        tensors = self._sizes(TENSOR, math.gcd(self.world_size, heads), GPUS_IN_NODE)
        contexts = self._sizes(CONTEXT, self.world_size, max(1, self.length // FEWEST_TOKENS_IN_CONTEXT_RANK))
        pipelines = self._sizes(PIPELINE, self.world_size, min(self.layers, MOST_STAGES))
        return (shape for shape in product(tensors, contexts, pipelines) if self.world_size % math.prod(shape) == 0)

    def chunk_counts(self, pipeline: int) -> list[int]:
        """Even splits where the layers allow any; otherwise powers of two."""
        if not self.splits or pipeline == 1:
            return [1]
        counts = range(2, min(MOST_CHUNKS, self.layers // pipeline) + 1)
        even = [count for count in counts if self.layers % (pipeline * count) == 0]
        return [1, *(even or (count for count in counts if count.bit_count() == 1))]

    def expert_sizes(self, pipeline: int) -> list[tuple[int, int]]:
        """From the least sharding to the most, each with as little expert TP as gives it."""
        if not self.expert_count:
            return [(1, 1)]
        ranks = self.world_size // pipeline
        pairs = product(
            self._sizes(EXPERT, math.gcd(ranks, self.expert_count), self.expert_count),
            self._sizes(EXPERT_TENSOR, ranks, GPUS_IN_NODE),
        )
        ordered = sorted((pair for pair in pairs if ranks % math.prod(pair) == 0), key=lambda p: (math.prod(p), p[1]))
        return [next(same) for _, same in groupby(ordered, key=math.prod)]

    def micro_batches(self) -> list[int]:
        return [number(self.given, MICRO_BATCH)] if MICRO_BATCH in self.fixed else list(MICRO_BATCH_SIZES)

    def bubble(self, layout: Layout) -> float:
        """The time that a stage waits, over the time that it works."""
        data = self.world_size // (layout.tensor * layout.context * layout.pipeline)
        return (layout.pipeline - 1) * layout.micro_batch * data / (layout.chunks * self.global_batch)

    def order(self, layout: Layout) -> tuple[int, ...]:
        across = layout.tensor * layout.context
        bubble = int(self.bubble(layout) / BUBBLE_STEP)
        return layout.recompute, bubble, across * layout.pipeline, across, math.prod(layout.experts), layout.context

    def flags(self, layout: Layout) -> list[str]:
        sizes = {TENSOR: layout.tensor, PIPELINE: layout.pipeline, CONTEXT: layout.context}
        if self.expert_count:
            sizes |= dict(zip((EXPERT, EXPERT_TENSOR), layout.experts, strict=True))
        sizes[MICRO_BATCH] = layout.micro_batch
        if GLOBAL_BATCH not in self.given:
            sizes[GLOBAL_BATCH] = self.global_batch
        words = [word for name, size in sizes.items() for word in (name, str(size))]
        return [*words, *self._split(layout), *self.recomputes[layout.recompute].split()]

    def _sizes(self, name: str, whole: int, most: int) -> list[int]:
        if name in self.fixed:
            return [number(self.given, name)]
        return [size for size in range(1, min(whole, most) + 1) if whole % size == 0]

    def _split(self, layout: Layout) -> list[str]:
        parts, extra = layout.pipeline * layout.chunks, number(self.given, "--mtp-num-layers", 0)
        if not self.splits or parts == 1:
            return []
        if self.layers % parts == 0:
            return [INTERLEAVING[1], str(layout.chunks)] if layout.chunks > 1 else []
        # The chunks at the two ends also hold the embedding and the loss, so they are the last to get a layer more.
        each, left = divmod(self.layers, parts)
        heavier = [*range(parts - 2, 0, -1), 0][:left]
        counts = [each + 1 if part in heavier else each for part in range(parts)]
        chunks = [f"t*{count}" if count > 3 else "t" * count for count in counts]
        middle = ((chunk, len(list(same))) for chunk, same in groupby(chunks[1:-1]))
        text = "".join(f"({chunk}|)*{count}" if count > 1 else f"{chunk}|" for chunk, count in middle)
        return [SPLIT[2], f"E{chunks[0]}|{text}{chunks[-1]}{'m' * extra}L"]

    def _recomputes(self) -> list[str]:
        """None; what is cheap to run again; the MLPs as well; whole layers."""
        given = self.given
        stores_scores = given.get("--attention-backend") == ("unfused",) or not given.keys() & {"--bf16", "--fp16"}
        local = given.get("--transformer-impl") == ("local",)
        cheap = ["core_attn", "layernorm"] if stores_scores or local else ["layernorm"]
        if "--multi-latent-attention" in given:
            cheap.append("mla_up_proj")
        selective = "--recompute-granularity selective --recompute-modules " + " ".join(cheap)
        more = ["moe_act", "mlp moe"] if self.expert_count else ["mlp"]
        return ["", selective, *(f"{selective} {modules}" for modules in more), FULL_RECOMPUTE]
