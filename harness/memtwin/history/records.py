"""What is kept of a run: each case's figures, without module trees. docs/reference.md has the format."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from memtwin.history.figures import Figure, Figures
from memtwin.parallel import parallel_label
from memtwin.validation.compare import Check
from memtwin.validation.labels import setting_label, version_labels
from memtwin.validation.run import CaseResult
from memtwin.validation.status import Status


class Setup(NamedTuple):
    """What two measurements must share to be compared."""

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
    sizes: str
    """The parallel sizes, as `parallel` begins."""
    setup: Setup | None
    """None for a case that was never measured."""
    versions: Mapping[str, str]
    figures: Figures
    status: Status
    failures: Sequence[Check] = ()
    error: str | None = None
    reason: str | None = None
    """Why it was skipped or not run, or the cause of an expected failure."""
    source: str | None = None
    """Who recorded it, for one of the runs that ship with memtwin."""
    tolerances: Mapping[str, float] = field(default_factory=dict)
    """Those that the case sets for itself."""
    recompute: str | None = None
    shape: str | None = None
    """The sizes that tell one model from another, whatever they are called."""
    lacking_bytes: int | None = None
    """Where the job does not fit its GPU."""
    guessed: Sequence[str] = ()
    """The ops of its script that the trace does not know."""
    place: tuple[Path, int] | None = field(default=None, compare=False)
    """The history file that holds the job and both profiles, and the case's number in it."""

    @property
    def parallel(self) -> str:
        return setting_label(self.sizes, self.recompute)

    @property
    def peak_bytes(self) -> int | None:
        """The highest measured one."""
        return max((sides[1] for key, sides in self.figures.items() if key[1:] == ("", "peak_bytes")), default=None)

    @property
    def stack(self) -> tuple[tuple[str, str], ...]:
        """The versions of what was measured."""
        return tuple(sorted(item for item in self.versions.items() if item[0] != "memtwin"))

    @cached_property
    def ratios(self) -> dict[Figure, float]:
        return self.figures.ratios()

    @classmethod
    def of(cls, result: CaseResult) -> Self:
        case, measured, comparison = result.case, result.measured, result.comparison
        figures = Figures.of(result.estimate, measured) if comparison and measured else Figures()
        versions = dict(measured.versions) if measured else {}
        if result.estimate and "memtwin" in result.estimate.versions:
            versions["memtwin"] = result.estimate.versions["memtwin"]
        setup = Setup(measured.system, measured.evidence, measured.gpu) if measured else None
        return cls(
            name=case.name,
            hash=case.hash,
            model=case.model,
            sizes=parallel_label(result.job.parallel) if result.job else "",
            setup=setup,
            versions=versions,
            figures=figures,
            status=result.status,
            failures=comparison.failures if comparison else [],
            error=result.error,
            reason=result.reason,
            source=case.recorded.source if case.recorded else None,
            tolerances=case.tolerances,
            recompute=result.labels.get("recompute"),
            shape=result.labels.get("shape"),
            lacking_bytes=result.lacking_bytes,
            guessed=tuple(result.guessed),
        )

    def to_dict(self) -> dict[str, Any]:
        return known(
            {
                "name": self.name,
                "hash": self.hash,
                "model": self.model,
                "parallel": self.sizes,
                "recompute": self.recompute,
                "shape": self.shape,
                "lacking_bytes": self.lacking_bytes,
                "guessed": list(self.guessed) or None,
                **(self.setup._asdict() if self.setup else {}),
                "versions": dict(self.versions),
                "status": self.status,
                "error": self.error,
                "reason": self.reason,
                "source": self.source,
                "tolerances": dict(self.tolerances) or None,
                "failures": [known(asdict(check)) for check in self.failures],
                **self.figures.to_dict(),
            }
        )

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], place: tuple[Path, int] | None = None) -> Self:
        status_in_format_1 = "error" if stored.get("error") else "fail" if stored["failures"] else "pass"
        return cls(
            name=str(stored["name"]),
            hash=str(stored["hash"]),
            model=str(stored["model"]),
            sizes=str(stored["parallel"]),
            setup=Setup(*(str(stored[name]) for name in Setup._fields)) if "evidence" in stored else None,
            versions={name: str(version) for name, version in stored["versions"].items()},
            figures=Figures(stored["figures"], stored["estimated"], stored["measured"]),
            failures=[Check(**{"estimated": None, "measured": None} | check) for check in stored["failures"]],
            status=Status(stored.get("status", status_in_format_1)),
            error=stored.get("error"),
            reason=stored.get("reason"),
            source=stored.get("source"),
            tolerances={name: float(limit) for name, limit in stored.get("tolerances", {}).items()},
            recompute=stored.get("recompute"),
            shape=stored.get("shape"),
            lacking_bytes=stored.get("lacking_bytes"),
            guessed=tuple(map(str, stored.get("guessed", ()))),
            place=place,
        )


@dataclass(frozen=True)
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

    @cached_property
    def versions(self) -> dict[str, str]:
        return version_labels(case.versions for case in self.cases)

    @property
    def has_figures(self) -> bool:
        return any(case.figures for case in self.cases)

    @property
    def imported(self) -> bool:
        """Whether it is a user's own record, and not a validation against the recorded runs that ship with memtwin."""
        return self.evidence == "recorded" and not any(case.source for case in self.cases)

    @cached_property
    def series(self) -> tuple[str, ...]:
        """Runs of one series follow each other: those of a probe, on one GPU if it uses any, or one job's imports."""
        if self.imported:
            return (self.evidence, *self.gpus, *sorted(case.name for case in self.cases))
        used = {case.setup.gpu for case in self.cases if case.setup and case.setup.evidence == "cuda"}
        return (self.evidence, *sorted(used))


def known(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}
