"""The parallel sizes of a job, which every system has."""

from dataclasses import dataclass

from memtwin.errors import InputError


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


def parallel_label(parallel: Parallel) -> str:
    """Such as `TP2 SP PP4 VP2`: the sizes above 1. VP counts the chunks of an interleaved stage."""
    words = []
    if parallel.tensor > 1:
        words.append(f"TP{parallel.tensor} SP" if parallel.sequence else f"TP{parallel.tensor}")
    sizes = {"CP": parallel.context, "PP": parallel.pipeline, "VP": parallel.virtual, "DP": parallel.data}
    if parallel.expert > 1:
        sizes |= {"EP": parallel.expert, "ETP": parallel.expert_tensor}
    words += [f"{name}{size}" for name, size in sizes.items() if size > 1]
    return " ".join(words) or "1 GPU"
