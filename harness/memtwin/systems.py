"""The table of systems. The public functions, the commands and the cases reach every system through it.

A system's modules are imported on first use, so that a command pays only for the one it runs.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple, cast

from memtwin.errors import InputError, MemtwinError
from memtwin.megatron.job import Job
from memtwin.profile import Profile
from memtwin.system_job import SystemJob

AnyJob = Job | SystemJob


class System(NamedTuple):
    """Where a system's parts are, as modules of this package."""

    reader: str
    """Has `load_job`."""
    twin: str
    """Has `estimate`."""
    probes: str
    """Has `choose`, `slots` and `Prober`."""


SYSTEMS: Mapping[str, System] = {
    "megatron": System("megatron.load", "megatron.twin", "probes"),
    "deepspeed": System("deepspeed.load", "deepspeed.estimator", "probes.deepspeed"),
    "fastertransformer": System("fastertransformer.load", "fastertransformer.estimator", "probes.fastertransformer"),
}


def _part(system: str, part: str) -> Any:
    if system not in SYSTEMS:
        raise InputError(f"The system must be one of {', '.join(SYSTEMS)}, not {system!r}.")
    return import_module(f"memtwin.{getattr(SYSTEMS[system], part)}")


def system_of(job: AnyJob) -> str:
    return job.system if isinstance(job, SystemJob) else "megatron"


def load_job(
    source: str | os.PathLike[str] | Mapping[str, object] | None = None, *, system: str = "megatron", **options: Any
) -> AnyJob:
    """Read a job of `system` from a file or its content, or raise `InputError`.

    Every system takes `flags`, the words of its command line; `world_size`; `gpu`; and `gpu_memory`, in GiB.
    Megatron also takes `megatron_version`, `torch_version`, `te_version`, and `environ` for the shell's variables.
    """
    reader = _part(system, "reader")
    if system != "megatron":
        options.pop("environ", None)
        for name in ("megatron", "torch", "te"):
            if options.pop(f"{name}_version", None):
                raise InputError(f"--{name}-version has no meaning with --system {system}.")
    return cast(AnyJob, reader.load_job(source, **options))


def load_case(
    system: str, config: Mapping[str, Any], *, world_size: int | None, gpu: str, versions: Mapping[str, str]
) -> AnyJob:
    """The job of a case, as the stack with these `versions` reads it. A case ignores the shell."""
    if system == "megatron":
        return load_job(
            config,
            world_size=world_size,
            gpu=gpu,
            megatron_version=versions.get("megatron"),
            torch_version=versions.get("torch"),
            te_version=versions.get("transformer_engine"),
            environ={},
        )
    return cast(AnyJob, _part(system, "reader").load_case(config, world_size=world_size, gpu=gpu, versions=versions))


def estimate(job: AnyJob, ranks: Sequence[int] | None = None) -> Profile:
    """Predict the memory of the given global ranks, or else of one of each kind."""
    return cast(Profile, _part(system_of(job), "twin").estimate(job, ranks))


def measure(job: AnyJob, probe: str = "auto", ranks: Sequence[int] | None = None, time_limit: float = 600) -> Profile:
    """Run the real model of `job`. `time_limit` is in seconds for each rank."""
    return cast(Profile, _part(system_of(job), "probes").measure(job, probe, ranks, time_limit))


def choose(probe: str, system: str = "megatron") -> str:
    """The probe that `probe` comes to for `system` on this machine."""
    return cast(str, _part(system, "probes").choose(probe))


def choose_for_all(probe: str, systems: Iterable[str]) -> tuple[str, dict[str, str]]:
    """The one probe of a run, and the systems that it leaves out, each with the reason.

    The first system in the table that can be measured decides what `auto` comes to.
    """
    wanted = set(systems)
    chosen, problems = None, dict[str, MemtwinError]()
    for system in [system for system in SYSTEMS if system in wanted] or ["megatron"]:
        try:
            chosen = choose(chosen or probe, system)
        except MemtwinError as problem:
            problems[system] = problem
    if chosen is None:
        raise next(iter(problems.values()))
    return chosen, {system: str(problem) for system, problem in problems.items()}


def slots(probe: str, system: str) -> int:
    """How many `Probers` may run at once."""
    return cast(int, _part(system, "probes").slots(probe))


class Probers(ExitStack):
    """Measures jobs of any system one after another. Use one per thread, each with its own `slot`."""

    def __init__(self, probe: str, slot: int, time_limit: float) -> None:
        super().__init__()
        self._options = probe, slot, time_limit
        self._open: dict[str, Any] = {}

    def measure(self, job: AnyJob) -> Profile:
        system = system_of(job)
        if system not in self._open:
            self._open[system] = self.enter_context(_part(system, "probes").Prober(*self._options))
        return cast(Profile, self._open[system].measure(job))
