"""Predicts each GPU's memory in a Megatron-Core training job, and checks the prediction against the real model."""

from importlib import import_module
from typing import TYPE_CHECKING

from memtwin.assessment import assess
from memtwin.errors import MemtwinError
from memtwin.profile import Profile
from memtwin.systems import estimate, load_job, measure
from memtwin.version import __version__ as __version__

if TYPE_CHECKING:
    from memtwin.fit.largest import Largest
    from memtwin.fit.savings import Saving
    from memtwin.fit.search import Layout, Search
    from memtwin.fit.verdict import Verdict
    from memtwin.megatron.job import Job
    from memtwin.planning import find_largest, find_layouts, find_savings, judge
    from memtwin.validation.compare import compare
    from memtwin.validation.public import load_cases, validate

__all__ = [
    "Job",
    "Largest",
    "Layout",
    "MemtwinError",
    "Profile",
    "Saving",
    "Search",
    "Verdict",
    "assess",
    "compare",
    "estimate",
    "find_largest",
    "find_layouts",
    "find_savings",
    "judge",
    "load_cases",
    "load_job",
    "measure",
    "validate",
]
_ON_FIRST_USE = {
    "Job": "megatron.job",
    "Largest": "fit.largest",
    "Layout": "fit.search",
    "Saving": "fit.savings",
    "Search": "fit.search",
    "Verdict": "fit.verdict",
    "find_largest": "planning",
    "find_layouts": "planning",
    "find_savings": "planning",
    "judge": "planning",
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
