"""What is to be run: Megatron's flags, their defaults and their checks."""

from memtwin.megatron.job.job import Job, Parallel, Settings

__all__ = ["Job", "Parallel", "Settings"]
