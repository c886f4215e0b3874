"""What comes first in the report on a run that ran out of memory."""

from collections.abc import Iterator

from memtwin import text
from memtwin.fit.diagnosis import Diagnosis
from memtwin.fit.verdict import DOES_NOT_FIT, FITS, TIGHT
from memtwin.report.verdict import savings_table
from memtwin.text import Block

_WHAT = {
    "allocator": "PyTorch's allocator ran out of GPU memory",
    "nccl": "NCCL ran out of GPU memory, which it takes outside PyTorch's allocator,",
    "cuda": "CUDA ran out of GPU memory outside PyTorch's allocator",
    "host": "The host ran out of memory, not a GPU,",
}
_EXPECTED = {
    DOES_NOT_FIT: "The twin expected it: the job does not fit {gpu}",
    TIGHT: "The twin saw the risk: the job is tight on {gpu}",
    FITS: "The twin did not expect it: it finds room on {gpu}",
}
_ON_THE_HOST = (
    "Ask for more of it (Slurm's --mem=0), or use less: a lower --optimizer-offload-fraction, fewer offloaded "
    "activations, no --async-save, or a lower --num-workers. `memtwin estimate --host-memory GIB` checks a node's size."
)


def diagnosis_report(diagnosis: Diagnosis) -> Iterator[Block]:
    yield "\n".join([_what(diagnosis), *_expected(diagnosis), *_causes(diagnosis)])
    if diagnosis.changes:
        title = "The smallest changes that would help" if diagnosis.suffice else "The changes that save most"
        others = ", beside the other process" if diagnosis.failure.held_by_others else ""
        yield savings_table(f"{title} in {diagnosis.failure.phase or 'the highest phase'}{others}", diagnosis.changes)
    if diagnosis.verdict and not diagnosis.suffice:
        yield (
            f"No single change is sure to be enough: the run lacked up to {text.size(diagnosis.lacked)}. "
            "`memtwin fit` on this log combines changes, and says if it takes more GPUs."
        )


def _what(diagnosis: Diagnosis) -> str:
    failure = diagnosis.failure
    what = (
        _WHAT[failure.kind]
        if failure.is_certain
        else "A process was killed, most likely as the host ran out of memory,"
    )
    ranks = (
        f"on rank {text.first_of(list(map(str, failure.ranks)))}"
        if failure.ranks
        else "on a rank that the log does not name"
    )
    when = "before step 1 was logged" if failure.step == 1 else f"in step {failure.step} or before the next was logged"
    phase = f"in {failure.phase}" if failure.phase else "in a phase that the log does not show"
    return f"{what} {ranks}, {phase}, {when} (line {failure.line})."


def _expected(diagnosis: Diagnosis) -> Iterator[str]:
    if verdict := diagnosis.verdict:
        gpu = f"a GPU of {text.size(verdict.capacity)}"
        gpu += "" if diagnosis.failure.capacity else " (the error gives no size; --gpu names the run's)"
        peak = text.size(verdict.highest.allocated)
        yield f"{_EXPECTED[verdict.as_modelled].format(gpu=gpu)}, with an allocated peak of {peak}."
        if verdict.as_modelled == FITS and verdict.unmodelled:
            yield f"What is not modelled may be the cause: {' '.join(verdict.doubts)}"


def _causes(diagnosis: Diagnosis) -> Iterator[str]:
    failure = diagnosis.failure
    if failure.kind == "host":
        yield _ON_THE_HOST
    elif failure.kind != "allocator":
        yield (
            "PyTorch keeps what it has reserved, and NCCL takes its buffers when a group is first used. "
            "--empty-unused-memory-level 1 hands the cache back between steps."
        )
    elif failure.requested is not None and failure.cached is not None:
        yield (
            f"It asked for {text.size(failure.requested)} with {text.size(failure.allocated)} allocated, "
            f"{text.size(failure.cached)} cached but unused, and {text.size(failure.free)} free."
        )
        if diagnosis.is_fragmented:
            has_it = diagnosis.verdict and diagnosis.verdict.expandable_segments
            remedy = "" if has_it else " PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True avoids most of it."
            yield f"That points to fragmentation: there was room, but not in one piece.{remedy}"
        if failure.held_by_others:
            yield f"Another process held {text.size(failure.held_by_others)} of the GPU. Look for it with nvidia-smi."
            if diagnosis.was_expected is False:
                yield "With the GPU to itself, the job should need no change."
        if not diagnosis.is_fragmented and not failure.held_by_others:
            yield "That does not point to fragmentation" + (" or to another process." if failure.process else ".")
