"""Prints paragraphs and tables as plain text, wrapped to the terminal's width."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

import click

from memtwin.text import Block, Table, printable

_GAP = "  "
_NARROWEST = 14
_LOG_WIDTH = 80
_UNIT = re.compile(r"(?<=\d) (?=(?:[KMG]i)?B\b)")


def show(blocks: Iterable[Block]) -> None:
    width = shutil.get_terminal_size().columns
    parts = (_wrapped(block, width) if isinstance(block, str) else _table(block, width) for block in blocks)
    click.echo("\n\n".join("\n".join(lines) for lines in parts))


def say(text: str, *, err: bool = False) -> None:
    click.echo(fitted(text, err=err), err=err)


def fitted(text: str, *, err: bool) -> str:
    """Wrapped where a terminal would else cut it anywhere. A log keeps whole lines, for people to search."""
    width = shutil.get_terminal_size().columns
    if width >= _LOG_WIDTH and not (sys.stderr if err else sys.stdout).isatty():
        return printable(text)
    return "\n".join("\n".join(_wrapped(line, width)) for line in text.splitlines())


def _wrapped(text: str, width: int) -> list[str]:
    """A word that is longer than a line is cut, but a number never is, nor parted from its unit."""
    lines = _UNIT.sub("\N{NO-BREAK SPACE}", printable(text)).splitlines()
    wrapped = (
        part for line in lines for part in textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
    )
    piece = rf".{{1,{width}}}(?:$|(?<![\d.,+\xa0-])|(?![\d.,%\xa0]))|[^ ]+"
    return [part.replace("\N{NO-BREAK SPACE}", " ") for line in wrapped for part in re.findall(piece, line)]


def _table(table: Table, width: int) -> Iterator[str]:
    yield from (click.style(line, bold=True) for line in _wrapped(table.title, width))
    for number, headings in enumerate(_panels(table, width)):
        if number:
            yield ""
        yield from _panel(table, _column_widths(table, headings, width))
    yield from (click.style(line, dim=True) for line in _wrapped(table.note, width))


def _panels(table: Table, width: int) -> list[list[str]]:
    """A table that is too wide goes on below, under its first column again."""
    first, *others = table.rows[0]
    panels = [[first]]
    for name in others:
        if len(panels[-1]) > 1 and _span(_column_widths(table, [*panels[-1], name], width)) > width:
            panels.append([first])
        panels[-1].append(name)
    return panels


def _span(widths: Mapping[str, int]) -> int:
    return sum(widths.values()) + len(_GAP) * (len(widths) - 1)


def _panel(table: Table, widths: Mapping[str, int]) -> Iterator[str]:
    def lines(cells: Iterable[Sequence[str]]) -> Iterator[str]:
        for parts in zip_longest(*cells, fillvalue=""):
            columns = zip(parts, widths.items(), strict=True)
            padded = (part.ljust(size) if name in table.left else part.rjust(size) for part, (name, size) in columns)
            yield _GAP.join(padded).rstrip()

    # Headings stand on the rule, so they are laid out from the bottom up.
    yield from reversed(list(lines(_wrapped(name, size)[::-1] for name, size in widths.items())))
    yield "─" * _span(widths)
    for row in table.rows:
        for line in lines(_wrapped(row[name], size) for name, size in widths.items()):
            yield click.style(line, fg="red") if row.get("Result") == "FAIL" else line


def _column_widths(table: Table, headings: Sequence[str], width: int) -> dict[str, int]:
    """Figures never wrap, and their heading wraps to their width. The widest columns of words give way."""
    widths = {}
    for name in headings:
        heading = [name] if name in table.left else name.split()
        widths[name] = max(1, *map(len, heading), *(len(row[name]) for row in table.rows))
    words = [name for name in widths if name in table.left]
    while words and _span(widths) > width:
        widest = max(words, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    return widths
