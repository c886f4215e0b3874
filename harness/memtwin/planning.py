"""The public functions that plan a Megatron job."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from memtwin.case_file import single_case
from memtwin.errors import InputError
from memtwin.fit import largest, savings, search, verdict
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.systems import AnyJob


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
    **options: Any,
) -> search.Search:
    """The layouts in which a job fits, best first. It takes what `load_job` does, `node_size` and `nvlink_domain`."""
    if case := single_case(source):
        return search.search(case.description(), flags=flags, world_size=world_size, gpu=gpu or case.gpu, **options)
    return search.search(source, flags=flags, world_size=world_size, gpu=gpu or "h100", **options)


def _of_megatron(job: AnyJob) -> Job:
    if not isinstance(job, Job):
        raise InputError("This takes a Megatron job, as `load_job` returns it. For another system, use `estimate`.")
    return job
