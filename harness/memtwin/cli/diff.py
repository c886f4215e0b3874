"""`memtwin diff`: two jobs, profiles or stored runs in, and what accounts for the change in the peak out."""

import json
from collections.abc import Sequence
from typing import Any

import click

from memtwin.cli import options
from memtwin.errors import InputError
from memtwin.history.sides import job_side, stored_sides
from memtwin.report import terminal
from memtwin.report.difference import difference_report, runs_report
from memtwin.systems import DEFAULT, SYSTEMS
from memtwin.validation.difference import Difference, Side


@click.command(cls=options.JobCommand)
@click.argument("a")
@click.argument("b", required=False)
@click.option("--system", type=click.Choice(list(SYSTEMS)), default=DEFAULT, help="What runs the model.")
@options.world_size_option
@options.gpu_option(default=None)
@options.megatron_options
@options.json_option
def diff(a: str, b: str | None, flags: Sequence[str], vocab_size: int | None, as_json: bool, **given: Any) -> None:
    """Say what differs between A and B, and what accounts for the change in the peak.

    Each is a JOB as for `estimate`, a case's name, a profile that --json printed, or a stored run: a history file, a
    results.json or a reports folder. RUN:CASE picks a case of a run. Options and FLAGS apply to both jobs. Without B,
    B is A with FLAGS.
    """
    if not b and not flags:
        raise click.UsageError("Name B, or give the flags that make B of A after a lone '--'.")
    given = {name: value for name, value in given.items() if value}
    stored = stored_sides(a), stored_sides(b) if b else None
    changes_job = flags or vocab_size or given.keys() - {"system"}
    if stored[0] and (not b or (stored[1] and changes_job)):
        raise click.UsageError("Flags and options change a job, and cannot change what is stored.")

    def estimated(source: str, own: Sequence[str], other: str) -> list[Side]:
        try:
            return [job_side(source, flags=options.with_options(own, vocab_size), **given)]
        except InputError:
            # A recorded or imported case has no file, so `CASE RUN:CASE` estimates the job that the run holds.
            if not changes_job and other.endswith(f":{source}") and (found := stored_sides(other, estimated=True)):
                return found
            raise

    first = stored[0] or estimated(a, flags if b else (), b or "")
    second = stored[1] or estimated(b or a, flags, a)

    differences = sorted(_paired(first, second), key=lambda each: -abs(each.change_bytes))
    if not differences:
        raise InputError(f"{a} and {b} have no case in common. Pick one of a run's cases, as in RUN:CASE.")
    options.warn(warning for side in differences[0] for warning in side.profile.warnings)
    for side in differences[0]:
        if side.profile.evidence == "twin" and side.profile.unmodelled:
            options.warn(
                [f"{side.name}: NOT MODELLED, so its figures may be wrong: {' '.join(side.profile.unmodelled)}"]
            )
    only = {
        "A": [side.name for side in first if not any(each.a is side for each in differences)],
        "B": [side.name for side in second if not any(each.b is side for each in differences)],
    }
    many = len(first) > 1 and len(second) > 1
    if as_json:
        cases = {"cases": [each.to_dict() for each in differences], "only_in_a": only["A"], "only_in_b": only["B"]}
        click.echo(json.dumps({"schema": 1, **differences[0].to_dict(), **(cases if many else {})}))
    else:
        terminal.show(runs_report(differences, only) if many else difference_report(differences[0]))


def _paired(first: Sequence[Side], second: Sequence[Side]) -> list[Difference]:
    """Cases of runs pair by name or, where one was renamed, by job."""
    if len(first) == len(second) == 1:
        return [Difference(first[0], second[0])]
    named = {side.name: side for side in first}
    gone = [side for side in first if all(side.name != other.name for other in second)]
    pairs = ((named.get(new.name) or next((old for old in gone if old.job == new.job), None), new) for new in second)
    return [Difference(old, new) for old, new in pairs if old]
