"""What a probe's worker is asked."""

from dataclasses import dataclass

from memtwin.job import Job


@dataclass(frozen=True, slots=True)
class Request:
    job: Job
    rank: int
    time_limit: float
    rendezvous: str | None = None
    """Where the job's other ranks are real: the key under which they meet in the launcher's store."""
    capped: bool = True
