"""Checked values from a config file or a command line. Every error names its key."""

import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn, Self

from memtwin.errors import InputError
from memtwin.inputs.argv import FALSE, TRUE, check_flag_limits, group_flags, respell
from memtwin.inputs.files import read_json
from memtwin.inputs.limits import MAX_INTEGER
from memtwin.inputs.models import MODELS

MAX_LAYERS = 2_000
"""Lower than the limit in limits.py, since here a pattern or a list of expert layers can make every layer differ."""

Source = str | os.PathLike[str] | Mapping[str, Any] | None


class Values:
    """One section of a file, or the flags. A key that is absent, null or "auto" takes its default."""

    def __init__(self, content: Mapping[str, Any], origin: str = "", prefix: str = "") -> None:
        self.content = {str(key).strip().lower(): value for key, value in content.items()}
        self.origin, self.prefix = origin, prefix

    def __contains__(self, key: str) -> bool:
        return self.content.get(key) is not None and not self.is_auto(key)

    def is_auto(self, key: str) -> bool:
        value = self.content.get(key)
        return isinstance(value, str) and value.strip().lower() == "auto"

    def first(self, *keys: str) -> str:
        """Of several names for one setting, the one that is used."""
        return next((key for key in keys if key in self), keys[0])

    def name(self, key: str) -> str:
        return f"{self.prefix}{key}" + (f" in {self.origin}" if self.origin else "")

    def refuse(self, key: str, wanted: str) -> NoReturn:
        if key not in self:
            raise InputError(f"{self.name(key)} is missing. It must be {wanted}.")
        raise InputError(f"{self.name(key)} must be {wanted}, not {self.content[key]!r:.80}.")

    def section(self, key: str) -> Self:
        content = self.content[key] if key in self else {}
        if not isinstance(content, Mapping):
            self.refuse(key, "an object with keys of its own")
        return type(self)(content, self.origin, f"{self.prefix}{key}.")

    def number(self, key: str, default: float | None = None) -> float:
        if key not in self and default is not None:
            return default
        with suppress(TypeError, ValueError, OverflowError):
            if not isinstance(value := self.content.get(key), bool) and math.isfinite(number := float(value)):  # type: ignore[arg-type]
                return number
        self.refuse(key, "a number")

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = MAX_INTEGER) -> int:
        """A whole number may be written as 5e8."""
        if key not in self and default is not None:
            return default
        with suppress(InputError):
            if (number := self.number(key)).is_integer() and least <= number <= most:
                return int(number)
        self.refuse(key, f"a whole number from {least} " + ("up" if most == MAX_INTEGER else f"to {most:,}"))

    def switch(self, key: str, default: bool = False) -> bool:
        word = str(self.content[key] if key in self else default).strip().lower()
        if word not in (*TRUE, *FALSE):
            self.refuse(key, "true or false")
        return word in TRUE

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        word = str(self.content[key] if key in self else default).strip().lower()
        if word not in choices:
            self.refuse(key, f"one of {', '.join(choices)}")
        return word


def _hint(word: str, known: Collection[str]) -> str:
    return "".join(f" Did you mean {nearest}?" for nearest in get_close_matches(word, known, n=1))


def read_flags(words: Sequence[str], known: Collection[str], warnings: list[str]) -> Values:
    """Flags with hyphens or underscores. One that stands alone is true."""
    written = group_flags(words, f"Give flags such as {next(iter(known))} after the lone '--'.")
    check_flag_limits(written)
    flags = {}
    for name, values in written:
        flag = respell(name)
        if flag in known:
            flags[flag] = " ".join(values) or True
        else:
            warnings.append(f"{name} is not a flag that memtwin knows here, and is ignored.{_hint(flag, known)}")
    return Values(flags)


def read_file(path: Path) -> Values:
    return Values(read_json(path), str(path))


def model_source(source: Source, *names: str) -> Values | Path:
    """A config that is at hand or built in, or else its file: `source`, or the first of `names` in that folder."""
    if source is None:
        raise InputError(f"Name the model's {' or '.join(names)}, or the folder that holds it.")
    if isinstance(source, Mapping):
        return Values(source, "the model's config")
    path = Path(source)
    # os.path answers False for a name that is too long or out of reach, where pathlib raises.
    if not os.path.exists(path) and (name := str(source).strip().lower()) in MODELS:  # noqa: PTH110
        return Values(MODELS[name], name)
    if not os.path.isdir(path):  # noqa: PTH112
        return path
    return next((path / name for name in names if (path / name).exists()), path / names[0])


def case_flags(config: Mapping[str, Any]) -> list[str]:
    """A case's MODEL_ARGS as the words of a command line."""
    flags = config.get("MODEL_ARGS", {}).items()
    return [str(word) for name, value in flags for word in [name, *([value] if isinstance(value, str) else value)]]


def typed(content: Any) -> Any:
    """A case file keeps its values as text. This gives them the types that they would have in JSON."""
    if isinstance(content, Mapping):
        return {key: typed(value) for key, value in content.items()}
    if isinstance(content, list):
        return [typed(value) for value in content]
    with suppress(TypeError, ValueError):
        return json.loads(content)
    return content
