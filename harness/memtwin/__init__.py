"""Predicts each GPU's memory in a Megatron-Core training job, and checks the prediction against the real model."""

from typing import TYPE_CHECKING

from memtwin.assessment import assess
from memtwin.errors import MemtwinError
from memtwin.profile import Profile
from memtwin.systems import estimate, load_job, measure
from memtwin.version import __version__ as __version__

if TYPE_CHECKING:
    from memtwin.megatron.job import Job
    from memtwin.validation.compare import compare

__all__ = ["Job", "MemtwinError", "Profile", "assess", "compare", "estimate", "load_job", "measure"]


def __getattr__(name: str) -> object:
    """These two are imported on first use, so that a command pays only for what it runs."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from memtwin.megatron.job import Job
    from memtwin.validation.compare import compare

    return {"Job": Job, "compare": compare}[name]


def __dir__() -> list[str]:
    return __all__
