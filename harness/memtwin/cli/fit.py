"""`memtwin fit`: a model and a cluster in, the layouts that fit out."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from memtwin.cli import options
from memtwin.fit.largest import MOST, largest
from memtwin.fit.search import search
from memtwin.megatron.load import load_job
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.source import read_source
from memtwin.report import terminal
from memtwin.report.layouts import flag_lines, largest_report, search_report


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
@options.json_option
def fit(
    source: Path | None,
    flags: Sequence[str],
    vocab_size: int | None,
    expert_imbalance: float | None,
    node_size: int | None,
    nvlink_domain: int | None,
    setting: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """List the parallel layouts in which a model fits, best first, as flags to paste.

    Searches TP, PP and its split, CP, EP, expert TP, FSDP, micro-batch size and recompute. JOB is as for `estimate`.
    Those that FLAGS set are kept, and so are those in a model_config.yaml or a pasted command.
    """
    options.require_job(source, flags)
    description, flags = read_source(source), options.with_options(flags, vocab_size, expert_imbalance)
    if setting:
        _show_largest(description, flags, setting, as_json, given)
        return
    found = search(description, flags=flags, node_size=node_size, nvlink_domain=nvlink_domain, **given)
    options.warn(found.warnings)
    if as_json:
        click.echo(json.dumps(found.to_dict()))
        return
    terminal.show(search_report(found))
    click.echo("\n" + "\n".join(flag_lines(found)))


def _show_largest(
    description: Description, flags: Sequence[str], setting: str, as_json: bool, given: dict[str, Any]
) -> None:
    job = load_job(description, flags=flags, **given)
    given["world_size"] = job.world_size
    found = largest(job, setting, lambda further: load_job(description, flags=[*flags, *further], **given))
    options.warn(job.warnings)
    if as_json:
        click.echo(json.dumps(found.to_dict()))
        return
    terminal.show(largest_report(job, found))
    if found.value:
        click.echo("\n" + shlex.join(found.flags))
