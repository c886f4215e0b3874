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


class _Branch(NamedTuple):
    """A module and all below it. Equal branches fold."""

    type: str
    parameters: tuple[int | None, ...]
    kept: tuple[int | None, ...]
    forward_peak: tuple[int | None, ...]
    children: tuple[tuple[str, "_Branch"], ...]


def module_tree(sides: Sequence[Sequence[ModuleRow] | None]) -> list[list[Any]]:
    """Rows of [depth, name, type, parameters, kept bytes, forward peak], top down, children included.

    `sides` are the twin's and the real model's modules, then the baseline's two. Parameters and forward peaks are
    listed for the first two and kept bytes for all, with None where a side lacks the module.
    """
    chunks: dict[int, _Node] = {}
    nodes: dict[tuple[int, str], _Node] = {}

    def node(chunk: int, path: str) -> _Node:
        if (chunk, path) not in nodes:
            nodes[chunk, path] = new = _Node([None] * len(sides))
            if path:
                parent, _, name = path.rpartition(".")
                node(chunk, parent).children[name] = new
            else:
                chunks[chunk] = new
        return nodes[chunk, path]

    for side, rows in enumerate(sides):
        for row in rows or ():
            node(row.chunk, row.path).rows[side] = row
    roots = _folded([(str(chunk), _branch(root)) for chunk, root in sorted(chunks.items())])
    return [row for name, root in roots for row in _rows(0, f"chunk {name}" if len(chunks) > 1 else "model", root)]


def _branch(node: _Node) -> _Branch:
    children = [(name, _branch(child)) for name, child in node.children.items()]

    def total(own: int | None, below: list[int | None]) -> int | None:
        known = [value for value in (own, *below) if value is not None]
        return sum(known) if known else None

    sides = list(enumerate(node.rows))
    return _Branch(
        next((row.type for row in node.rows if row), ""),
        tuple(
            total(row.parameters if row else None, [c.parameters[side] for _, c in children]) for side, row in sides[:2]
        ),
        tuple(total(row.activation_bytes if row else None, [c.kept[side] for _, c in children]) for side, row in sides),
        tuple(row.forward_peak_bytes if row else None for row in node.rows[:2]),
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
    yield [depth, name, branch.type, branch.parameters, branch.kept, branch.forward_peak]
    for child in branch.children:
        yield from _rows(depth + 1, *child)
