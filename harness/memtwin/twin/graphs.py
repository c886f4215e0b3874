"""CUDA graphs. A graph's activations and outputs lie in its private pool, which PyTorch does not count as allocated."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf

from memtwin.job import Job
from memtwin.twin.model import Model
from memtwin.twin.tape import Tape, Tensor, rounded


def first_replayed_step(job: Job) -> float:
    """Megatron's own graphs are captured in step 1, and TE's after their warm-up steps."""
    settings = job.settings
    steps = {"local": 2, "transformer_engine": settings.cuda_graph_warmup_steps + 1}
    return steps.get(settings.cuda_graph_impl, inf)


def without_graphs(job: Job) -> Job:
    return replace(job, settings=replace(job.settings, cuda_graph_impl="none"))


def is_graphed(model: Model, scope: str) -> bool:
    settings = model.settings
    return settings.cuda_graph_impl != "none" and scope in (settings.cuda_graph_modules or [scope])


def replayed(tape: Tape, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    size = x.size
    tape.rehearse(block, size)
    output = Tensor(tape.storage(0), size)
    tape.record((output,), (x,), (), lambda *_: (tape.storage(0),))
    return output


def static_bytes(model: Model, stage: int, micro_batches: int, layers: Mapping[bool, int]) -> int:
    """The tensors that graphs read their inputs from. `layers` counts the stage's layers by whether they are sparse."""
    settings, parallel = model.settings, model.parallel
    graphed = sum(number for is_sparse, number in layers.items() if _has_graph(model, is_sparse))
    in_flight = parallel.pipeline - stage
    if parallel.virtual > 1:
        group = settings.microbatch_group_size_per_vp_stage or parallel.pipeline
        in_flight = 2 * in_flight - 1 + (parallel.virtual - 1) * group
    slots = graphed * min(in_flight, micro_batches * parallel.virtual) // parallel.virtual
    has_mask = settings.create_attention_mask_in_dataloader or model.rules.graphs_need_mask
    mask = model.tokens * settings.seq_length * (has_mask and is_graphed(model, "attn"))
    # The gradients of a graph's output and input take turns in two buffers.
    return slots * (rounded(model.hidden) + rounded(mask)) + 2 * rounded(model.hidden) * bool(slots)


def _has_graph(model: Model, is_sparse: bool) -> bool:
    return any(is_graphed(model, scope) for scope in ("attn", *(("moe", "moe_router") if is_sparse else ("mlp",))))
