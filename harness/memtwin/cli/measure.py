"""`memtwin measure`: a job, or the user's own training script, in; a measured profile out."""

import json
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from memtwin import probes
from memtwin.cli import options
from memtwin.cli.profile import JOB_HELP, loader
from memtwin.errors import InputError
from memtwin.measurement import judged
from memtwin.megatron import script as scripts
from memtwin.megatron.job import Job
from memtwin.megatron.job.script import ScriptJob
from memtwin.probes.targets import TARGETS
from memtwin.profile import Profile
from memtwin.report import terminal
from memtwin.report.measurement import measurement_report
from memtwin.systems import DEFAULT, AnyJob
from memtwin.text import printable


@click.command(cls=options.JobCommand, epilog=JOB_HELP)
@options.probe_option()
@options.time_limit_option
@click.option(
    "--script",
    type=click.Path(exists=True, dir_okay=False),
    callback=lambda context, option, path: path and (path,),
    help="Run this training script of yours. It gets the flags of JOB and FLAGS.",
)
@click.option("--out", type=options.FOLDER, metavar="DIR", help="Store the run in the history of this reports folder.")
@click.option("--snapshot", type=options.FILE, help="Write the fullest rank's allocations for PyTorch's memory_viz.")
@options.job_options
def measure(
    probe: str,
    time_limit: float,
    script: Sequence[str] | None,
    out: Path | None,
    snapshot: Path | None,
    ranks: Sequence[int],
    modules: bool,
    as_json: bool,
    **description: Any,
) -> None:
    """Run two steps of the real model, report its memory, and say whether it fits."""
    if description["system"] != DEFAULT and (script or out or snapshot):
        raise click.UsageError("--script, --out and --snapshot are for Megatron's jobs only.")
    if snapshot and not snapshot.parent.is_dir():
        raise InputError(f"Cannot write {snapshot}: there is no folder {snapshot.parent}.")
    job = _script_job(script, **description) if script else loader(**description)(())
    target = TARGETS[job.system]
    chosen = probes.choose(probe, target)
    if probe == "auto" and probes.is_leader():
        click.echo(f"--probe auto took {chosen}.", err=True)
    with TemporaryDirectory() as folder:
        with _progress(always=bool(script)) as show:
            snapshots = Path(folder) if snapshot else None
            profile = probes.measure(
                job, chosen, ranks or None, time_limit, target, snapshots=snapshots, on_progress=show
            )
        if not probes.is_leader():
            return
        measurement = judged(job, profile)
        options.warn([*job.warnings, *profile.warnings])
        if as_json:
            click.echo(json.dumps(measurement.to_dict()))
        else:
            terminal.show(measurement_report(measurement, modules))
        if out:
            click.echo(printable(f"Stored in {_store(out, job, profile)}"), err=True)
        if snapshot:
            _keep_snapshot(profile, Path(folder), snapshot)


def _script_job(
    script: Sequence[str],
    source: Any,
    flags: Sequence[str],
    vocab_size: int | None,
    expert_imbalance: float | None,
    system: str,
    torch_version: str | None,
    te_version: str | None,
    host_memory: float | None,
    **given: Any,
) -> ScriptJob:
    """Without a JOB to override, FLAGS need not be Megatron's."""
    if torch_version or te_version or host_memory:
        raise click.UsageError("--torch-version, --te-version and --host-memory have no meaning with --script.")
    typed, overriding = ((), flags) if source else (flags, ())
    overriding = options.with_options(overriding, vocab_size, expert_imbalance)
    return scripts.load_script(Path(script[0]), source, arguments=[*script[1:], *typed], flags=overriding, **given)


@contextmanager
def _progress(*, always: bool) -> Iterator[Callable[[str], None]]:
    """A terminal gets one line that changes. A log gets a line for each stage of a script's run."""
    if not probes.is_leader() or not sys.stderr.isatty():
        yield (
            lambda line: (
                click.echo(terminal.fitted(f"{line}.", err=True), err=True) if always and probes.is_leader() else None
            )
        )
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as shown:
        task = shown.add_task("", total=None)
        yield lambda line: shown.update(task, description=terminal.fitted(line, err=True))


def _store(reports: Path, job: AnyJob, profile: Profile) -> Path:
    from memtwin.history.imported import shareable
    from memtwin.history.store import add_run
    from memtwin.validation.cases import Case
    from memtwin.validation.run import Run, compare_stored

    if isinstance(job, ScriptJob):
        case = Case(job.script.stem, scripts.definition(job))
    else:
        assert isinstance(job, Job)
        case = Case.of("measured", shareable(job))
    return add_run(reports, Run(profile.evidence, [compare_stored(case, profile)]))


def _keep_snapshot(profile: Profile, folder: Path, path: Path) -> None:
    """Under torchrun, the folder has only this process's ranks."""
    written = [rank for rank in profile.ranks if (folder / str(rank.rank)).exists()]
    if not written:
        options.warn([f"{path} was not written, since the run did not finish its steps."])
        return
    fullest = max(written, key=lambda rank: rank.peak_bytes or 0).rank
    shutil.copyfile(folder / str(fullest), path)
    click.echo(printable(f"Rank {fullest}'s allocations are in {path}. Drop it on pytorch.org/memory_viz."), err=True)
