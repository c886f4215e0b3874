"""A training job: the flags as the user gave them, and the settings they come to."""

from collections.abc import Mapping
from dataclasses import dataclass

from memtwin.errors import InputError
from memtwin.megatron.job.settings import Settings
from memtwin.stack import Stack, stack_of


@dataclass(frozen=True, slots=True)
class Parallel:
    """The parallel sizes, and where a global rank sits among them."""

    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1
    virtual: int = 1
    """Model chunks per pipeline stage; 1 without interleaving."""
    sequence: bool = False
    expert: int = 1
    expert_tensor: int = 1
    """Experts have a tensor-parallel size of their own, and what is left of a stage's ranks replicates them."""
    data_last: bool = False
    """Ranks count through tp-cp-pp-dp (`--use-tp-pp-dp-mapping`) and not tp-cp-dp-pp."""

    @property
    def world_size(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline

    @property
    def expert_data(self) -> int:
        return self.tensor * self.context * self.data // (self.expert * self.expert_tensor)

    @property
    def stage_stride(self) -> int:
        return self.tensor * self.context * (1 if self.data_last else self.data)

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_stride % self.pipeline

    def tensor_rank_of(self, rank: int) -> int:
        return rank % self.tensor

    def context_rank_of(self, rank: int) -> int:
        return rank // self.tensor % self.context

    def data_rank_of(self, rank: int) -> int:
        return rank // (self.tensor * self.context * (self.pipeline if self.data_last else 1)) % self.data

    def expert_data_rank_of(self, rank: int) -> int:
        return rank // (self.expert * self.expert_tensor * (self.pipeline if self.data_last else 1)) % self.expert_data

    def select(self, ranks: list[int] | tuple[int, ...] | None) -> list[int]:
        """The given ranks in rising order, or else the first rank of each pipeline stage."""
        if not ranks:
            return [stage * self.stage_stride for stage in range(self.pipeline)]
        for rank in ranks:
            if not 0 <= rank < self.world_size:
                raise InputError(f"--rank {rank} is not in this job: its ranks are 0 to {self.world_size - 1}.")
        return sorted(set(ranks))


@dataclass(frozen=True, slots=True)
class Job:
    """One training job on one kind of GPU. Build it with `load_job`."""

    flags: Mapping[str, tuple[str, ...]]
    """The user's known flags in Megatron's spelling, each with its values as text. Probes parse these anew."""
    env: Mapping[str, str]
    world_size: int
    gpu: str
    gpu_memory_bytes: int
    megatron_version: str | None
    """Whose defaults the flags mean, as `X.Y`. None: the newest known for the twin, the installed one for a probe."""
    parallel: Parallel
    settings: Settings
    layers: tuple[tuple[int, ...], ...]
    """Transformer layers in each chunk of each stage: `layers[stage][chunk]`."""
    unmodelled: tuple[str, ...]
    warnings: tuple[str, ...]
    torch_version: str | None = None
    te_version: str | None = None
    """None: those that usually go with the Megatron version."""

    @property
    def stack(self) -> Stack:
        return stack_of(self.megatron_version, self.torch_version, self.te_version)

    @property
    def micro_batches(self) -> int:
        return self.settings.global_batch_size // (self.settings.micro_batch_size * self.parallel.data)
