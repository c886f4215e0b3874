"""Host memory that a job's features take on each node. Modelled from the source only."""

from collections import Counter

from memtwin.megatron.job import Job
from memtwin.megatron.twin.estimator import Twin
from memtwin.megatron.twin.modules.experts import stashed_bytes
from memtwin.megatron.twin.modules.offload import Offloading, pinned
from memtwin.megatron.twin.state.optimizers import size_of
from memtwin.megatron.twin.step.capture import chunks_in_flight
from memtwin.megatron.twin.step.pipeline import run_chunk


def host_bytes(job: Job, node_size: int) -> dict[str, int]:
    """By feature, on the node that needs most. Ranks fill the nodes in order."""
    settings, parallel = job.settings, job.parallel
    offloads = settings.cpu_offloading_num_layers or settings.fine_grained_activation_offloading
    spills = settings.moe_paged_stash and settings.moe_paged_stash_buffer_size_factor_cpu
    if not (settings.optimizer_cpu_offload or offloads or (settings.save and settings.async_save) or spills):
        return {}
    twin = Twin(job, 0, 0, 0)
    stages = [_of_rank(twin, stage, bool(offloads)) for stage in range(parallel.pipeline)]
    nodes = []
    for first in {rank - rank % node_size for rank in parallel.select([])}:
        ranks = range(first, min(first + node_size, job.world_size))
        nodes.append(sum((stages[parallel.stage_of(rank)] for rank in ranks), Counter[str]()))
    fullest = max(nodes, key=lambda node: node.total())
    return dict(fullest)


def _of_rank(twin: Twin, stage: int, offloads: bool) -> Counter[str]:
    job, pipeline, chunks = twin.job, twin.eager, twin.stages[stage]
    settings, state, needs = job.settings, twin.planner.state(chunks), Counter[str]()
    floats, in_flight = size_of(state.pieces, 4), chunks_in_flight(pipeline.model, stage, job.micro_batches)
    if settings.optimizer_cpu_offload:
        # Adam's two moments, and pinned fp32 copies of the weights and of their gradients.
        in_pinned = sum(pinned(4 * piece.elements) * count for piece, count in state.pieces.items())
        copies = sum(in_pinned if pins else floats for pins in (settings.pin_cpu_params, settings.pin_cpu_grads))
        needs["optimizer offload"] = int((2 * floats + copies) * settings.optimizer_offload_fraction)
    if offloads:
        every_chunk = 0
        for chunk, number in chunks:
            tape = pipeline.tape_for(chunk)
            run_chunk(tape, pipeline.trees, chunk, defers=False)
            every_chunk += number * tape.state(Offloading).host_bytes
        needs["activation offload"] = every_chunk * in_flight // job.parallel.virtual
    if settings.moe_paged_stash:
        layers = sum(number for chunk, number in chunks for kind in chunk.layers if kind.feed_forward == "moe")
        each = stashed_bytes(pipeline.model, abs(settings.moe_paged_stash_buffer_size_factor_cpu))
        needs["paged stash"] = layers * each * in_flight // job.parallel.virtual
    if settings.save and settings.async_save:
        # Replicas share the writing of what they all hold. With LoRA that is only the adapters.
        replicas = job.parallel.data * job.parallel.context
        own = sum(piece.elements * count for piece, count in state.pieces.items())
        share = own if settings.use_distributed_optimizer or settings.use_megatron_fsdp else own // replicas
        frozen = 0 if settings.lora_rank else (state.parameters - state.trainable) // replicas
        item = pipeline.model.item
        needs["asynchronous save"] = share * (item if settings.no_save_optim else item + 12) + frozen * item
    return needs
