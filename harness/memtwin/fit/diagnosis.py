"""Why a run ran out of memory: its error, beside what the twin says of its job on a GPU of that size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memtwin.fit.savings import Saving, savings
from memtwin.fit.verdict import FITS, Verdict, judge
from memtwin.inputs.out_of_memory import Failure
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.text import GIB

_MOST_CHANGES = 3
# The driver's own part of a GPU belongs to no process, and a cache always has some pieces that are too small.
_NOTABLE = GIB


class Diagnosis(NamedTuple):
    failure: Failure
    verdict: Verdict | None
    """For the GPU's capacity as the error gives it. None without a job, or where the host ran out."""
    changes: Sequence[Saving]
    """The smallest that save enough, or else the largest."""
    suffice: bool

    @property
    def was_expected(self) -> bool | None:
        return self.verdict and self.verdict.as_modelled != FITS

    @property
    def is_fragmented(self) -> bool:
        """The allocator's cache had room for the request, but not in one piece."""
        cached, requested = self.failure.cached or 0, self.failure.requested or 0
        return cached >= _NOTABLE and cached + (self.failure.free or 0) >= requested

    @property
    def held_by_others(self) -> int:
        """The bytes of the GPU that other processes had, if they are notable."""
        failure = self.failure
        if failure.capacity is None or failure.free is None or failure.process is None:
            return 0
        others = failure.capacity - failure.free - failure.process
        return others if others >= _NOTABLE else 0

    def to_dict(self) -> dict[str, Any]:
        sizes = ("requested", "capacity", "free", "allocated", "cached", "process")
        known = {f"{name}_bytes" if name in sizes else name: value for name, value in self.failure._asdict().items()}
        known |= {"expected": self.was_expected, "fragmentation": self.is_fragmented}
        known |= {"other_processes_bytes": self.held_by_others, "changes": [each.to_dict() for each in self.changes]}
        return {name: value for name, value in known.items() if value is not None}


def diagnose(failure: Failure, job: Job | None) -> Diagnosis:
    if job is None or failure.kind == "host":
        return Diagnosis(failure, None, (), False)
    job = replace(job, gpu_memory_bytes=failure.capacity or job.gpu_memory_bytes, failure=None)
    profile = twin.estimate(job)
    verdict = judge(job, profile)
    lacking = max(-verdict.headroom.low, (failure.requested or _NOTABLE) - (failure.free or 0))
    found = savings(job, profile, None, most=None)
    enough = [saving for saving in reversed(found) if saving.bytes >= lacking]
    return Diagnosis(failure, verdict, (enough or found)[:_MOST_CHANGES], bool(enough))


def in_view_of(failure: Failure, verdict: Verdict) -> Verdict:
    """A job does not get "fits" for a GPU that is no larger than one on which it has failed."""
    is_larger = failure.capacity is not None and verdict.capacity > failure.capacity + _NOTABLE
    if verdict.answer != FITS or is_larger or not failure.is_certain:
        return verdict
    return verdict._replace(unmodelled=(f"whatever ran this job out of memory (line {failure.line})",))
