"""Prints paragraphs and tables with Rich. Nothing in them is read as markup."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import rich.box
import rich.table
from rich.console import Console

from memtwin.report.text import Block, Table


def show(blocks: Iterable[Block]) -> None:
    console = _console()
    for index, block in enumerate(blocks):
        if index:
            console.print()
        if isinstance(block, str):
            console.print(block)
            continue
        console.print(block.title, style="bold")
        console.print(_table(block))
        if block.note:
            console.print(block.note, style="dim")


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints one finished item on standard error, above a bar where that is a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    console = _console(stderr=True)
    console.print(title)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(line: str) -> None:
            bar.advance(task)
            console.print(f"{bar.tasks[0].completed:>{len(str(total))}.0f}/{total} {line}", soft_wrap=True)

        yield advance


def _console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _table(table: Table) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in table.rows[0]:
        if heading in table.left:
            drawn.add_column(heading, overflow="fold")
        else:
            # A heading wraps to the width of its figures, and the figures never do.
            width = max(map(len, [*heading.split(), *(row[heading] for row in table.rows)]))
            drawn.add_column(heading, justify="right", width=width, overflow="fold")
    for row in table.rows:
        drawn.add_row(*row.values(), style="red" if row.get("Result") == "FAIL" else None)
    return drawn
