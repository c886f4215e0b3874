"""What differs between two jobs, and which kinds of memory and which modules account for the change in their peak."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any, NamedTuple

from memtwin.profile import Profile, RankProfile
from memtwin.text import module_name

_STATE = ("weights", "gradients", "optimizer")
_OUTSIDE = "outside the modules"
Module = tuple[str, str]
"""A path with `*` for each number, and a type."""


class Change(NamedTuple):
    """A flag, a variable or a version. None stands for one that is not set, and "" for a switch that is."""

    name: str
    a: str | None
    b: str | None

    def __str__(self) -> str:
        if self.b is None:
            return f"{self.name} removed"
        if self.a is None:
            return " ".join(filter(None, [self.name, self.b, "added"]))
        return f"{self.name} {self.a} → {self.b}"


def changes(before: Mapping[str, Any], after: Mapping[str, Any], within: str = "") -> Iterator[Change]:
    """A case's sections, whose names are in capitals, add nothing to the names of their entries."""
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, Mapping) or isinstance(new, Mapping):
            old, new = (side if isinstance(side, Mapping) else {} for side in (old, new))
            yield from changes(old, new, within if key.isupper() else f"{within}{key}.")
        elif _words(old) != _words(new):
            yield Change(within + key, _words(old), _words(new))


def _words(value: object) -> str | None:
    if isinstance(value, list | tuple):
        return " ".join(map(str, value))
    return None if value is None else str(value)


class Side(NamedTuple):
    name: str
    profile: Profile
    job: Mapping[str, Any] | None = None
    """As a case defines it. A profile alone does not say."""

    @property
    def fullest(self) -> RankProfile:
        return max(self.profile.ranks, key=_peak)

    @property
    def peak_bytes(self) -> int:
        return _peak(self.fullest)

    def to_dict(self) -> dict[str, Any]:
        rank = self.fullest.to_dict()
        figures: dict[str, Any] = {
            key: rank[key] for key in ("rank", "stage", "peak_at", "micro_batches_in_flight") if key in rank
        }
        about: dict[str, Any] = {"name": self.name, "evidence": self.profile.evidence, "gpu": self.profile.gpu}
        return about | {"peak_bytes": self.peak_bytes, **figures}


def _peak(rank: RankProfile) -> int:
    """A record may end after step 1."""
    return rank.peak_bytes or rank.first_step_peak_bytes or 0


class Difference(NamedTuple):
    """Between the fullest ranks of two jobs."""

    a: Side
    b: Side

    @property
    def change_bytes(self) -> int:
        return self.b.peak_bytes - self.a.peak_bytes

    @property
    def flags(self) -> list[Change] | None:
        return None if self.a.job is None or self.b.job is None else list(changes(self.a.job, self.b.job))

    @property
    def versions(self) -> list[Change]:
        """An estimate is for a release series, and 0.21 does not differ from 0.21.0."""
        found = changes(self.a.profile.versions, self.b.profile.versions)
        return [each for each in found if not any(f"{x}".startswith(f"{y}.") for x, y in permutations(each[1:]))]

    @property
    def kinds(self) -> dict[str, tuple[int, int]]:
        return _changed(self.a.fullest.at_peak, self.b.fullest.at_peak)

    @property
    def modules(self) -> dict[Module, tuple[int, int]]:
        return _changed(_shares(self.a.fullest), _shares(self.b.fullest))

    def to_dict(self) -> dict[str, Any]:
        def figures(a: int, b: int) -> dict[str, int]:
            return {"a_bytes": a, "b_bytes": b, "change_bytes": b - a}

        return {
            "a": self.a.to_dict(),
            "b": self.b.to_dict(),
            "change_bytes": self.change_bytes,
            **({} if self.flags is None else {"flags": [change._asdict() for change in self.flags]}),
            "versions": [change._asdict() for change in self.versions],
            "kinds": [{"kind": kind, **figures(*sides)} for kind, sides in self.kinds.items()],
            "modules": [{"path": key[0], "type": key[1], **figures(*sides)} for key, sides in self.modules.items()],
        }


def _changed[K](a: Mapping[K, int] | None, b: Mapping[K, int] | None) -> dict[K, tuple[int, int]]:
    """The largest change first. Nothing where a side does not say."""
    if not a or not b:
        return {}
    pairs = {key: (a.get(key, 0), b.get(key, 0)) for key in {**a, **b} if a.get(key, 0) != b.get(key, 0)}
    return dict(sorted(pairs.items(), key=lambda item: -abs(item[1][1] - item[1][0])))


def _shares(rank: RankProfile) -> Counter[Module] | None:
    """The peak, divided among the modules.

    Weights, gradients and optimizer state go by parameters. Activations go by what each module keeps of the
    micro-batches in flight, and what is left of them is temporary, and goes to the module in which the peak falls.
    """
    if not rank.at_peak or not rank.modules:
        return None
    parameters, kept, running = Counter[Module](), Counter[Module](), ("", _OUTSIDE)
    for row in rank.modules:
        module = re.sub(r"\b\d+\b", "*", row.path), module_name(row.type)
        parameters[module] += row.parameters
        kept[module] += row.activation_bytes
        if rank.peak_at and rank.peak_at.phase in ("forward", "backward") and row.path == (rank.peak_at.module or ""):
            running = module
    activations, in_flight = rank.at_peak.get("activations", 0), rank.micro_batches_in_flight
    if in_flight is None:  # A probe does not count them.
        in_flight = max(activations // max(kept.total(), 1), 1)
    held = min(activations, round(kept.total() * in_flight))
    shares = Counter({running: activations - held})
    for weights, amount in ((parameters, sum(rank.at_peak.get(part, 0) for part in _STATE)), (kept, held)):
        total = max(weights.total(), 1)
        shares.update({module: amount * weight // total for module, weight in weights.items()})
    shares["", _OUTSIDE] += _peak(rank) - shares.total()
    return shares
