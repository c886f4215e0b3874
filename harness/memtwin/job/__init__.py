"""What is to be run: Megatron's flags, their defaults and checks, and one reader per input form."""

from memtwin.job.gpus import GPUS, Gpu
from memtwin.job.job import Job, Parallel, Settings
from memtwin.job.load import load_job
from memtwin.job.probe_flags import flags_for_probe
from memtwin.job.versions import NEWEST_VERSION

__all__ = ["GPUS", "NEWEST_VERSION", "Gpu", "Job", "Parallel", "Settings", "flags_for_probe", "load_job"]
