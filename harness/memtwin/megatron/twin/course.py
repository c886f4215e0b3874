"""A stage's memory over one training step, pass by pass, for a chart."""

from collections.abc import Iterator
from typing import NamedTuple

from memtwin.megatron.job import Job
from memtwin.megatron.twin.estimator import Twin
from memtwin.megatron.twin.step.phases import PHASES, resident_bytes
from memtwin.megatron.twin.step.pipeline import run_chunk

FEWEST_MICRO_BATCHES_SHOWN = 4


class Stretch(NamedTuple):
    """One micro-batch's pass through one chunk, or the optimizer's step, with the bytes allocated in it."""

    phase: str
    start: int
    peak: int
    end: int


def course(job: Job, stage: int) -> list[Stretch]:
    """The second step. It leaves out micro-batches that only repeat the steady state.

    The tensors that cross between stages are drawn throughout as they are at the peak, so that the peak is exact.
    """
    twin = Twin(job, 0, 0, 0)
    own, pipeline = twin.stage(stage), twin.second
    chunks = []
    for chunk, number in own.chunks:
        chunks += [run_chunk(pipeline.tape_for(chunk), pipeline.trees, chunk, defers=False)] * number
    held, passes = 0, []
    for phase, index in _order(job, stage):
        each = chunks[index]
        span, end = (
            (each.forward, held + each.in_flight) if phase == "forward" else (each.backward, held - each.in_flight)
        )
        passes.append(Stretch(phase, held, max(held + span.peak, end), end))
        held = end

    moments = [moment for phase_of in PHASES for moment in phase_of(own) if moment.step == 2]
    highest = max(moment.bytes for moment in moments if moment.phase in ("forward", "backward"))
    stepping = max(moment.bytes for moment in moments if moment.phase == "optimizer")
    base = highest - max(each.peak for each in passes)
    shifted = [Stretch(phase, base + start, base + peak, base + end) for phase, start, peak, end in passes]
    return [*shifted, Stretch("optimizer", min(base, stepping), stepping, resident_bytes(own))]


def micro_batches_shown(job: Job) -> int:
    return min(job.micro_batches, max(2 * _group(job), FEWEST_MICRO_BATCHES_SHOWN))


def _group(job: Job) -> int:
    return job.settings.microbatch_group_size_per_vp_stage or job.parallel.pipeline


def _order(job: Job, stage: int) -> Iterator[tuple[str, int]]:
    """Each pass's direction and chunk: the warm-up, then one forward and one backward by turns, then the rest."""
    count, group, later = job.parallel.virtual, _group(job), job.parallel.pipeline - stage - 1
    shown = micro_batches_shown(job)
    sizes = [min(group, shown - start) for start in range(0, shown, group)]
    turns = [chunk for size in sizes for chunk in range(count) for _ in range(size)]
    warm_up = 2 * later + (count - 1) * group if count > 1 else later
    for forward in range(len(turns) + warm_up):
        if forward < len(turns):
            yield "forward", turns[forward]
        if forward >= warm_up:
            yield "backward", count - 1 - turns[forward - warm_up]
