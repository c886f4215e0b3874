"""`memtwin estimate` and `memtwin measure`: one job in, one profile out."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from memtwin import systems
from memtwin.cli.options import (
    JobCommand,
    job_options,
    probe_option,
    require_job,
    time_limit_option,
    warn,
    with_vocabulary,
)
from memtwin.profile import Profile
from memtwin.systems import AnyJob


@click.command(cls=JobCommand)
@job_options
def estimate(ranks: Sequence[int], modules: bool, as_json: bool, **description: Any) -> None:
    """Predict each GPU's memory, without torch or a GPU.

    JOB is a model_config.yaml, a training log, a pasted command, a Megatron-Bridge run config, a Hugging Face
    config.json or a model's name, such as llama3-70b. FLAGS are Megatron's, and override it.
    """
    job = _load(**description)
    profile = systems.estimate(job, ranks or None)
    warn(profile.warnings)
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

    JOB is a model_config.yaml, a training log, a pasted command, a Megatron-Bridge run config, a Hugging Face
    config.json or a model's name, such as llama3-70b. FLAGS are Megatron's, and override it.
    """
    from memtwin import probes

    job = _load(**description)
    chosen = systems.choose(probe, description["system"])
    if probe == "auto" and probes.is_leader():
        click.echo(f"--probe auto took {chosen}.", err=True)
    profile = systems.measure(job, chosen, ranks or None, time_limit)
    if probes.is_leader():
        warn([*job.warnings, *profile.warnings])
        _print(job, profile, modules, as_json)


def _load(source: Path | None, flags: Sequence[str], vocab_size: int | None, **options: Any) -> AnyJob:
    require_job(source, flags)
    return systems.load_job(source, flags=with_vocabulary(flags, vocab_size), **options)


def _print(job: AnyJob, profile: Profile, modules: bool, as_json: bool) -> None:
    if as_json:
        click.echo(json.dumps(profile.to_dict()))
        return
    from memtwin.report import terminal
    from memtwin.report.modules import module_report
    from memtwin.report.profile import profile_report

    terminal.show([*profile_report(job, profile), *(module_report(profile) if modules else ())])
