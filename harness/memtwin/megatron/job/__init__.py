"""What is to be run: Megatron's flags, their defaults and their checks."""

from memtwin.megatron.job.job import Job, Parallel
from memtwin.megatron.job.settings import Settings

__all__ = ["Job", "Parallel", "Settings"]
