"""What the small commands print whose output scripts put into variables. None where that cannot be told."""

import posixpath
import re
from collections.abc import Callable
from itertools import batched

from memtwin.inputs.shell.arithmetic import calculate
from memtwin.inputs.shell.unknowns import MARK

_FORMAT = re.compile(r"%(?:%|0?[0-9]{0,2}(?:\.0)?[sdq])")


def _echo(words: list[str], _: str) -> str:
    has_options = bool(words and re.fullmatch("-[neE]+", words[0]))
    return " ".join(words[1:] if has_options else words) + ("" if has_options and "n" in words[0] else "\n")


def _printf(words: list[str], _: str) -> str | None:
    form, *values = (words[1:] if words[:1] == ["--"] else words) or [""]
    if "%" in _FORMAT.sub("", form) or len(form) * len(values) > 10**6:
        return None
    slots = [slot for slot in _FORMAT.findall(form) if slot != "%%"]

    def filled(row: list[str]) -> str:
        def fill(slot: re.Match[str]) -> str:
            value = "%" if slot[0] == "%%" else row.pop(0) if row else ""
            return "" if ".0" in slot[0] else value.zfill(int(slot[0][1:-1])) if slot[0][1] == "0" else value

        return _FORMAT.sub(fill, form.replace("\\n", "\n"))

    rows = list(batched(values, len(slots))) if slots and values else [()]
    return "".join(filled(list(row)) for row in rows)


def _seq(words: list[str], _: str) -> str | None:
    if not 1 <= len(words) <= 3 or not all(re.fullmatch("[0-9]{1,4}", word) for word in words):
        return None
    first, step = int(words[0]) if words[1:] else 1, int(words[1]) if words[2:] else 1
    return "".join(f"{number}\n" for number in range(first, int(words[-1]) + 1, step or 1))


def _sum(text: str) -> str | None:
    number = calculate(text, lambda name: "", lambda name, value: None)
    return None if number is None else str(number)


def _tr(words: list[str], given: str) -> str | None:
    sets = [word.replace("\\n", "\n") for word in words]
    return given.replace(*sets[:2]) if list(map(len, sets)) == [1, 1] else None  # type: ignore[arg-type]


def _wc(words: list[str], given: str) -> str | None:
    counts = {"-l": given.count("\n"), "-w": len(given.split())}
    return str(counts[words[0]]) if len(words) == 1 and words[0] in counts and not MARK.search(given) else None


def _awk(words: list[str], given: str) -> str | None:
    counts_commas = "".join("".join(words).split()) == "-F,{printNF}" and not MARK.search(given)
    return str(given.count(",") + 1) if counts_commas else None


PRINTERS: dict[str, Callable[[list[str], str], str | None]] = {
    "echo": _echo,
    "printf": _printf,
    "seq": _seq,
    "expr": lambda words, _: _sum(" ".join(words)),
    "bc": lambda words, given: None if words or "^" in given else _sum(given),
    "cat": lambda words, given: None if words else given,
    "tr": _tr,
    "wc": _wc,
    "awk": _awk,
    "dirname": lambda words, _: posixpath.dirname("".join(words[-1:]).rstrip("/")) or ".",
    "basename": lambda words, _: posixpath.basename("".join(words[:1]).rstrip("/")).removesuffix("".join(words[1:])),
    "realpath": lambda words, _: "".join(words[-1:]),
    "readlink": lambda words, _: "".join(words[-1:]),
}
"""From a command's arguments and standard input to its output."""
