"""Joins the module rows of several profiles into one tree, with like neighbours folded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

from memtwin.profile import ModuleRow


@dataclass(slots=True)
class _Node:
    rows: list[ModuleRow | None]
    children: dict[str, "_Node"] = field(default_factory=dict)


Sides = tuple[int | None, ...]


class _Branch(NamedTuple):
    """A module and all below it. Equal branches fold."""

    type: str
    kept: Sides
    forward_peak: Sides
    parameters: Sides
    children: tuple[tuple[str, "_Branch"], ...]


def module_tree(sides: Sequence[Sequence[ModuleRow] | None]) -> list[list[Any]]:
    """Rows of [depth, name, type, kept bytes, forward peak, parameters], top down, children included.

    Each figure is a list with a value for each of `sides`, None where that side lacks the module. The first two sides
    are the twin and the real model.
    """
    nodes: dict[tuple[int, str], _Node] = {}

    for side, rows in enumerate(sides):
        for row in rows or ():
            _node(nodes, row.chunk, row.path, len(sides)).rows[side] = row
    chunks = {chunk: node for (chunk, path), node in nodes.items() if not path}
    roots = _folded([(str(chunk), _branch(root)) for chunk, root in sorted(chunks.items())])
    return [row for name, root in roots for row in _rows(0, f"chunk {name}" if len(chunks) > 1 else "model", root)]


def _node(nodes: dict[tuple[int, str], _Node], chunk: int, path: str, sides: int) -> _Node:
    if (chunk, path) not in nodes:
        nodes[chunk, path] = _Node([None] * sides)
        if path:
            parent, _, name = path.rpartition(".")
            _node(nodes, chunk, parent, sides).children[name] = nodes[chunk, path]
    return nodes[chunk, path]


def _branch(node: _Node) -> _Branch:
    children = [(name, _branch(child)) for name, child in node.children.items()]

    def totals(own: list[int | None], below: list[Sides]) -> Sides:
        if not below:
            return tuple(own)
        sides = ([value for value in side if value is not None] for side in zip(own, *below, strict=True))
        return tuple(sum(side) if side else None for side in sides)

    return _Branch(
        next((row.type for row in node.rows if row), ""),
        totals([row.activation_bytes if row else None for row in node.rows], [child.kept for _, child in children]),
        tuple(row.forward_peak_bytes if row else None for row in node.rows),
        totals([row.parameters if row else None for row in node.rows], [child.parameters for _, child in children]),
        _folded([(name, child) for name, child in children if _says_something(child)]),
    )


def _says_something(branch: _Branch) -> bool:
    """Most modules hold nothing on either side. One that only one side has is shown all the same."""
    one_sided = (branch.kept[0] is None) != (branch.kept[1] is None)
    return bool(branch.children or any((*branch.parameters, *branch.kept, *branch.forward_peak))) or one_sided


def _folded(children: Sequence[tuple[str, _Branch]]) -> tuple[tuple[str, _Branch], ...]:
    folded = []
    for _, group in groupby(children, key=lambda child: (child[0].isdigit() or child[0], child[1])):
        (first, branch), *rest = group
        folded.append((f"{first}-{rest[-1][0]} (each of {len(rest) + 1})" if rest else first, branch))
    return tuple(folded)


def _rows(depth: int, name: str, branch: _Branch) -> Iterator[list[Any]]:
    yield [depth, name, branch.type, branch.kept, branch.forward_peak, branch.parameters]
    for child in branch.children:
        yield from _rows(depth + 1, *child)
