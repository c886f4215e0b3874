"""A command line's words, grouped into flags."""

import re
from collections.abc import Sequence

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_FLAGS, MAX_VALUES

Written = tuple[str, tuple[str, ...]]
"""A flag's name as written, and the words that follow it."""

TRUE = ("true", "yes", "on", "1")
FALSE = ("false", "no", "off", "0")
# Word processors and PDFs turn hyphens into dashes and minus signs.
DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2015\u2212"
_TO_HYPHENS = dict.fromkeys(map(ord, f"{DASHES}_"), "-")
FLAG = re.compile(r"((?:-++|[\u2010-\u2015\u2212]++)++[A-Za-z][^\s=]*)(?:(?:\s*=\s*|\s+)(.*))?", re.DOTALL)


def group_flags(argv: Sequence[str], way_out: str) -> list[Written]:
    """`way_out` ends the error for a command line that does not start with a flag."""
    if isinstance(argv, str):
        raise InputError("flags must be a list of words, not one string: split it with shlex.split.")
    groups: list[tuple[str, list[str]]] = []
    for word in map(str.strip, map(str, argv)):
        if word in ("", "\\", "--"):
            continue
        if flag := FLAG.match(word):
            groups.append((flag[1], [] if flag[2] is None else [flag[2]]))
        elif groups:
            groups[-1][1].append(word)
        else:
            raise InputError(f"{word!r:.80} is not a flag. {way_out}")
    return [(name, tuple(values)) for name, values in groups]


def check_flag_limits(written: Sequence[Written]) -> None:
    if len(written) > MAX_FLAGS:
        raise InputError(f"The job has {len(written):,} flags, beyond the limit of {MAX_FLAGS:,}.")
    if sum([len(words) for _, words in written]) > MAX_VALUES:
        raise InputError(f"The job's flags have values beyond the limit of {MAX_VALUES:,}. Leave out the data paths.")


def respell(name: str) -> str:
    return "--" + name.strip().lstrip(DASHES).translate(_TO_HYPHENS).lower()
