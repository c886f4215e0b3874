"""What the commands, cases and reports need of a job of any system but Megatron."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from memtwin.megatron.job import Parallel
from memtwin.profile import Profile


@dataclass(frozen=True, kw_only=True)
class SystemJob:
    system: ClassVar[str]

    gpu: str
    gpu_memory_bytes: int
    parallel: Parallel
    unmodelled: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def world_size(self) -> int:
        return self.parallel.world_size

    def select(self, ranks: Sequence[int] | None) -> list[int]:
        """The given ranks in rising order, or else those that can differ."""
        return self.parallel.select(list(ranks or ()))

    def describe(self, profile: Profile) -> list[str]:
        """The report's lines on what was estimated or measured."""
        raise NotImplementedError
