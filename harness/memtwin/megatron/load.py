"""From a job file and flags to a checked `Job`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from memtwin.errors import InputError
from memtwin.gpus import capacity, cluster_of, gpu_named
from memtwin.inputs.argv import Written, respell
from memtwin.megatron.job import Job, Settings
from memtwin.megatron.job.arguments import parse_arguments
from memtwin.megatron.job.argv import (
    Flags,
    collect,
    find_flag,
    is_unset,
    join_argv,
    mentioned,
    split_argv,
    unknown_flags,
)
from memtwin.megatron.job.assumed import assume_training, filling_batch
from memtwin.megatron.job.checks import cautions, check
from memtwin.megatron.job.derive import derive, parallel_sizes
from memtwin.megatron.job.environment import job_environment
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.job.pipeline import split_layers
from memtwin.megatron.job.versions import NEWEST_VERSION, OLDEST_VERSION, Version, format_version, parse_version
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.launch import overridden
from memtwin.megatron.readers.source import Source, read_source
from memtwin.stack import stack_of

_OLDEST, _NEWEST = parse_version(OLDEST_VERSION), parse_version(NEWEST_VERSION)


def load_job(
    source: Source | None = None,
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str = "h100",
    gpu_memory: float | None = None,
    host_memory: float | None = None,
    node_size: int | None = None,
    megatron_version: str | None = None,
    torch_version: str | None = None,
    te_version: str | None = None,
    environ: Mapping[str, str] | None = None,
    factors: Mapping[str, float] | None = None,
) -> Job:
    """Read a job as the named version of Megatron would, or raise `InputError` where that would refuse it.

    `source` is a file that `memtwin estimate` reads, a configuration as a mapping, or a built-in model's name.
    `flags` are words of Megatron's command line, and override it. `world_size` defaults to the source's or to one
    model replica, and `gpu_memory`, in GiB, to the capacity of `gpu`. `environ` stands for the shell's variables, and
    defaults to them. `torch_version` and `te_version` default to those that usually go with the Megatron version.
    `host_memory` is that of a node with `node_size` GPUs, in GiB.
    """
    gpu = gpu_named(gpu).name
    gpu_memory_bytes = capacity(gpu, gpu_memory)
    description, flags = read_job(source, flags, environ)
    if megatron_version is None:
        megatron_version = description.megatron_version
    stack = stack_of(megatron_version, torch_version, te_version)
    version = stack.megatron
    if world_size is None:
        world_size = description.world_size

    if environ is None and description.ignores_shell:
        environ = {}

    warnings = list(description.warnings)
    own = split_argv(flags) + ([] if host_memory is None else [("--host-memory", (str(host_memory),))])
    given = merge_flags(description, own, world_size, warnings)
    unknown = not_understood(description, own)
    warnings += filter(None, unknown.values())
    parsed = parse_arguments(given, version)
    warnings += _version_warnings(parsed.unmodelled, version)

    args = parsed.args
    args.gpu = gpu
    derive(args, parsed.active, world_size, version)
    layers = split_layers(args)
    parallel = parallel_sizes(args, chunks=len(layers[0]))
    # Only the interleaved schedule can overlap its sends and receives.
    args.overlap_p2p_comm &= parallel.virtual > 1
    check(args, parallel, stack)
    # Megatron lets it pass in a model that is said to have dense layers among others.
    if "--moe-ffn-hidden-size" in given and not args.num_experts and given.get("--moe-layer-freq", ("1",)) == ("1",):
        raise InputError("--moe-ffn-hidden-size needs --num-experts. Add that, or `--moe-ffn-hidden-size null`.")
    unmodelled = tuple(dict.fromkeys([*parsed.unmodelled, *unknown]))

    job = Job(
        flags=given,
        env=job_environment(os.environ if environ is None else environ, description.env),
        world_size=parallel.world_size,
        gpu=gpu,
        gpu_memory_bytes=gpu_memory_bytes,
        megatron_version=None if megatron_version is None else format_version(version),
        parallel=parallel,
        settings=Settings.of(args),
        layers=layers,
        unmodelled=unmodelled,
        warnings=(*warnings, *cautions(args, stack)),
        torch_version=None if torch_version is None else format_version(stack.torch),
        te_version=None if te_version is None else format_version(stack.transformer_engine),
        places=_places(description, own, unmodelled) if unmodelled else {},
        factors=factors or {},
        node_size=None if node_size is None else cluster_of(gpu, node_size).node_size,
        length_flag=description.length_flag,
    )
    if not (description.parameters or description.failure):
        return job
    versions = {"megatron_version": megatron_version, "torch_version": torch_version, "te_version": te_version}
    run = logged_job(description, own, job.world_size, gpu=gpu, environ=job.env, factors=factors, **versions)
    # A run that is refused as it stands is held against the job as the user has mended it.
    return _against_its_run(job, description, run or replace(job, failure=description.failure))


def read_job(
    source: Source | None, flags: Sequence[str], environ: Mapping[str, str] | None = None
) -> tuple[Description, Sequence[str]]:
    """A job that the twin can take, and those of the flags that are Megatron's."""
    description = read_source(source, environ)
    if description.refusal:
        raise InputError(description.refusal)
    return overridden(description, flags)


def logged_job(description: Description, own: Sequence[Written], world_size: int, **options: Any) -> Job | None:
    """The job as it ran: of the user's flags, it has only those that its log lacks."""
    supplied = [(name, words) for name, words in own if mentioned([(name, words)]) & description.gaps.keys()]
    flags = [word for name, words in supplied for word in (name, *words)]
    alone = description._replace(parameters={}, failure=None)
    with suppress(InputError):
        job = load_job(alone, flags=flags, world_size=description.world_size or world_size, **options)
        return replace(job, failure=description.failure)
    return None


def _against_its_run(job: Job, description: Description, logged: Job) -> Job:
    """A log's count of parameters shows whether the twin has the run's model, whatever the user has changed since."""
    from memtwin.megatron import twin

    job = replace(job, failed_run=logged) if logged.failure else job
    for rank in twin.estimate(logged).ranks if description.parameters else ():
        count = description.parameters.get((0, rank.stage or 0))
        # srun may have cut the number.
        if count and not str(rank.parameters).startswith(str(count)):
            why = (
                f"The log counts {count:,} parameters on stage {rank.stage}, and the twin {rank.parameters:,}. "
                "The run's model is not the one that its arguments describe, so the verdict is unsure."
            )
            name = f"the log's parameter count ({count:,}, not {rank.parameters:,})"
            return replace(job, unmodelled=(*job.unmodelled, name), warnings=(*job.warnings, why))
    return job


def not_understood(description: Description, own: Sequence[Written]) -> dict[str, str]:
    """All that makes the verdict unsure, besides flags that are not modelled. The user's `--NAME false` drops one."""
    dropped = {respell(name) for name, words in own if is_unset(words)}
    unknown = {name: why for name, why in description.unknown.items() if respell(name) not in dropped}
    return dict.fromkeys(unknown_flags([*description.flags, *own]), "") | unknown


def _places(description: Description, own: Sequence[Written], names: Sequence[str]) -> dict[str, str]:
    names = [name for name in names if name not in dict(own)]
    places = {flag.name: place for name, place in description.places.items() if (flag := find_flag(name))}
    return {name: place for name in names if (place := description.places.get(name) or places.get(name))}


def merge_flags(description: Description, own: Sequence[Written], world_size: int | None, warnings: list[str]) -> Flags:
    """The source's flags under the user's own, and what is assumed where the source is only a model."""
    typed = {name for name, _ in own}
    places = {name: place for name, place in description.places.items() if name not in typed}
    given, names = collect([*description.flags, *own], warnings, places), mentioned(own)
    supplied = names | ({"--world-size"} if world_size is not None else set())
    if "--padded-vocab-size" in names:
        supplied.add("--vocab-size")
    elif "--vocab-size" in names and description.kind == "dumped":
        given.pop("--padded-vocab-size", None)
    lacking: dict[str, list[str]] = {}
    for flag, reason in description.gaps.items():
        if flag not in supplied:
            lacking.setdefault(reason, []).append(flag)
    if lacking:
        raise InputError("\n".join(f"{reason}. {_supply(flags)}" for reason, flags in lacking.items()))
    _vocabulary_by_name(given, warnings)
    if description.kind == "shape":
        assumed = assume_training(given, names)
        assumed |= {} if "--global-batch-size" in names else filling_batch(given, world_size)
        given |= assumed
        if assumed:
            words = " ".join(join_argv(assumed))
            warnings.append(f"A model does not say how it is trained. Assumed, until flags say otherwise: {words}")
    return given


def _vocabulary_by_name(given: Flags, warnings: list[str]) -> None:
    """A tokenizer that is named after a built-in model has about that model's vocabulary."""
    name = " ".join(given.get("--tokenizer-model", ()))
    if name and given.keys().isdisjoint(("--vocab-size", "--padded-vocab-size")):
        from memtwin.inputs.hub import built_in_like
        from memtwin.inputs.models import MODELS

        if known := built_in_like(name.rstrip("/").rpartition("/")[2]):
            given["--vocab-size"] = (str(size := MODELS[known]["vocab_size"]),)
            warnings.append(
                f"The tokenizer {name} is taken to have the {size:,} tokens of {known}. --vocab-size overrides that."
            )


def _supply(flags: Sequence[str]) -> str:
    has_switch = any(name in flag_table() and flag_table()[name].is_switch for name in flags)
    return f"Add {', '.join(flags)}" + (", with `false` after one that the job does not use." if has_switch else ".")


def _version_warnings(unmodelled: Sequence[str], version: Version) -> Iterator[str]:
    name = format_version(version)
    if not _OLDEST <= version <= _NEWEST:
        yield f"memtwin knows Megatron {OLDEST_VERSION} to {NEWEST_VERSION}, and reads {name} as the nearest of those."
    for flag in [flag_table()[spelling] for spelling in unmodelled]:
        if version < flag.versions.since:
            # Not an error: a development commit has flags of the releases after the one that it reports.
            yield f"{flag.name} came with Megatron {format_version(flag.versions.since)}; releases of {name} lack it."
