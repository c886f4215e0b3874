"""`memtwin validate`: the twin against a probe, on many cases."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from memtwin.cli.options import probe_option, time_limit_option
from memtwin.errors import InputError, ProbeError


def _shard(ctx: click.Context, option: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{value!r} is not I/N with I from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


@click.command()
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@probe_option
@time_limit_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="reports/latest",
    show_default=True,
    metavar="DIR",
    help="Where the reports go.",
)
@click.option("--shard", callback=_shard, metavar="I/N", help="Run every Nth case from the Ith, into DIR/shard-I-of-N.")
@click.option("--list", "list_only", is_flag=True, help="Print the names of the cases and stop.")
def validate(
    patterns: Sequence[str], probe: str, time_limit: float, out: Path, shard: tuple[int, int] | None, list_only: bool
) -> None:
    """Hold the twin against the real model, and report the errors.

    A CASE is a built-in case's name, a glob of names, a case file or a folder of them. Without one, every built-in
    case runs.
    """
    from memtwin.cases import find_cases

    cases = find_cases(patterns)
    if shard:
        index, count = shard
        cases, out = cases[index - 1 :: count], out / f"shard-{index}-of-{count}"
    if not cases:
        click.echo("This shard has no cases.", err=True)
        return
    if list_only:
        click.echo("\n".join(case.name for case in cases))
        return

    from memtwin import probes
    from memtwin.analysis import validate as validation
    from memtwin.analysis.summary import summarize
    from memtwin.report import terminal, text
    from memtwin.report.files import write_reports
    from memtwin.report.validation import progress_line, short_report

    chosen, leader = probes.choose(probe), probes.is_leader()
    with _writing_to(out):  # Found out now, and not after minutes of measuring.
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()

    title = f"Validating {text.plural(len(cases), 'case')} with the {chosen} probe"
    title += ", which --probe auto took." if probe == "auto" else "."
    with terminal.progress(title, len(cases), quiet=not leader) as advance:
        run = validation.validate(
            cases, chosen, time_limit=time_limit, on_result=lambda result: advance(progress_line(result))
        )
    if not leader:
        # The leader's status speaks for the run: torchrun would end it mid-report if another process failed first.
        return

    summary = summarize(run)
    with _writing_to(out):
        write_reports(run, summary, out)
    terminal.show(short_report(run, summary))
    click.echo(f"The full report is {out / 'report.md'}, with CSV and JSON beside it.")
    if run.probe_never_ran:
        reason = next(result.error for result in run.results if result.probe_failed)
        raise ProbeError(f"The {chosen} probe measured no case. {reason}")
    if not run.passed:
        raise click.exceptions.Exit(1)


@contextmanager
def _writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error
