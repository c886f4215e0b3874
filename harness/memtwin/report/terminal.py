"""Prints paragraphs and tables as plain text, wrapped to the terminal's width."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

import click

from memtwin.text import Block, Table, printable

_GAP = "  "
_NARROWEST = 8


def show(blocks: Iterable[Block]) -> None:
    width = shutil.get_terminal_size().columns
    parts = (_wrapped(block, width) if isinstance(block, str) else _table(block, width) for block in blocks)
    click.echo("\n\n".join("\n".join(lines) for lines in parts))


def _wrapped(text: str, width: int) -> list[str]:
    lines = printable(text).splitlines()
    return [part for line in lines for part in textwrap.wrap(line, width, break_on_hyphens=False)]


def _table(table: Table, width: int) -> Iterator[str]:
    widths = _column_widths(table, width)

    def lines(cells: Iterable[Sequence[str]]) -> Iterator[str]:
        for parts in zip_longest(*cells, fillvalue=""):
            columns = zip(parts, widths.items(), strict=True)
            padded = (part.ljust(size) if name in table.left else part.rjust(size) for part, (name, size) in columns)
            yield _GAP.join(padded).rstrip()

    yield from (click.style(line, bold=True) for line in _wrapped(table.title, width))
    # Headings stand on the rule, so they are laid out from the bottom up.
    yield from reversed(list(lines(_wrapped(name, size)[::-1] for name, size in widths.items())))
    yield "─" * (sum(widths.values()) + len(_GAP) * (len(widths) - 1))
    for row in table.rows:
        for line in lines(_wrapped(row[name], size) for name, size in widths.items()):
            yield click.style(line, fg="red") if row.get("Result") == "FAIL" else line
    yield from (click.style(line, dim=True) for line in _wrapped(table.note, width))


def _column_widths(table: Table, width: int) -> dict[str, int]:
    """Figures never wrap, and their heading wraps to their width. The widest columns of words give way."""
    widths = {}
    for name in table.rows[0]:
        heading = [name] if name in table.left else name.split()
        widths[name] = max(1, *map(len, heading), *(len(row[name]) for row in table.rows))
    words = [name for name in widths if name in table.left]
    while words and sum(widths.values()) + len(_GAP) * (len(widths) - 1) > width:
        widest = max(words, key=widths.__getitem__)
        if widths[widest] <= _NARROWEST:
            break
        widths[widest] -= 1
    return widths
