"""Whether a job fits: its allocated peak, the allocator's cache on top, and what lies outside the allocator.

docs/fit.md gives the method and the source of each figure here, and docs/accuracy.md the evidence.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memtwin.gpus import GPUS
from memtwin.inputs.out_of_memory import NOTABLE
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.megatron.traits import uses_expandable_segments
from memtwin.megatron.twin.host import host_bytes
from memtwin.megatron.twin.outside import outside_bytes
from memtwin.profile import Profile, RankProfile
from memtwin.text import GIB, MIB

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
_HOST_MARGIN = 10
"""Percent of a node's memory that is left for the system, the processes and their data loaders."""
USUAL_IMBALANCE = 1.3
"""The busiest expert rank's tokens over the mean, in the median layer of a trained model."""
TRAINING = "training"


class Need(NamedTuple):
    """What one rank needs of its GPU."""

    rank: int
    allocated: int
    reserved: Band
    outside: Band
    phase: str = TRAINING
    """The one in which it allocates most."""
    uneven: int | None = None
    """The training peak at the usual imbalance of routing, on which the upper end of `reserved` then rests."""

    @property
    def total(self) -> Band:
        return Band(self.reserved.low + self.outside.low, self.reserved.high + self.outside.high)

    def to_dict(self) -> dict[str, Any]:
        bands = {"reserved_bytes": list(self.reserved), "outside_bytes": list(self.outside)}
        uneven = {"allocated_with_uneven_routing_bytes": self.uneven} if self.uneven else {}
        return {"rank": self.rank, "allocated_bytes": self.allocated, "phase": self.phase, **bands, **uneven}


class HostNeed(NamedTuple):
    """What a job's features take of the host memory of its fullest node. Python and the data loader come on top."""

    parts: Mapping[str, int]
    capacity: int | None

    @property
    def bytes_per_node(self) -> int:
        return sum(self.parts.values())

    @property
    def answer(self) -> str:
        if self.capacity is None or self.bytes_per_node <= self.capacity * (100 - _HOST_MARGIN) // 100:
            return FITS
        return TIGHT if self.bytes_per_node <= self.capacity else DOES_NOT_FIT

    def to_dict(self) -> dict[str, Any]:
        capacity = {} if self.capacity is None else {"capacity_bytes": self.capacity}
        return {"bytes_per_node": self.bytes_per_node, "parts": dict(self.parts), **capacity}


class Verdict(NamedTuple):
    capacity: int
    needs: Sequence[Need]
    fails_in: str | None
    """The first that is too large of `resident state`, `load`, `step 1`, `step 2`, `evaluation`, `save` and `host`."""
    unmodelled: Sequence[str]
    expandable_segments: bool
    places: Mapping[str, str] = {}
    host: HostNeed | None = None
    would_fail_again: bool = False
    """The twin finds room, but the job saves too little over a run of it that ran out of GPU memory."""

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
        on_gpus = FITS if self.has_room else TIGHT if self.headroom.high >= 0 else DOES_NOT_FIT
        return max(on_gpus, self.host.answer if self.host else FITS, key=(FITS, TIGHT, DOES_NOT_FIT).index)

    @property
    def for_a_search(self) -> str:
        return TIGHT if self.would_fail_again else self.as_modelled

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
            "phase": self.fullest.phase,
            **({"host": self.host.to_dict()} if self.host else {}),
            "capacity_bytes": self.capacity,
            "headroom_bytes": list(self.headroom),
            "ranks": [need.to_dict() for need in self.needs],
        }


def judge(job: Job, profile: Profile, allow_for_routing: bool = True) -> Verdict:
    outside, is_estimate = outside_allocator(job), profile.evidence == "twin"
    peaks = [_peaks(job, rank) for rank in profile.ranks]

    def is_too_large(phase: str) -> bool:
        each = zip(profile.ranks, peaks, strict=True)
        least = max(reserved_band(job, rank.rank, own.get(phase, 0)).low for rank, own in each)
        return least + outside.low > job.gpu_memory_bytes

    fails_in = next(filter(is_too_large, _IN_ORDER), None)
    uneven: Sequence[RankProfile | None] = [None] * len(peaks)
    if is_estimate and allow_for_routing and not fails_in and may_route_unevenly(job):
        ranks = [rank.rank for rank in profile.ranks]
        uneven = twin.estimate(with_imbalance(job, USUAL_IMBALANCE), ranks, quick=True).ranks
    needs = []
    for rank, own, busier in zip(profile.ranks, peaks, uneven, strict=True):
        phase = max(_HIGHEST, key=lambda phase: own.get(phase, 0))
        allocated, most = own[phase], calibrated(job, "peak_bytes", busier.peak_bytes) if busier else None
        low, high = (reserved_band(job, rank.rank, size) for size in (allocated, max(allocated, most or 0)))
        if phase == "step 2":
            place = rank.peak_at.phase if rank.peak_at else ""
            phase = place if place in ("build", "capture") else TRAINING
        needs.append(Need(rank.rank, allocated, Band(low.low, high.high), outside, phase, most))
    host = _host(job) if is_estimate else None
    if not fails_in and host and host.answer == DOES_NOT_FIT:
        fails_in = "host"
    expandable = uses_expandable_segments(job)
    verdict = Verdict(job.gpu_memory_bytes, needs, fails_in, profile.unmodelled, expandable, job.places, host)
    return _in_view_of(job.failed_run, job, verdict) if job.failed_run and is_estimate else verdict


def _in_view_of(run: Job, job: Job, verdict: Verdict) -> Verdict:
    """A job does not get "fits" after a run that failed, unless it saves what that lacked or has a larger GPU."""
    failure = run.failure
    assert failure
    is_larger = failure.capacity is not None and verdict.capacity > failure.capacity + NOTABLE
    if verdict.as_modelled != FITS or is_larger or not failure.is_certain or lacking(run, job) <= 0:
        return verdict
    doubt = f"whatever ran this job out of memory (line {failure.line})"
    return verdict._replace(unmodelled=(*verdict.unmodelled, doubt), would_fail_again=failure.kind != "host")


def lacking(run: Job, job: Job) -> int:
    """What `job` would still lack where `run` failed, beside other processes and all that the twin did not foresee."""
    failure = run.failure
    assert failure
    if failure.kind == "host":
        before, after = (sum(host_bytes(each, _node_size(job)).values()) for each in (run, job))
        return 1 + after - before
    before = max(peaks_in(failure.twin_phase, run, twin.estimate(run, quick=True)).values())
    peaks = peaks_in(failure.twin_phase, job, twin.estimate(job, quick=True))
    requested = failure.requested or NOTABLE
    unforeseen = failure.held_by_others + max(0, (failure.allocated or 0) + requested - before)
    needed = max(reserved_band(job, rank, peak).high for rank, peak in peaks.items()) + outside_allocator(job).high
    short = max(requested - (failure.free or 0), 1) - (before - max(peaks.values()))
    return max(short, needed + unforeseen - (failure.capacity or job.gpu_memory_bytes))


def peaks_in(phase: str | None, job: Job, profile: Profile) -> dict[int, int]:
    """By rank. Without a phase, those on which the verdict rests. A phase that is not modelled holds the state."""
    peaks = {rank.rank: _peaks(job, rank) for rank in profile.ranks}
    if phase:
        return {rank: own.get(phase, own["resident state"]) for rank, own in peaks.items()}
    return {rank: max(own.get(name, 0) for name in _HIGHEST) for rank, own in peaks.items()}


_IN_ORDER = ("resident state", "load", "step 1", "step 2", "evaluation", "save")
_HIGHEST = ("step 2", "load", "evaluation", "save")


def calibrated(job: Job, quantity: str, size: float | None) -> int:
    return round((size or 0) * job.factors.get(quantity, 1))


def _peaks(job: Job, rank: RankProfile) -> dict[str, int]:
    """What the rank cannot do without in each phase."""
    steps = {"resident state": "resident_bytes", "step 1": "first_step_peak_bytes", "step 2": "peak_bytes"}
    peaks = dict(rank.phase_peak_bytes or {})
    peaks |= {name: calibrated(job, quantity, getattr(rank, quantity)) for name, quantity in steps.items()}
    if "load_on_a_full_gpu" in peaks:
        peaks["load"] = peaks["load_on_a_full_gpu"]
    return peaks


def _host(job: Job) -> HostNeed | None:
    parts, capacity = host_bytes(job, _node_size(job)), job.settings.host_memory
    return HostNeed(parts, int(capacity * GIB) if capacity else None) if parts or capacity else None


def _node_size(job: Job) -> int:
    return job.node_size or GPUS[job.gpu].cluster.node_size


def may_route_unevenly(job: Job) -> bool:
    """Whether its experts drop no tokens, and nothing says how many the busiest rank gets."""
    capacities = job.settings.moe_expert_capacity_factor, job.settings.moe_expert_rank_capacity_factor
    is_dropless = job.parallel.expert > 1 and capacities == (None, None)
    return is_dropless and job.flags.keys().isdisjoint(("--expert-imbalance", "--moe-router-force-load-balancing"))


def with_imbalance(job: Job, imbalance: float) -> Job:
    return replace(job, settings=replace(job.settings, expert_imbalance=imbalance))


def reserved_band(job: Job, rank: int, allocated: int) -> Band:
    """Where `torch.cuda.max_memory_reserved()` lies for this allocated peak."""
    settings, parallel = job.settings, job.parallel
    # Tensors as wide as the vocabulary dwarf all others. Once those have split their cached blocks, they need new ones.
    stage, vocabulary = parallel.stage_of(rank), settings.padded_vocab_size // parallel.tensor
    logits = settings.micro_batch_size * settings.seq_length // parallel.context * vocabulary * (2 + 4)
    embedding_gradient = settings.hidden_size * vocabulary * 2
    largest = max(logits if stage == parallel.pipeline - 1 else 0, embedding_gradient if stage == 0 else 0)
    low, high = cache_band(allocated, largest, bool(settings.num_experts))
    return Band(allocated if uses_expandable_segments(job) else low, high)


def cache_band(allocated: int, largest: int, sizes_vary: bool) -> Band:
    """With the allocator's cache, and room for one more block of the `largest` size."""
    low, high = (allocated * (100 + share) // 100 for share in (_CACHE_WITH_EXPERTS if sizes_vary else _CACHE))
    return Band(low, high + _PARTLY_USED_SEGMENTS + largest)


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
    return outside_band(job.gpu, busy, quiet, outside_bytes(job))


def outside_band(gpu: str, busy: int, quiet: int, own: int = 0) -> Band:
    cuda = _CONTEXT_ON_BLACKWELL if GPUS[gpu].capability[0] == 10 else _CONTEXT
    return Band(cuda.low + own + busy * _COMMUNICATOR.low, cuda.high + own + (busy + quiet) * _COMMUNICATOR.high)
