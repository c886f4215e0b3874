"""The reader of Megatron-LM's `model_config.yaml`: flags under MODEL_ARGS, variables under ENV_VARS."""

from collections.abc import Callable, Mapping
from typing import Any

from memtwin.errors import InputError
from memtwin.inputs.argv import Written
from memtwin.inputs.limits import MAX_VALUES
from memtwin.megatron.readers.description import Description

_SECTIONS = ("MODEL_ARGS", "ENV_VARS")
_NO_FILE = "The job"
Place = Callable[[object, str], str]
"""Where a mapping's key stands, for messages."""


def read_model_config(source: str | Mapping[str, Any], warnings: list[str], origin: str = _NO_FILE) -> Description:
    """`source` is the file's text, or its content."""
    if isinstance(source, Mapping):
        return _describe(source, origin, lambda mapping, key: origin, warnings)
    from memtwin.inputs.yaml_document import YamlDocument

    document = YamlDocument(source, origin)
    for place, key, differs in document.repeats:
        if key.upper() in _SECTIONS:
            raise InputError(f"{place}: a second {key.upper()}. Join the two.")
        if differs:
            warnings.append(f"{place}: {key} is given again with another value, which replaces it.")
    return _describe(document.content, origin, document.place, warnings)


def _describe(config: Mapping[str, Any], origin: str, place: Place, warnings: list[str]) -> Description:
    sections: dict[str, list[Written]] = {}
    places: dict[str, str] = {}
    for key, section in config.items():
        if (name := str(key).upper()) not in _SECTIONS:
            continue
        if name in sections:
            raise InputError(f"{place(config, key)}: a second {name}. Join the two.")
        if not section or section in ("null", "~"):
            section = {}
        if not isinstance(section, Mapping):
            raise InputError(
                f"{place(config, key)}: expected one `name: value` a line under {name}, "
                "with a plain space after the colon."
            )
        sections[name] = _entries(section, place)
        if name == "MODEL_ARGS" and origin != _NO_FILE:
            places = {flag: place(section, flag) for flag in section}
    if "MODEL_ARGS" not in sections:
        raise InputError(f"{origin} has no MODEL_ARGS. Put Megatron's flags under that key, as in `--num-layers: 32`.")
    env = {name: " ".join(words) for name, words in sections.get("ENV_VARS", [])}
    return Description(sections["MODEL_ARGS"], env, warnings=warnings, places=places)


def _entries(section: Mapping[str, Any], place: Place) -> list[Written]:
    entries, count = [], 0
    for key, value in section.items():
        items = value if isinstance(value, list | tuple) else [value]
        if (count := count + len(items)) > MAX_VALUES:
            raise InputError(f"{place(section, key)}: the section has values beyond the limit of {MAX_VALUES:,}.")
        if any(isinstance(item, Mapping | list | tuple) for item in items):
            raise InputError(f"{place(section, key)}: {key} must have a value or a flat list of values.")
        entries.append((str(key), tuple(str(item).strip() for item in items)))
    return entries
