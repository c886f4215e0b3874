"""Why a run ran out of memory: its error, beside what the twin says of its job on a GPU of that size."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memtwin.fit.savings import Saving, savings
from memtwin.fit.verdict import FITS, UNSURE, Verdict, judge, lacking
from memtwin.inputs.out_of_memory import NOTABLE, Failure
from memtwin.megatron import twin
from memtwin.megatron.job import Job

_MOST_CHANGES = 3


class Diagnosis(NamedTuple):
    failure: Failure
    verdict: Verdict | None
    """For the GPU's capacity as the error gives it. None without a job, or where the host ran out."""
    changes: Sequence[Saving]
    """The smallest that save enough, or else the largest."""
    suffice: bool
    lacked: int = 0
    """The bytes to save in the phase that failed."""

    @property
    def was_expected(self) -> bool | None:
        return self.verdict and self.verdict.as_modelled != FITS

    @property
    def is_fragmented(self) -> bool:
        """The allocator's cache had room for the request, but not in one piece."""
        cached, requested = self.failure.cached or 0, self.failure.requested or 0
        return cached >= NOTABLE and cached + (self.failure.free or 0) >= requested

    def to_dict(self) -> dict[str, Any]:
        sizes = ("requested", "capacity", "free", "allocated", "cached", "process")
        known = {f"{name}_bytes" if name in sizes else name: value for name, value in self.failure._asdict().items()}
        known |= {"expected": self.was_expected, "fragmentation": self.is_fragmented}
        known |= {
            "other_processes_bytes": self.failure.held_by_others,
            "changes": [each.to_dict() for each in self.changes],
        }
        return {name: value for name, value in known.items() if value is not None}


def diagnose(failure: Failure, job: Job | None) -> Diagnosis:
    if job is None or failure.kind == "host":
        return Diagnosis(failure, None, (), False)
    run = replace(job, gpu_memory_bytes=failure.capacity or job.gpu_memory_bytes, failure=failure, failed_run=None)
    profile, lacked = twin.estimate(run), lacking(run, run)
    beside_others = replace(run, gpu_memory_bytes=max(run.gpu_memory_bytes - failure.held_by_others, 1), failed_run=run)
    found = savings(beside_others, profile, None, most=None, phase=failure.twin_phase)
    enough = [each for each in found if each.verdict == FITS or (each.verdict == UNSURE and each.bytes >= lacked)]
    return Diagnosis(failure, judge(run, profile), (enough[::-1] or found)[:_MOST_CHANGES], bool(enough), lacked)
