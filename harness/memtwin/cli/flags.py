"""`memtwin flags`: any model or job as Megatron's command line."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from memtwin.cli import options
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.load import load_job
from memtwin.stack import NEWEST
from memtwin.text import printable

_MEMORY_ONLY = (
    "These flags give the model's sizes and memory. Check what affects only the numerics before you train with them: "
    "the RoPE base and scaling, epsilons, routers' scaling factors, and a gated GELU, which is written as --swiglu."
)


@click.command(cls=options.JobCommand, epilog="JOB and FLAGS are as for `memtwin estimate`.")
@options.source_argument
@options.world_size_option
@options.gpu_option("b200")
@options.megatron_options
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object with the words of the command line.")
def flags(
    source: Path | None,
    flags: Sequence[str],
    world_size: int | None,
    gpu: str,
    megatron_version: str | None,
    vocab_size: int | None,
    as_json: bool,
) -> None:
    """Print the Megatron flags of a model or a job, ready to paste into a launch script."""
    options.require_job(source, flags)
    given = options.with_options(flags, vocab_size)
    job = load_job(source, flags=given, world_size=world_size, gpu=gpu, megatron_version=megatron_version)
    own = [name for name in job.flags if flag_table()[name].versions.since > NEWEST.megatron]
    lines = [[name, *values] for name, values in job.flags.items() if name not in own]
    options.warn([*job.warnings, _MEMORY_ONLY])
    if own:
        options.warn([f"Left out, because only memtwin has them: {' '.join(own)}"])
    if as_json:
        click.echo(json.dumps({"flags": [word for line in lines for word in line], "world_size": job.world_size}))
    else:
        click.echo(" \\\n".join(printable(shlex.join(line)) for line in lines))
