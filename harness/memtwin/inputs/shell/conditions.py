"""`test`, `[` and `[[` on their expanded words. None is the answer where only running the script would tell."""

import operator
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from memtwin.inputs.shell.unknowns import MARK, Unknowns

Truth = bool | None

_OF_NUMBERS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_NUMBER = re.compile(r"\s*-?[0-9]{1,18}\s*")
# A longer search could take exponential time.
_PLAIN_PATTERN = re.compile(r"(?:[^*+{]*(?:(?<!\))[*+])?){0,3}+")


def negated(truth: Truth) -> Truth:
    return None if truth is None else not truth


def any_holds(truths: Sequence[Truth]) -> Truth:
    return True if True in truths else None if None in truths else False


def holds(words: list[str], unknowns: Unknowns) -> Truth:
    if len(words) > 3:
        for joiners in (("||", "-o"), ("&&", "-a")):
            depth = 0
            for index, word in enumerate(words):
                depth += (word == "(") - (word == ")")
                if word in joiners and index and not depth:
                    sides = [holds(words[:index], unknowns), holds(words[index + 1 :], unknowns)]
                    return any_holds(sides) if "||" in joiners else negated(any_holds(list(map(negated, sides))))
    match words:
        case [] | ["-z"]:
            return bool(words)
        case [left, "=" | "==" | "!=" as sign, right]:
            same = matches(left, right, unknowns)
            return negated(same) if sign == "!=" else same
        case [left, "=~", right] if not MARK.search(left + right):
            return _searched(left, right)
        case [left, sign, right] if sign in _OF_NUMBERS:
            are_numbers = _NUMBER.fullmatch(left) and _NUMBER.fullmatch(right)
            return bool(_OF_NUMBERS[sign](int(left), int(right))) if are_numbers else None
        case [left, "&&" | "||" as sign, right]:
            return holds(["-n", left, sign, "-n", right], unknowns)
        case ["!", *rest]:
            return negated(holds(rest, unknowns))
        case ["(", *rest, ")"]:
            return holds(rest, unknowns)
        case ["-z", text]:
            return negated(holds([text], unknowns))
        case ["-n", text] | [text]:
            return False if unknowns.is_empty(text) else True if _has_text(text, unknowns) else None
    # Files are among these: the cluster's are not this machine's.
    return None


def matches(text: str, pattern: str, unknowns: Unknowns) -> Truth:
    if pattern in ("", "x") and unknowns.is_empty(text.removeprefix(pattern)):
        return text.startswith(pattern)
    text, pattern = (unknowns.without(side, "unset", "optional") for side in (text, pattern))
    if pattern != "*" and MARK.search(text + pattern):
        return None
    return text == pattern or fnmatchcase(text, pattern)


def _has_text(text: str, unknowns: Unknowns) -> bool:
    return bool(MARK.sub("", text)) and all(unknown.kind != "branch" for unknown in unknowns.found(text))


def _searched(text: str, pattern: str) -> Truth:
    if len(text) > 100 or len(pattern) > 100 or pattern.count("?") > 5 or not _PLAIN_PATTERN.fullmatch(pattern):
        return None
    try:
        return None if "[:" in pattern else bool(re.search(pattern, text))
    except re.error:
        return None
