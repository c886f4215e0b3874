"""Predicts each GPU's memory in a Megatron-Core training job, and checks the prediction against the real model."""

from importlib import import_module
from typing import TYPE_CHECKING

from memtwin.version import __version__ as __version__

if TYPE_CHECKING:
    from memtwin.errors import MemtwinError
    from memtwin.megatron.job import Job
    from memtwin.profile import Profile
    from memtwin.systems import estimate, load_job, measure
    from memtwin.validation.compare import compare

__all__ = ["Job", "MemtwinError", "Profile", "compare", "estimate", "load_job", "measure"]

# Each name is imported on first use, so that a command pays only for what it runs.
_HOMES = {
    "Job": "megatron.job",
    "MemtwinError": "errors",
    "Profile": "profile",
    "compare": "validation.compare",
    "estimate": "systems",
    "load_job": "systems",
    "measure": "systems",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
