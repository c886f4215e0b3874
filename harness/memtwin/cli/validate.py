"""`memtwin validate` and `memtwin recompare`: the twin against measurements, on many cases."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from memtwin.cli.options import probe_option, time_limit_option
from memtwin.cli.reports import reports_option, warn
from memtwin.errors import InputError, ProbeError

if TYPE_CHECKING:
    from memtwin.analysis.validate import Run
    from memtwin.cases import Case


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
    default="reports",
    show_default=True,
    metavar="DIR",
    help="The reports folder: the run joins DIR/history, and its tables replace DIR/latest.",
)
@click.option("--shard", callback=_shard, metavar="I/N", help="Run every Nth case from the Ith.")
@click.option("--run", "name", metavar="NAME", help="Shards and retries that are given one name count as one run.")
@click.option("--list", "list_only", is_flag=True, help="Print the names of the cases and stop.")
def validate(
    patterns: Sequence[str],
    probe: str,
    time_limit: float,
    out: Path,
    shard: tuple[int, int] | None,
    name: str | None,
    list_only: bool,
) -> None:
    """Hold the twin against the real model, and report the errors.

    A CASE is a built-in case's name, a glob of names, a case file or a folder of them. Without one, every built-in
    case runs. After an interruption, the same command goes on from the finished cases.
    """
    from memtwin.cases import digest, find_cases

    suite = find_cases(patterns)
    if not list_only:
        chosen, suite = _measurable(probe, suite)
    cases = suite[shard[0] - 1 :: shard[1]] if shard else suite
    if list_only:
        click.echo("".join(f"{case.name}\n" for case in cases), nl=False)
        return

    from memtwin import probes
    from memtwin.analysis import history, resume
    from memtwin.analysis import validate as validation
    from memtwin.report import terminal, text
    from memtwin.report.validation import progress_line

    if not probes.is_leader():
        # The leader's status speaks for the run: torchrun would end it mid-report if another process failed first.
        validation.validate(cases, chosen, time_limit=time_limit, finished=resume.agreed(cases, {}))
        return

    title = f"Validating {text.plural(len(cases), 'case')} with the {chosen} probe"
    title += ", which --probe auto took." if probe == "auto" else "."
    with _writing_to(out):  # Found out now, and not after minutes of measuring.
        journal = resume.Journal(out, cases, chosen)
    if journal.measured:
        title += f" Resuming: an interrupted run measured {len(journal.measured)} of them."
    with closing(journal), terminal.progress(title, len(cases)) as advance:

        def on_result(result: validation.CaseResult) -> None:
            with _writing_to(out):
                journal.keep(result)
            advance(progress_line(result))

        finished = resume.agreed(cases, journal.measured)
        run = validation.validate(cases, chosen, time_limit=time_limit, finished=finished, on_result=on_result)
        part = history.Shard(*shard, digest([(case.name, case.hash) for case in suite])) if shard else None
        stored = history.add(out, run, shard=part, name=name or None)
        journal.discard()
    if not cases:
        click.echo("This shard has no cases.", err=True)
        return
    _conclude(run, stored, out / "latest" / (f"shard-{shard[0]}-of-{shard[1]}" if shard else ""))


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@reports_option
def recompare(files: Sequence[Path], reports: Path) -> None:
    """Hold today's twin against stored measurements, without torch or a GPU.

    It takes the newest run, or the one in the given history files, and adds the outcome to the history as a new run.
    """
    from memtwin.analysis import history
    from memtwin.analysis.validate import Run, compare_stored

    stored = history.History(reports, files or None)
    earlier = stored.newest()
    if files and len(list(stored)) > 1:
        raise InputError("These files are of several runs. Give one run's at a time.")
    results = [
        compare_stored(result.case, result.measured) if result.measured else result
        for result in filter(None, map(stored.details, earlier.cases))
    ]
    warn(stored.damaged)
    if not any(result.measured for result in results):
        raise InputError(f"The run in {', '.join(earlier.files)} has no measurement to compare.")
    run = Run(earlier.evidence, results)
    _conclude(run, history.add(reports, run, measured_at=earlier.measured_at or earlier.started), reports / "latest")


def _measurable(probe: str, suite: list["Case"]) -> tuple[str, list["Case"]]:
    """The probe of this run, and the cases that it can measure."""
    from memtwin import systems
    from memtwin.report.text import plural

    chosen, left_out = systems.choose_for_all(probe, (case.system for case in suite))
    for system, reason in left_out.items():
        count = sum(case.system == system for case in suite)
        click.echo(f"Left out {plural(count, f'{system} case')}. {reason}", err=True)
    return chosen, [case for case in suite if case.system not in left_out]


def _conclude(run: "Run", stored: Path, folder: Path) -> None:
    from memtwin.analysis.summary import summarize
    from memtwin.report import terminal
    from memtwin.report.files import write_reports
    from memtwin.report.validation import short_report

    summary = summarize(run)
    write_reports(run, summary, folder)
    terminal.show(short_report(run, summary))
    click.echo(f"The full report is {folder / 'report.md'}, with CSV and JSON beside it. The run is kept in {stored}.")
    if run.probe_never_ran:
        reason = next(result.error for result in run.results if result.probe_failed)
        raise ProbeError(f"The {run.evidence} probe measured no case. {reason}")
    if not run.passed:
        raise click.exceptions.Exit(1)


@contextmanager
def _writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error
