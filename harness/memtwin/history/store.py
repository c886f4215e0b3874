"""The history: one file for each validation, written once and never changed. docs/reference.md has the format.

A file is a ZIP archive, so that its small parts can be read without the module trees, and damage shows.
"""

import json
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, Self
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from memtwin.errors import InputError
from memtwin.git import commit_of
from memtwin.history.records import CaseRecord, RunRecord, known
from memtwin.history.storage import MALFORMED, MAX_JSON_BYTES, check_schema, replacing
from memtwin.profile import Profile
from memtwin.validation.cases import Case
from memtwin.validation.run import CaseResult, Run
from memtwin.validation.status import Status
from memtwin.version import __version__

SCHEMA = 2
SHARD_WINDOW = timedelta(hours=12)
"""Unnamed shards that start further apart than this are of different runs."""
_STAMP = "%Y%m%dT%H%M%SZ"


@dataclass(frozen=True, slots=True)
class Shard:
    index: int
    count: int
    suite: str
    """A hash of all the cases that the shards divide."""


class DamagedFileError(InputError):
    """A history file cannot be read."""


def current_commit() -> str | None:
    return commit_of(Path())


def add_run(
    reports: Path,
    run: Run,
    *,
    shard: Shard | None = None,
    name: str | None = None,
    source: RunRecord | None = None,
    imported: datetime | None = None,
) -> Path:
    """Store a run under `reports`, in a new file. Files that have one `name` are read as one run.

    `source` is the run whose measurements it compares again. The runs that were `imported` at one time are judged
    together, and one that started at another time has a date of its own, which gives it its place.
    """
    started = run.started.astimezone(UTC)
    order = started if imported not in (None, started) else _after_all(reports, started)
    records = [CaseRecord.of(result) for result in run.results]
    header = {
        "schema": SCHEMA,
        "started": started.isoformat(),
        "evidence": run.evidence,
        "memtwin": __version__,
        "commit": current_commit(),
        "name": name,
        "shard": shard and asdict(shard),
        "measured_at": source and (source.measured_at or source.started).isoformat(),
        "absent_shards": source.absent_shards if source and source.absent_shards else None,
        "imported": imported and imported.isoformat(),
        "order": order.isoformat(),
        "series": RunRecord(started, run.evidence, None, records).series,
    }
    path = reports / "history" / f"{order:{_STAMP}}-{run.evidence}-{uuid.uuid4().hex[:12]}.zip"
    members = {"run.json": known(header), "cases.json": [record.to_dict() for record in records]}
    with replacing(path) as file, ZipFile(file, "w", ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, json.dumps(content, separators=(",", ":")))
        for number, result in enumerate(run.results):
            archive.writestr(f"profiles/{number}.json", json.dumps(_details(result), separators=(",", ":")))
    return path


def _after_all(reports: Path, started: datetime) -> datetime:
    """A time later than those in the names of all stored files, so that the order holds when a clock steps back."""
    for path in sorted((reports / "history").glob("[0-9]*Z-*.zip"), reverse=True):
        with suppress(ValueError, OverflowError):
            return max(started, datetime.strptime(path.name[:16], _STAMP).replace(tzinfo=UTC) + timedelta(seconds=1))
    return started


def _details(result: CaseResult) -> dict[str, Any]:
    measured, estimate = (profile and profile.to_dict() for profile in (result.measured, result.estimate))
    return known({"job": result.case.definition, "measured": measured, "estimate": estimate})


@dataclass(frozen=True, slots=True)
class _Part:
    """A history file's header."""

    path: Path
    started: datetime
    evidence: str
    commit: str | None
    name: str | None
    shard: Shard | None
    measured_at: datetime | None
    absent_shards: Sequence[str]
    imported: str
    order: datetime
    series: tuple[str, ...]
    """Format 1 does not say."""

    @classmethod
    def read(cls, path: Path) -> Self:
        with _opened(path) as member:
            header = member("run.json")
            check_schema(header, SCHEMA, path)
            shard = header.get("shard")
            return cls(
                path,
                datetime.fromisoformat(header["started"]).astimezone(UTC),
                str(header["evidence"]),
                header.get("commit"),
                header.get("name"),
                Shard(int(shard["index"]), int(shard["count"]), str(shard["suite"])) if shard else None,
                datetime.fromisoformat(header["measured_at"]) if "measured_at" in header else None,
                [str(each) for each in header.get("absent_shards", ())],
                str(header.get("imported", "")),
                datetime.fromisoformat(header.get("order", header["started"])).astimezone(UTC),
                tuple(map(str, header.get("series", ()))),
            )

    def joins(self, parts: Sequence[Self]) -> bool:
        first = parts[0]
        if self.name or first.name or not self.shard or not first.shard:
            return self.name is not None and (self.name, self.evidence) == (first.name, first.evidence)
        return (
            (self.shard.suite, self.shard.count) == (first.shard.suite, first.shard.count)
            and (self.evidence, self.commit) == (first.evidence, first.commit)
            and abs(self.started - first.started) < SHARD_WINDOW
            and all(part.shard != self.shard for part in parts)
        )


class History:
    """The runs under a reports folder. Each is read when asked for, so that a long history takes little memory."""

    def __init__(self, reports: Path, files: Sequence[Path] | None = None) -> None:
        self.reports = reports
        self._damaged: dict[Path, str] = {}
        # Opening a file reads the names of all its cases, so those of a run and its baseline stay open for `details`.
        self._kept_open = lru_cache(maxsize=4)(lambda path: nullcontext(ZipFile(path)))
        parts = []
        for path in sorted((reports / "history").glob("[!.]*.zip")) if files is None else files:
            with self._skipping(path):
                parts.append(_Part.read(path))
        self._runs: list[list[_Part]] = []
        for part in sorted(parts, key=lambda part: (part.order, part.started, part.imported)):
            if run := next((run for run in reversed(self._runs) if part.joins(run)), None):
                run.append(part)
            else:
                self._runs.append([part])

    @property
    def damaged(self) -> list[str]:
        """A sentence on each file that could not be read so far."""
        return list(self._damaged.values())

    def __iter__(self) -> Iterator[RunRecord]:
        return filter(None, map(self._merged, self._runs))

    def __reversed__(self) -> Iterator[RunRecord]:
        return filter(None, map(self._merged, reversed(self._runs)))

    def newest(self, evidence: str | None = None) -> RunRecord:
        return self.current(evidence)[0]

    def current(self, evidence: str | None = None) -> list[RunRecord]:
        """The newest run of a probe, or else those of the newest import; and the newest against the recorded runs that
        ship with memtwin. `evidence` leaves out those of any other kind.
        """

        def newest_first(*, recorded: bool) -> Iterator[RunRecord]:
            runs = (parts for parts in reversed(self._runs) if evidence in (None, parts[0].evidence))
            return filter(
                None, (self._merged(parts) for parts in runs if (parts[0].evidence == "recorded") == recorded)
            )

        imported = (run for run in newest_first(recorded=True) if run.imported)
        shipped = (run for run in newest_first(recorded=True) if not run.imported)
        own = next(newest_first(recorded=False), None) or next(imported, None)
        if found := [*(self._with_its_import(own) if own else ()), *islice(shipped, 1)]:
            return found
        kind = f"{evidence} run" if evidence else "run"
        missing = f"{self.reports / 'history'} holds no readable {kind}. `memtwin validate --out DIR` makes one in DIR."
        raise InputError(" ".join([*self.damaged, missing]))

    @cached_property
    def latest(self) -> list[RunRecord]:
        """The newest run of each series, newest first, unless later runs have taken its place."""
        runs: dict[tuple[str, ...], RunRecord] = {}
        headers, covered = set(), set[tuple[str, ...]]()
        for parts in reversed(self._runs):
            # Most runs are known by their headers to be of a series that was met, and so need not be read.
            header = parts[0].evidence, frozenset(part.series for part in parts)
            if header not in headers and (run := self._merged(parts)):
                if () not in header[1] or run.evidence in ("trace", "cpu"):
                    headers.add(header)
                own = {(*run.gpus, case.name) for case in run.cases} if run.imported else {run.series}
                # A run that measured nothing names no GPU, so any later run of its probe continues it.
                if not own <= covered:
                    runs.setdefault(run.series, run)
                covered |= own if run.imported else {*own, (run.evidence,)}
        return list(runs.values())

    def stored_at(self, run: RunRecord) -> datetime:
        """An import may be of a run long past."""
        first = self._first_part(run)
        return datetime.fromisoformat(first.imported) if first.imported else first.order

    def before(self, run: RunRecord) -> Iterator[RunRecord]:
        """The earlier runs, newest first."""
        first = self._first_part(run)
        place = next(number for number, parts in enumerate(self._runs) if first in parts)
        return filter(None, map(self._merged, reversed(self._runs[:place])))

    def imports(self) -> Iterator[RunRecord]:
        """A user's own records, newest first."""
        runs = (parts for parts in reversed(self._runs) if parts[0].evidence == "recorded")
        return (run for run in map(self._merged, runs) if run and run.imported)

    def lost_since(self, run: RunRecord, *, any_probe: bool = False) -> list[str]:
        """The damaged files whose names say that they hold later measurements of the same evidence, or of any probe."""
        kinds = ("cuda", "trace", "cpu") if any_probe and run.evidence != "recorded" else (run.evidence,)
        names = (path.name for path in self._damaged for kind in kinds if path.match(f"[0-9]*T*Z-{kind}-*.zip"))
        return [name for name in names if name[:16] > f"{run.measured_at or self._first_part(run).order:{_STAMP}}"]

    def require_intact(self, run: RunRecord, *, any_probe: bool) -> None:
        """An older run must not stand in for one that cannot be read."""
        if lost := self.lost_since(run, any_probe=any_probe):
            raise InputError(f"{lost[0]} holds a later run, and is damaged. Validate again, or move the file away.")

    def _first_part(self, run: RunRecord) -> _Part:
        return next(part for parts in self._runs for part in parts if part.path.name in run.files)

    def _with_its_import(self, run: RunRecord) -> list[RunRecord]:
        """One import makes a run for each date, GPU and version that it finds."""
        first = self._first_part(run)
        others = (parts for parts in self._runs if first.imported == parts[0].imported != "" and first not in parts)
        return [run, *filter(None, map(self._merged, others))]

    def located(self, run: RunRecord) -> RunRecord:
        """An accepted baseline, its cases pointing to their profiles where the history still has those."""
        stored = self._merged([part for parts in self._runs for part in parts if part.path.name in run.files])
        places = {case.name: case.place for case in stored.cases} if stored else {}
        return replace(run, cases=[replace(case, place=places.get(case.name)) for case in run.cases])

    def details(self, record: CaseRecord) -> CaseResult | None:
        """A case's job and both its profiles in full, or None where they are damaged."""
        if record.place:
            path, number = record.place
            with self._skipping(path), _opened(path, self._kept_open) as member:
                stored = member(f"profiles/{number}.json")
                measured, estimate = (
                    Profile.from_dict(stored[side]) if side in stored else None for side in ("measured", "estimate")
                )
                refusal = record.reason if record.status == Status.REFUSED else None
                config = {**stored["job"], "TOLERANCES": record.tolerances}
                case = Case(record.name, config, family=record.model, refusal=refusal)
                result = CaseResult(case, measured=measured, estimate=estimate, error=record.error)
                result.skipped = record.reason if record.status == Status.SKIPPED else None
                result.not_run = record.reason if record.status == Status.NOT_RUN else None
                return result
        return None

    def _merged(self, parts: Sequence[_Part]) -> RunRecord | None:
        cases: dict[str, CaseRecord] = {}
        read = []
        for part in parts:
            with self._skipping(part.path), _opened(part.path) as member:
                stored = member("cases.json")
                records = [CaseRecord.from_dict(case, (part.path, number)) for number, case in enumerate(stored)]
                # A case that a later part did not get to keeps its earlier result.
                cases |= {
                    each.name: each for each in records if each.status != Status.NOT_RUN or each.name not in cases
                }
                read.append(part)
        if not read:
            return None
        shards = {(part.shard.index, part.shard.count) for part in read if part.shard}
        expected = {(index, count) for _, count in shards for index in range(1, count + 1)}
        absent = [f"{index}/{count}" for index, count in sorted(expected - shards)]
        absent += read[0].absent_shards
        first, files = read[0], [part.path.name for part in read]
        return RunRecord(
            first.started, first.evidence, first.commit, list(cases.values()), files, absent, first.measured_at
        )

    @contextmanager
    def _skipping(self, path: Path) -> Iterator[None]:
        try:
            yield
        except DamagedFileError as error:
            self._damaged.setdefault(path, str(error))


@contextmanager
def _opened(
    path: Path, opener: Callable[[Path], AbstractContextManager[ZipFile]] = ZipFile
) -> Iterator[Callable[[str], Any]]:
    """Gives a function that reads one member's JSON."""

    def member(name: str) -> Any:
        if archive.getinfo(name).file_size > MAX_JSON_BYTES:
            raise ValueError(f"{name} is larger than {MAX_JSON_BYTES // 2**20} MiB")
        return json.loads(archive.read(name))

    try:
        with opener(path) as archive:
            yield member
    except (BadZipFile, EOFError, OSError, RuntimeError, zlib.error, *MALFORMED) as error:
        raise DamagedFileError(f"{path} is damaged and was skipped ({type(error).__name__}: {error}).") from error
