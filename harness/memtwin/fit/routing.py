"""What uneven routing costs a job with experts."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any, NamedTuple

from memtwin.fit.verdict import DOES_NOT_FIT, judge
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.profile import Profile

STEP = 0.1
MOST_STEPS = 30


class Routing(NamedTuple):
    imbalance: float
    bytes_per_step: int
    """What a further tenth of the mean load adds to the highest peak."""
    fails_at: float | None
    """The least imbalance, in tenths, at which a job that may fit does not. None if none up to `tried` is."""
    tried: float

    def to_dict(self) -> dict[str, Any]:
        limit = {"does_not_fit_at": self.fails_at} if self.fails_at else {}
        return {"imbalance": self.imbalance, "bytes_per_tenth": self.bytes_per_step, **limit}


def routing(job: Job, profile: Profile) -> Routing | None:
    """`profile` is the twin's own for `job`. None for a model without experts."""
    if not job.settings.num_experts:
        return None
    start, ranks = job.settings.expert_imbalance, [rank.rank for rank in profile.ranks]

    def imbalance(steps: int) -> float:
        return round(start + STEP * steps, 6)

    def estimate(steps: int) -> Profile:
        return twin.estimate(replace(job, settings=replace(job.settings, expert_imbalance=imbalance(steps))), ranks)

    def fails(profile: Profile) -> bool:
        return judge(job, profile).as_modelled == DOES_NOT_FIT

    added = estimate(1).highest_peak_bytes - profile.highest_peak_bytes
    if fails(profile) or not fails(estimate(MOST_STEPS)):
        return Routing(start, added, None, start if fails(profile) else imbalance(MOST_STEPS))
    steps = bisect_left(range(MOST_STEPS), True, lo=1, key=lambda steps: fails(estimate(steps)))
    return Routing(start, added, imbalance(steps), imbalance(steps))
