"""`memtwin estimate` and `memtwin measure`: one job in, one profile out."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from memtwin import systems
from memtwin.assessment import assess
from memtwin.cli import options
from memtwin.report import terminal
from memtwin.report.profile import estimate_report, measurement_report
from memtwin.text import printable

_JOB_HELP = """JOB is a model_config.yaml, a training log, a pasted command, a Megatron-Bridge run config, a Hugging
Face config.json or a model's name, such as llama3-70b. FLAGS are Megatron's, and override it.

With --system deepspeed or fastertransformer, JOB is the model's config and FLAGS are that system's."""


@click.command(cls=options.JobCommand, epilog=_JOB_HELP)
@options.job_options
@options.calibration_options
@click.option("--check", is_flag=True, help="Exit with 1 unless the verdict is 'fits'.")
def estimate(
    ranks: Sequence[int],
    modules: bool,
    as_json: bool,
    calibration: Path | None,
    all_factors: bool,
    check: bool,
    **description: Any,
) -> None:
    """Predict each GPU's memory and say whether the job fits, without torch or a GPU."""
    load = _loader(**description)
    job = load(())
    assessment = assess(
        job,
        ranks or None,
        calibration=calibration,
        all_factors=all_factors,
        reload=partial(load, world_size=job.world_size),
    )
    if check and not assessment.verdict:
        raise click.UsageError(f"--check needs a verdict, and memtwin gives none for {job.system}.")
    options.warn(assessment.profile.warnings)
    if flags := " ".join(assessment.profile.unmodelled):
        message = f"WARNING: THE ESTIMATE MAY BE WRONG. These flags affect memory and are not modelled: {flags}"
        click.secho(printable(message), err=True, fg="red", bold=True)
    if as_json:
        click.echo(json.dumps(assessment.to_dict()))
    else:
        terminal.show(estimate_report(job, assessment, modules))
    if check and assessment.verdict and assessment.verdict.answer != "fits":
        raise click.exceptions.Exit(1)


@click.command(cls=options.JobCommand, epilog=_JOB_HELP)
@options.probe_option()
@options.time_limit_option
@options.job_options
def measure(
    probe: str, time_limit: float, ranks: Sequence[int], modules: bool, as_json: bool, **description: Any
) -> None:
    """Run two steps of the real model and report its memory."""
    from memtwin import probes
    from memtwin.probes.targets import TARGETS

    job = _loader(**description)(())
    chosen = probes.choose(probe, TARGETS[description["system"]])
    if probe == "auto" and probes.is_leader():
        click.echo(f"--probe auto took {chosen}.", err=True)
    profile = systems.measure(job, chosen, ranks or None, time_limit)
    if not probes.is_leader():
        return
    options.warn([*job.warnings, *profile.warnings])
    if as_json:
        click.echo(json.dumps(profile.to_dict()))
    else:
        terminal.show(measurement_report(job, profile, modules))


def _loader(
    source: Path | None, flags: Sequence[str], vocab_size: int | None, expert_imbalance: float | None, **given: Any
) -> Callable[..., Any]:
    """Gives a function that loads the job with further flags."""
    options.require_job(source, flags)
    content = systems.system_named(given["system"]).read_source(source)
    flags = options.with_options(flags, vocab_size, expert_imbalance)
    return lambda further, **changes: systems.load_job(content, flags=[*flags, *further], **given | changes)
