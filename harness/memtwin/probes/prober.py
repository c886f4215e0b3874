"""Runs a probe from the outside: each rank in a process of its own, under a time limit."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from memtwin.errors import MemtwinError
from memtwin.job import Job
from memtwin.probes import launch, machine
from memtwin.probes.process import START_UP_SECONDS, Worker
from memtwin.probes.request import Request
from memtwin.profile import Profile

TIME_LIMIT = 600.0
_JOB_VARIABLES = ("NVTE_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG")
"""These reach a probe through the job alone, so that it sees what the twin sees."""


class Prober:
    """Measures jobs one after another. Use one per thread, each with its own `slot`."""

    def __init__(self, probe: str, slot: int = 0, time_limit: float = TIME_LIMIT) -> None:
        self.probe, self.slot, self.time_limit = machine.choose(probe), slot, time_limit
        self._worker: Worker | None = None
        self._worker_serves: object = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def measure(self, job: Job, ranks: Sequence[int] | None = None, *, capped: bool = True) -> Profile:
        """The given ranks, or else one per stage; under a launch of the job's own size, every rank."""
        wanted = job.parallel.select(list(ranks or ()))
        request = Request(job, 0, self.time_limit, capped=capped)
        if launch.size() == 1:
            profiles = [self._ask(replace(request, rank=rank)) for rank in wanted]
        else:
            profiles = self._measure_together(request, wanted)
            profiles = [profile for profile in profiles if not ranks or profile.ranks[0].rank in wanted]
        warnings = [*job.warnings, *(warning for profile in profiles for warning in profile.warnings)]
        return replace(
            profiles[0],
            ranks=tuple(sorted((profile.ranks[0] for profile in profiles), key=lambda figures: figures.rank)),
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def _measure_together(self, request: Request, wanted: list[int]) -> list[Profile]:
        launch.connect()
        key = launch.next_round()
        if request.job.world_size == launch.size():
            mine = [replace(request, rank=launch.position(), rendezvous=key if self.probe == "cuda" else None)]
        else:
            mine = [replace(request, rank=rank) for rank in wanted[launch.position() :: launch.size()]]
        outcome: list[Profile] | MemtwinError
        try:
            outcome = [self._ask(each) for each in mine]
        except MemtwinError as error:
            outcome = error
        return launch.share(key, outcome, patience=START_UP_SECONDS + self.time_limit * len(wanted))

    def _ask(self, request: Request) -> Profile:
        # A worker's machine and environment are fixed as it imports TE.
        job = request.job
        serves = (job.gpu, job.megatron_version, _variables(job))
        if self._worker is None or self._worker_serves != serves or not self._worker.alive:
            self.close()
            self._worker = Worker("memtwin.probes.worker", self.probe, self._environment(job))
            self._worker_serves = serves
        return self._worker.ask(request, self.time_limit)

    def _environment(self, job: Job) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
        environment = inherited | _variables(job)
        # Megatron insists on this for speed's sake; it moves no memory.
        environment["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        if self.probe == "trace":
            environment |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        elif launch.size() == 1:
            environment["LOCAL_RANK"] = str(self.slot)
        return environment


def _variables(job: Job) -> dict[str, str]:
    """Megatron refuses fine-grained offload unless TE is told to mark its weights in the earlier way."""
    needed = {"NVTE_CPU_OFFLOAD_V1": "1"} if job.settings.fine_grained_activation_offloading else {}
    return needed | dict(job.env)


def measure(
    job: Job, probe: str = "auto", ranks: Sequence[int] | None = None, time_limit: float = TIME_LIMIT
) -> Profile:
    """Run the real model of `job` for two steps. `time_limit` is in seconds for each rank."""
    with Prober(probe, time_limit=time_limit) as prober:
        return prober.measure(job, ranks)
