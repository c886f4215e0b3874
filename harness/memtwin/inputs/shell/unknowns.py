"""Values that only running a script would give.

Each is one private-use character, a mark, so that it passes through variables, quoting and `bash -c` as text does.
"""

import re
from typing import Literal, NamedTuple

from memtwin.errors import InputError

_FIRST, _MOST = 0xF0000, 60_000
MARK = re.compile(f"[{chr(_FIRST)}-{chr(_FIRST + _MOST)}]")

Kind = Literal["output", "unset", "outside", "optional", "branch"]
Value = str | list[str] | dict[str, str]


class Unknown(NamedTuple):
    kind: Kind
    """output: what a command prints. unset: a variable that nothing sets. outside: an argument of the script, or a
    variable of the cluster's. optional: a variable that the script sets only in other cases. branch: not a value, but
    a tag on a word that is there only if a condition holds that cannot be decided."""
    name: str
    place: str
    why: str

    def __str__(self) -> str:
        return f"{self.place}: {self.name} {self.why}"


class Unknowns:
    def __init__(self) -> None:
        self._all: list[Unknown] = []

    def mark(self, unknown: Unknown) -> str:
        if len(self._all) == _MOST:
            raise InputError(f"{unknown.place}: the script has more than {_MOST:,} values that cannot be known.")
        self._all.append(unknown)
        return chr(_FIRST + len(self._all) - 1)

    def found(self, text: str) -> list[Unknown]:
        return [self._of(mark) for mark in MARK.findall(text)]

    def without(self, text: str, *kinds: Kind) -> str:
        return MARK.sub(lambda mark: "" if self._of(mark[0]).kind in kinds else mark[0], text)

    def is_empty(self, text: str) -> bool:
        """As it is when the script is started with no argument, from the present shell."""
        return not self.without(text, "unset", "outside", "optional")

    def shown(self, text: str) -> str:
        return MARK.sub(lambda mark: self._of(mark[0]).name, self.without(text, "branch", "optional"))

    def named(self, text: str, variable: str) -> str:
        """A command's output, or an argument of the script, goes by the first variable that holds it."""

        def rename(mark: re.Match[str]) -> str:
            unknown = self._of(mark[0])
            if not unknown.name.startswith(("$(", "`")) and not unknown.name[1:].isdecimal():
                return mark[0]
            return self.mark(unknown._replace(name=f"${variable}", why=f"holds {unknown.name}, which {unknown.why}"))

        return MARK.sub(rename, text)

    def either(self, one: Value | None, other: Value | None, tag: Unknown) -> Value:
        """The words that both have at their start and end, and between them those of each, tagged."""
        first, second, mark = _words(one), _words(other), self.mark(tag)
        start = _shared(first, second)
        end = _shared(first[start:][::-1], second[start:][::-1])
        middle = [*first[start : len(first) - end], *second[start : len(second) - end]]
        words = [*first[:start], *(word + mark for word in middle), *first[len(first) - end :]]
        return words if isinstance(one, list) or isinstance(other, list) else " ".join(words)

    def _of(self, mark: str) -> Unknown:
        return self._all[ord(mark) - _FIRST]


def items(value: Value | None) -> list[str]:
    if isinstance(value, str):
        return [value]
    return list(value.values()) if isinstance(value, dict) else value or []


def _words(value: Value | None) -> list[str]:
    return value.split() if isinstance(value, str) else items(value)


def _shared(first: list[str], second: list[str]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))
