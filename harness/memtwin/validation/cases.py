"""Finds the cases that `validate` runs. case_file.py reads their files."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from glob import glob
from pathlib import Path
from typing import Self

from memtwin import systems
from memtwin.case_file import WrittenCase, builtin_folder, written_cases, yaml_files
from memtwin.errors import InputError, RefusedError
from memtwin.megatron.job import Job
from memtwin.megatron.job.script import ScriptJob
from memtwin.megatron.script import load_script
from memtwin.recorded.builtin import RecordedRun, recorded_runs

_TOLERANCE_KEYS = ("peak", "first_step_peak", "resident", "activations", "forward_peak")


@dataclass(frozen=True, slots=True)
class Case(WrittenCase):
    """A named job. One that could not be read says so when it is asked for its job, so that it fails alone."""

    recorded: RecordedRun | None = None
    """For one of the runs that ship with memtwin: what was measured, and by whom."""
    refusal: str | None = None
    """Why this combination of a GRID cannot run."""

    @classmethod
    def of(cls, name: str, job: Job) -> Self:
        """The case that gives this job."""
        sections = {"MODEL_ARGS": dict(job.flags), "ENV_VARS": dict(job.env)}
        return cls(name, {**sections, "WORLD_SIZE": str(job.world_size), "GPU": job.gpu})

    def __str__(self) -> str:
        return self.name

    @property
    def model(self) -> str:
        return self.family or self.name

    @property
    def hash(self) -> str:
        return digest(self.definition)

    @property
    def tolerances(self) -> dict[str, float]:
        """Those that the case sets for itself, as fractions."""
        given = {} if self.problem else self.config.get("TOLERANCES") or {}
        return {name: text if isinstance(text, float) else _fraction(name, text) for name, text in given.items()}

    def tolerance_for(self, quantity: str) -> float | None:
        """Its own for a figure of the profile, if it sets one."""
        return self.tolerances.get(quantity.replace("activation_", "activations_").removesuffix("_bytes"))

    def job(self, *, gpu: str | None = None, versions: Mapping[str, str] | None = None) -> systems.AnyJob:
        """`versions` are those of the stack that measured it."""
        return systems.load_case(self, gpu=gpu, versions=versions)

    def script_job(self, gpu: str | None = None) -> ScriptJob:
        if self.problem:
            raise InputError(self.problem)
        script, *words = self.script
        return load_script(Path(script), self.description()._replace(unknown={}), arguments=words, gpu=gpu or self.gpu)


def _fraction(name: str, text: object) -> float:
    if name not in _TOLERANCE_KEYS:
        raise InputError(f"TOLERANCES has the unknown key {name}. The keys are {', '.join(_TOLERANCE_KEYS)}.")
    number = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)\s*(%?)", str(text).strip())
    if not number or (not number[2] and float(number[1]) >= 1):
        raise InputError(f"The tolerance of {name} is {text!r:.40}. Write it as in `2%`, or as the fraction `0.02`.")
    return float(number[1]) / (100 if number[2] else 1)


def digest(content: object) -> str:
    """A short hash of JSON data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def find_cases(patterns: Sequence[str] = ()) -> list[Case]:
    """The cases that names, globs, files and folders select, each once; without any, the built-in ones."""
    builtin = _read_all([builtin_folder()])
    selected = [case for pattern in patterns for case in _select(pattern, builtin)] if patterns else builtin
    cases = list({(case.name, case.path and case.path.resolve()): case for case in selected}.values())
    # Results are keyed by name, so namesakes from different files are told apart by their paths.
    counts = Counter(case.name for case in cases)
    return [replace(case, name=f"{case.name} ({case.path})") if counts[case.name] > 1 else case for case in cases]


def recorded_cases(patterns: Sequence[str] = ()) -> list[Case]:
    """The recorded runs that ship with memtwin, or those that names, globs and models' names select."""
    cases = [Case(run.name, run.config, family=run.model, recorded=run) for run in recorded_runs()]
    for pattern in patterns:
        if not any(selects(pattern, case.name, case.model) for case in cases):
            raise InputError(
                f"{pattern!r} is no recorded run. `memtwin validate --probe recorded --list` names them, "
                "and `memtwin import` reads a run of your own."
            )
    return [case for case in cases if any(selects(pattern, case.name, case.model) for pattern in patterns or ["*"])]


def selects(pattern: str, name: str, model: str) -> bool:
    return fnmatchcase(name, pattern) or pattern in (name, model)


def _select(pattern: str, builtin: Sequence[Case]) -> list[Case]:
    path = Path(pattern)
    if path.exists():
        cases = _read_all([path])
        if not cases:
            raise InputError(f"The folder {pattern} holds no .yaml or .yml file.")
        return cases
    place, _, name = pattern.rpartition(":")
    if place and Path(place).exists():
        within = _read_all([Path(place)])
        names = (name, f"{Path(place).stem}-{name}")
        cases = [case for case in within if any(fnmatchcase(case.name, each) for each in names)]
        if not cases:
            raise InputError(f"{place} has no case {name!r}. `memtwin validate {place} --list` names its cases.")
        return cases
    cases = [case for case in builtin if fnmatchcase(case.name, pattern) or (case.path and case.path.stem == pattern)]
    cases = cases or _read_all(map(Path, sorted(glob(pattern))))  # noqa: PTH207
    if not cases:
        nearest = get_close_matches(pattern, [case.name for case in builtin], n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"{pattern!r} is no case, file or folder.{hint} `memtwin validate --list` names the cases.")
    return cases


def _read_all(paths: Iterable[Path]) -> list[Case]:
    files = (file for path in paths for file in (yaml_files(path) if path.is_dir() else [path]))
    return [case for file in files for case in read_cases(file)]


def read_cases(path: Path) -> list[Case]:
    """A grid that has no sound combination is at fault itself, so its cases are errors and not merely refused."""
    cases = [_checked(written) for written in written_cases(path)]
    sound = {case.grid for case in cases if not case.refusal}
    return [case if case.grid in sound else replace(case, refusal=None) for case in cases]


def _checked(written: WrittenCase) -> Case:
    case = Case(**{each.name: getattr(written, each.name) for each in fields(written)})
    try:
        systems.system_named(case.system)
        case = replace(case, config={**case.config, "TOLERANCES": case.tolerances})
    except InputError as error:
        config = {key: value for key, value in case.config.items() if key != "SYSTEM"}
        return replace(case, config=config, problem=f"{case.path}: {error}")
    try:
        if case.grid and not case.problem and not case.script:
            case.job()
    except RefusedError as error:
        return replace(case, refusal=str(error))
    except InputError as error:
        return replace(case, problem=str(error))
    return case
