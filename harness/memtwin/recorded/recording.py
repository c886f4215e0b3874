"""What an importer finds, and how a series of the allocator's counters becomes a rank's figures."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.log import Report
from memtwin.profile import RankProfile

# Adam's moments raise the resident state by a third or more, and by less where buffers weigh on a small model.
_STATE_JUMP = 1.05
_NOTABLE_GROWTH = 1.01


class Setting(NamedTuple):
    """What has to be known of the job, or from the user, to make sense of some records."""

    world_size: int | None
    rank: int | None
    fp16: bool


@dataclass(frozen=True, slots=True)
class Recording:
    name: str
    figures: Callable[[Setting, list[str]], Sequence[RankProfile]]
    """Adds its warnings to the list. They are stored with the figures, so they name no file."""
    description: Description = field(default_factory=Description)
    needs_job: bool = False
    """Whether the source is meant to hold the job, so that a lack of it is an error."""
    gpu: str | None = None
    date: datetime | None = None
    parameters: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """By tensor rank and pipeline stage."""
    peak_by_module: Mapping[str, int] = field(default_factory=dict)


def rank_figures(
    rank: int, series: Mapping[int, Report], warnings: list[str], *, first: int | None, state_after: int
) -> RankProfile:
    """`first` is the iteration of a first step that made the optimizer's state, which is there after `state_after`."""
    figures = RankProfile(rank)
    if first is not None and first in series:
        report = series[first]
        figures = replace(figures, first_step_peak_bytes=report.max_allocated, resident_bytes=report.allocated)
    steady = min((iteration for iteration in series if iteration > state_after), default=None)
    if steady is None:
        return figures
    report = series[steady]
    highest = max(series, key=lambda iteration: (series[iteration].max_allocated, -iteration))
    if (peak := series[highest].max_allocated) > _NOTABLE_GROWTH * report.max_allocated:
        warnings.append(
            f"The peak of rank {rank} rose by {peak / report.max_allocated - 1:.1%} from iteration {steady} to "
            f"{highest}, to {peak / 2**20:,.0f} MiB. Routing, evaluation, checkpoints or a leak can do that; "
            "the twin predicts the earlier figure."
        )
    return replace(
        figures,
        resident_bytes=report.allocated,
        peak_bytes=report.max_allocated,
        reserved_peak_bytes=report.max_reserved,
    )


def series_figures(rank: int, series: Mapping[int, Report], fp16: bool, warnings: list[str]) -> RankProfile:
    """For a series that does not say which steps fp16's loss scaling skipped: Adam's moments show when it stopped."""
    resident = [(iteration, report.allocated) for iteration, report in sorted(series.items()) if report.allocated]
    jumps = (later for (_, before), (later, after) in pairwise(resident) if after > _STATE_JUMP * before)
    state_after = next(jumps, 1) if fp16 else 1
    return rank_figures(rank, series, warnings, first=1 if state_after == 1 else None, state_after=state_after)
