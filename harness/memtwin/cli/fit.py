"""`memtwin fit`: a model and a cluster in, the layouts that fit out."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from memtwin.cli import options
from memtwin.fit.largest import MOST, largest
from memtwin.fit.search import search
from memtwin.megatron.job import Job
from memtwin.megatron.load import load_job
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.source import read_source
from memtwin.megatron.twin import estimate
from memtwin.planning import factors_for
from memtwin.report import terminal
from memtwin.report.layouts import flag_lines, largest_report, search_report
from memtwin.text import Block, printable


@click.command(cls=options.JobCommand)
@options.source_argument
@options.world_size_option
@options.gpu_option()
@options.gpu_memory_option
@options.cluster_options
@options.megatron_options
@options.stack_options
@options.imbalance_option
@click.option(
    "--largest", "setting", type=click.Choice(list(MOST)), help="Keep the job's layout, and find how far this can go."
)
@options.calibration_options
@options.json_option
def fit(
    source: Path | None,
    flags: Sequence[str],
    vocab_size: int | None,
    expert_imbalance: float | None,
    nvlink_domain: int | None,
    setting: str | None,
    calibration: Path | None,
    all_factors: bool,
    as_json: bool,
    **given: Any,
) -> None:
    """List the parallel layouts in which a model fits, best first, as flags to paste.

    Searches TP, PP and its split, CP, EP, expert TP, FSDP, micro-batch size and recompute. JOB is as for `estimate`.
    Those that FLAGS set are kept, and so are those in a model_config.yaml or a pasted command.
    """
    options.require_job(source, flags)
    description, flags = read_source(source), options.with_options(flags, vocab_size, expert_imbalance)
    if calibration:
        given["factors"] = factors_for(calibration, all_factors, description, given)
    if setting:
        job, content, blocks, lines = _largest(description, flags, setting, given)
    else:
        found = search(description, flags=flags, nvlink_domain=nvlink_domain, **given)
        options.warn(found.warnings)
        job, content, blocks, lines = found.nearest.job, found.to_dict(), [*search_report(found)], [*flag_lines(found)]
    if calibration:
        from memtwin.history.calibration import apply_calibration
        from memtwin.report.calibration import calibrated_report

        calibrated = apply_calibration(calibration, replace(estimate(job), warnings=()), all_factors=all_factors)
        options.warn(calibrated.profile.warnings)
        content["calibration"] = calibrated.to_dict()["calibration"]
        blocks += calibrated_report(calibrated, "the job as it is given" if setting else "the first layout")
    if as_json:
        click.echo(json.dumps(content))
        return
    terminal.show(blocks)
    if lines:
        click.echo(printable("\n" + "\n".join(lines)))


def _largest(
    description: Description, flags: Sequence[str], setting: str, given: dict[str, Any]
) -> tuple[Job, dict[str, Any], list[Block], list[str]]:
    """The job, and the answer as JSON, as a report and as flags."""
    job = load_job(description, flags=flags, **given)
    given["world_size"] = job.world_size
    found = largest(job, setting, lambda further: load_job(description, flags=[*flags, *further], **given))
    options.warn(job.warnings)
    return job, found.to_dict(), [*largest_report(job, found)], [shlex.join(found.flags)] if found.value else []
