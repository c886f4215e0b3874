"""Replays an allocator's history against the marks of a run: who holds what, and where the peak falls.

Both probes go through this one replay, so their module figures follow one rule.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from memtwin.profile import Place, SourceLine

Module = tuple[int, str]
"""A chunk and a path in it."""


class Event(NamedTuple):
    """An allocation (positive bytes) or a release (negative bytes)."""

    address: int
    bytes: int
    line: str | None = None
    node: int | None = None
    """The sequence number of the autograd node that was running backward."""


class Mark(NamedTuple):
    """Something the training step did after `position` events."""

    position: int
    kind: Literal["phase", "enter", "exit"]
    name: str
    chunk: int = 0
    node: int = 0
    """The sequence number that the next autograd node will get."""


@dataclass
class ForwardFigures:
    activation_bytes: Counter[Module] = field(default_factory=Counter)
    forward_peak_bytes: Counter[Module] = field(default_factory=Counter)


def charged(requested: int) -> int:
    """The CUDA allocator hands out multiples of 512 bytes."""
    return -(-requested // 512) * 512


class History:
    def __init__(self, events: Sequence[Event], marks: Sequence[Mark]) -> None:
        self.events, self.marks = events, marks
        self.levels = list(accumulate((event.bytes for event in events), initial=0))
        self.peak_position = self.levels.index(max(self.levels))

    def forward_figures(self, first_mark: int) -> ForwardFigures:
        """Module figures from each chunk's first forward pass at or after `marks[first_mark]`."""
        figures = ForwardFigures()
        seen: set[int] = set()
        for marks in self._forward_passes(first_mark):
            if marks[0].chunk not in seen:
                seen.add(marks[0].chunk)
                self._replay_forward(marks, figures)
        return figures

    def replayed_modules(self, first_mark: int) -> set[Module]:
        """Those that ran before `marks[first_mark]` and not since, and their like parents: a graph has their work."""
        before, since = (
            {(mark.chunk, mark.name) for mark in marks if mark.kind == "enter"}
            for marks in (self.marks[:first_mark], self.marks[first_mark:])
        )
        captured = before - since
        return captured | {(chunk, path.rpartition(".")[0]) for chunk, path in captured} - since

    def _forward_passes(self, first_mark: int) -> Iterator[Sequence[Mark]]:
        """The marks of each call of a whole chunk. Recompute replays call its inner modules only."""
        start = first_mark
        for index in range(first_mark, len(self.marks)):
            mark = self.marks[index]
            if mark.kind == "enter" and not mark.name:
                start = index
            elif mark.kind == "exit" and not mark.name:
                yield self.marks[start : index + 1]

    def _replay_forward(self, marks: Sequence[Mark], figures: ForwardFigures) -> None:
        running: list[Mark] = []
        alive: dict[int, tuple[Module, int]] = {}
        position = marks[0].position
        for mark in marks:
            for event in self.events[position : mark.position]:
                if event.bytes > 0:
                    alive[event.address] = (running[-1].chunk, running[-1].name), event.bytes
                else:
                    alive.pop(event.address, None)
            position = mark.position
            if mark.kind == "enter":
                running.append(mark)
            elif mark.kind == "exit":
                entry, module = running.pop().position, (mark.chunk, mark.name)
                rise = max(self.levels[entry : position + 1]) - self.levels[entry]
                figures.forward_peak_bytes[module] = max(figures.forward_peak_bytes[module], rise)
        for module, size in alive.values():
            figures.activation_bytes[module] += size

    def peak_place(self) -> Place:
        passed = bisect_right(self.marks, self.peak_position - 1, key=lambda mark: mark.position)
        phase = next((mark.name for mark in reversed(self.marks[:passed]) if mark.kind == "phase"), "build")
        module = self._innermost(passed)
        node = self.events[self.peak_position - 1].node
        if module is None and node is not None:
            module = self._innermost(bisect_right(self.marks, node, key=lambda mark: mark.node))
        return Place(phase, module or None)

    def _innermost(self, passed: int) -> str | None:
        """The module that was running once `passed` marks had been made."""
        closed = 0
        for mark in reversed(self.marks[:passed]):
            closed += {"exit": 1, "enter": -1, "phase": 0}[mark.kind]
            if closed < 0:
                return mark.name
        return None

    def _alive(self, position: int) -> dict[int, int]:
        """Each address in use after `position` events, with the index of the event that allocated it."""
        alive = {}
        for index, event in enumerate(self.events[:position]):
            if event.bytes > 0:
                alive[event.address] = index
            else:
                alive.pop(event.address, None)
        return alive

    def peak_lines(self, count: int) -> tuple[SourceLine, ...]:
        held: Counter[str] = Counter()
        for index in self._alive(self.peak_position).values():
            event = self.events[index]
            if event.line:
                held[event.line] += event.bytes
        return tuple(SourceLine(*pair) for pair in held.most_common(count))

    def peak_parts(self, roles: Mapping[int, str]) -> dict[str, int]:
        """The peak by role. `roles` names the addresses of the model's state as the history ends.

        Whatever else lasts to the end is workspace, and what does not belongs to the phase of the peak.
        """
        lasting = self._alive(len(self.events))
        passing = {"build": "weights", "optimizer": "optimizer"}.get(self.peak_place().phase, "activations")
        parts = dict.fromkeys(("weights", "gradients", "optimizer", "activations", "workspace"), 0)
        for address, index in self._alive(self.peak_position).items():
            role = roles.get(address, "workspace") if lasting.get(address) == index else passing
            parts[role] += self.events[index].bytes
        return parts
