"""Runs a probe from the outside: each rank in a process of its own, under a time limit."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from memtwin.errors import MemtwinError
from memtwin.megatron.job import Job
from memtwin.parallel import Parallel
from memtwin.probes import launch, machine, needs
from memtwin.probes.process import START_UP_SECONDS, Worker
from memtwin.probes.request import Request, Target, ignore
from memtwin.probes.targets import MEGATRON
from memtwin.profile import Profile

if TYPE_CHECKING:
    from memtwin.system_job import SystemJob

TIME_LIMIT = 600.0
_WITHOUT_GPU = {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
_WITH_GPU = {
    # Asking CUDA itself whether there is a GPU would start it before the fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    # A pool of compilers takes longer to start, in every rank, than Megatron's few kernels take to compile.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # Compiled kernels are kept on disk anyway. This keeps which variant of each was the fastest.
    "TRITON_CACHE_AUTOTUNING": "1",
}


class Prober:
    """Measures the jobs of one system one after another. Use one per thread, each with its own `slot`."""

    def __init__(self, probe: str, slot: int = 0, time_limit: float = TIME_LIMIT, target: Target = MEGATRON) -> None:
        self.probe, self.slot, self.time_limit, self.target = machine.choose(probe, target), slot, time_limit, target
        self.on_progress: Callable[[str], None] = ignore
        self._shell = {**os.environ, "PATH": needs.search_path()}
        self._workers: dict[bool, tuple[Worker, object]] = {}
        """By whether the other ranks are absent: a worker, and what was fixed as it imported."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for worker, _ in list(self._workers.values()):
            worker.close()

    def measure(
        self,
        job: "Job | SystemJob",
        ranks: Sequence[int] | None = None,
        *,
        capped: bool = True,
        snapshots: Path | None = None,
    ) -> Profile:
        """The given ranks, or else those that can differ; under a launch of the job's own size, every rank."""
        wanted = job.select(ranks)
        request = Request(self.target, self.probe, job, 0, self.time_limit, capped=capped, snapshots=snapshots)
        if launch.size() == 1:
            profiles = [self._ask(replace(request, rank=wanted[0]))]
            if profiles[0].script:
                wanted = Parallel(**profiles[0].script.parallel).select(list(ranks or ()))
            profiles += [self._ask(replace(request, rank=rank)) for rank in wanted[1:]]
        else:
            profiles = self._measure_together(request, wanted)
            profiles = [each for each in profiles if not ranks or each.ranks[0].rank in wanted or launch.ran_out(each)]
        warnings = [*job.warnings, *(warning for profile in profiles for warning in profile.warnings)]
        return replace(
            profiles[0],
            ranks=tuple(sorted((profile.ranks[0] for profile in profiles), key=lambda figures: figures.rank)),
            unmodelled=tuple(dict.fromkeys(name for profile in profiles for name in profile.unmodelled)),
            warnings=tuple(dict.fromkeys(warnings)),
        )

    def _measure_together(self, request: Request, wanted: list[int]) -> list[Profile]:
        launch.connect()
        key = launch.next_round()
        is_whole = request.job.world_size == launch.size()
        is_real = is_whole and self.probe == "cuda" and self.target.runs_ranks_together
        mine = [launch.position()] if is_whole else wanted[launch.position() :: launch.size()]
        outcome: list[Profile] | MemtwinError
        try:
            outcome = [self._ask(replace(request, rank=rank, rendezvous=key if is_real else None)) for rank in mine]
        except MemtwinError as error:
            outcome = error
        return launch.share(key, outcome, START_UP_SECONDS + self.time_limit * len(wanted), real_ranks=is_real)

    def _ask(self, request: Request) -> Profile:
        job, key = request.job, request.rendezvous
        environment = self._environment(job)
        fixed = environment, job.gpu if self.probe == "trace" else None
        worker, was_fixed = self._workers.get(key is None, (None, None))
        if worker is None or was_fixed != fixed or not worker.alive:
            if worker:
                worker.close()
            worker = Worker(self.probe, environment)
            self._workers[key is None] = worker, fixed
        return worker.ask(request, self.on_progress, partial(launch.has_broken, key) if key else None)

    def _environment(self, job: object) -> dict[str, str]:
        environment = self.target.environment(self._shell, job)
        if self.probe != "cuda":
            return environment | _WITHOUT_GPU
        device = os.environ["LOCAL_RANK"] if launch.size() > 1 else str(self.slot)
        return _WITH_GPU | environment | {"LOCAL_RANK": device}


def measure(
    job: "Job | SystemJob",
    probe: str = "auto",
    ranks: Sequence[int] | None = None,
    time_limit: float = TIME_LIMIT,
    target: Target = MEGATRON,
    *,
    snapshots: Path | None = None,
    on_progress: Callable[[str], None] = ignore,
) -> Profile:
    """Run the real model of `job` for two steps. `time_limit` is in seconds for each rank."""
    with Prober(probe, time_limit=time_limit, target=target) as prober:
        prober.on_progress = on_progress
        return prober.measure(job, ranks, snapshots=snapshots)
