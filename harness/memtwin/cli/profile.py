"""`memtwin estimate`: one job in, one profile out."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from memtwin import systems
from memtwin.assessment import assess
from memtwin.cli import options
from memtwin.profile import Profile
from memtwin.report import terminal
from memtwin.report.profile import estimate_report
from memtwin.text import printable

JOB_HELP = """JOB is a launch script or command (- for standard input), a training log, a model_config.yaml, a
Megatron-Bridge or W&B config, a config.json, or a name such as llama3-70b or Qwen/Qwen3-8B.
FLAGS are Megatron's, and override it.

With --system deepspeed or fastertransformer, JOB is the model's config and FLAGS are that system's."""


@click.command(cls=options.JobCommand, epilog=JOB_HELP)
@options.job_options
@options.node_size_option
@options.calibration_options
@click.option("--snapshot", type=options.FILE, help="Write the fullest rank's step for PyTorch's memory_viz.")
@click.option("--check", is_flag=True, help="Exit with 1 unless the verdict is 'fits'.")
def estimate(
    ranks: Sequence[int],
    modules: bool,
    as_json: bool,
    calibration: Path | None,
    all_factors: bool,
    check: bool,
    snapshot: Path | None,
    **description: Any,
) -> None:
    """Predict each GPU's memory and say whether the job fits, without torch or a GPU."""
    load = loader(**description)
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
    if snapshot:
        _write_timeline(snapshot, job, assessment.profile)
    options.warn(assessment.profile.warnings)
    if flags := " ".join(assessment.profile.unmodelled):
        message = f"WARNING: THE ESTIMATE MAY BE WRONG. These may affect memory and are not modelled: {flags}"
        click.secho(printable(message), err=True, fg="red", bold=True)
    if as_json:
        click.echo(json.dumps(assessment.to_dict()))
    else:
        terminal.show(estimate_report(job, assessment, modules))
    if check and assessment.verdict and assessment.verdict.answer != "fits":
        raise click.exceptions.Exit(1)


def _write_timeline(path: Path, job: Any, profile: Profile) -> None:
    from memtwin.megatron.twin.timeline import timeline
    from memtwin.memory_viz import write_snapshot

    if job.system != systems.DEFAULT:
        raise click.UsageError("--snapshot is for Megatron jobs only.")
    write_snapshot(path, timeline(job, max(profile.ranks, key=lambda rank: rank.peak_bytes or 0).rank))


def loader(
    source: Path | None, flags: Sequence[str], vocab_size: int | None, expert_imbalance: float | None, **given: Any
) -> Callable[..., Any]:
    """Gives a function that loads the job with further flags."""
    options.require_job(source, flags)
    content = systems.system_named(given["system"]).read_source(source)
    flags = options.with_options(flags, vocab_size, expert_imbalance)
    return lambda further, **changes: systems.load_job(content, flags=[*flags, *further], **given | changes)
