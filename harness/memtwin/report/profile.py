"""The report on one job: its stages, what the peak is made of, and where it falls."""

from collections.abc import Iterator

from memtwin import text
from memtwin.assessment import Assessment
from memtwin.gpus import GPUS
from memtwin.profile import Place, Profile, RankProfile
from memtwin.report.verdict import routing_report, verdict_report
from memtwin.systems import AnyJob, system_of
from memtwin.text import GIB, MIB, UNKNOWN, Block, Table

_PARTS = {"kv_cache": "KV cache"}
_PHASES = {
    "build": "Build",
    "load": "Load",
    "load_on_a_full_gpu": "Load, at least",
    "capture": "Capture",
    "evaluation": "Evaluation",
    "save": "Save",
}
_MERGING = (
    "Loading joins some weights on the GPU, or on the host if the GPU is full. The verdict takes the lower figure."
)


def estimate_report(job: AnyJob, assessment: Assessment, modules: bool) -> Iterator[Block]:
    if assessment.diagnosis:
        from memtwin.report.diagnosis import diagnosis_report

        yield from diagnosis_report(assessment.diagnosis)
    yield from figures(job, assessment.profile, modules)
    if assessment.routing:
        yield routing_report(assessment.routing)
    if assessment.calibrated:
        from memtwin.report.calibration import calibrated_report

        yield from calibrated_report(assessment.calibrated)
    if assessment.verdict and assessment.verdict.unmodelled and assessment.profile.system == "megatron":
        yield "`memtwin measure JOB --script FILE` runs your own training script, with all that the twin leaves out."
    if assessment.verdict:
        yield from verdict_report(job, assessment.verdict, assessment.savings)
    else:
        yield "\n".join(peak_against_capacity(job, assessment.profile))


def figures(job: AnyJob, profile: Profile, modules: bool) -> Iterator[Block]:
    capacity, fullest = _capacity(job, profile), _fullest(profile)
    unit_name, unit = ("GiB", GIB) if (fullest.peak_bytes or GIB) >= GIB else ("MiB", MIB)

    about = system_of(job).describe(job, profile)
    yield "\n".join([text.evidence(profile.evidence), text.stack([profile.gpu], profile.versions), *about])

    has_frozen = any(rank.trainable_parameters is not None for rank in profile.ranks)
    stages = [
        _place(rank)
        | {
            "Parameters": text.elements(rank.parameters),
            **({"Trainable": text.elements(_trainable(rank))} if has_frozen else {}),
            "Resident": text.in_unit(rank.resident_bytes, unit),
            "Step-1 peak": text.in_unit(rank.first_step_peak_bytes, unit),
            "Peak": text.in_unit(rank.peak_bytes, unit),
            "Of GPU": f"{rank.peak_bytes / capacity:.0%}" if rank.peak_bytes and capacity else UNKNOWN,
            "Peak falls in": rank.peak_at.phase if rank.peak_at else UNKNOWN,
        }
        for rank in profile.ranks
    ]
    yield Table(f"Memory allocated on each GPU, in {unit_name}", stages, left=["Peak falls in"])

    held = {rank.rank: rank.micro_batches_in_flight for rank in profile.ranks}
    in_flight = {rank: {} if None in held.values() else {"In flight": f"{count:g}"} for rank, count in held.items()}
    named = {name: title for name, title in _PHASES.items() if name in (fullest.phase_peak_bytes or ())}
    if named.keys() - {"build"}:
        phases = [
            _place(rank)
            | {title: text.in_unit((rank.phase_peak_bytes or {}).get(name), unit) for name, title in named.items()}
            for rank in profile.ranks
        ]
        note = _MERGING if "load_on_a_full_gpu" in named else ""
        yield Table(f"The peaks outside a training step, in {unit_name}", phases, note=note)

    parts = dict.fromkeys(part for rank in profile.ranks for part in rank.at_peak or ())
    splits = [
        _place(rank)
        | {_PARTS.get(part, part.capitalize()): text.in_unit(rank.at_peak.get(part), unit) for part in parts}
        | in_flight[rank.rank]
        for rank in profile.ranks
        if rank.at_peak
    ]
    if splits:
        note = "" if None in held.values() else "In flight: the micro-batches that the stage holds at its peak."
        yield Table(f"What the peak is made of, in {unit_name}", splits, note=note)

    places = [_place(rank) | {"Module": _module(rank.peak_at)} for rank in profile.ranks if rank.peak_at]
    if any(rank.peak_at and rank.peak_at.module is not None for rank in profile.ranks):
        yield Table("The module in which the peak falls", places, left=["Module"])

    if fullest.peak_lines:
        yield source_lines(fullest)
    if modules:
        from memtwin.report.modules import module_report

        yield from module_report(profile)


def source_lines(rank: RankProfile) -> Table:
    lines = [{"MiB": text.in_unit(line.bytes, MIB), "Allocated by": line.line} for line in rank.peak_lines or ()]
    return Table(f"The source lines that hold the most at the peak of rank {rank.rank}", lines, ["Allocated by"])


def out_of_memory(profile: Profile) -> list[str]:
    failed = [rank for rank in profile.ranks if rank.out_of_memory_in_step is not None]
    return [f"Rank {rank.rank} ran out of memory in step {rank.out_of_memory_in_step}." for rank in failed]


def _capacity(job: AnyJob, profile: Profile) -> int | None:
    # A CUDA probe runs on the GPU at hand, whichever the job names.
    other_gpu = GPUS.get(profile.gpu)
    return job.gpu_memory_bytes if profile.gpu == job.gpu else other_gpu.memory_bytes if other_gpu else None


def _fullest(profile: Profile) -> RankProfile:
    return max(profile.ranks, key=lambda rank: rank.peak_bytes or 0)


def _trainable(rank: RankProfile) -> int | None:
    return rank.parameters if rank.trainable_parameters is None else rank.trainable_parameters


def _place(rank: RankProfile) -> dict[str, str]:
    return {"Stage": UNKNOWN if rank.stage is None else str(rank.stage), "Rank": str(rank.rank)}


def _module(place: Place) -> str:
    return "outside the modules" if place.module is None else place.module or "the model's own code, such as the loss"


def peak_against_capacity(job: AnyJob, profile: Profile) -> Iterator[str]:
    """The closing lines for a profile that gets no verdict."""
    capacity, fullest = _capacity(job, profile), _fullest(profile)
    yield from out_of_memory(profile)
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
        modelled = ", by a model of the allocator" if profile.evidence == "trace" else ""
        yield f"With its cache, the allocator reserved up to {text.size(reserved)}{modelled}."
        yield "The CUDA context and NCCL need room on top of that."
    else:
        yield "This is allocated memory only. The allocator's cache, the CUDA context and NCCL need room on top of it."
    if profile.unmodelled and profile.evidence == "twin":
        yield f"NOT MODELLED, so the figures may be wrong: {' '.join(profile.unmodelled)}"
