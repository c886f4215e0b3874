"""`memtwin import`: a run that already happened in, `recorded` evidence out."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click

from memtwin.cli import options
from memtwin.errors import InputError
from memtwin.history.imported import Given, import_recording, store
from memtwin.megatron.readers.source import read_source
from memtwin.recorded.find import find_recordings
from memtwin.report import terminal
from memtwin.report.checkpoint import checkpoint_report
from memtwin.report.imported import imported_report, many_report
from memtwin.text import first_of, printable


@click.command("import", cls=options.JobCommand)
@click.argument("path", type=click.Path(exists=True, allow_dash=True, path_type=Path))
@click.option("--job", metavar="JOB", help="The run's job, as `estimate` takes it, where PATH does not hold it.")
@options.world_size_option
@options.gpu_option(default=None)
@options.megatron_options
@click.option(
    "--rank", type=click.IntRange(min=0), metavar="R", help="The rank of a snapshot or of TensorBoard events."
)
@click.option("--name", help="The case's name in the history.  [default: that of the file or folder]")
@click.option(
    "--date",
    type=click.DateTime(["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S"]),
    metavar="YYYY-MM-DD",
    help="When the run was, in UTC.  [default: that of TensorBoard's events, or now]",
)
@click.option("--out", type=options.FOLDER, help="Store the run in the history of this reports folder.")
@options.json_option
def import_run(
    path: Path,
    job: str | None,
    flags: Sequence[str],
    date: datetime | None,
    out: Path | None,
    as_json: bool,
    **said: Any,
) -> None:
    """Compare the memory that a run recorded with the estimate.

    PATH is a training log, a folder of TensorBoard events, a Megatron-LM test case or a tree of them, or a PyTorch
    memory snapshot. FLAGS are Megatron's, and supply or override the job.
    """
    if path.is_file() and path.suffix.lower() in (".h5", ".hdf5"):
        if out:
            raise InputError("A checkpoint holds weights and no run, so there is no case to store. Drop --out.")
        _import_checkpoint(path, flags, said["world_size"], as_json)
        return

    warnings: list[str] = []
    recordings = find_recordings(path, warnings)
    if job:
        given_job = read_source(job)
        recordings = [
            replace(each, description=given_job._replace(failure=each.description.failure)) for each in recordings
        ]
    many = len(recordings) > 1
    if many and said["name"]:
        raise InputError(f"{path} holds {len(recordings)} runs, and --name can name only one. Drop it.")
    given = Given(flags, date=date and date.replace(tzinfo=UTC), **said)
    imports, problems = [], []
    for recording in recordings:
        try:
            imports.append(import_recording(recording, given))
        except InputError as problem:
            problems.append(problem)
            warnings.append(f"{recording.name} is left out: {problem}")
    if not imports:
        raise problems[-1]
    if out and not any(imported.job for imported in imports):
        raise InputError(f"Nothing is stored, since a case needs its job. {imports[0].problem}")

    concerned = defaultdict(list)
    for imported in imports:
        own = [*imported.measured.warnings, *(imported.job.warnings if imported.job else ())]
        if not imported.job:
            own.append(f"There is no estimate{', and nothing is stored' if out else ''}. {imported.problem}")
        for line in own:
            concerned[line].append(imported.name)
    for line, names in concerned.items():
        warnings.append(line if len(names) == len(recordings) else f"{first_of(names)}: {line}")
    stored = store(out, imports, given, warnings) if out else []
    options.warn(warnings)
    if as_json:
        runs = [imported.to_dict() for imported in imports]
        click.echo(json.dumps(runs[-1] | ({"runs": runs} if many else {})))
    else:
        terminal.show(many_report(imports) if many else imported_report(imports[0]))
    for file in stored:
        click.echo(printable(f"Stored in {file}"), err=True)


def _import_checkpoint(path: Path, flags: Sequence[str], world_size: int | None, as_json: bool) -> None:
    from memtwin.fastertransformer.checkpoint import import_checkpoint

    profile = import_checkpoint(path, flags=flags, world_size=world_size)
    options.warn(profile.warnings)
    if as_json:
        click.echo(json.dumps(profile.to_dict()))
    else:
        terminal.show(checkpoint_report(profile))
