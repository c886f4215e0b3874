"""What the commands, cases and reports need of a job of any system but Megatron."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from memtwin.parallel import Parallel


@dataclass(frozen=True, kw_only=True)
class SystemJob:
    system: ClassVar[str]

    gpu: str
    gpu_memory_bytes: int
    host_memory: float = 0
    """A node's, in GiB; 0 if it is not known."""
    parallel: Parallel
    unmodelled: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def world_size(self) -> int:
        return self.parallel.world_size

    def select(self, ranks: Sequence[int] | None) -> list[int]:
        """The given ranks in rising order, or else those that can differ."""
        return self.parallel.select(list(ranks or ()))
