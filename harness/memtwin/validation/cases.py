"""Finds and reads the cases that `validate` runs. docs/reference.md describes the format."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from glob import glob
from itertools import islice
from pathlib import Path
from typing import Any, Self

from memtwin import systems
from memtwin.errors import InputError
from memtwin.inputs.files import read_text
from memtwin.inputs.limits import MAX_VALUES
from memtwin.inputs.yaml_document import YamlDocument
from memtwin.megatron.job import Job
from memtwin.megatron.readers.model_config import read_model_config
from memtwin.recorded.builtin import RecordedRun, recorded_runs

SCHEMA = 1
_SECTIONS = ("MODEL_ARGS", "ENV_VARS")
_CONFIGS = ("HF_CONFIG", "DS_CONFIG")
_VARIANT_KEYS = ("SYSTEM", "WORLD_SIZE", "GPU", *_SECTIONS, *_CONFIGS)
_FILE_KEYS = ("SCHEMA", "VARIANTS", *_VARIANT_KEYS)


@dataclass(frozen=True, slots=True)
class Case:
    """A named job. One that could not be read says so when it is asked for its job, so that it fails alone."""

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    """A model_config.yaml's contents, with WORLD_SIZE and GPU."""
    path: Path | None = None
    problem: str | None = None
    warnings: Sequence[str] = ()
    family: str | None = None
    """The name that it shares with the other variants of its file."""
    recorded: RecordedRun | None = None
    """For one of the runs that ship with memtwin: what was measured, and by whom."""

    @classmethod
    def of(cls, name: str, job: Job) -> Self:
        """The case that gives this job."""
        sections = {"MODEL_ARGS": dict(job.flags), "ENV_VARS": dict(job.env)}
        return cls(name, {**sections, "WORLD_SIZE": str(job.world_size), "GPU": job.gpu})

    @property
    def model(self) -> str:
        return self.family or self.name

    @property
    def definition(self) -> dict[str, Any]:
        """All of `config` that bears on the job. The history stores it, and makes the case from it again."""
        return {key: self.config[key] for key in _VARIANT_KEYS if self.config.get(key)}

    @property
    def hash(self) -> str:
        return digest(self.definition)

    @property
    def system(self) -> str:
        return str(self.config.get("SYSTEM") or systems.DEFAULT).strip().lower()

    def job(self, *, gpu: str | None = None, versions: Mapping[str, str] | None = None) -> systems.AnyJob:
        """`versions` are those of the stack that measured it."""
        if self.problem:
            raise InputError(self.problem)
        world_size = str(self.config.get("WORLD_SIZE", ""))
        if world_size and not re.fullmatch(r"[0-9]{1,9}", world_size):
            raise InputError(f"WORLD_SIZE is {world_size!r}. Give the number of GPUs, such as `WORLD_SIZE: 8`.")
        job: systems.AnyJob = systems.system_named(self.system).load_case(
            self.config,
            world_size=int(world_size) if world_size else None,
            gpu=gpu or str(self.config.get("GPU") or "h100"),
            versions=versions or {},
        )
        return replace(job, warnings=(*self.warnings, *job.warnings))


def digest(content: object) -> str:
    """A short hash of JSON data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def builtin_folder() -> Path:
    """cases/, which a wheel holds inside the package and a checkout beside harness/."""
    package = Path(__file__).parents[1]
    packaged = package / "builtin_cases"
    return packaged if packaged.is_dir() else package.parents[1] / "cases"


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
    cases = [case for case in builtin if fnmatchcase(case.name, pattern) or (case.path and case.path.stem == pattern)]
    cases = cases or _read_all(map(Path, sorted(glob(pattern))))  # noqa: PTH207
    if not cases:
        nearest = get_close_matches(pattern, [case.name for case in builtin], n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"{pattern!r} is no case, file or folder.{hint} `memtwin validate --list` names the cases.")
    return cases


def _read_all(paths: Iterable[Path]) -> list[Case]:
    files = (file for path in paths for file in (_yaml_files(path) if path.is_dir() else [path]))
    return [case for file in files for case in read_cases(file)]


def _yaml_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir())
    return sorted(path for path in found if not path.name.startswith("."))


def read_cases(path: Path) -> list[Case]:
    """One case, or one for each of the file's VARIANTS."""
    name = path.resolve().parent.name if path.stem == "model_config" else path.stem
    try:
        base = _read_file(name, path)
    except InputError as error:
        return [Case(name, path=path, problem=str(error))]
    variants = base.config.get("VARIANTS")
    return [_variant(base, variant, changes or {}) for variant, changes in variants.items()] if variants else [base]


def _read_file(name: str, path: Path) -> Case:
    warnings: list[str] = []
    shared = read_model_config(path, warnings)
    document = YamlDocument(read_text(path), str(path), follow_tags=True)
    for place, key, _ in document.repeats:
        # A flag may be repeated, as on a command line.
        if not key.startswith("-"):
            raise InputError(f"{place}: {key} is given twice.")
    config = document.content
    if config.get("SCHEMA", str(SCHEMA)) != str(SCHEMA):
        raise InputError(f"{path} has SCHEMA {config['SCHEMA']}, and this memtwin reads {SCHEMA}. Upgrade memtwin.")
    config |= {"MODEL_ARGS": dict(shared.flags), "ENV_VARS": shared.env}
    _check_keys(config, str(path), _FILE_KEYS, allow_others=True)
    if "VARIANTS" in config and not (config["VARIANTS"] and isinstance(config["VARIANTS"], Mapping)):
        raise InputError(f"{path}: VARIANTS must map each variant's name to what it changes.")
    return Case(name, config, path, warnings=warnings)


def _variant(base: Case, variant: str, changes: Any) -> Case:
    case = replace(base, name=f"{base.name}-{variant}", family=base.name)
    try:
        _check_keys(changes, f"{base.path}, variant {variant}", _VARIANT_KEYS, allow_others=False)
    except InputError as error:
        return replace(case, problem=str(error))
    merged = [*_SECTIONS, *(section for section in _CONFIGS if base.config.get(section))]
    sections = {section: {**base.config[section], **(changes.get(section) or {})} for section in merged}
    return replace(case, config={**base.config, **changes, **sections})


def _values(content: Any) -> Iterator[Any]:
    """Everything in `content`, as often as YAML's aliases repeat it, which may be without end."""
    waiting = [iter([content])]
    while waiting:
        for value in waiting.pop():
            yield value
            if isinstance(value, Mapping | list):
                waiting.append(iter(value.values() if isinstance(value, Mapping) else value))


def _check_keys(config: Any, where: str, keys: Sequence[str], *, allow_others: bool) -> None:
    """Megatron-LM's own files have further keys, such as TEST_TYPE; but a misspelt one must not pass for such."""
    if not isinstance(config, Mapping):
        raise InputError(f"{where} must be a mapping with keys such as WORLD_SIZE and MODEL_ARGS.")
    for key in (str(key) for key in config if key not in keys):
        if key.startswith("--"):
            raise InputError(f"{where}: {key} belongs under MODEL_ARGS.")
        if nearest := get_close_matches(key.upper(), keys, n=1, cutoff=0.8):
            raise InputError(f"{where}: unknown key {key}. Did you mean {nearest[0]}?")
        if not allow_others:
            raise InputError(f"{where}: unknown key {key}. The keys are {', '.join(keys)}.")
    if "SYSTEM" in config and Case("", config).system not in systems.SYSTEMS:
        raise InputError(f"{where}: SYSTEM must be one of {', '.join(systems.SYSTEMS)}.")
    if len(list(islice(_values([config.get(section) for section in _CONFIGS]), MAX_VALUES))) == MAX_VALUES:
        raise InputError(f"{where}: {' and '.join(_CONFIGS)} have values beyond the limit of {MAX_VALUES:,}.")
    for section in (*_SECTIONS, *_CONFIGS):
        if not isinstance(config.get(section) or {}, Mapping):
            raise InputError(f"{where}: {section} must be a mapping, with one `name: value` on each line.")
