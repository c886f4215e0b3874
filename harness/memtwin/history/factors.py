"""Fits measured over estimated bytes. A case counts once, however many ranks it has, since they err together."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from math import comb
from statistics import median
from typing import NamedTuple

from memtwin.history.figures import Figure
from memtwin.history.records import CaseRecord


class Fit(NamedTuple):
    """The median ratio, which a few wild cases cannot move, and its 95% interval.

    Fewer than six cases cannot give 95%, so their interval is their range.
    """

    factor: float
    low: float
    high: float
    cases: int


def fit(ratios: Iterable[float]) -> Fit:
    ordered = sorted(ratios)
    outside = _outside(len(ordered))
    return Fit(median(ordered), ordered[outside], ordered[-1 - outside], len(ordered))


def fit_all(cases: Sequence[CaseRecord]) -> dict[Figure, Fit]:
    ratios = defaultdict(list)
    for case in cases:
        for figure, ratio in case.ratios.items():
            ratios[figure].append(ratio)
    return {figure: fit(values) for figure, values in ratios.items()}


@cache
def _outside(count: int) -> int:
    """How many samples at each end lie outside the interval.

    Each falls below the true median like a coin toss, whatever the distribution; 1 in 40 is left to either side.
    """
    outside, tail = 0, 1 + count
    while 40 * tail <= 2**count:
        outside += 1
        tail += comb(count, outside + 1)
    return outside
