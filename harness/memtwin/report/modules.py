"""A profile's modules as a tree, with like layers and like chunks folded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby

from memtwin.profile import ModuleRow, Profile
from memtwin.report import text
from memtwin.report.text import MIB, Block, Table


@dataclass(frozen=True, slots=True)
class Node:
    """A module with its children's figures added in. Only its parent knows its name, so like layers are equal."""

    type: str
    parameters: int
    activation_bytes: int
    forward_peak_bytes: int
    children: tuple[tuple[str, "Node"], ...]


def module_report(profile: Profile) -> Iterator[Block]:
    owners: defaultdict[Node, dict[int, list[int]]] = defaultdict(dict)
    for rank in profile.ranks:
        chunks: defaultdict[int, list[ModuleRow]] = defaultdict(list)
        for row in rank.modules or ():
            chunks[row.chunk].append(row)
        for chunk, rows in chunks.items():
            owners[_tree(rows)].setdefault(rank.rank, []).append(chunk)
    interleaved = any(any(held) for ranks in owners.values() for held in ranks.values())
    for tree, ranks in owners.items():
        names = [
            f"rank {rank}" + (f" (chunk {', '.join(map(str, held))})" if interleaved else "")
            for rank, held in ranks.items()
        ]
        yield Table(f"Modules of {', '.join(names)}", list(_rows(tree, "", 0)), left=["Module"])
    if owners:
        yield (
            "Module figures are for one micro-batch and include children; a row of folded layers shows one layer. "
            "Kept is what the forward pass leaves alive. Forward peak is the high-water mark during the module's "
            "forward, over the level at its entry. Modules that hold nothing are left out."
        )


def _tree(rows: Iterable[ModuleRow]) -> Node:
    by_path = {row.path: row for row in rows}
    children: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for path in by_path:
        while path:
            parent = path.rpartition(".")[0]
            children[parent][path] = None
            path = parent

    def node(path: str) -> Node:
        row = by_path.get(path) or ModuleRow(0, path, "", 0, 0, 0)
        below = [node(child) for child in children[path]]
        return Node(
            type=row.type,
            parameters=row.parameters + sum(child.parameters for child in below),
            activation_bytes=row.activation_bytes + sum(child.activation_bytes for child in below),
            forward_peak_bytes=max([row.forward_peak_bytes, *(child.forward_peak_bytes for child in below)]),
            children=tuple(zip((child.rpartition(".")[2] for child in children[path]), below, strict=True)),
        )

    return node("")


def _rows(node: Node, label: str, depth: int) -> Iterator[dict[str, str]]:
    if depth and not (node.parameters or node.activation_bytes or node.forward_peak_bytes):
        return
    if node.children and all(name.isdecimal() for name, _ in node.children):
        for _, run in groupby(node.children, key=lambda child: child[1]):
            names, (layer, *like) = zip(*run, strict=True)
            span = f"{names[0]}-{names[-1]} (x{len(names)})" if like else names[0]
            yield from _rows(layer, f"{label}.{span}", depth)
        return
    yield {
        "Module": " " * depth + f"{label} {node.type}".strip(),
        "Params": text.elements(node.parameters),
        "Kept MiB": text.in_unit(node.activation_bytes, MIB),
        "Forward peak MiB": text.in_unit(node.forward_peak_bytes, MIB),
    }
    for name, child in node.children:
        yield from _rows(child, name, depth + 1)
