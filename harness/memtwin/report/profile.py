"""The report on one job: its stages, what the peak is made of, and where it falls."""

from collections.abc import Iterator

from memtwin.gpus import GPUS
from memtwin.megatron.job import Job
from memtwin.profile import Place, Profile, RankProfile
from memtwin.report import text
from memtwin.report.text import GIB, MIB, UNKNOWN, Block, Table
from memtwin.systems import AnyJob
from memtwin.validation.labels import parallel_label

_PARTS = {"kv_cache": "KV cache"}


def profile_report(job: AnyJob, profile: Profile) -> Iterator[Block]:
    capacity, fullest = _capacity(job, profile), _fullest(profile)
    unit_name, unit = ("GiB", GIB) if (fullest.peak_bytes or GIB) >= GIB else ("MiB", MIB)

    about = describe_job(job, profile) if isinstance(job, Job) else job.describe(profile)
    yield "\n".join([text.evidence(profile.evidence), text.stack([profile.gpu], profile.versions), *about])

    stages = [
        _place(rank)
        | {
            "Parameters": text.elements(rank.parameters),
            "Resident": text.in_unit(rank.resident_bytes, unit),
            "Step-1 peak": text.in_unit(rank.first_step_peak_bytes, unit),
            "Peak": text.in_unit(rank.peak_bytes, unit),
            "Of GPU": f"{rank.peak_bytes / capacity:.0%}" if rank.peak_bytes and capacity else UNKNOWN,
            "Peak falls in": rank.peak_at.phase if rank.peak_at else UNKNOWN,
        }
        for rank in profile.ranks
    ]
    yield Table(f"Memory allocated on each GPU, in {unit_name}", stages, left=["Peak falls in"])

    parts = dict.fromkeys(part for rank in profile.ranks for part in rank.at_peak or ())
    splits = [
        _place(rank)
        | {_PARTS.get(part, part.capitalize()): text.in_unit(rank.at_peak.get(part), unit) for part in parts}
        for rank in profile.ranks
        if rank.at_peak
    ]
    if splits:
        yield Table(f"What the peak is made of, in {unit_name}", splits)

    places = [_place(rank) | {"Module": _module(rank.peak_at)} for rank in profile.ranks if rank.peak_at]
    if any(rank.peak_at and rank.peak_at.module is not None for rank in profile.ranks):
        yield Table("The module in which the peak falls", places, left=["Module"])

    if fullest.peak_lines:
        lines = [{"MiB": text.in_unit(line.bytes, MIB), "Allocated by": line.line} for line in fullest.peak_lines]
        yield Table(f"The source lines that hold the most at the peak of rank {fullest.rank}", lines, ["Allocated by"])


def plain_verdict(job: AnyJob, profile: Profile) -> str:
    """The allocated peak against the capacity, for a profile that gets no band."""
    return "\n".join(_verdict(profile, _fullest(profile), _capacity(job, profile)))


def _capacity(job: AnyJob, profile: Profile) -> int | None:
    # A CUDA probe runs on the GPU at hand, whichever the job names.
    other_gpu = GPUS.get(profile.gpu)
    return job.gpu_memory_bytes if profile.gpu == job.gpu else other_gpu.memory_bytes if other_gpu else None


def _fullest(profile: Profile) -> RankProfile:
    return max(profile.ranks, key=lambda rank: rank.peak_bytes or 0)


def _place(rank: RankProfile) -> dict[str, str]:
    return {"Stage": UNKNOWN if rank.stage is None else str(rank.stage), "Rank": str(rank.rank)}


def _module(place: Place) -> str:
    return "outside the modules" if place.module is None else place.module or "the model's own code, such as the loss"


def describe_job(job: Job, profile: Profile) -> Iterator[str]:
    batches = text.plural(job.micro_batches, "micro-batch")
    yield (
        f"Job: {text.plural(job.settings.num_layers, 'layer')} on {text.plural(job.world_size, 'GPU')}"
        + (f" ({parallel_label(job.parallel)})" if job.world_size > 1 else "")
        + f"; {batches} of {job.settings.micro_batch_size} x {job.settings.seq_length} tokens."
    )
    ran = min(rank.micro_batches or job.micro_batches for rank in profile.ranks)
    if ran < job.micro_batches:
        yield f"The probe was capped at {ran} of the {batches}, enough to fill the pipeline."


def _verdict(profile: Profile, fullest: RankProfile, capacity: int | None) -> Iterator[str]:
    for rank in profile.ranks:
        if rank.out_of_memory_in_step is not None:
            yield f"Rank {rank.rank} ran out of memory in step {rank.out_of_memory_in_step}."
    if (peak := fullest.peak_bytes) is None:
        return
    line = f"The highest peak is {text.size(peak)}, on rank {fullest.rank}"
    if capacity is None:
        yield f"{line}."
    elif peak <= capacity:
        yield f"{line}: {text.size(capacity - peak)} below the GPU's {text.size(capacity)}."
    else:
        yield f"{line}: {text.size(peak - capacity)} above the GPU's {text.size(capacity)}."
        resident_too = any((rank.resident_bytes or 0) > capacity for rank in profile.ranks)
        yield "It does not fit" + (": the resident state alone is too large." if resident_too else ".")
    if reserved := max(rank.reserved_peak_bytes or 0 for rank in profile.ranks):
        modelled = ", by a model of the allocator" * (profile.evidence == "trace")
        yield f"With its cache, the allocator reserved up to {text.size(reserved)}{modelled}."
        yield "The CUDA context and NCCL need room on top of that."
    else:
        yield "This is allocated memory only. The allocator's cache, the CUDA context and NCCL need room on top of it."
    if profile.unmodelled and profile.evidence == "twin":
        yield f"NOT MODELLED, so the figures may be wrong: {' '.join(profile.unmodelled)}"
