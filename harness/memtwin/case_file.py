"""The format of case files, which docs/reference.md describes.

A case comes out whole, with its BASE written into it, so that the history can make the job again without the files.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice, product
from math import prod
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.inputs.argv import respell
from memtwin.inputs.files import read_text
from memtwin.inputs.limits import MAX_FILE_BYTES, MAX_VALUES
from memtwin.megatron.job.argv import mentioned
from memtwin.megatron.load import merge_flags, read_job
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.model_config import read_model_config
from memtwin.megatron.readers.source import is_built_in

SCHEMA = 2
MAX_CASES = 5_000
_SECTIONS = ("MODEL_ARGS", "ENV_VARS")
_CONFIGS = ("HF_CONFIG", "DS_CONFIG")
JOB_KEYS = ("SYSTEM", "SCRIPT", "WORLD_SIZE", "GPU", *_SECTIONS, *_CONFIGS)
"""All that bears on a case's job, once its BASE is written out."""
_CASE_KEYS = (*JOB_KEYS, "BASE", "GRID", "TOLERANCES")
_FILE_KEYS = ("SCHEMA", "VARIANTS", *_CASE_KEYS)
_KEYS_OF_SCHEMA_1 = ("SCHEMA", "VARIANTS", "SYSTEM", "WORLD_SIZE", "GPU", *_SECTIONS, *_CONFIGS)
_MAPPINGS = (*_SECTIONS, *_CONFIGS, "GRID", "TOLERANCES")
_MEGATRONS_OWN = re.compile(r"TEST_TYPE|TEST_EVALUATION|METRICS|MODE|LAUNCHER|(BEFORE|AFTER)_SCRIPT|MODEL_ARGS_\d+")
_SHORT_NAMES = {
    "--tensor-model-parallel-size": "tp",
    "--pipeline-model-parallel-size": "pp",
    "--context-parallel-size": "cp",
    "--expert-model-parallel-size": "ep",
    "--expert-tensor-parallel-size": "etp",
    "--micro-batch-size": "mbs",
    "--global-batch-size": "gbs",
    "--seq-length": "seq",
    "--world-size": "gpus",
    "--gpu": "",
    "--base": "",
}


@dataclass(frozen=True, slots=True)
class WrittenCase:
    """A named job as its file gives it."""

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    """A model_config.yaml's contents, with WORLD_SIZE and GPU."""
    path: Path | None = None
    problem: str | None = None
    """Why it could not be read. It fails alone, when it is asked for its job."""
    warnings: Sequence[str] = ()
    family: str | None = None
    """The name that it shares with the other cases of its file."""
    grid: str | None = None
    """For one combination of a GRID, the name that it shares with the others."""

    @property
    def definition(self) -> dict[str, Any]:
        """All of `config` that bears on the job. The history stores it, and makes the case from it again."""
        return {key: self.config[key] for key in JOB_KEYS if self.config.get(key)}

    @property
    def system(self) -> str:
        return str(self.config.get("SYSTEM") or "megatron").strip().lower()

    @property
    def gpu(self) -> str:
        return str(self.config.get("GPU") or "h100")

    @property
    def world_size(self) -> int | None:
        text = str(self.config.get("WORLD_SIZE") or "")
        if text and not re.fullmatch(r"[0-9]{1,9}", text):
            raise InputError(f"WORLD_SIZE is {text!r}. Give the number of GPUs, such as `WORLD_SIZE: 8`.")
        return int(text) if text else None

    @property
    def script(self) -> tuple[str, ...]:
        """Its training script, which the file names from its own folder, and the words that go with it."""
        name, *words = _script_words(self.config) or [""]
        return (str((self.path.parent if self.path else Path()) / name), *words) if name else ()

    def description(self) -> Description:
        """For a case of Megatron."""
        if self.system != "megatron":
            raise InputError(f"{self.name} is a case of another system than Megatron.")
        read = read_model_config({"MODEL_ARGS": {}, **self.definition}, list(self.warnings))
        unknown = {"SCRIPT": f"{self.name} names a script, which only `memtwin measure` runs."} if self.script else {}
        return read._replace(world_size=self.world_size, ignores_shell=True, unknown=unknown)


def _script_words(config: Mapping[str, Any]) -> list[str]:
    script = config.get("SCRIPT") or []
    return list(map(str, script)) if isinstance(script, list) else [str(script)]


def builtin_folder() -> Path:
    """cases/, which a wheel holds inside the package and a checkout beside harness/."""
    package = Path(__file__).parent
    packaged = package / "builtin_cases"
    return packaged if packaged.is_dir() else package.parents[1] / "cases"


def yaml_files(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.suffix.lower() in (".yaml", ".yml") and not path.is_dir())
    return sorted(path for path in found if not path.name.startswith("."))


def written_cases(path: Path) -> list[WrittenCase]:
    """One case, or one for each of the file's VARIANTS and each combination of its GRID."""
    reader = _Reader()
    return [reader.whole(case) for case in reader.cases(path)]


def single_case(source: object) -> WrittenCase | None:
    """The case that a job's source stands for: a case file, its contents, a case's name or `FILE:NAME`.

    None for any other form of job, a plain model_config.yaml included.
    """
    if isinstance(source, WrittenCase):
        return source
    reader = _Reader(strict=False)
    if isinstance(source, Mapping):
        case = reader.shared("The job", source, None, []) if _is_case(list(map(str, source))) else None
    else:
        case = reader.find(os.fspath(source), None) if isinstance(source, str | os.PathLike) else None
    if case is None:
        return None
    whole = reader.whole(case)
    if whole.problem:
        raise InputError(whole.problem)
    if several := " and ".join(key for key in ("VARIANTS", "GRID") if case.config.get(key)):
        hint = f" Name one of its cases, as in {case.path}:{reader.cases(case.path)[0].name}." if case.path else ""
        return replace(whole, warnings=(*whole.warnings, f"This leaves out the {several} of {case.name}.{hint}"))
    return whole


def _is_case(keys: Sequence[str]) -> bool:
    upper = {key.strip().upper() for key in keys}
    further = [key for key in upper if key not in _SECTIONS and not _MEGATRONS_OWN.fullmatch(key)]
    return bool(further) and (
        "MODEL_ARGS" in upper or not {"BASE", "HF_CONFIG", "GRID", "VARIANTS", "SCRIPT"}.isdisjoint(keys)
    )


def _is_case_file(path: Path) -> bool:
    if path.suffix.lower() not in (".yaml", ".yml", ".json") or not path.is_file():
        return False
    if path.stat().st_size > MAX_FILE_BYTES:
        return False
    text = read_text(path)
    return _is_case(re.findall(r'"(\w+)"\s*:' if text.startswith("{") else r"(?m)^(\w[\w-]*)[ \t]*:", text))


def _name_of(path: Path) -> str:
    return path.resolve().parent.name if path.stem == "model_config" else path.stem


class _Reader:
    """Reads each file once, however many cases start from it."""

    def __init__(self, *, strict: bool = True) -> None:
        """Unless it is `strict`, even a key that looks misspelt draws only a warning."""
        self._strict = strict
        self._cases: dict[Path, list[WrittenCase]] = {}
        self._bases: dict[tuple[str, Path], WrittenCase | Description] = {}

    def cases(self, path: Path) -> list[WrittenCase]:
        """They still name their BASE."""
        if path not in self._cases:
            try:
                self._cases[path] = list(islice(_expanded(self._file(path)), MAX_CASES + 1))
                if len(self._cases[path]) > MAX_CASES:
                    raise InputError(f"{path} has cases beyond the limit of {MAX_CASES:,}.")
            except InputError as error:
                self._cases[path] = [WrittenCase(_name_of(path), path=path, problem=str(error))]
        return self._cases[path]

    def find(self, text: str, folder: Path | None) -> WrittenCase | None:
        """Paths start from `folder`, whose cases go by their names as the built-in ones do."""
        here = folder or Path()
        # os.path answers False for a name that is too long or out of reach, where pathlib raises.
        if os.path.exists(path := here / text):  # noqa: PTH110
            path = path / "model_config.yaml" if path.is_dir() else path
            return self._file(path) if _is_case_file(path) else None
        place, _, name = text.rpartition(":")
        if place and os.path.exists(path := here / place):  # noqa: PTH110
            cases = [case for file in (yaml_files(path) if path.is_dir() else [path]) for case in self.cases(file)]
            for case in cases:
                if case.name in (name, f"{case.family}-{name}") or (case.problem and case.path == path):
                    return case
            raise InputError(f"{place} has no case {name!r}. `memtwin validate {place} --list` names its cases.")
        if is_built_in(text):
            return None
        files = [*(sorted(folder.glob("*.y*ml")) if folder else ()), *yaml_files(builtin_folder())]
        likely = (case for file in files if text.startswith(file.stem) for case in self.cases(file))
        return next((case for case in likely if case.name == text), None)

    def whole(self, case: WrittenCase) -> WrittenCase:
        try:
            return case if case.problem else self._written_out(case)
        except InputError as error:
            return replace(case, problem=str(error))

    def _written_out(self, case: WrittenCase) -> WrittenCase:
        config, warnings, path = dict(case.config), list(case.warnings), case.path
        seen = [path and path.resolve()]
        while config.get("BASE"):
            base = self._base(str(config.pop("BASE")).strip(), path)
            if isinstance(base, Description):
                return _on_top_of(base, replace(case, config=config, warnings=warnings))
            if base.problem:
                raise InputError(f"The BASE of {case.name} cannot be read. {base.problem}")
            if (path := base.path) and path.resolve() in seen:
                raise InputError(f"The BASE of {case.name} leads back to {path}. Start from a case of another file.")
            seen.append(path and path.resolve())
            inherited = {key: value for key, value in base.config.items() if key in _CASE_KEYS}
            if base.script:
                inherited["SCRIPT"] = [
                    os.path.relpath(base.script[0], case.path and case.path.parent),
                    *base.script[1:],
                ]
            config = _merged(inherited, config)
            warnings += base.warnings
        return replace(case, config=config, warnings=warnings)

    def _base(self, text: str, origin: Path | None) -> WrittenCase | Description:
        folder = origin.parent if origin else Path()
        if (text, folder) not in self._bases:
            try:
                source = folder / text if os.path.exists(folder / text) else text  # noqa: PTH110
                self._bases[text, folder] = self.find(text, folder) or read_job(source, ())[0]
            except InputError as error:
                raise InputError(f"The BASE of {origin or 'the job'} is no model, config or case. {error}") from None
        return self._bases[text, folder]

    def _file(self, path: Path) -> WrittenCase:
        from memtwin.inputs.yaml_document import YamlDocument

        document, warnings = YamlDocument(read_text(path), str(path), follow_tags=True), []
        for place, key, differs in document.repeats:
            # A flag may be repeated, as on a command line.
            if not key.startswith("-") and (self._strict or key.upper() in _FILE_KEYS):
                raise InputError(f"{place}: {key} is given twice.")
            if differs:
                warnings.append(f"{place}: {key} is given again with another value, which replaces it.")
        return self.shared(_name_of(path), document.content, path, warnings)

    def shared(self, name: str, content: Mapping[str, Any], path: Path | None, warnings: list[str]) -> WrittenCase:
        """What all cases of a file have in common."""
        where, schema = str(path or name), str(content.get("SCHEMA", SCHEMA))
        if schema not in ("1", str(SCHEMA)):
            raise InputError(f"{where} has SCHEMA {schema}, and this memtwin reads 1 to {SCHEMA}. Upgrade memtwin.")
        keys = _KEYS_OF_SCHEMA_1 if schema == "1" else _FILE_KEYS
        config = {}
        for key, value in content.items():
            if (upper := str(key).strip().upper()) in config:
                raise InputError(f"{where}: {upper} is given twice.")
            if upper in keys:
                config[upper] = value
            elif not _MEGATRONS_OWN.fullmatch(upper):
                if self._strict and (key.startswith("--") or _nearest(key, _KEYS_OF_SCHEMA_1)):
                    raise InputError(_unknown(key, where, keys))
                warnings.append(f"{_unknown(key, where, keys)} It is ignored.")
        if config.keys().isdisjoint(("MODEL_ARGS", "BASE", "GRID", "SCRIPT")):
            missing = f"{where} has no MODEL_ARGS. Put Megatron's flags under that key, as in `--num-layers: 32`."
            raise InputError(" ".join([missing, *warnings]))
        config |= {section: {} for section in _SECTIONS if config.get(section) in (None, "null", "~")}
        _check_values(config, where)
        if "VARIANTS" in config and not (config["VARIANTS"] and isinstance(config["VARIANTS"], Mapping)):
            raise InputError(f"{where}: VARIANTS must map each variant's name to what it changes.")
        read = read_model_config({section: config[section] for section in _SECTIONS}, warnings)
        config |= {"MODEL_ARGS": dict(read.flags), "ENV_VARS": read.env}
        return WrittenCase(name, config, path, warnings=warnings)


def _on_top_of(base: Description, case: WrittenCase) -> WrittenCase:
    """What a model leaves open is assumed as `estimate` assumes it, for this case's own flags."""
    own = case.description()
    world_size, warnings = own.world_size or base.world_size, [*case.warnings, *base.warnings]
    flags = merge_flags(base, own.flags, world_size, warnings)
    # Flags that memtwin does not know may be a fork's.
    flags |= {name: words for name, words in (*base.flags, *own.flags) if not mentioned([(name, words)])}
    # So that what was not understood in the base leaves the case unsure too.
    flags = {"--" + re.sub(r"\W+", "-", name).strip("-"): () for name in base.unknown} | flags
    written = {"MODEL_ARGS": flags, "ENV_VARS": {**base.env, **own.env}, "WORLD_SIZE": str(world_size or "")}
    return replace(case, config={**case.config, **written}, warnings=warnings)


def _expanded(file: WrittenCase) -> Iterator[WrittenCase]:
    shared = {key: value for key, value in file.config.items() if key in _CASE_KEYS}
    for variant, changes in (file.config.get("VARIANTS") or {None: {}}).items():
        case = file if variant is None else replace(file, name=f"{file.name}-{variant}", family=file.name)
        where = str(file.path) if variant is None else f"{file.path}, variant {variant}"
        try:
            config = _merged(shared, _checked(changes or {}, where))
            if grid := config.pop("GRID", None):
                for name, point in _combinations(grid, where):
                    swept = _merged(config, _checked(point, where))
                    yield replace(case, name=f"{case.name}-{name}", config=swept, family=file.name, grid=case.name)
            else:
                yield replace(case, config=config)
        except InputError as error:
            yield replace(case, problem=str(error))


def _combinations(grid: Mapping[str, Any], where: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's part of a case's name, and what it changes."""
    axes: dict[tuple[str | None, str], Any] = {}
    for key, values in grid.items():
        if isinstance(values, Mapping):
            axes |= {(key, name): choices for name, choices in values.items()}
        else:
            axes["MODEL_ARGS" if key.startswith("-") else None, key] = values
    for (_, key), values in axes.items():
        if not values or not isinstance(values, list):
            raise InputError(f"{where}: {key} in GRID must have a list of values, such as [1, 2, 4].")
    if (count := prod(map(len, axes.values()))) > MAX_CASES:
        raise InputError(f"{where}: GRID has {count:,} combinations, beyond the limit of {MAX_CASES:,}.")
    for values in product(*axes.values()):
        changes: dict[str, Any] = {}
        for (section, key), value in zip(axes, values, strict=True):
            (changes.setdefault(section, {}) if section else changes)[key] = value
        yield "-".join(_label(key, value) for (_, key), value in zip(axes, values, strict=True)), changes


def _label(key: str, value: Any) -> str:
    """Such as `tp2`, `swiglu`, `no-swiglu` or `attention-backend-flash`."""
    flag, text = respell(key), re.sub(r"[^\w.]+", "_", str(value)).strip("_")
    if flag in _SHORT_NAMES:
        return _SHORT_NAMES[flag] + text
    if text.lower() in ("false", "null", ""):
        return f"no-{flag[2:]}"
    return flag[2:] if text.lower() == "true" else f"{flag[2:]}-{text}"


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    joined = {key: {**under[key], **(over.get(key) or {})} for key in _MAPPINGS if under.get(key)}
    return {**under, **over, **joined}


def _checked(changes: Any, where: str) -> Mapping[str, Any]:
    """What a variant or a combination changes."""
    if not isinstance(changes, Mapping):
        raise InputError(f"{where} must be a mapping with keys such as WORLD_SIZE and MODEL_ARGS.")
    for key in changes:
        if key not in _CASE_KEYS:
            raise InputError(f"{_unknown(key, where, _CASE_KEYS)} The keys are {', '.join(_CASE_KEYS)}.")
    _check_values(changes, where)
    return changes


def _nearest(key: str, keys: Sequence[str]) -> list[str]:
    from difflib import get_close_matches

    return get_close_matches(key.upper(), keys, n=1, cutoff=0.8)


def _unknown(key: str, where: str, keys: Sequence[str]) -> str:
    if key.startswith("--"):
        return f"{where}: {key} belongs under MODEL_ARGS."
    if key in _CASE_KEYS:
        return f"{where}: {key} needs `SCHEMA: {SCHEMA}`."
    return f"{where}: unknown key {key}." + "".join(f" Did you mean {each}?" for each in _nearest(key, keys))


def _check_values(config: Mapping[str, Any], where: str) -> None:
    nested = [config.get(key) for key in (*_CONFIGS, "GRID", "TOLERANCES", "BASE", "WORLD_SIZE", "GPU", "SCRIPT")]
    if len(list(islice(_values(nested), MAX_VALUES))) == MAX_VALUES:
        raise InputError(f"{where} has values beyond the limit of {MAX_VALUES:,}.")
    for key in _MAPPINGS:
        if not isinstance(config.get(key) or {}, Mapping):
            raise InputError(
                f"{where}: {key} must be a mapping: one `name: value` a line, with a plain space after the colon."
            )


def _values(content: Any) -> Iterator[Any]:
    """Everything in `content`, as often as YAML's aliases repeat it, which may be without end."""
    waiting = [iter([content])]
    while waiting:
        for value in waiting.pop():
            yield value
            if isinstance(value, Mapping | list):
                waiting.append(iter(value.values() if isinstance(value, Mapping) else value))
