"""Shows how far a long run has got."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from memtwin.report.outcomes import peak_error
from memtwin.report.terminal import fitted
from memtwin.text import percent
from memtwin.validation.run import CaseResult
from memtwin.validation.status import FAILING


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit with 1, which here says that a check failed."""
        raise BrokenPipeError


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Gives a function that prints one finished item on standard error, above a bar where that is a terminal."""
    console = _Console(stderr=True, markup=False, emoji=False, highlight=False)
    console.print(title)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(line: str) -> None:
            bar.advance(task)
            count = f"{bar.tasks[0].completed:>{len(str(total))}.0f}/{total}"
            console.print(fitted(f"{count} {line}", err=True), soft_wrap=True)

        yield advance


def progress_line(result: CaseResult) -> str:
    line = f"{result.status.upper() if result.status in FAILING else result.status:7} {result.case.name:46}"
    if result.reason:
        return f"{line} {result.reason}"
    if result.comparison:
        line += f" peak {percent(peak_error(result)):>8}"
    return f"{line} {result.seconds:4.0f} s" + (", DOES NOT FIT" if result.lacking_bytes else "")
