"""`memtwin gate`, `calibrate` and `dashboard`: the commands that read the history."""

import json
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click

from memtwin import text
from memtwin.cli.options import FILE, json_option, reports_option, warn
from memtwin.errors import InputError
from memtwin.history.baseline import accept_runs
from memtwin.history.calibrate import fit_calibrations
from memtwin.history.calibration import write_calibrations
from memtwin.history.gate import accepted_runs, run_gate, runs_with
from memtwin.history.records import RunRecord
from memtwin.history.storage import write_text
from memtwin.history.store import History
from memtwin.report import markdown, terminal
from memtwin.report.calibration import calibration_report
from memtwin.report.gate import describe_run, describe_series, gate_json, gate_lines, gate_report, junit
from memtwin.text import printable
from memtwin.validation.status import FAILING

_baseline_option = click.option("--baseline", type=FILE, help="The accepted baseline.  [default: DIR/baseline.json]")


@click.command()
@click.argument("patterns", metavar="[CASE]...", nargs=-1)
@reports_option
@_baseline_option
@click.option("--accept", is_flag=True, help="Make the newest run the baseline, in place of judging it.")
@click.option(
    "--evidence",
    type=click.Choice([kind for kind in text.EVIDENCE if kind != "twin"]),
    help="Take only runs of this kind.  [default: all kinds]",
)
@click.option("--strict", is_flag=True, help="Also fail on a job that changed and grew, or that does not fit its GPU.")
@json_option
def gate(
    patterns: Sequence[str],
    reports: Path,
    baseline: Path | None,
    accept: bool,
    evidence: str | None,
    strict: bool,
    as_json: bool,
) -> None:
    """Compare the newest run of each series with its baseline; exit with 1 if one regressed.

    The baseline is the accepted one, or else the run before. It writes DIR/gate.md and DIR/gate.xml (JUnit).
    A CASE is a name or a glob of names, and limits the gate to those cases. With --accept, it picks the runs that have
    them, and those are accepted whole.
    """
    history = History(reports)
    if accept:
        _accept(history, patterns, evidence, baseline or reports / "baseline.json", as_json)
        return

    for stale in (reports / "gate.md", reports / "gate.xml"):
        with suppress(OSError):  # Writing it says what is wrong.
            stale.unlink()
    results = run_gate(history, baseline, patterns, evidence, strict=strict)
    passed, unwritten = all(result.passed for result in results), None
    warnings, judged = history.damaged, [result.run.files for result in results]
    older = [run for run in history.latest if run.files not in judged and evidence in (None, run.evidence)]
    if older and not patterns:
        named = "; ".join(f"{describe_series(run)} of {run.started:%Y-%m-%d}" for run in older)
        warnings.append(f"Passed over, since they are from earlier nights and have no accepted baseline: {named}.")
    warn(warnings)
    try:
        write_text(reports / "gate.md", markdown.document("memtwin gate", gate_report(results, warnings)))
        write_text(reports / "gate.xml", junit(results))
    except InputError as error:
        unwritten = error
    if not as_json:
        terminal.say("\n".join(gate_lines(results)))
    elif not (passed and unwritten):
        click.echo(json.dumps(gate_json(results, warnings)))
    if passed and unwritten:
        raise InputError(f"The gate passed, but its report is not written. {unwritten}")
    if not passed:
        warn([str(unwritten)] if unwritten else [])
        kinds = {finding.kind for result in results for finding in result.failures}
        if not as_json and "does not fit" in kinds:
            terminal.say("A case that does not fit fails --strict until its job or GPU changes. Try `memtwin fit`.")
        elif not as_json:
            for run in (result.run for result in results if not result.passed):
                _advise_accepting(run, history)
        raise click.exceptions.Exit(1)


def _advise_accepting(run: RunRecord, history: History) -> None:
    if run.has_figures and not (run.absent_shards or history.lost_since(run)):
        is_current = any(run.files == each.files for each in history.current())
        which = "" if is_current else f" --evidence {run.evidence} {shlex.quote(run.cases[0].name)}"
        terminal.say(f"Where the change is meant, `memtwin gate --accept{which}` makes this run the baseline.")


def _accept(history: History, patterns: Sequence[str], evidence: str | None, path: Path, as_json: bool) -> None:
    runs = runs_with(history, patterns, evidence) if patterns else history.current(evidence)
    if not runs:
        raise InputError(f"None of the newest runs has a case {' or '.join(map(repr, patterns))}.")
    warn(history.damaged)
    for run in runs:
        history.require_intact(run, any_probe=not evidence)
    if dropped := ", ".join(accept_runs(path, runs)):
        warn([f"The baseline loses the cases that this run lacks: {dropped}. To keep them, run all and accept again."])
    cases = [case for run in runs for case in run.cases]
    warn(f"{case.name} does not pass, and is accepted as it is." for case in cases if case.status in FAILING)
    if as_json:
        click.echo(json.dumps({"schema": 1, "baseline": str(path), "accepted": [case.name for case in cases]}))
        return
    for run in runs:
        terminal.say(f"Accepted {text.plural(len(run.cases), 'case')} into {path}: {describe_run(run)}.")


@click.command()
@reports_option
@click.option("--out", type=FILE, help="Where the factors go.  [default: DIR/calibration.json]")
def calibrate(reports: Path, out: Path | None) -> None:
    """Fit factors of measured over estimated memory, for `estimate --calibration`."""
    history = History(reports)
    history.newest()
    calibrations = fit_calibrations(reversed(history))
    warn(history.damaged)
    if not calibrations:
        raise InputError(f"No run in {reports} compared a case, so there is nothing to fit.")
    out = out or reports / "calibration.json"
    write_calibrations(out, calibrations)
    terminal.show(calibration_report(calibrations))
    terminal.say(f"`memtwin estimate --calibration {out}` applies the proposed factors.")


@click.command()
@reports_option
@_baseline_option
@click.option("--out", type=FILE, help="Where the page goes.  [default: DIR/dashboard.html]")
def dashboard(reports: Path, baseline: Path | None, out: Path | None) -> None:
    """Write the history as one HTML page that works offline."""
    from memtwin.report.dashboard import dashboard_page

    history = History(reports)
    out = out or reports / "dashboard.html"
    write_text(out, dashboard_page(history, accepted_runs(history, baseline)))
    warn(history.damaged)
    click.echo(printable(f"The dashboard is {out}."))
