"""A log as text: searched without being held, and freed of what launchers put before and between its lines."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple, TextIO

_BLOCK = 2**21
_REACH = 3000
"""Characters on each side of a find in which the other pieces of a cut line are looked for."""
_LONGEST_LINE = 2**16
_TRACEBACK = 2**17
"""Characters that are kept above a find: the tracebacks of a node's ranks."""

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_DAY = r"[0-9]{4}[-/][0-9]{2}[-/][0-9]{2}|[a-z]{3} [a-z]{3} [ 0-9][0-9]"
_TIME = rf"\[?(?:(?:{_DAY})[t _])?[0-9]{{2}}:[0-9]{{2}}:[0-9]{{2}}(?:[.,][0-9]+)?(?:z|[+-][0-9:]{{4,5}})?\]?:?"
_TORCHRUN = r"\[[a-z_]+[0-9]+\]:"
_START_OF_TORCHRUN = re.compile(r"\[(?:[a-z_]+(?:[0-9]+\]?)?)?")
_REST_OF_NUMBER = re.compile(r"[0-9.]+(?:$|[|),/\[\]>]|iterations|dummy)")


class Line(NamedTuple):
    label: str | None
    """srun's, which names the node."""
    text: str
    """What the program printed, with its spaces."""
    rank: str
    """torchrun's prefix. A line that has one is not the rest of a line that srun cut."""

    def may_follow(self, first: "Line") -> bool:
        """Whether it may be from the process that printed `first`, whose own prefix may have been cut off."""
        return self.label == first.label and self.rank in ("", first.rank or "[default0]:")


class Prefixes:
    """Splits a line into srun's label, which names the node, and what the program printed."""

    def __init__(self, sample: str = "") -> None:
        """`sample` is the prefix of one line. Its other words, such as a job's name, are looked for on all."""
        names = re.sub(rf"{_TIME}|{_TORCHRUN}|(?<!\S)[0-9]+:(?!\S)", " ", _COLOUR.sub("", sample[-200:])).split()
        learned = (re.sub("[0-9]+", "[0-9]+", re.escape(name)) for name in names)
        other = "|".join([f"(?:{_TIME}) ?", _TORCHRUN, *(f"{name} ?" for name in learned)])
        self._outer = re.compile(rf"(?:\s*(?:{other}))*+(?:\s*([0-9]+):(?: |$))?")
        self._inner = re.compile(rf"(?:\s*(?:{other}))*+")
        self._stumps: dict[str | None, str] = {}

    def split(self, line: str) -> Line:
        """Lines are to be given in order: where srun cut torchrun's prefix, the first piece waits for the rest."""
        line = _COLOUR.sub("", line).rstrip("\n")
        outer = self._outer.match(line)
        assert outer
        label, text = outer[1], line[outer.end() :]
        if label in self._stumps and not re.match(_TORCHRUN, text):
            text = self._stumps.pop(label) + text
        if label is not None and _START_OF_TORCHRUN.fullmatch(text):
            self._stumps[label] = text
            return Line(label, "", "")
        inner = self._inner.match(text)
        assert inner
        return Line(label, text[inner.end() :], "".join(re.findall(_TORCHRUN, outer[0] + inner[0])[:1]))

    def squeezed(self, lines: Iterable[str]) -> list[str]:
        """Each node's output without any space or line end, which mends the lines that srun cut."""
        pieces, self._stumps = defaultdict(list), {}
        for label, text, rank in map(self.split, lines):
            text = "".join(text.split())
            starts_anew = text[:1].isdigit() and (rank or not _REST_OF_NUMBER.match(text))
            pieces[label].append(";" + text if starts_anew else text)
        return ["".join(node) for node in pieces.values()]


class Scanner:
    """Moves through a file in lower case, from one phrase to the next."""

    def __init__(self, file: TextIO, remember: str, head: str = "") -> None:
        """`head` is what has already been read from the file."""
        self._file, self._remember, self._head = file, remember, head
        self._lines_dropped = 0
        self._text, self._at, self._ended = "", 0, False
        self._floor = self._seen = 0
        self._next: dict[str, int] = {}
        self._remembered = ""

    def find(self, phrases: Collection[str]) -> str | None:
        """Go to the next of these phrases, and return it."""
        while True:
            limit = len(self._text) - (0 if self._ended else _REACH)
            for phrase in phrases:
                if self._next.get(phrase, -1) < self._at:
                    found = self._text.find(phrase, self._at)
                    self._next[phrase] = len(self._text) if found < 0 else found
            first = min(phrases, key=self._next.__getitem__)
            if self._next[first] < limit:
                self._at = self._next[first] + 1
                return first
            if self._ended:
                return None
            self._at = max(self._at, limit)
            self._read()

    def line_so_far(self) -> str:
        """What stands before the find on its line."""
        return self._text[max(0, self._at - _REACH) : self._at - 1].rpartition("\n")[2]

    def line_number(self) -> int:
        return self._lines_dropped + self._text.count("\n", 0, self._at) + 1

    def around(self) -> tuple[str, str]:
        """The text above the find's line, and that from the start of its line on."""
        start = self._at - len(self.line_so_far()) - 1
        return self._text[max(self._floor, start - _TRACEBACK) : start], self._text[start : self._at + _REACH]

    def nearby(self, stops: Iterable[str]) -> list[str]:
        """The lines around the find, after those that `lines` gave and before any of `stops`. The last is a stump.

        None at all if the find lies well inside the lines given last time.
        """
        if self._at < self._seen:
            return []
        start = max(self._floor, self._at - _REACH)
        after = self._text[self._at : self._at + _REACH]
        for stop in stops:
            after = after.partition(stop)[0]
        self._seen = self._at + len(after) // 2
        lines = (self._text[start : self._at] + after).split("\n")
        # A line whose start is out of reach has lost its label, but may be the find's own.
        return lines[1:] if start > self._floor and "\n" in self._text[start : self._at] else lines

    def lines(self) -> Iterator[str]:
        """From the find's own line on. Each keeps its line end, if it has one."""
        self._at -= len(self.line_so_far()) + 1
        while self._at < len(self._text) or not self._ended:
            if not self._ended and len(self._text) - self._at < _LONGEST_LINE:
                self._read()
                continue
            end = self._text.find("\n", self._at, self._at + _LONGEST_LINE) + 1 or self._at + _LONGEST_LINE
            line = self._text[self._at : end]
            self._at = self._floor = self._at + len(line)
            yield line

    def back(self, line: str) -> None:
        """Take back the line that `lines` gave last."""
        self._at = self._floor = self._at - len(line)

    def remembered(self) -> str:
        """The text just before the latest `remember` phrase, since the lines that `lines` gave."""
        found = self._text.rfind(self._remember, self._floor, self._at)
        return self._text[max(0, found - 100) : found] if found >= 0 else self._remembered

    def forget(self) -> None:
        self._remembered = ""

    def _read(self) -> None:
        self._remembered = self.remembered()
        block, self._head = self._head or self._file.read(_BLOCK), ""
        dropped = max(0, self._at - _TRACEBACK)
        self._lines_dropped += self._text.count("\n", 0, dropped)
        # Plain ASCII is several times quicker to lower and to search, and nothing else is read.
        if not block.isascii():
            block = block.replace("\N{NO-BREAK SPACE}", " ").encode("ascii", "replace").decode()
        self._text = self._text[dropped:] + block.lower()
        self._at, self._floor = self._at - dropped, max(0, self._floor - dropped)
        self._seen -= dropped
        self._ended, self._next = not block, {}
