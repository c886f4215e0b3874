"""Whether a job fits: its allocated peak, the allocator's cache on top, and what lies outside the allocator.

docs/fit.md gives the method and the source of each figure here, and docs/accuracy.md the evidence.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from memtwin.gpus import GPUS
from memtwin.megatron.job import Job
from memtwin.megatron.traits import uses_expandable_segments
from memtwin.megatron.twin.outside import outside_bytes
from memtwin.profile import Profile, RankProfile
from memtwin.text import MIB

FITS, TIGHT, DOES_NOT_FIT, UNSURE = "fits", "tight", "does not fit", "unsure"


class Band(NamedTuple):
    low: int
    high: int


# Percent of the allocated peak that the cache holds in pieces too small to use.
_CACHE = Band(1, 5)
# Routing changes the size of the experts' tensors from one micro-batch to the next.
_CACHE_WITH_EXPERTS = Band(1, 9)
_PARTLY_USED_SEGMENTS = 256 * MIB
_CONTEXT = Band(2970 * MIB, 2970 * MIB)
# No job on a B200 or B300 was seen to hold less than 4.1 GiB outside the allocator, one communicator included.
_CONTEXT_ON_BLACKWELL = Band(2970 * MIB, 3720 * MIB)
_COMMUNICATOR = Band(500 * 10**6, 700 * 10**6)


class Need(NamedTuple):
    """What one rank needs of its GPU."""

    rank: int
    allocated: int
    reserved: Band
    outside: Band

    @property
    def total(self) -> Band:
        return Band(self.reserved.low + self.outside.low, self.reserved.high + self.outside.high)

    def to_dict(self) -> dict[str, Any]:
        bands = {"reserved_bytes": list(self.reserved), "outside_bytes": list(self.outside)}
        return {"rank": self.rank, "allocated_bytes": self.allocated, **bands}


class Verdict(NamedTuple):
    capacity: int
    needs: Sequence[Need]
    fails_in: str | None
    """The first of `resident state`, `step 1` and `step 2` that is too large."""
    unmodelled: Sequence[str]
    expandable_segments: bool
    places: Mapping[str, str] = {}

    @property
    def headroom(self) -> Band:
        """On the fullest GPU. Negative where memory is lacking."""
        totals = [need.total for need in self.needs]
        return Band(self.capacity - max(high for _, high in totals), self.capacity - max(low for low, _ in totals))

    @property
    def fullest(self) -> Need:
        return max(self.needs, key=lambda need: need.total.low if self.fails_in else need.total.high)

    @property
    def highest(self) -> Need:
        """The rank with the highest allocated peak."""
        return max(self.needs, key=lambda need: need.allocated)

    @property
    def has_room(self) -> bool:
        return self.headroom.low >= 0

    @property
    def as_modelled(self) -> str:
        return FITS if self.has_room else TIGHT if self.headroom.high >= 0 else DOES_NOT_FIT

    @property
    def answer(self) -> str:
        return UNSURE if self.unmodelled else self.as_modelled

    @property
    def doubts(self) -> list[str]:
        """What makes the answer unsure, each with its file and line where it has one."""
        return [f"{name} ({self.places[name]})" if name in self.places else name for name in self.unmodelled]

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.answer,
            **({"as_modelled": self.as_modelled, "doubts": self.doubts} if self.unmodelled else {}),
            **({"fails_in": self.fails_in} if self.fails_in else {}),
            "capacity_bytes": self.capacity,
            "headroom_bytes": list(self.headroom),
            "ranks": [need.to_dict() for need in self.needs],
        }


def judge(job: Job, profile: Profile) -> Verdict:
    outside = outside_allocator(job)

    def need(rank: RankProfile, allocated: int | None) -> Need:
        return Need(rank.rank, allocated or 0, reserved_band(job, rank.rank, allocated or 0), outside)

    moments = {"resident state": "resident_bytes", "step 1": "first_step_peak_bytes", "step 2": "peak_bytes"}
    too_large = (
        moment
        for moment, figure in moments.items()
        if any(need(rank, getattr(rank, figure)).total.low > job.gpu_memory_bytes for rank in profile.ranks)
    )
    needs = [need(rank, rank.peak_bytes) for rank in profile.ranks]
    fails_in, expandable = next(too_large, None), uses_expandable_segments(job)
    return Verdict(job.gpu_memory_bytes, needs, fails_in, profile.unmodelled, expandable, job.places)


def reserved_band(job: Job, rank: int, allocated: int) -> Band:
    """Where `torch.cuda.max_memory_reserved()` lies for this allocated peak."""
    settings, parallel = job.settings, job.parallel
    share = _CACHE_WITH_EXPERTS if settings.num_experts else _CACHE
    high = allocated * (100 + share.high) // 100 + _PARTLY_USED_SEGMENTS
    # Tensors as wide as the vocabulary dwarf all others. Once those have split their cached blocks, they need new ones.
    stage, vocabulary = parallel.stage_of(rank), settings.padded_vocab_size // parallel.tensor
    logits = settings.micro_batch_size * settings.seq_length // parallel.context * vocabulary * (2 + 4)
    embedding_gradient = settings.hidden_size * vocabulary * 2
    high += max(logits if stage == parallel.pipeline - 1 else 0, embedding_gradient if stage == 0 else 0)
    return Band(allocated if uses_expandable_segments(job) else allocated * (100 + share.low) // 100, high)


def outside_allocator(job: Job) -> Band:
    """The CUDA context, NCCL's buffers for each group of ranks that talk, and the job's own features."""
    parallel = job.parallel
    tensor, context, pipeline, data = (
        size > 1 for size in (parallel.tensor, parallel.context, parallel.pipeline, parallel.data)
    )
    experts = bool(job.settings.num_experts)
    busy = tensor + context + pipeline + data + (parallel.expert > 1)
    # These carry only sums and counts, or exist only in some jobs: all model ranks, the embedding's two stages,
    # data with context, and the experts' own data, tensor and joint groups.
    quiet = (tensor and pipeline) + pipeline + (context and data) + 3 * (experts and job.world_size > 1)
    cuda = _CONTEXT_ON_BLACKWELL if GPUS[job.gpu].capability[0] == 10 else _CONTEXT
    own = outside_bytes(job)
    return Band(cuda.low + own + busy * _COMMUNICATOR.low, cuda.high + own + (busy + quiet) * _COMMUNICATOR.high)
