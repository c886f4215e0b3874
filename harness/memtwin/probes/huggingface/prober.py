"""Runs such a probe from the outside. Importing this module does not import torch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Self

from memtwin.errors import InputError, ProbeError
from memtwin.probes import launch, machine
from memtwin.probes.process import Worker
from memtwin.profile import Profile
from memtwin.systems.job import SystemJob


class ModelProber:
    """Measures jobs one after another, each rank in a process of its own. Use one per thread."""

    system: ClassVar[str]
    packages: ClassVar[Sequence[str]]

    def __init__(self, probe: str, slot: int = 0, time_limit: float = 600) -> None:
        self.probe, self.slot, self.time_limit = self.choose(probe), slot, time_limit
        self._worker: Worker | None = None

    @classmethod
    def choose(cls, probe: str) -> str:
        """The probe that `probe` comes to here. Only `auto` ever comes to another."""
        if probe not in ("auto", "cuda", "cpu"):
            raise InputError(f"The {probe} probe does not run {cls.system}. Use --probe cpu, or cuda on a GPU.")
        machine.require(cls.system, *cls.packages)
        if probe != "cpu" and machine.gpu_count():
            return "cuda"
        if probe == "cuda":
            raise ProbeError("--probe cuda needs a GPU, and torch sees none. --probe cpu runs without one.")
        return "cpu"

    @staticmethod
    def slots(probe: str) -> int:
        if launch.size() > 1:
            return 1
        return machine.gpu_count() if probe == "cuda" else len(os.sched_getaffinity(0))

    @classmethod
    def measure_once(cls, job: SystemJob, probe: str, ranks: Sequence[int] | None, time_limit: float) -> Profile:
        with cls(probe, time_limit=time_limit) as prober:
            return prober.measure(job, ranks)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker:
            self._worker.close()

    def measure(self, job: SystemJob, ranks: Sequence[int] | None = None) -> Profile:
        profiles = [self._ready().ask((job, rank, self.time_limit), self.time_limit) for rank in job.select(ranks)]
        warnings = [*job.warnings, *(warning for profile in profiles for warning in profile.warnings)]
        figures = tuple(profile.ranks[0] for profile in profiles)
        return replace(profiles[0], ranks=figures, warnings=tuple(dict.fromkeys(warnings)))

    def _ready(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            self.__exit__()
            environment = {
                **os.environ,
                "HF_HUB_OFFLINE": "1",
                "GLOO_SOCKET_IFNAME": "lo",
                "DS_ACCELERATOR": self.probe,
            }
            if self.probe == "cpu":
                environment |= {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
            elif launch.size() == 1:
                environment["LOCAL_RANK"] = str(self.slot)
            self._worker = Worker("memtwin.probes.huggingface.worker", self.probe, environment)
        return self._worker
