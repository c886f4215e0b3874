"""The public functions that plan a Megatron job."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from memtwin.case_file import single_case
from memtwin.errors import InputError
from memtwin.fit import largest, savings, search, verdict
from memtwin.gpus import gpu_named
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.source import read_source
from memtwin.profile import Profile, RankProfile
from memtwin.stack import stack_of
from memtwin.systems import AnyJob
from memtwin.version import __version__


def judge(job: AnyJob) -> verdict.Verdict:
    """Say whether a job fits its GPUs."""
    job = _of_megatron(job)
    return verdict.judge(job, twin.estimate(job))


def find_savings(job: AnyJob) -> list[savings.Saving]:
    """The single changes that lower a job's peak most, whether or not it fits."""
    job = _of_megatron(job)
    return savings.savings(job, twin.estimate(job), None)


def find_largest(job: AnyJob, setting: str) -> largest.Largest:
    """The largest `seq-length` or `micro-batch-size` with which a job fits, all else being as it is."""
    return largest.largest(_of_megatron(job), setting)


def find_layouts(
    source: str | os.PathLike[str] | Mapping[str, object] | None = None,
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str | None = None,
    calibration: str | os.PathLike[str] | None = None,
    all_factors: bool = False,
    **options: Any,
) -> search.Search:
    """The layouts in which a job fits, best first.

    It takes what `load_job` does, `nvlink_domain`, and a calibration as `assess` does.
    """
    case = single_case(source)
    description = case.description() if case else read_source(source)
    options["gpu"] = gpu or (case.gpu if case else "h100")
    if calibration:
        options["factors"] = factors_for(Path(calibration), all_factors, description, options)
    return search.search(description, flags=flags, world_size=world_size, **options)


def factors_for(
    calibration: Path, all_factors: bool, source: Description, options: Mapping[str, Any]
) -> dict[str, float]:
    """Those for every layout of a job: only its GPU and its versions decide which they are."""
    from memtwin.history.calibration import apply_calibration

    megatron = options.get("megatron_version") or source.megatron_version
    versions = stack_of(megatron, options.get("torch_version"), options.get("te_version")).to_dict()
    any_rank = RankProfile(0, resident_bytes=1, first_step_peak_bytes=1, peak_bytes=1)
    like = Profile("twin", gpu_named(options["gpu"]).name, [any_rank], {"memtwin": __version__, **versions})
    return apply_calibration(calibration, like, all_factors=all_factors).rank_factors


def _of_megatron(job: AnyJob) -> Job:
    if not isinstance(job, Job):
        raise InputError("This takes a Megatron job, as `load_job` returns it. For another system, use `estimate`.")
    return job
