"""The kinds of recorded run, each with the tolerance that its sources of noise allow. docs/validation.md derives them.

The kind follows from the job, so that nobody chooses it for a run.
"""

from typing import NamedTuple

from memtwin.fit.verdict import uses_expandable_segments
from memtwin.megatron.job import Job
from memtwin.systems import AnyJob
from memtwin.validation.compare import TOLERANCES, Tolerance

_LARGE_HIDDEN_SIZE = 3072


class RunKind(NamedTuple):
    name: str
    tolerance: Tolerance


# Every tensor's size is known, so the limit is that of any measurement on a GPU.
FIXED_SIZES = RunKind("fixed sizes", TOLERANCES["cuda"])
# The allocator hands out up to 1 MiB more than asked. That adds about 1% where tensors have a few MiB each.
SMALL_TENSORS = RunKind("small tensors", Tolerance(peak=0.02, activations=0.02))
# The data decide how many tokens a rank gets. In nine runs of ten, that moves the run's own peak by up to 1.5%.
FREE_ROUTING = RunKind("free routing", Tolerance(peak=0.025, activations=0.02))


def kind_of(job: AnyJob) -> RunKind:
    if not isinstance(job, Job):
        return FIXED_SIZES
    if job.settings.num_experts and not job.settings.moe_pad_expert_input_to_capacity:
        return FREE_ROUTING
    if job.settings.hidden_size < _LARGE_HIDDEN_SIZE and not uses_expandable_segments(job):
        return SMALL_TENSORS
    return FIXED_SIZES
