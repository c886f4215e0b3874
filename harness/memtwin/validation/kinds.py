"""The kinds of recorded run, each with the tolerance that its sources of noise allow. docs/validation.md derives them.

The kind follows from the job, so that nobody chooses it for a run.
"""

from dataclasses import replace
from typing import NamedTuple

from memtwin.systems import AnyJob, system_of
from memtwin.validation.compare import TOLERANCES, Tolerance


class RunKind(NamedTuple):
    name: str
    tolerance: Tolerance


# Every tensor's size is known, so the limit is that of any measurement on a GPU.
FIXED_SIZES = RunKind("fixed sizes", replace(TOLERANCES["recorded"], peak=TOLERANCES["cuda"].peak))
# The allocator hands out up to 1 MiB more than asked. That adds about 1% where tensors have a few MiB each.
SMALL_TENSORS = RunKind("small tensors", replace(TOLERANCES["recorded"], peak=0.02))
# The data decide how many tokens a rank gets. In nine runs of ten, that moves the run's own peak by up to 1.5%.
FREE_ROUTING = RunKind("free routing", replace(TOLERANCES["recorded"], peak=0.025))
# The figure includes the CUDA context and the libraries' code, which vary with the driver and the build.
WHOLE_DEVICE = RunKind("whole device", Tolerance(peak=0.05, activations=0.02))
_KINDS = {kind.name: kind for kind in (FIXED_SIZES, SMALL_TENSORS, FREE_ROUTING, WHOLE_DEVICE)}


def kind_of(job: AnyJob) -> RunKind:
    return _KINDS[system_of(job).run_kind(job)]
