"""Predicts each GPU's memory in a Megatron-Core training job, and checks the prediction against the real model."""

from importlib import import_module
from typing import TYPE_CHECKING

from memtwin.assessment import assess
from memtwin.errors import MemtwinError
from memtwin.profile import Profile
from memtwin.systems import estimate, load_job, measure
from memtwin.version import __version__ as __version__

if TYPE_CHECKING:
    from memtwin.megatron.job import Job
    from memtwin.validation.compare import compare
    from memtwin.validation.public import load_cases, validate

__all__ = [
    "Job",
    "MemtwinError",
    "Profile",
    "assess",
    "compare",
    "estimate",
    "load_cases",
    "load_job",
    "measure",
    "validate",
]
_ON_FIRST_USE = {
    "Job": "megatron.job",
    "compare": "validation.compare",
    "load_cases": "validation.public",
    "validate": "validation.public",
}


def __getattr__(name: str) -> object:
    """Some names are imported on first use, so that a command pays only for what it runs."""
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)


def __dir__() -> list[str]:
    return __all__
