"""The reader of Megatron-LM's `model_config.yaml`: flags under MODEL_ARGS, variables under ENV_VARS."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_FILE_BYTES
from memtwin.megatron.job.argv import Written

if TYPE_CHECKING:
    from yaml import Node

_SECTIONS = ("MODEL_ARGS", "ENV_VARS")


class ModelConfig(NamedTuple):
    flags: list[Written]
    env: dict[str, str]


def read_model_config(source: str | os.PathLike[str] | Mapping[str, object], warnings: list[str]) -> ModelConfig:
    if isinstance(source, Mapping):
        keys = {str(key).upper(): section for key, section in source.items()}
        origin, sections = "The job", {name: _from_mapping(keys, name) for name in _SECTIONS if name in keys}
    else:
        origin, sections = str(source), _from_file(Path(source), warnings)
    if "MODEL_ARGS" not in sections:
        raise InputError(f"{origin} has no MODEL_ARGS. Put Megatron's flags under that key, as in `--num-layers: 32`.")
    env = {name: " ".join(words) for name, words in sections.get("ENV_VARS", [])}
    return ModelConfig(sections["MODEL_ARGS"], env)


def _from_mapping(source: Mapping[str, object], name: str) -> list[Written]:
    section = source[name] or {}
    if not isinstance(section, Mapping):
        raise InputError(f"{name} must map names to values.")
    entries = []
    for key, value in section.items():
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, Mapping | list | tuple) for item in items):
            raise InputError(f"{key} in {name} must have a value or a flat list of values.")
        entries.append((str(key), tuple(map(str, items))))
    return entries


def _from_file(path: Path, warnings: list[str]) -> dict[str, list[Written]]:
    import yaml

    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 1024} KiB. Is it a model_config.yaml?")
    with _yaml_errors(str(path)):
        # Nodes keep each value's text, which YAML's own typing would change: 010 to 8, or 0.10 to 0.1.
        root = yaml.compose(content, yaml.BaseLoader)
        if not isinstance(root, yaml.MappingNode):
            return {}
        sections: dict[str, list[Written]] = {}
        for key, section in root.value:
            if _is(key, "scalar") and (name := key.value.upper()) in _SECTIONS:
                if name in sections:
                    raise InputError(f"{_place(path, key)}: a second {name}. Join the two.")
                sections[name] = _entries(path, section, warnings)
        return sections


def load_yaml(text: str, origin: str) -> dict[str, Any]:
    """A YAML mapping with every value as text. Tags are ignored, so nothing in it is ever constructed."""
    import yaml

    with _yaml_errors(origin):
        content = yaml.load(text, yaml.BaseLoader)
    return content if isinstance(content, dict) else {}


@contextmanager
def _yaml_errors(origin: str) -> Iterator[None]:
    import yaml

    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not YAML text: {str(error).splitlines()[0]}. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply. Is it a model_config.yaml?") from None


def _entries(path: Path, section: "Node", warnings: list[str]) -> list[Written]:
    entries = []
    words_of: dict[Node, tuple[str, ...]] = {}
    earlier: dict[tuple[Node, str], tuple[str, ...]] = {}
    for owner, key, value in _pairs(path, section, set()):
        if value not in words_of:
            items = value.value if _is(value, "sequence") else [value]
            if not all(_is(item, "scalar") for item in items):
                raise InputError(f"{_place(path, key)}: {key.value} must have a value or a flat list of values.")
            words_of[value] = tuple(item.value.strip() for item in items)
        words = words_of[value]
        if earlier.get((owner, key.value), words) != words:
            warnings.append(f"{_place(path, key)}: {key.value} is given again with another value, which replaces it.")
        earlier[owner, key.value] = words
        entries.append((key.value, words))
    return entries


def _pairs(path: Path, node: "Node", merged: set["Node"]) -> Iterator[tuple["Node", "Node", "Node"]]:
    """(mapping, key, value) for each entry. Those that `<<` merges in come first, so that the mapping's own win."""
    if node in merged or node.value in ("", "null", "~"):
        return
    if not _is(node, "mapping") or not all(_is(key, "scalar") for key, _ in node.value):
        raise InputError(
            f"{_place(path, node)}: expected one `name: value` a line, with a plain space after the colon."
        )
    merged.add(node)
    for key, value in node.value:
        if key.value == "<<":
            for base in reversed(value.value) if _is(value, "sequence") else [value]:
                yield from _pairs(path, base, merged)
    yield from ((node, key, value) for key, value in node.value if key.value != "<<")


def _is(node: "Node", kind: str) -> bool:
    return getattr(node, "id", None) == kind


def _place(path: Path, node: "Node") -> str:
    return f"{path}, line {node.start_mark.line + 1}"
