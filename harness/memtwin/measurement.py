"""From a probe's profile to its verdict, and for a training script to the twin's estimate beside it."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

from memtwin.errors import InputError
from memtwin.fit.verdict import Verdict
from memtwin.gpus import GPUS
from memtwin.megatron import script
from memtwin.megatron.job import Job
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.job.script import ScriptJob
from memtwin.profile import Profile, RankProfile
from memtwin.systems import AnyJob, estimate, system_of
from memtwin.validation.compare import SLACK_BYTES


class ModuleGap(NamedTuple):
    """The modules of one place in all layers. Each pair is the script's figure, then the twin's."""

    path: str
    type: str
    parameters: tuple[int, int]
    activation_bytes: tuple[int, int]


class Measurement(NamedTuple):
    job: AnyJob
    profile: Profile
    verdict: Verdict | None
    """None for a system that gives none, a GPU that memtwin does not know, and a run that ran out of memory."""
    estimate: Profile | None = None
    refusal: str | None = None
    """Why a script's run has no estimate beside it."""

    @property
    def fullest(self) -> RankProfile:
        return max(self.profile.ranks, key=lambda rank: rank.peak_bytes or 0)

    @property
    def gaps(self) -> list[ModuleGap]:
        """Where the fullest rank differs from its estimate, the largest first."""
        real = self.fullest
        if not (self.estimate and real.modules):
            return []
        sides = real, next(rank for rank in self.estimate.ranks if rank.rank == real.rank)
        parameters, kept = ([_totals(side, name) for side in sides] for name in ("parameters", "activation_bytes"))
        types = {_place(row.path): row.type for side in reversed(sides) for row in side.modules or ()}
        gaps = [
            ModuleGap(path, kind, (parameters[0][path], parameters[1][path]), (kept[0][path], kept[1][path]))
            for path, kind in types.items()
        ]
        # A parameter takes about 16 bytes, with its gradient and the optimizer's state.
        sized = [(16 * _gap(gap.parameters) + _gap(gap.activation_bytes), gap) for gap in gaps]
        return [gap for size, gap in sorted(sized, reverse=True) if size > SLACK_BYTES or _gap(gap.parameters)]

    def to_dict(self) -> dict[str, Any]:
        """The object that `measure --json` prints."""
        content = self.profile.to_dict()
        if self.verdict:
            content["fit"] = self.verdict.to_dict()
        if self.estimate:
            content["estimate"] = self.estimate.to_dict()
            content["differences"] = [gap._asdict() for gap in self.gaps]
        return content


def _place(path: str) -> str:
    return re.sub(r"\b\d+\b", "*", path)


def _gap(pair: tuple[int, int]) -> int:
    return abs(pair[0] - pair[1])


def _totals(rank: RankProfile, quantity: str) -> Counter[str]:
    totals = Counter[str]()
    for row in rank.modules or ():
        totals[_place(row.path)] += getattr(row, quantity)
    return totals


def judged(job: AnyJob, profile: Profile) -> Measurement:
    if profile.gpu != job.gpu and profile.gpu in GPUS:
        # A CUDA probe runs on the GPU at hand, whichever the job names.
        job = replace(job, gpu=profile.gpu, gpu_memory_bytes=GPUS[profile.gpu].memory_bytes)
    twins, refusal = None, None
    if isinstance(job, ScriptJob):
        try:
            twins = estimate(script.twin_job(job, profile), [rank.rank for rank in profile.ranks])
        except InputError as error:
            refusal = str(error)
        job = script.job_as_run(job, profile)
        profile = replace(profile, unmodelled=(*profile.unmodelled, *job.unmodelled))
    elif isinstance(job, Job):
        ran = {name for name, flag in flag_table().items() if flag.for_probe}
        profile = replace(profile, unmodelled=tuple(name for name in job.unmodelled if name not in ran))
    is_whole = profile.gpu == job.gpu and all(rank.out_of_memory_in_step is None for rank in profile.ranks)
    return Measurement(job, profile, system_of(job).judge(job, profile) if is_whole else None, twins, refusal)
