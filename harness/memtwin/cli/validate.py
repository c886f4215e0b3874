"""`memtwin validate` and `memtwin recompare`: the twin against measurements, on many cases."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import click

from memtwin import probes, text
from memtwin.case_file import builtin_folder
from memtwin.cli.options import FOLDER, SECONDS, probe_option, reports_option, time_limit_option, warn
from memtwin.errors import InputError, ProbeError
from memtwin.history import resume
from memtwin.history.records import CaseRecord
from memtwin.history.store import History, Shard, add_run
from memtwin.probes import machine
from memtwin.probes.targets import TARGETS
from memtwin.report import outcomes, terminal
from memtwin.report.progress import progress, progress_line
from memtwin.text import printable
from memtwin.validation.budget import Budget
from memtwin.validation.cases import Case, digest, find_cases, recorded_cases
from memtwin.validation.probers import choose_for_all
from memtwin.validation.run import CaseResult, Run, compare_stored, validate, validate_recorded


def _shard(ctx: click.Context, option: click.Parameter, value: str | None) -> tuple[int, int] | None:
    if value is None:
        return None
    match = re.fullmatch(r"(\d+)/(\d+)", value)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{value!r} is not I/N with I from 1 to N, such as 2/4.")
    return int(match[1]), int(match[2])


@click.command("validate")
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@probe_option(recorded="runs nothing, and takes the runs on real GPUs that ship with memtwin")
@click.option("--with-recorded", is_flag=True, help="Judge all the recorded runs as well as the probe's cases.")
@time_limit_option
@click.option(
    "--budget",
    type=SECONDS,
    metavar="SECONDS",
    help="Run first the cases that cover the most, and start none that would end after this long.",
)
@click.option(
    "--out",
    type=FOLDER,
    default="reports",
    metavar="DIR",
    help="The reports folder: the run joins DIR/history, and its tables replace DIR/latest.",
)
@click.option("--shard", callback=_shard, metavar="I/N", help="Run every Nth case from the Ith.")
@click.option("--run", "name", metavar="NAME", help="Shards and retries that are given one name count as one run.")
@click.option("--list", "list_only", is_flag=True, help="Print the names of the cases and stop.")
def validate_cases(
    patterns: Sequence[str],
    probe: str,
    with_recorded: bool,
    time_limit: float,
    budget: float | None,
    out: Path,
    shard: tuple[int, int] | None,
    name: str | None,
    list_only: bool,
) -> None:
    """Compare the estimates with the real model, and report the errors.

    A CASE is a built-in case's name, a glob of names, a case file or a folder of them. Without one, every built-in
    case runs. After an interruption, the same command goes on from the finished cases.
    """
    if probe == "recorded":
        suite, recorded = [], recorded_cases(patterns)
    else:
        suite, recorded = find_cases(patterns), recorded_cases() if with_recorded else []
    if list_only:
        for case in [*_share(suite, shard), *_share(recorded, shard)]:
            obstacle = _obstacle(case)
            click.echo(printable(obstacle or case.name), err=bool(obstacle))
        warn(line for case in suite for line in case.warnings)
        return

    allowed = Budget(budget) if budget else None
    chosen, suite, lacks = _measurable(probe, suite) if suite else (probe, suite, [])
    cases = _share(suite, shard)
    if not probes.is_leader():
        # The leader's status speaks for the run: torchrun would end it mid-report if another process failed first.
        if suite:
            validate(cases, chosen, time_limit=time_limit, finished=resume.agreed(cases, {}), budget=allowed)
        return

    if suite:
        counts = {chosen: sum(not case.refusal for case in cases), "recorded": len(_share(recorded, shard))}
        terminal.say("\n".join([outcomes.rests_on(counts), *lacks]), err=True)
    # This comes first, since it takes seconds and a budget must count them.
    against_recorded = validate_recorded(_share(recorded, shard))
    stored: list[tuple[Run, Path]] = []
    if suite:
        title = f"Validating {text.plural(len(cases), 'case')} with the {chosen} probe"
        title += ", which --probe auto took." if probe == "auto" else "."
        part = _part(suite, shard)
        with _writing_to(out):  # Found out now, and not after minutes of measuring.
            journal = resume.Journal(out, cases, chosen)
        if journal.measured:
            title += f" Resuming: an interrupted run measured {len(journal.measured)} of them."
        draft = resume.Draft(out, chosen, cases, part, name) if budget else None
        with closing(journal), progress(title, len(cases)) as advance:

            def on_result(result: CaseResult) -> None:
                with _writing_to(out):
                    journal.keep(result)
                if draft:
                    draft.keep(result)
                advance(progress_line(result))

            done = resume.agreed(cases, journal.measured)
            run = validate(cases, chosen, time_limit=time_limit, finished=done, budget=allowed, on_result=on_result)
            stored.append((run, add_run(out, run, shard=part, name=name or None)))
            journal.discard()
            if draft:
                draft.discard()
    if recorded:
        path = add_run(out, against_recorded, shard=_part(recorded, shard), name=name or None)
        stored.append((against_recorded, path))
    if stored := [(run, path) for run, path in stored if run.results]:
        _conclude(stored, out / "latest" / (f"shard-{shard[0]}-of-{shard[1]}" if shard else ""))
    else:
        click.echo("This shard has no cases.", err=True)


@click.command()
@click.argument("files", metavar="[FILE]...", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@reports_option
def recompare(files: Sequence[Path], reports: Path) -> None:
    """Compare today's estimates with stored measurements, without torch or a GPU.

    It takes the newest run, or the one in the given history files, and adds the outcome to the history as a new run.
    """
    stored = History(reports, files or None)
    earlier = stored.newest()
    if files and stored.damaged:
        raise InputError(f"{stored.damaged[0]} Leave it out to compare the others.")
    stored.require_intact(earlier, any_probe=True)
    if files and len(list(stored)) > 1:
        raise InputError("These files are of several runs. Give one run's at a time.")
    # A recorded run that ships with memtwin is judged by its kind, and by today's list of expected failures.
    shipped = {case.name: case for case in recorded_cases()} if any(case.source for case in earlier.cases) else {}
    details = [stored.details(case) or _lost(case) for case in earlier.cases]
    results = [
        compare_stored(shipped.get(result.case.name, result.case), result.measured) if result.measured else result
        for result in details
    ]
    warn(stored.damaged)
    if not any(result.measured for result in results):
        raise InputError(f"The run in {', '.join(earlier.files)} has no measurement to compare.")
    run = Run(earlier.evidence, results)
    path = add_run(reports, run, source=earlier)
    _conclude([(run, path)], reports / "latest")


def _obstacle(case: Case) -> str | None:
    """Why it would not run. The cases that ship with memtwin are sound, and so are not loaded."""
    is_own = case.path and builtin_folder() not in case.path.parents
    try:
        if case.problem or case.refusal or (is_own and not case.script):
            case.job()
    except InputError as error:
        return f"{'Refused' if case.refusal else 'Cannot run'}: {case.name}: {error}"
    return None


def _lost(record: CaseRecord) -> CaseResult:
    return CaseResult(Case(record.name, family=record.model), error="Its stored measurement is damaged.")


def _share(suite: list[Case], shard: tuple[int, int] | None) -> list[Case]:
    return suite[shard[0] - 1 :: shard[1]] if shard else suite


def _part(suite: list[Case], shard: tuple[int, int] | None) -> Shard | None:
    return Shard(*shard, digest([(case.name, case.hash) for case in suite])) if shard else None


def _measurable(probe: str, suite: list[Case]) -> tuple[str, list[Case], list[str]]:
    """The probe of this run, the cases that it is for, and a sentence on each thing that the machine lacks."""
    chosen, left_out = choose_for_all(probe, (case.system for case in suite))
    measured = {case.system for case in suite} - left_out.keys()
    # Only the trace and its CUDA counterpart need tools beyond their packages.
    lacks = machine.missing(probe) if any(TARGETS[system].without_gpu == "trace" for system in measured) else []
    for system, reason in left_out.items():
        count = sum(case.system == system for case in suite)
        lacks.append(f"Left out {text.plural(count, f'{system} case')}. {reason}")
        try:
            probes.choose(chosen, TARGETS[system])
        except InputError:
            suite = [case for case in suite if case.system != system]
        except ProbeError:
            pass  # The probe is for these cases and only the machine falls short, so the run keeps them as skipped.
    return chosen, suite, lacks


def _conclude(stored: Sequence[tuple[Run, Path]], folder: Path) -> None:
    # These bring in pandas, which `--list` and `--help` can do without.
    from memtwin.report.files import write_reports
    from memtwin.report.validation import short_report
    from memtwin.validation.summary import summarize

    runs = [run for run, _ in stored]
    summarized = [(run, summarize(run)) for run in runs]
    write_reports(summarized, folder)
    tables = [block for run, summary in reversed(summarized) for block in short_report(run, summary)]
    terminal.show([outcomes.rested_on(runs), *tables, "\n".join(map(outcomes.conclusion, reversed(runs)))])
    kept = " and ".join(str(path) for _, path in stored)
    terminal.say(f"The full report is {folder / 'report.md'}, with CSV and JSON beside it. The run is kept in {kept}.")
    for run in runs:
        if run.probe_never_ran:
            reason = next(result.error for result in run.results if result.probe_failed)
            raise ProbeError(f"The {run.evidence} probe measured no case. {reason}")
        if run.nothing_judged:
            raise ProbeError(f"The {run.evidence} probe could run no case here. {run.results[0].reason}")
    if not all(run.passed for run in runs):
        raise click.exceptions.Exit(1)


@contextmanager
def _writing_to(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}. Name another folder with --out.") from error
