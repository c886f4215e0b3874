"""`memtwin.load_cases` and `memtwin.validate`, which take what a user has at hand."""

from collections.abc import Iterable, Iterator
from os import PathLike, fspath

from memtwin.errors import InputError
from memtwin.validation import run
from memtwin.validation.cases import Case, find_cases, recorded_cases

type Selection = Case | str | PathLike[str] | Iterable[Selection]


def load_cases(*patterns: Selection) -> list[Case]:
    """The cases that `memtwin validate` would run for these names, globs, files and folders, or the built-in ones."""
    return _cases(patterns, "auto") if patterns else find_cases()


def validate(cases: Selection | None = None, probe: str = "auto", *, time_limit: float = 600) -> run.Run:
    """Measure, estimate and compare each case, as `memtwin validate` does. Nothing is stored or printed."""
    chosen = _cases("*" if cases is None else cases, probe)
    if len({case.name for case in chosen}) != len(chosen) or not chosen:
        raise InputError("validate needs at least one case, and a different name for each.")
    return run.validate_recorded(chosen) if probe == "recorded" else run.validate(chosen, probe, time_limit=time_limit)


def _cases(selection: Selection, probe: str) -> list[Case]:
    items = list(_flat(selection))
    patterns = [item for item in items if isinstance(item, str)]
    found = (recorded_cases if probe == "recorded" else find_cases)(patterns) if patterns else []
    return [*(item for item in items if isinstance(item, Case)), *found]


def _flat(selection: Selection) -> Iterator[Case | str]:
    if isinstance(selection, Case):
        yield selection
    elif isinstance(selection, str | PathLike):
        yield fspath(selection)
    else:
        yield from (item for each in selection for item in _flat(each))
