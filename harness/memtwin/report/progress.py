"""Shows how far a long run has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints one finished item on standard error, above a bar where that is a terminal."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    console.print(title)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(line: str) -> None:
            bar.advance(task)
            console.print(f"{bar.tasks[0].completed:>{len(str(total))}.0f}/{total} {line}", soft_wrap=True)

        yield advance
