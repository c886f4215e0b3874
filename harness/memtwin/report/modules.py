"""The report on a profile's modules: a table for each model chunk, or for several that are equal."""

from collections import defaultdict
from collections.abc import Iterator

from memtwin import text
from memtwin.profile import Profile
from memtwin.report.tree import Branch, chunk_trees
from memtwin.text import MIB, Block, Table


def module_report(profile: Profile) -> Iterator[Block]:
    owners: defaultdict[Branch, dict[int, list[int]]] = defaultdict(dict)
    for rank in profile.ranks:
        for chunk, tree in chunk_trees([rank.modules]).items():
            owners[tree].setdefault(rank.rank, []).append(chunk)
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


def _rows(branch: Branch, label: str, depth: int) -> Iterator[dict[str, str]]:
    if branch.children and all(fold.name[0].isdigit() for fold in branch.children):
        for name, times, layer in branch.children:
            yield from _rows(layer, f"{label}.{name} (x{times})" if times > 1 else f"{label}.{name}", depth)
        return
    yield {
        "Module": " " * depth + f"{label} {branch.type}".strip(),
        "Params": text.elements(branch.parameters[0]),
        "Kept MiB": text.in_unit(branch.kept[0], MIB),
        "Forward peak MiB": text.in_unit(_forward_peak(branch), MIB),
    }
    for name, _, child in branch.children:
        yield from _rows(child, name, depth + 1)
    own = (branch.kept[0] or 0) - sum((child.kept[0] or 0) * times for _, times, child in branch.children)
    if own and branch.type in text.MODELS:
        yield {
            "Module": " " * (depth + 1) + text.module_name(branch.type),
            "Params": "0",
            "Kept MiB": text.in_unit(own, MIB),
            "Forward peak MiB": text.UNKNOWN,
        }


def _forward_peak(branch: Branch) -> int:
    """A module whose parent calls its children directly has no figure of its own."""
    return max([branch.forward_peak[0] or 0, *(_forward_peak(fold.branch) for fold in branch.children)])
