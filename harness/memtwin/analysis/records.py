"""What is kept of a run: each case's figures from both sides, without module trees. docs/history.md has the format."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from memtwin.analysis.compare import Check
from memtwin.analysis.validate import CaseResult

WHOLE_RANK = ""
"""Stands for the module type in a figure of the whole rank."""

Figures = Mapping[tuple[int, str, str], tuple[int, int]]
"""(rank, module type, quantity) to (estimated, measured). A figure that is zero on both sides is left out."""


class Setup(NamedTuple):
    """What two measurements must share for one to be held against the other."""

    system: str
    evidence: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.system}, {self.evidence}, {self.gpu}"


@dataclass(frozen=True, slots=True)
class CaseRecord:
    name: str
    hash: str
    model: str
    parallel: str
    setup: Setup | None
    """None for a case that was never measured."""
    versions: Mapping[str, str]
    figures: Figures
    failures: Sequence[Check] = ()
    error: str | None = None
    place: tuple[Path, int] | None = field(default=None, compare=False)
    """The history file that holds the job and both profiles, and the case's number in it."""

    @property
    def status(self) -> str:
        return "error" if self.error else "fail" if self.failures else "pass"

    @property
    def stack(self) -> tuple[tuple[str, str], ...]:
        """The versions of what was measured."""
        return tuple(sorted(item for item in self.versions.items() if item[0] != "memtwin"))

    @classmethod
    def of(cls, result: CaseResult) -> Self:
        case, measured, comparison = result.case, result.measured, result.comparison
        figures = {
            (check.rank, check.module_type or WHOLE_RANK, check.quantity): (check.estimated, check.measured)
            for check in (comparison.checks if comparison else ())
            if check.estimated is not None and check.measured is not None
            if (check.estimated or check.measured) and check.quantity != "modules"
        }
        versions = dict(measured.versions) if measured else {}
        if result.estimate and "memtwin" in result.estimate.versions:
            versions["memtwin"] = result.estimate.versions["memtwin"]
        setup = Setup(measured.system, measured.evidence, measured.gpu) if measured else None
        failures = comparison.failures if comparison else []
        parallel = result.parallel or ""
        return cls(case.name, case.hash, case.model, parallel, setup, versions, figures, failures, result.error)

    def to_dict(self) -> dict[str, Any]:
        figures: dict[int, dict[str, dict[str, tuple[int, int]]]] = defaultdict(lambda: defaultdict(dict))
        for (rank, module_type, quantity), pair in self.figures.items():
            figures[rank][module_type][quantity] = pair
        return known(
            {
                "name": self.name,
                "hash": self.hash,
                "model": self.model,
                "parallel": self.parallel,
                **(self.setup._asdict() if self.setup else {}),
                "versions": dict(self.versions),
                "error": self.error,
                "failures": [known(asdict(check)) for check in self.failures],
                "figures": figures,
            }
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], place: tuple[Path, int] | None = None) -> Self:
        figures = {
            (rank, module_type, quantity): (int(estimated), int(measured))
            for name, of_rank in stored["figures"].items()
            for rank in [int(name)]
            for module_type, of_type in of_rank.items()
            for quantity, (estimated, measured) in of_type.items()
        }
        return cls(
            name=str(stored["name"]),
            hash=str(stored["hash"]),
            model=str(stored["model"]),
            parallel=str(stored["parallel"]),
            setup=Setup(*(str(stored[name]) for name in Setup._fields)) if "evidence" in stored else None,
            versions={name: str(version) for name, version in stored["versions"].items()},
            figures=figures,
            failures=[Check(**{"estimated": None, "measured": None} | check) for check in stored["failures"]],
            error=stored.get("error"),
            place=place,
        )


@dataclass(frozen=True, slots=True)
class RunRecord:
    """One run, its shards merged."""

    started: datetime
    evidence: str
    commit: str | None
    cases: Sequence[CaseRecord]
    files: Sequence[str] = ()
    """The names of its history files."""
    absent_shards: Sequence[str] = ()
    measured_at: datetime | None = None
    """When the measurements were made, where an earlier run's were compared again."""

    @property
    def gpus(self) -> list[str]:
        return sorted({case.setup.gpu for case in self.cases if case.setup})

    @property
    def versions(self) -> dict[str, str]:
        return {name: version for case in self.cases for name, version in case.versions.items()}

    @property
    def series(self) -> tuple[str, ...]:
        """Runs of one series follow each other: they have one kind of evidence and, where that is a GPU's, one GPU."""
        own = {case.setup.gpu for case in self.cases if case.setup and case.setup.evidence == self.evidence}
        return (self.evidence, *(sorted(own) if self.evidence in ("cuda", "recorded") else ()))


def known(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}
