"""How DeepSpeed deals rows out to the ranks, and what it allocates to cut a shard from a fused weight."""

from dataclasses import dataclass
from typing import NamedTuple

from memtwin.errors import RefusedError


@dataclass(frozen=True, slots=True)
class Dealer:
    ranks: int
    groups: int
    """Attention is dealt out in this many whole groups of heads."""
    grain: int
    chunks: bool

    def plain(self, total: int, by_heads: bool) -> list[int]:
        """Each rank's share of a plain weight. Older releases cut it with `torch.chunk`."""
        if not self.chunks:
            return self.deal(total, by_heads)
        most = -(-total // self.ranks)
        return [max(min(most, total - rank * most), 0) for rank in range(self.ranks)]

    def deal(self, total: int, by_heads: bool = True) -> list[int]:
        """Whole units, low ranks first. The last rank also takes what is left over."""
        whole_groups = by_heads and total % self.groups == 0
        unit = total // self.groups if whole_groups else self.grain if total >= self.grain else 1
        each, more = divmod(total // unit, self.ranks)
        shares = [(each + (rank < more)) * unit for rank in range(self.ranks)]
        shares[-1] += total % unit
        return shares


class Cut(NamedTuple):
    """One rank's shard of a fused weight. All three figures count rows."""

    shard: int
    held: int
    """The new storage behind the shard, until it is copied: none for a view of the whole weight."""
    peak: int


def concatenated(rows: int) -> Cut:
    return Cut(rows, rows, rows)


def fused(layout: str, rows: int, hidden: int, heads: int, dealer: Dealer, rank: int) -> Cut:
    """What DeepSpeed's function for `layout` does with a weight of `rows` rows."""
    ranks, groups = dealer.ranks, dealer.groups

    def share(*parts: int) -> int:
        return sum(dealer.deal(part)[rank] for part in parts)

    match layout:
        case "bloom":
            return Cut(share(rows), 0, 0)
        case "glm" | "qwen" if groups == 2:
            return concatenated(share(hidden, (rows - hidden) // 2, (rows - hidden) // 2))
        case "glm" | "qwen":
            _need(rows == 3 * hidden, f"the {layout} layout needs 2 KV heads or one for every head")
            # Every rank's shard is made, and one is kept.
            return Cut(share(hidden) * 3, share(hidden) * 3, rows)
        case "codegen":
            _need(groups % (4 * ranks) == 0, f"the codegen layout needs heads in multiples of {4 * ranks}")
            return Cut(share(rows), rows, 3 * rows)
        case "bigcode":
            return concatenated(share(hidden) + rows - hidden)
        case "phi3":
            keys = groups * (hidden // heads)
            return concatenated(share(rows - 2 * keys, keys, keys))
        case "shared_qk":
            _need(groups % ranks == 0, f"shared QK needs heads in multiples of {ranks}")
            _need(dealer.chunks or 2 * ranks <= groups, f"shared QK needs at least {2 * ranks} heads")
            # Value heads go in pairs.
            return concatenated((groups // ranks + 1) // 2 * 2 * (rows // groups))
        case _:
            assert layout == "chunked"
            return concatenated(2 * dealer.deal(rows // 2, by_heads=False)[rank])


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise RefusedError(f"DeepSpeed cannot shard this model by tensor_parallel.autotp_size: {what}.")
