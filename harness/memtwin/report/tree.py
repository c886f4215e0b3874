"""Joins the module rows of one or more profiles into a tree, with neighbouring layers folded where they are equal."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from memtwin.profile import ModuleRow

Sides = tuple[int | None, ...]
"""A figure from each profile; None where that one lacks the module."""


class Branch(NamedTuple):
    """A module and all below it. Only its parent knows its name, so two layers can be equal."""

    type: str
    kept: Sides
    forward_peak: Sides
    parameters: Sides
    """Like `kept`, with the children's added in."""
    children: tuple["Fold", ...]


class Fold(NamedTuple):
    name: str
    """Such as `mlp`, or `0-7` for eight layers."""
    times: int
    branch: Branch


def chunk_trees(sides: Sequence[Sequence[ModuleRow] | None]) -> dict[int, Branch]:
    """A tree for each model chunk. Of several sides, the first two are the twin and the real model."""
    rows = [{(row.chunk, row.path): row for row in side or ()} for side in sides]
    names: defaultdict[tuple[int, str], dict[str, str]] = defaultdict(dict)
    for chunk, path in (key for side in rows for key in side):
        while path:
            parent, _, name = path.rpartition(".")
            names[chunk, parent][name] = path
            path = parent

    def branch(chunk: int, path: str) -> Branch:
        own = [side.get((chunk, path)) for side in rows]
        below = {name: branch(chunk, child) for name, child in names[chunk, path].items()}
        return Branch(
            next((row.type for row in own if row), ""),
            _total(_figure(own, "activation_bytes"), *(child.kept for child in below.values())),
            _figure(own, "forward_peak_bytes"),
            _total(_figure(own, "parameters"), *(child.parameters for child in below.values())),
            tuple(folded((name, child) for name, child in below.items() if _is_shown(child))),
        )

    return {chunk: branch(chunk, "") for chunk in sorted({chunk for side in rows for chunk, _ in side})}


def folded(children: Iterable[tuple[str, Branch]]) -> Iterator[Fold]:
    """Only numbered modules fold."""
    for (_, branch), run in groupby(children, key=lambda child: (None if child[0].isdigit() else child[0], child[1])):
        names = [name for name, _ in run]
        yield Fold(f"{names[0]}-{names[-1]}" if len(names) > 1 else names[0], len(names), branch)


def _figure(rows: Iterable[ModuleRow | None], quantity: str) -> Sides:
    return tuple(getattr(row, quantity) if row else None for row in rows)


def _total(*figures: Sides) -> Sides:
    sides = ([value for value in side if value is not None] for side in zip(*figures, strict=True))
    return tuple(sum(side) if side else None for side in sides)


def _is_shown(branch: Branch) -> bool:
    """Most modules hold nothing. One that only the twin or only the real model has is shown all the same."""
    one_sided = len({value is None for value in branch.kept[:2]}) > 1
    return one_sided or any((branch.children, *branch.parameters, *branch.kept, *branch.forward_peak))
