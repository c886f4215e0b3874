"""From a job file and flags to a checked `Job`."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence

from memtwin.errors import InputError
from memtwin.job.arguments import Parsed, parse_arguments
from memtwin.job.argv import collect, split_argv
from memtwin.job.checks import cautions, check
from memtwin.job.derive import derive, parallel_sizes
from memtwin.job.environment import job_environment
from memtwin.job.gpus import GPUS
from memtwin.job.job import Job, Settings
from memtwin.job.model_config import ModelConfig, read_model_config
from memtwin.job.pipeline import split_layers
from memtwin.job.versions import NEWEST_VERSION, OLDEST_VERSION, Version, format_version, parse_version


def load_job(
    source: str | os.PathLike[str] | Mapping[str, object] | None = None,
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str = "h100",
    gpu_memory: float | None = None,
    megatron_version: str | None = None,
    environ: Mapping[str, str] | None = None,
) -> Job:
    """Read a job as the named version of Megatron would, or raise `InputError` where that would refuse it.

    `source` is a Megatron-LM `model_config.yaml`, or its content as a mapping. `flags` are words of Megatron's
    command line, and override it. `world_size` defaults to one model replica, and `gpu_memory`, in GiB, to the
    capacity of `gpu`. `environ` stands for the shell's variables, and defaults to them.
    """
    gpu = gpu.lower()
    gpu_memory_bytes = _capacity(gpu, gpu_memory)
    version = parse_version(NEWEST_VERSION if megatron_version is None else str(megatron_version))

    warnings: list[str] = []
    config = ModelConfig([], {}) if source is None else read_model_config(source, warnings)
    given = collect([*config.flags, *split_argv(flags)], warnings)
    parsed = parse_arguments(given, version)
    warnings += _version_warnings(parsed, version)

    args = parsed.args
    derive(args, world_size, version)
    layers = split_layers(args)
    parallel = parallel_sizes(args, chunks=len(layers[0]))
    # Only the interleaved schedule can overlap its sends and receives.
    args.overlap_p2p_comm &= parallel.virtual > 1
    check(args, parallel, version)

    return Job(
        flags=given,
        env=job_environment(os.environ if environ is None else environ, config.env),
        world_size=parallel.world_size,
        gpu=gpu,
        gpu_memory_bytes=gpu_memory_bytes,
        megatron_version=None if megatron_version is None else format_version(version),
        parallel=parallel,
        settings=Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)}),
        layers=layers,
        unmodelled=parsed.unmodelled,
        warnings=(*warnings, *cautions(args, version)),
    )


def _capacity(gpu: str, gibibytes: float | None) -> int:
    if gpu not in GPUS:
        raise InputError(f"--gpu {gpu} is not known. Choose from {', '.join(GPUS)}; --gpu-memory sets the capacity.")
    if gibibytes is None:
        return GPUS[gpu].memory_bytes
    if not 0 < gibibytes < 2**20:
        raise InputError(f"--gpu-memory is one GPU's capacity in GiB, such as 80, not {gibibytes}.")
    return round(gibibytes * 2**30)


def _version_warnings(parsed: Parsed, version: Version) -> Iterator[str]:
    name = format_version(version)
    if not parse_version(OLDEST_VERSION) <= version <= parse_version(NEWEST_VERSION):
        yield f"memtwin knows Megatron {OLDEST_VERSION} to {NEWEST_VERSION}, and reads {name} as the nearest of those."
    for flag in parsed.active:
        if flag.name in parsed.unmodelled and version < flag.versions.since:
            # Not an error: a development commit has flags of the releases after the one that it reports.
            yield f"{flag.name} came with Megatron {format_version(flag.versions.since)}; releases of {name} lack it."
