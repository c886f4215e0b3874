"""One case's figures from both sides, in columns: a year of nightly runs has millions, and each is read."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

from memtwin.history.calibration import MODULE_QUANTITIES, RANK_QUANTITIES
from memtwin.profile import Profile, RankProfile
from memtwin.validation.compare import SLACK_BYTES

WHOLE_RANK = ""
"""Stands for the module type in a figure of the whole rank."""

Figure = tuple[str, str]
"""A module type and a quantity."""
Key = tuple[int, str, str]
"""A rank and a figure."""


class _Layout:
    """The keys of a case. They seldom change from run to run, so they are read once."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self.names = names
        self.places: dict[Key, int] = {}
        self.of_figure: dict[Figure, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            rank, quantity, *module_type = name.split(" ", 2)
            figure = "".join(module_type), quantity
            self.places[int(rank), *figure] = place
            self.of_figure[figure].append(place)


_layout = lru_cache(maxsize=4096)(_Layout)


class Figures(Mapping[Key, tuple[int, int]]):
    """(estimated, measured) bytes. A figure that is zero on both sides, or unknown on one, is left out."""

    def __init__(self, names: Sequence[str] = (), estimated: Sequence[int] = (), measured: Sequence[int] = ()) -> None:
        self.layout = _layout(tuple(names))
        self.estimated, self.measured = list(map(int, estimated)), list(map(int, measured))
        if not len(self.layout.places) == len(estimated) == len(measured):
            raise ValueError("a case's figures, estimated and measured differ in length")

    def __getitem__(self, key: Key) -> tuple[int, int]:
        place = self.layout.places[key]
        return self.estimated[place], self.measured[place]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.layout.places)

    def __len__(self) -> int:
        return len(self.measured)

    @classmethod
    def of(cls, estimate: Profile | None, measured: Profile) -> Self:
        """Without an estimate, as for a training script, that side is zero."""
        if estimate is None:
            sizes = ((rank.rank, *each) for rank in measured.ranks for each in _totals(rank).items() if each[1])
            own = [(f"{rank} {figure[1]} {figure[0]}".strip(), 0, size) for rank, figure, size in sizes]
            return cls(*zip(*own, strict=True))
        twin = {rank.rank: rank for rank in estimate.ranks}
        rows = []
        for real in (rank for rank in measured.ranks if rank.rank in twin):
            ours, theirs = _totals(twin[real.rank]), _totals(real)
            for figure in theirs | ours:
                # A module type that one side lacks holds nothing there, unless that side knows no modules at all.
                absent = 0 if figure[0] and real.modules and twin[real.rank].modules else None
                sides = ours.get(figure, absent), theirs.get(figure, absent)
                if None not in sides and any(sides):
                    rows.append((f"{real.rank} {figure[1]} {figure[0]}".strip(), *sides))
        return cls(*zip(*rows, strict=True))

    def to_dict(self) -> dict[str, Any]:
        return {"figures": self.layout.names, "estimated": self.estimated, "measured": self.measured}

    def beside(self, later: Self) -> Iterator[tuple[Key, int, int, int, int]]:
        """Each figure that two runs can be compared on: estimated and measured here, then in the later one."""
        if self.layout is later.layout:
            return zip(self, self.estimated, self.measured, later.estimated, later.measured, strict=True)
        # A module type may come or go. A total or a rank that one run lacks is unknown there, not zero.
        ranks = {key[0] for key in self} & {key[0] for key in later}
        return (
            (key, *self.get(key, (0, 0)), *later.get(key, (0, 0)))
            for key in dict.fromkeys([*self, *later])
            if key[0] in ranks and (key[1] or (key in self and key in later))
        )

    def ratios(self) -> dict[Figure, float]:
        """Measured over estimated: the median of the ranks on which the figure is larger than the slack."""
        each = [
            real / twin if twin > 0 and real > 0 and (real > SLACK_BYTES or twin > SLACK_BYTES) else 0.0
            for twin, real in zip(self.estimated, self.measured, strict=True)
        ]
        ratios = {}
        for figure, places in self.layout.of_figure.items():
            if len(places) == 1:
                if ratio := each[places[0]]:
                    ratios[figure] = ratio
            elif ranked := sorted(filter(None, map(each.__getitem__, places))):
                middle = len(ranked) // 2
                ratios[figure] = (ranked[middle] + ranked[~middle]) / 2
        return ratios


def _totals(rank: RankProfile) -> dict[Figure, int]:
    """The rank's own figures; and for each module type the sum of its activations and its highest forward peak."""
    totals = {(WHOLE_RANK, name): value for name in RANK_QUANTITIES if (value := getattr(rank, name)) is not None}
    for row in rank.modules or ():
        kept, peak = ((row.type, quantity) for quantity in MODULE_QUANTITIES)
        totals[kept] = totals.get(kept, 0) + row.activation_bytes
        totals[peak] = max(totals.get(peak, 0), row.forward_peak_bytes or 0)
    return totals
