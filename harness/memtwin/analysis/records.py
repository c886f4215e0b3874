"""What is kept of a run: each case's figures from both sides, without module trees. docs/history.md has the format."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Self

from memtwin.analysis.calibration import MODULE_QUANTITIES, RANK_QUANTITIES
from memtwin.analysis.compare import SLACK_BYTES, Check
from memtwin.analysis.validate import CaseResult
from memtwin.profile import Profile, RankProfile

WHOLE_RANK = ""
"""Stands for the module type in a figure of the whole rank."""

Figures = dict[tuple[int, str, str], tuple[int, int]]
"""(rank, module type, quantity) to (estimated, measured) bytes. A figure that is zero on both sides is left out."""


class Setup(NamedTuple):
    """What two measurements must share for one to be held against the other."""

    system: str
    evidence: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.system}, {self.evidence}, {self.gpu}"


@dataclass(frozen=True)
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

    @cached_property
    def ratios(self) -> dict[tuple[str, str], float]:
        """Measured over estimated bytes, by module type and quantity: the median of the case's ranks."""
        ratios = defaultdict(list)
        for (_, module_type, quantity), (estimated, measured) in self.figures.items():
            if (measured > SLACK_BYTES or estimated > SLACK_BYTES) and estimated > 0 < measured:
                ratios[module_type, quantity].append(measured / estimated)
        return {key: median(values) if values[1:] else values[0] for key, values in ratios.items()}

    @classmethod
    def of(cls, result: CaseResult) -> Self:
        case, measured, comparison = result.case, result.measured, result.comparison
        figures = _figures(result.estimate, measured) if comparison and result.estimate and measured else {}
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
        """Runs of one series follow each other: those of a probe, on one GPU if it uses any, or one job's records."""
        if self.evidence == "recorded":
            return (self.evidence, *self.gpus, *sorted(case.name for case in self.cases))
        used = {case.setup.gpu for case in self.cases if case.setup and case.setup.evidence == "cuda"}
        return (self.evidence, *sorted(used))


def _figures(estimate: Profile, measured: Profile) -> Figures:
    twin = {rank.rank: rank for rank in estimate.ranks}
    figures = {}
    for real in (rank for rank in measured.ranks if rank.rank in twin):
        ours, theirs = _totals(twin[real.rank]), _totals(real)
        for key in ours | theirs:
            # A module type that one side lacks holds nothing there, unless that side knows no modules at all.
            absent = 0 if key[0] and real.modules and twin[real.rank].modules else None
            estimated, actual = ours.get(key, absent), theirs.get(key, absent)
            if estimated is not None and actual is not None and (estimated or actual):
                figures[real.rank, *key] = estimated, actual
    return figures


def _totals(rank: RankProfile) -> dict[tuple[str, str], int]:
    """The rank's own figures; and for each module type the sum of its activations and its highest forward peak."""
    totals = {(WHOLE_RANK, name): value for name in RANK_QUANTITIES if (value := getattr(rank, name)) is not None}
    for row in rank.modules or ():
        kept, peak = ((row.type, quantity) for quantity in MODULE_QUANTITIES)
        totals[kept] = totals.get(kept, 0) + row.activation_bytes
        totals[peak] = max(totals.get(peak, 0), row.forward_peak_bytes)
    return totals


def known(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}
