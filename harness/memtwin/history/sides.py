"""Opens what `memtwin diff` is given: a job, a profile, or the cases of a stored run."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from memtwin import systems
from memtwin.errors import InputError
from memtwin.history.storage import MALFORMED, MAX_JSON_BYTES
from memtwin.history.store import History
from memtwin.inputs.files import JsonError, open_text, read_json
from memtwin.megatron.job import Job
from memtwin.profile import Profile
from memtwin.validation.cases import Case, recorded_cases, selects
from memtwin.validation.difference import Side
from memtwin.validation.run import compare_stored


def job_side(source: str, **options: Any) -> Side:
    job = systems.load_job(source, **options)
    return Side(source, systems.estimate(job), _definition(job))


def _definition(job: systems.AnyJob) -> Mapping[str, Any]:
    if isinstance(job, Job):
        return Case.of("", job).definition
    derived = ("model", "warnings", "unmodelled", "versions")
    return {name: value for name, value in asdict(job).items() if name not in derived}


def stored_sides(source: str, *, estimated: bool = False) -> list[Side] | None:
    """The measurements in a profile, a results.json, a history file or a reports folder's newest run; else None.

    `SOURCE:CASE` picks cases of a run. If they are `estimated`, the twin's figures for a run's jobs take their place.
    """
    place, pattern = source, "*"
    if not os.path.exists(source) and ":" in source:  # noqa: PTH110
        place, _, pattern = source.rpartition(":")
    if not os.path.exists(place):  # noqa: PTH110
        return None
    path = Path(place)
    path = path / "results.json" if (path / "results.json").is_file() else path
    if path.suffix == ".zip" or (path / "history").is_dir():
        sides = _in_history(History(path) if path.is_dir() else History(path.parent, [path]), pattern, estimated)
    elif (found := _in_json(path, pattern, estimated)) is None:
        return None
    else:
        sides = found
    if not sides:
        raise InputError(f"{place} has no measured case" + ("." if pattern == "*" else f" {pattern!r}."))
    return sides


def _in_history(history: History, pattern: str, estimated: bool) -> list[Side]:
    newest = history.newest()
    runs = (run for run in (newest, *history.latest) for case in run.cases if selects(pattern, case.name, case.model))
    run = next(runs, newest)
    history.require_intact(run, any_probe=run is newest)
    results = [history.details(case) for case in run.cases if selects(pattern, case.name, case.model)]
    if not all(results):
        raise InputError(history.damaged[-1])
    return [_side(result.case, result.measured, estimated) for result in results if result and result.measured]


def _in_json(path: Path, pattern: str, estimated: bool) -> list[Side] | None:
    if not path.is_file():
        return None
    try:
        stored = read_json(path, MAX_JSON_BYTES) if _starts_with_brace(path) else {}
    except JsonError:
        return None  # The readers of jobs say what is wrong with it.
    if "evidence" not in stored:
        return None
    try:
        if "cases" not in stored:
            side = Side(str(path), Profile.from_dict(stored))
            return [side] if side.peak_bytes >= 0 else []
        cases: Iterable[Any] = (case for case in stored["cases"] if selects(pattern, case["name"], ""))
        measured = ((Case(case["name"], case["job"]), case["measured"]) for case in cases if "measured" in case)
        return [_side(case, Profile.from_dict(profile), estimated) for case, profile in measured]
    except MALFORMED as error:
        raise InputError(f"{path} is no profile or results.json ({type(error).__name__}: {error}).") from error


def _starts_with_brace(path: Path) -> bool:
    with open_text(path) as file:
        return file.read(1024).lstrip().startswith("{")


def _side(case: Case, measured: Profile, estimated: bool) -> Side:
    """Its flags are spelt as a job's are, unless today's memtwin refuses it."""
    if estimated:
        # A run that ships with memtwin says what its figure includes.
        result = compare_stored(next((each for each in recorded_cases() if each.hash == case.hash), case), measured)
        if not (result.estimate and result.job):
            raise InputError(f"{case.name} cannot be estimated. {result.error}")
        return Side(case.name, result.estimate, _definition(result.job))
    with suppress(InputError):
        return Side(case.name, measured, _definition(case.job(versions=measured.versions)))
    return Side(case.name, measured, case.definition)
