"""What uneven routing costs a job with experts."""

from bisect import bisect_left
from typing import Any, NamedTuple

from memtwin.fit.verdict import USUAL_IMBALANCE, judge, may_route_unevenly, with_imbalance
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
    peak_range: tuple[int, int] | None = None
    """For dropless experts, the highest peak when balanced and at the usual imbalance."""

    def to_dict(self) -> dict[str, Any]:
        limit = {"does_not_fit_at": self.fails_at} if self.fails_at else {}
        span = {"peak_bytes": list(self.peak_range), "range_ends_at": USUAL_IMBALANCE} if self.peak_range else {}
        return {"imbalance": self.imbalance, "bytes_per_tenth": self.bytes_per_step, **limit, **span}


def routing(job: Job, profile: Profile) -> Routing | None:
    """`profile` is the twin's own for `job`. None for a model without experts."""
    if not job.settings.num_experts:
        return None
    start, ranks = job.settings.expert_imbalance, [rank.rank for rank in profile.ranks]

    def imbalance(steps: int) -> float:
        return round(start + STEP * steps, 6)

    def estimate(steps: int) -> Profile:
        return twin.estimate(with_imbalance(job, imbalance(steps)), ranks, quick=True)

    def fails(profile: Profile) -> bool:
        return judge(job, profile, allow_for_routing=False).headroom.high < 0

    added = estimate(1).highest_peak_bytes - profile.highest_peak_bytes
    span = None
    if may_route_unevenly(job):
        usual = twin.estimate(with_imbalance(job, USUAL_IMBALANCE), ranks, quick=True)
        span = profile.highest_peak_bytes, usual.highest_peak_bytes
    if fails(profile) or not fails(estimate(MOST_STEPS)):
        return Routing(start, added, None, start if fails(profile) else imbalance(MOST_STEPS), span)
    steps = bisect_left(range(MOST_STEPS), True, lo=1, key=lambda steps: fails(estimate(steps)))
    return Routing(start, added, imbalance(steps), imbalance(steps), span)
