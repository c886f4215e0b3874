"""`memtwin fit`: a model and a cluster in, the layouts that fit out."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from memtwin.cli import options
from memtwin.fit.search import search
from memtwin.megatron.readers.source import read_source
from memtwin.report import terminal
from memtwin.report.verdict import flag_lines, search_report


@click.command(cls=options.JobCommand)
@options.source_argument
@options.world_size_option
@options.gpu_option()
@options.gpu_memory_option
@options.megatron_options
@options.stack_options
@options.imbalance_option
@options.json_option
def fit(
    source: Path | None,
    flags: Sequence[str],
    vocab_size: int | None,
    expert_imbalance: float | None,
    as_json: bool,
    **cluster: Any,
) -> None:
    """List the parallel layouts in which a model fits, as flags to paste.

    Searches TP, PP, interleaving, CP, EP, expert TP, micro-batch size and recompute. JOB is as for `estimate`.
    Those that FLAGS set are kept, and so are those in a model_config.yaml or a pasted command.
    """
    options.require_job(source, flags)
    description = read_source(source)
    cluster["world_size"] = cluster["world_size"] or description.world_size
    if not cluster["world_size"]:
        raise click.UsageError("The job does not say how many GPUs there are. Add --world-size.")
    outcome = search(description, options.with_options(flags, vocab_size, expert_imbalance), **cluster)
    options.warn(outcome.warnings)
    if as_json:
        click.echo(json.dumps(outcome.to_dict()))
        return
    terminal.show(search_report(outcome))
    click.echo("\n" + "\n".join(flag_lines(outcome)))
