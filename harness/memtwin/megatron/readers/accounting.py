"""Accounts for each setting that a program printed or saved: as a flag's, as harmless, or as unknown."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase, translate
from functools import cache
from pathlib import Path

from memtwin.megatron.job.flags import Flag, flag_table, flags_by_dest

OFF = ("none", "null", "~", "", "[]", "()", "{}", "false", "0", "0.0")


def flag_of(name: str) -> Flag | None:
    """The flag that sets this attribute of Megatron's `args`."""
    if flag := flags_by_dest().get(name):
        return flag
    dashed, table = name.replace("_", "-"), flag_table()
    negations = (table.get(f"--{word}-{dashed}") for word in ("no", "disable"))
    return table.get(f"--{dashed}") or next((flag for flag in negations if flag and not flag.dest), None)


def is_listed(section: str, name: str, value: str) -> bool:
    """Whether harmless.txt has the setting at this value."""
    values, patterns = _section(section)
    if name in values:
        return any(fnmatchcase(value, pattern) for pattern in values[name])
    return bool(patterns.match(name))


def unknown_fields(fields: Mapping[str, str]) -> list[str]:
    """A setting that memtwin has never heard of counts unless it is off: every dump has hundreds that are."""
    values, _ = _section("megatron")
    return [
        name
        for name, value in fields.items()
        if (name in values or (value not in OFF and not flag_of(name))) and not is_listed("megatron", name, value)
    ]


def unknown_field(name: str, value: str, place: str) -> str:
    return f"{place}: {name} is {value[:60]}, which memtwin does not know or model, so the verdict is unsure."


@cache
def _section(name: str) -> tuple[dict[str, list[str]], re.Pattern[str]]:
    text = re.sub(r"#.*", "", Path(__file__).with_name("harmless.txt").read_text(encoding="utf-8"))
    words = text.partition(f"\n[{name}]\n")[2].partition("\n[")[0].split()
    entries = (word.partition("=") for word in words if "*" not in word.partition("=")[0])
    values = {key: (choices or "*").split(",") for key, _, choices in entries}
    return values, re.compile("|".join(translate(word) for word in words if "*" in word and "=" not in word))
