"""The table of systems. The public functions, the commands and the cases reach every system through it.

A row imports its system when it is asked for, so that a command pays only for the one that it runs.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from memtwin.errors import InputError
from memtwin.gpus import capacity
from memtwin.inputs.argv import group_flags
from memtwin.profile import Profile

if TYPE_CHECKING:
    from memtwin.case_file import WrittenCase
    from memtwin.deepspeed.job import DeepSpeedJob
    from memtwin.fastertransformer.job import FasterTransformerJob
    from memtwin.fit.routing import Routing
    from memtwin.fit.savings import Reload, Saving
    from memtwin.fit.verdict import Verdict
    from memtwin.megatron.job import Job
    from memtwin.system_job import SystemJob

type AnyJob = Job | SystemJob


class System[J](NamedTuple):
    """What a system can do with its kind of job. Its probes are in `probes.targets.TARGETS`, under the same name."""

    title: str
    load_job: Callable[..., J]
    load_case: Callable[..., J]
    """Takes a case's keys, `world_size`, `gpu`, and the `versions` of the stack that measured it."""
    estimate: Callable[[J, Sequence[int] | None], Profile]
    describe: Callable[[J, Profile], Iterable[str]]
    """The report's lines on what was estimated or measured."""
    read_source: Callable[[Any], Any] = lambda source: source
    """Reads ahead, so that a long log is read once however often its job is loaded."""
    own_options: Sequence[str] = ()
    """Those of `load_job` that not every system takes."""
    judge: Callable[[J, Profile], "Verdict | None"] = lambda job, profile: None
    savings: Callable[[J, Profile, "Reload | None"], Sequence["Saving"]] = lambda job, profile, reload: ()
    routing: Callable[[J, Profile], "Routing | None"] = lambda job, profile: None
    labels: Callable[[J], Mapping[str, str | None]] = lambda job: {"precision": job.dtype}  # type: ignore[attr-defined]
    """Its `precision` and, where it has them, its `recompute` and the `shape` that tells its model from others."""
    probe_shows_peak: bool = False
    """Where it does not, a validation judges the resident bytes."""
    features: Callable[[J], Iterable[str]] = lambda job: ()
    """The settings that a job exercises. Under a budget, the cases with the most go first."""
    run_kind: Callable[[J], str] = lambda job: "fixed sizes"
    """Which of `validation.kinds` sets the tolerance of a recorded run."""


_VERSION_OPTIONS = ("megatron_version", "torch_version", "te_version")


def _megatron() -> System["Job"]:
    from memtwin.fit import routing, savings, verdict
    from memtwin.megatron import load, traits, twin
    from memtwin.megatron.readers.source import read_source

    def load_case(case: Mapping[str, Any], versions: Mapping[str, str], **options: Any) -> "Job":
        stack = map(versions.get, ("megatron", "torch", "transformer_engine"))
        options.update(zip(_VERSION_OPTIONS, stack, strict=True))
        return load.load_job(case, environ={}, **options)  # A case ignores the shell.

    return System(
        title="Megatron",
        load_job=load.load_job,
        load_case=load_case,
        estimate=twin.estimate,
        describe=traits.describe,
        read_source=read_source,
        own_options=("environ", "node_size", *_VERSION_OPTIONS),
        judge=verdict.judge,
        savings=savings.savings,
        routing=routing.routing,
        probe_shows_peak=True,
        labels=traits.labels,
        features=traits.features,
        run_kind=traits.run_kind,
    )


def _deepspeed() -> System["DeepSpeedJob"]:
    from memtwin.deepspeed import estimator, job, load
    from memtwin.fit.others import judge_deepspeed

    return System(
        "DeepSpeed",
        load.load_job,
        load.load_case,
        estimator.estimate,
        job.DeepSpeedJob.describe,
        judge=judge_deepspeed,
        labels=job.DeepSpeedJob.labels,
    )


def _fastertransformer() -> System["FasterTransformerJob"]:
    from memtwin.fastertransformer import estimator, job, load
    from memtwin.fit.others import judge_fastertransformer

    return System(
        "FasterTransformer",
        load.load_job,
        load.load_case,
        estimator.estimate,
        job.FasterTransformerJob.describe,
        own_options=("environ",),
        judge=judge_fastertransformer,
        run_kind=lambda job: "whole device",
    )


SYSTEMS: Mapping[str, Callable[[], System[Any]]] = {
    "megatron": _megatron,
    "deepspeed": _deepspeed,
    "fastertransformer": _fastertransformer,
}
DEFAULT = "megatron"


def system_named(name: str) -> System[Any]:
    if name not in SYSTEMS:
        raise InputError(f"The system must be one of {', '.join(SYSTEMS)}, not {name!r}.")
    return SYSTEMS[name]()


def system_name(job: AnyJob) -> str:
    return job.system


def system_of(job: AnyJob) -> System[Any]:
    return system_named(system_name(job))


def load_job(
    source: str | os.PathLike[str] | Mapping[str, object] | None = None, *, system: str = DEFAULT, **options: Any
) -> AnyJob:
    """Read a job of `system` from a file or its content, or raise `InputError`.

    Every system takes `flags`, the words of its command line; `world_size`; `gpu`; and, in GiB, `gpu_memory` and
    a node's `host_memory`.
    Megatron also takes `megatron_version`, `torch_version`, `te_version`, and `environ` for the shell's variables.
    A case, by its file or its name, brings its own system, world size and GPU.
    """
    from memtwin.case_file import single_case

    case = single_case(source)
    if case and system not in (DEFAULT, case.system):
        raise InputError(f"{case.name} is a case of {case.system}, not of {system}.")
    if case and case.system == DEFAULT:
        return _megatron().load_job(case.description(), **options | {"gpu": options.get("gpu") or case.gpu})
    system = case.system if case else system
    row: System[AnyJob] = system_named(system)
    if (host_memory := options.pop("host_memory", None)) is not None:
        options["flags"] = [*options.get("flags", ()), "--host-memory", str(host_memory)]
    if "environ" not in row.own_options:
        options.pop("environ", None)
    for name in ("node_size", *_VERSION_OPTIONS):
        if name not in row.own_options and options.pop(name, None):
            raise InputError(f"--{name.replace('_', '-')} has no meaning with --system {system}.")
    if case:
        options.pop("environ", None)  # A case ignores the shell.
    return load_case(case, **options) if case else row.load_job(source, **options)


def load_case(
    case: "WrittenCase",
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str | None = None,
    gpu_memory: float | None = None,
    versions: Mapping[str, str] | None = None,
) -> AnyJob:
    """The options override the case. `versions` are those of the stack that measured it."""
    if case.problem:
        raise InputError(case.problem)
    config = case.definition
    config["MODEL_ARGS"] = {**config.get("MODEL_ARGS", {}), **dict(group_flags(flags, "Start with a flag."))}
    job: AnyJob = system_named(case.system).load_case(
        config, world_size=world_size or case.world_size, gpu=gpu or case.gpu, versions=versions or {}
    )
    return replace(job, gpu_memory_bytes=capacity(job.gpu, gpu_memory), warnings=(*case.warnings, *job.warnings))


def estimate(job: AnyJob, ranks: Sequence[int] | None = None) -> Profile:
    """Predict the memory of the given global ranks, or else of one of each kind."""
    return system_of(job).estimate(job, ranks)


def measure(job: AnyJob, probe: str = "auto", ranks: Sequence[int] | None = None, time_limit: float = 600) -> Profile:
    """Run the real model of `job`. `time_limit` is in seconds for each rank."""
    from memtwin import probes
    from memtwin.probes.targets import TARGETS

    return probes.measure(job, probe, ranks, time_limit, TARGETS[system_name(job)])
