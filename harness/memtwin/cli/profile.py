"""`memtwin estimate` and `memtwin measure`: one job in, one profile out."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from memtwin.cli.options import JobCommand, job_options, probe_option, time_limit_option
from memtwin.job import Job, load_job
from memtwin.profile import Profile


@click.command(cls=JobCommand)
@job_options
def estimate(ranks: Sequence[int], modules: bool, as_json: bool, **description: Any) -> None:
    """Predict each GPU's memory, without torch or a GPU.

    JOB is a Megatron-LM model_config.yaml. FLAGS are Megatron's, and override the file.
    """
    from memtwin import twin

    job = _load(**description)
    profile = twin.estimate(job, ranks or None)
    _warn(profile.warnings)
    if profile.unmodelled:
        flags = " ".join(profile.unmodelled)
        message = f"WARNING: THE ESTIMATE MAY BE WRONG. These flags affect memory and are not modelled: {flags}"
        click.secho(message, err=True, fg="red", bold=True)
    _print(job, profile, modules, as_json)


@click.command(cls=JobCommand)
@probe_option
@time_limit_option
@job_options
def measure(
    probe: str, time_limit: float, ranks: Sequence[int], modules: bool, as_json: bool, **description: Any
) -> None:
    """Run two steps of the real model and report its memory.

    JOB is a Megatron-LM model_config.yaml. FLAGS are Megatron's, and override the file.
    """
    from memtwin import probes

    job = _load(**description)
    chosen = probes.choose(probe)
    if probe == "auto" and probes.is_leader():
        click.echo(f"--probe auto took {chosen}.", err=True)
    profile = probes.measure(job, chosen, ranks or None, time_limit)
    if probes.is_leader():
        _warn([*job.warnings, *profile.warnings])
        _print(job, profile, modules, as_json)


def _load(source: Path | None, flags: Sequence[str], vocab_size: int | None, **options: Any) -> Job:
    if source is None and not flags:
        raise click.UsageError("Name a model_config.yaml, or give Megatron's flags after a lone '--'.")
    if vocab_size:
        flags = [*flags, "--vocab-size", str(vocab_size)]
    return load_job(source, flags=flags, **options)


def _warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        click.secho(f"Warning: {warning}", err=True, fg="yellow")


def _print(job: Job, profile: Profile, modules: bool, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(profile.to_dict()))
        return
    from memtwin.report import terminal
    from memtwin.report.modules import module_report
    from memtwin.report.profile import profile_report

    terminal.show([*profile_report(job, profile), *(module_report(profile) if modules else ())])
