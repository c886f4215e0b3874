"""What a probe's worker is asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from memtwin.profile import RankProfile, ScriptRun


class Outcome(NamedTuple):
    figures: RankProfile
    warnings: Sequence[str]
    unmodelled: Sequence[str] = ()
    script: ScriptRun | None = None

    def warned(self, *warnings: str) -> "Outcome":
        return self._replace(warnings=[*self.warnings, *warnings])


Run = Callable[["Request"], Outcome]
"""Measures one rank. A process can do this once."""


def ignore(_: str) -> None:
    return None


class Target(NamedTuple):
    """A system as its probes see it. It travels to the worker, so its functions are those of a module."""

    system: str
    without_gpu: str
    """The probe that it has besides `cuda`."""
    packages: tuple[str, ...]
    environment: Callable[[dict[str, str], Any], dict[str, str]]
    """The worker's variables, from the shell's and a job."""
    load: Callable[["Request"], Run]
    """Does the imports. A worker calls it once, before it forks."""
    versions: Callable[[tuple[str, ...]], dict[str, str]]
    """Those of the packages that ran."""
    extras: tuple[str, str]
    """memtwin's extras that bring the packages: without a GPU, and with one."""
    runs_ranks_together: bool = False
    """Under a launch of the job's own size, the CUDA probe's ranks really communicate."""
    runs_script: bool = False


@dataclass(frozen=True, slots=True)
class Request:
    target: Target
    probe: str
    job: Any
    """A job of the target's system."""
    rank: int
    time_limit: float
    rendezvous: str | None = None
    """Where the job's other ranks are real: the key under which they meet in the launcher's store."""
    capped: bool = True
    snapshots: Path | None = None
    """A folder for the rank's timeline, in a file named after the rank."""
    tell: Callable[[str], None] = ignore
    """Says how far the rank has got."""
