"""The arguments and options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from memtwin.job import GPUS

probe_option = click.option(
    "--probe",
    type=click.Choice(["auto", "cuda", "trace"]),
    default="auto",
    show_default=True,
    help="cuda runs on a GPU; trace runs the same code on a CPU; auto takes cuda where it can.",
)
time_limit_option = click.option(
    "--time-limit",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="Give up on a rank after this long.",
)


class JobCommand(click.Command):
    """A command that hands everything after `--` to its callback as `flags`, unread."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} Megatron's flags go after a lone '--'.", ctx) from None
        ctx.params["flags"] = args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- FLAGS]"]


def job_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds what describes a job, and what to show of it."""
    positive = click.IntRange(min=1)
    for parameter in reversed(
        [
            click.argument("source", metavar="[JOB]", required=False, type=click.Path(path_type=Path)),
            click.option("--world-size", type=positive, metavar="N", help="GPUs in the job."),
            click.option(
                "--gpu",
                type=click.Choice(list(GPUS), case_sensitive=False),
                default="h100",
                show_default=True,
                help="The kind of GPU.",
            ),
            click.option(
                "--gpu-memory",
                type=click.FloatRange(0, min_open=True),
                metavar="GIB",
                help="The GPU's capacity, where it is not the usual one.",
            ),
            click.option("--megatron-version", metavar="X.Y", help="Whose defaults and checks the flags mean."),
            click.option("--vocab-size", type=positive, metavar="N", help="Stands in for the tokenizer's files."),
            click.option(
                "--rank",
                "ranks",
                type=int,
                multiple=True,
                metavar="R",
                help="A global rank; may be repeated.  [default: one of each pipeline stage]",
            ),
            click.option("--modules", is_flag=True, help="Also print the module tree, with like layers folded."),
            click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the tables."),
        ]
    ):
        command = parameter(command)
    return command
