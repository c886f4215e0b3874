"""`memtwin estimate` and `memtwin measure`: one job in, one profile out."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import click

from memtwin import systems
from memtwin.cli.options import (
    JobCommand,
    job_options,
    probe_option,
    require_job,
    time_limit_option,
    warn,
    with_options,
)
from memtwin.fit.routing import routing
from memtwin.fit.savings import savings
from memtwin.fit.verdict import FITS, judge
from memtwin.megatron.job import Job
from memtwin.megatron.readers.source import read_source
from memtwin.profile import Profile
from memtwin.report.text import Block
from memtwin.systems import AnyJob


@click.command(cls=JobCommand)
@job_options
@click.option(
    "--calibration", type=click.Path(dir_okay=False, path_type=Path), help="Apply the factors that `calibrate` wrote."
)
def estimate(ranks: Sequence[int], modules: bool, as_json: bool, calibration: Path | None, **description: Any) -> None:
    """Predict each GPU's memory and say whether the job fits, without torch or a GPU.

    JOB is a model_config.yaml, a training log, a pasted command, a Megatron-Bridge run config, a Hugging Face
    config.json or a model's name, such as llama3-70b. FLAGS are Megatron's, and override it.

    With --system deepspeed or fastertransformer, JOB is the model's config and FLAGS are that system's.
    """
    load = _loader(**description)
    job = load(())
    profile = raw = systems.estimate(job, ranks or None)
    calibrated = None
    if calibration:
        from memtwin.history.calibration import apply_calibration

        calibrated = apply_calibration(calibration, raw)
        profile = calibrated.profile
    warn(profile.warnings)
    if profile.unmodelled:
        flags = " ".join(profile.unmodelled)
        message = f"WARNING: THE ESTIMATE MAY BE WRONG. These flags affect memory and are not modelled: {flags}"
        click.secho(message, err=True, fg="red", bold=True)

    verdict, changes = None, []
    if isinstance(job, Job):
        verdict = judge(job, profile)
        if verdict.as_modelled != FITS:
            reload = cast("Callable[[Sequence[str]], Job]", partial(load, world_size=job.world_size))
            changes = savings(job, systems.estimate(job) if ranks else raw, reload)
    uneven = routing(job, raw) if isinstance(job, Job) and job.settings.num_experts else None
    if as_json:
        fit = {"fit": verdict.to_dict() | {"savings": [change.to_dict() for change in changes]}} if verdict else {}
        click.echo(
            json.dumps((calibrated or profile).to_dict() | fit | ({"routing": uneven.to_dict()} if uneven else {}))
        )
        return
    from memtwin.report import terminal
    from memtwin.report.profile import plain_verdict
    from memtwin.report.verdict import routing_report, verdict_report

    blocks = _figures(job, profile, modules)
    if uneven:
        blocks.append(routing_report(uneven))
    if calibrated:
        from memtwin.report.calibration import calibrated_report

        blocks += calibrated_report(calibrated)
    ending = (
        verdict_report(job, verdict, changes) if verdict and isinstance(job, Job) else [plain_verdict(job, profile)]
    )
    terminal.show([*blocks, *ending])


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

    With --system deepspeed or fastertransformer, JOB is the model's config and FLAGS are that system's.
    """
    from memtwin import probes

    job = _loader(**description)(())
    chosen = systems.choose(probe, description["system"])
    if probe == "auto" and probes.is_leader():
        click.echo(f"--probe auto took {chosen}.", err=True)
    profile = systems.measure(job, chosen, ranks or None, time_limit)
    if not probes.is_leader():
        return
    warn([*job.warnings, *profile.warnings])
    if as_json:
        click.echo(json.dumps(profile.to_dict()))
        return
    from memtwin.report import terminal
    from memtwin.report.profile import plain_verdict

    terminal.show([*_figures(job, profile, modules), plain_verdict(job, profile)])


def _loader(
    source: Path | None, flags: Sequence[str], vocab_size: int | None, expert_imbalance: float | None, **options: Any
) -> Callable[..., AnyJob]:
    """Gives the job with further flags. A long log is read once, however many changes are tried."""
    require_job(source, flags)
    read: Any = read_source(source) if options["system"] == "megatron" else source

    def load(further: Sequence[str], **changes: Any) -> AnyJob:
        return systems.load_job(
            read, flags=[*with_options(flags, vocab_size, expert_imbalance), *further], **options | changes
        )

    return load


def _figures(job: AnyJob, profile: Profile, modules: bool) -> list[Block]:
    from memtwin.report.modules import module_report
    from memtwin.report.profile import profile_report

    return [*profile_report(job, profile), *(module_report(profile) if modules else ())]
