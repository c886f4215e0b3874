"""The arguments and options that several commands share."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

from memtwin.case_file import WrittenCase, single_case
from memtwin.gpus import GPUS, gpu_named
from memtwin.megatron.job.flags import flag_table
from memtwin.report.terminal import fitted
from memtwin.systems import DEFAULT, SYSTEMS

_POSITIVE = click.IntRange(min=1)
FILE = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
SECONDS = click.FloatRange(0, 10**6, min_open=True)
_PROBES = {
    "auto": "takes cuda where it can",
    "cuda": "runs on a GPU",
    "trace": "runs the same code on a CPU",
    "cpu": "runs DeepSpeed and FasterTransformer jobs on a CPU",
}

time_limit_option = click.option(
    "--time-limit", type=SECONDS, default=600, metavar="SECONDS", help="Give up on a rank after this long."
)


class JobCommand(click.Command):
    """A command that hands everything after `--` to its callback as `flags`, unread."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        try:
            rest = super().parse_args(ctx, args[:split])
        except click.NoSuchOption as error:
            raise click.UsageError(f"{error.format_message()} Megatron's flags go after a lone '--'.", ctx) from None
        own = {name for parameter in self.params for name in parameter.opts if name.startswith("--")}
        for name in (word.partition("=")[0] for word in args[split + 1 :]):
            if name in own and name not in flag_table():
                raise click.UsageError(f"{name} is memtwin's own option. Put it before the lone '--'.", ctx)
        ctx.params["flags"] = args[split + 1 :]
        if (script_args := ctx.params.pop("script_args", None)) is not None:
            from memtwin.megatron.readers.source import read_source

            ctx.params["source"] = read_source(ctx.params["source"], script_args=script_args)
        if case := single_case(ctx.params.get("source")):
            _take_case(ctx, case)
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- FLAGS]"]


def _take_case(ctx: click.Context, case: WrittenCase) -> None:
    """A case says what the user's options leave open."""
    is_other = case.system != DEFAULT and "system" in ctx.params
    ctx.params["source"] = case if is_other else case.description()
    if case.script and "script" in ctx.params:
        ctx.params["script"] = ctx.params["script"] or case.script
        ctx.params["source"] = case.description()._replace(unknown={})
    for name in ctx.params.keys() & {"system", "world_size", "gpu"}:
        if ctx.get_parameter_source(name) is click.core.ParameterSource.DEFAULT:
            ctx.params[name] = getattr(case, name)


Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def _together(*parameters: Decorator) -> Decorator:
    def add(command: Callable[..., Any]) -> Callable[..., Any]:
        for parameter in reversed(parameters):
            command = parameter(command)
        return command

    return add


def probe_option(**further: str) -> Decorator:
    probes = _PROBES | further
    meanings = "; ".join(f"{name} {meaning}" for name, meaning in probes.items())
    return click.option("--probe", type=click.Choice(probes), default="auto", help=f"{meanings}.")


def gpu_option(default: str | None = "h100") -> Decorator:
    return click.option(
        "--gpu",
        metavar="NAME",
        default=default,
        callback=lambda context, option, text: text and gpu_named(text).name,
        help=f"{', '.join(GPUS)}, or the name that nvidia-smi prints.",
    )


def with_options(flags: Sequence[str], vocab_size: int | None, expert_imbalance: float | None = None) -> list[str]:
    """These options of memtwin's are flags of the job."""
    options = {"--vocab-size": vocab_size, "--expert-imbalance": expert_imbalance}
    return [*flags, *(word for name, value in options.items() if value for word in (name, str(value)))]


def require_job(source: Path | None, flags: Sequence[str]) -> None:
    if source is None and not flags:
        raise click.UsageError(
            "Name a launch script, a log, a model_config.yaml, a config.json or a model such as llama3-8b, "
            "or give Megatron's flags after a lone '--'."
        )


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        click.secho(fitted(f"Warning: {warning}", err=True), err=True, fg="yellow")


# A built-in model's name is no path, and the job's reader says best what is wrong with a file.
source_argument = _together(
    click.argument("source", metavar="[JOB]", required=False, type=click.Path(path_type=Path, readable=False)),
    click.option("--script-args", type=shlex.split, metavar="TEXT", help="The arguments of JOB, if that is a script."),
)
world_size_option = click.option("--world-size", type=_POSITIVE, metavar="N", help="GPUs in the job.")
gpu_memory_option = click.option(
    "--gpu-memory",
    type=click.FloatRange(0, min_open=True),
    metavar="GIB",
    help="The GPU's capacity, where it is not the usual one.",
)
host_memory_option = click.option(
    "--host-memory",
    type=click.FloatRange(0, min_open=True),
    metavar="GIB",
    help="A node's host memory. Offload and asynchronous saves must then fit it.",
)
node_size_option = click.option(
    "--node-size", type=_POSITIVE, metavar="N", help="GPUs in a node.  [default: the usual for --gpu]"
)
cluster_options = _together(
    host_memory_option,
    node_size_option,
    click.option("--nvlink-domain", type=_POSITIVE, metavar="N", help="GPUs that NVLink joins.  [default: the same]"),
)
megatron_options = _together(
    click.option("--megatron-version", metavar="X.Y", help="Whose defaults and checks the flags mean."),
    click.option("--vocab-size", type=_POSITIVE, metavar="N", help="Stands in for the tokenizer's files."),
)
imbalance_option = click.option(
    "--expert-imbalance",
    type=click.FloatRange(1),
    metavar="X",
    help="Tokens that the busiest expert rank receives, over the mean.  [default: 1, balanced]",
)
reports_option = click.option(
    "--reports", type=FOLDER, default="reports", metavar="DIR", help="As `validate --out` named it."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the tables.")

stack_options = _together(
    click.option("--torch-version", metavar="X.Y", help="[default: the usual one for the Megatron version]"),
    click.option("--te-version", metavar="X.Y", help="Transformer Engine's.  [default: the same]"),
)
calibration_options = _together(
    click.option("--calibration", type=FILE, help="Apply the factors that `calibrate` wrote."),
    click.option("--all-factors", is_flag=True, help="Even those that are probable defects or rest on one model."),
)
job_options = _together(
    source_argument,
    click.option(
        "--system", type=click.Choice(list(SYSTEMS), case_sensitive=False), default=DEFAULT, help="What runs the model."
    ),
    world_size_option,
    gpu_option(),
    gpu_memory_option,
    host_memory_option,
    megatron_options,
    stack_options,
    imbalance_option,
    click.option(
        "--rank",
        "ranks",
        type=int,
        multiple=True,
        metavar="R",
        help="A global rank; may be repeated.  [default: one of each pipeline stage]",
    ),
    click.option("--modules", is_flag=True, help="Also print the module tree, with equal layers folded."),
    json_option,
)
