"""A model of PyTorch's CUDA caching allocator, which turns allocations and releases into reserved memory.

The sizes are those of c10/core/AllocatorConfig.h. Each stream has a pool for small requests and one for large ones,
and what a pool has taken from the driver serves that pool alone until the cache is emptied.
"""

import itertools
import math
import re
from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from memtwin.errors import InputError

MIB = 2**20
SMALLEST_BLOCK = 512
LARGEST_SMALL_REQUEST = MIB
SMALL_SEGMENT = 2 * MIB
SMALLEST_REQUEST_WITH_OWN_SEGMENT = 10 * MIB
SEGMENT_ROUNDING = 2 * MIB
_ADDRESS_RANGE = 1 << 60


@dataclass(frozen=True, slots=True)
class Options:
    """The settings of PYTORCH_CUDA_ALLOC_CONF that move reserved memory."""

    native: bool = True
    expandable: bool = False
    large_segment: int = 20 * MIB
    max_split: float = math.inf
    max_unsplit_excess: int = 20 * MIB
    divisions: tuple[tuple[float, int], ...] = ()
    """(bound, steps): requests below the bound are rounded up to one of so many steps between two powers of two."""
    memory_fraction: float = 1.0


def read_options(environment: Mapping[str, str]) -> Options:
    name = next((name for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF") if environment.get(name)), "")
    text = re.sub(r"""[\s"']""", "", environment.get(name, ""))
    given = dict(re.findall(r"(\w+):(\[[^\]]*\]|[^,]*)", text))
    try:
        large_segment = int(given.get("large_segment_size_mb", 20)) * MIB
        if large_segment <= SMALLEST_REQUEST_WITH_OWN_SEGMENT:
            raise ValueError
        return Options(
            native=given.get("backend", "native") == "native",
            expandable={"True": True, "False": False}[given.get("expandable_segments", "False")],
            large_segment=large_segment,
            max_split=int(given["max_split_size_mb"]) * MIB if "max_split_size_mb" in given else math.inf,
            max_unsplit_excess=int(given.get("max_non_split_rounding_mb", large_segment // MIB)) * MIB,
            divisions=tuple(_divisions(given.get("roundup_power2_divisions", "0"))),
            memory_fraction=float(given.get("per_process_memory_fraction", 1)),
        )
    except (KeyError, ValueError):
        raise InputError(
            f"{name} is {text!r}, which PyTorch refuses. Write it as in expandable_segments:True,max_split_size_mb:512."
        ) from None


def _divisions(text: str) -> Iterator[tuple[float, int]]:
    """From `4` or `[256:1,512:2,>:8]`, where a size in MiB rules up to its double, and the first one below too."""
    pairs = [pair.split(":") for pair in text.strip("[]").split(",")] if text.startswith("[") else [[">", text]]
    for index, (size, steps) in enumerate(pairs):
        if index and size != ">":
            yield int(size) * MIB, 0
        yield (math.inf if size == ">" else 2 * int(size) * MIB), int(steps)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(eq=False, slots=True)
class _Block:
    """A stretch of one segment. Only an expandable segment has stretches without memory behind them."""

    pool: "_Pool"
    address: int
    size: int
    mapped: bool = True
    used: bool = False
    before: "_Block | None" = None
    after: "_Block | None" = None

    def cut(self, size: int) -> "_Block":
        """Keep the first `size` bytes, and return the rest."""
        rest = _Block(self.pool, self.address + size, self.size - size, self.mapped, False, self, self.after)
        if self.after:
            self.after.before = rest
        self.size, self.after = size, rest
        return rest

    def unused_run(self) -> Iterator["_Block"]:
        block: _Block | None = self
        while block and not block.used:
            yield block
            block = block.after


def _best_fit_order(block: _Block) -> tuple[int, int]:
    return block.size, block.address


class _Pool:
    def __init__(self, small: bool, page: int) -> None:
        self.small, self.page = small, page
        self.cached: list[_Block] = []
        self.unmapped: list[_Block] = []

    def take(self, block: _Block) -> _Block:
        blocks = self.cached if block.mapped else self.unmapped
        return blocks.pop(bisect_left(blocks, _best_fit_order(block), key=_best_fit_order))

    def put(self, block: _Block) -> _Block:
        """List an unused block, joined with its like neighbours."""
        if block.before and not block.before.used and block.before.mapped == block.mapped:
            block = self._join(self.take(block.before), block)
        if block.after and not block.after.used and block.after.mapped == block.mapped:
            block = self._join(block, self.take(block.after))
        insort(self.cached if block.mapped else self.unmapped, block, key=_best_fit_order)
        return block

    @staticmethod
    def _join(first: _Block, second: _Block) -> _Block:
        first.size, first.after = first.size + second.size, second.after
        if second.after:
            second.after.before = first
        return first


class CachingAllocator:
    """Follows `reserved` and `reserved_peak`. Past `capacity` it empties its cache as PyTorch does, and carries on."""

    def __init__(self, options: Options, capacity: float = math.inf) -> None:
        self.options, self.capacity = options, capacity * options.memory_fraction
        self.reserved = self.reserved_peak = 0
        self._pools: dict[tuple[Hashable, bool], _Pool] = {}
        self._blocks: dict[Hashable, _Block] = {}
        self._addresses = itertools.count(0, _ADDRESS_RANGE)

    def allocate(self, key: Hashable, nbytes: int, stream: Hashable = 0) -> None:
        size = self._rounded(nbytes)
        pool = self._pool(stream, small=size <= LARGEST_SMALL_REQUEST)
        block = pool.take(self._best_fit(pool, size) or self._grow(pool, size))
        block.used = True
        excess = block.size - size
        if pool.small or self.options.expandable:
            splits = excess >= SMALLEST_BLOCK
        else:
            splits = size < self.options.max_split and excess > LARGEST_SMALL_REQUEST
        if splits:
            pool.put(block.cut(size))
        self._blocks[key] = block

    def release(self, key: Hashable) -> None:
        block = self._blocks.pop(key)
        block.used = False
        block.pool.put(block)

    def empty_cache(self) -> None:
        """Give back every segment that is wholly unused; of an expandable one, every such page."""
        for pool in self._pools.values():
            for block in list(pool.cached):
                if self.options.expandable:
                    self._unmap(pool, block)
                elif not block.before and not block.after:
                    self.reserved -= pool.take(block).size

    def _rounded(self, nbytes: int) -> int:
        steps = next((steps for bound, steps in self.options.divisions if nbytes < bound), 0)
        if steps > 1 and nbytes > SMALLEST_BLOCK * steps:
            return _round_up(nbytes, (1 << nbytes.bit_length() - 1) // steps)
        return _round_up(nbytes, SMALLEST_BLOCK)

    def _pool(self, stream: Hashable, small: bool) -> _Pool:
        if (stream, small) not in self._pools:
            pool = self._pools[stream, small] = _Pool(small, SMALL_SEGMENT if small else self.options.large_segment)
            if self.options.expandable:
                pool.put(_Block(pool, 0, _ADDRESS_RANGE, mapped=False))
        return self._pools[stream, small]

    def _best_fit(self, pool: _Pool, size: int) -> _Block | None:
        index = bisect_left(pool.cached, (size, 0), key=_best_fit_order)
        if index == len(pool.cached):
            return None
        # A block that could grow into unmapped addresses counts as that large, so it is kept for last.
        while index + 1 < len(pool.cached) and _reach(pool.cached[index + 1]) < _reach(pool.cached[index]):
            index += 1
        block, limit = pool.cached[index], self.options.max_split
        oversize = block.size >= (limit if size < limit else size + self.options.max_unsplit_excess)
        return None if oversize else block

    def _grow(self, pool: _Pool, size: int) -> _Block:
        """A cached block of at least `size` bytes, made with memory from the driver."""
        if self.options.expandable:
            if self.reserved + _missing(pool, self._room(pool, size), size) > self.capacity:
                self.empty_cache()
            return self._map(pool, self._room(pool, size), size)
        segment = pool.page if size < SMALLEST_REQUEST_WITH_OWN_SEGMENT else _round_up(size, SEGMENT_ROUNDING)
        if self.reserved + segment > self.capacity:
            self.empty_cache()
        self._reserve(segment)
        return pool.put(_Block(pool, next(self._addresses), segment))

    def _room(self, pool: _Pool, size: int) -> _Block:
        """The start of the lowest run of unused addresses that is long enough and not all mapped."""
        gaps = sorted(pool.unmapped, key=lambda gap: gap.address)
        starts = (gap.before if gap.before and not gap.before.used else gap for gap in gaps)
        return next(start for start in starts if sum(block.size for block in start.unused_run()) >= size)

    def _map(self, pool: _Pool, block: _Block, size: int) -> _Block:
        while not block.mapped or block.size < size:
            gap = pool.take(block.after if block.mapped and block.after else block)
            wanted = _round_up(size - (block.size if block.mapped else 0), pool.page)
            gap.mapped = True
            if gap.size > wanted:
                rest = gap.cut(wanted)
                rest.mapped = False
                pool.put(rest)
            self._reserve(gap.size)
            block = pool.put(gap)
        return block

    def _unmap(self, pool: _Pool, block: _Block) -> None:
        start, end = _round_up(block.address, pool.page), (block.address + block.size) // pool.page * pool.page
        if start >= end:
            return
        pool.take(block)
        pages = block.cut(start - block.address) if start > block.address else block
        rest = pages.cut(end - start) if pages.size > end - start else None
        pages.mapped = False
        self.reserved -= pages.size
        for part in dict.fromkeys((block, pages, rest)):
            if part:
                pool.put(part)

    def _reserve(self, nbytes: int) -> None:
        self.reserved += nbytes
        self.reserved_peak = max(self.reserved_peak, self.reserved)


def _reach(block: _Block) -> int:
    return block.size + (block.after.size if block.after and not block.after.mapped else 0)


def _missing(pool: _Pool, start: _Block, size: int) -> int:
    """Bytes that are not yet mapped among the `size` from `start`."""
    end = _round_up(start.address + size, pool.page)
    gaps = (block for block in start.unused_run() if not block.mapped and block.address < end)
    return sum(min(gap.size, end - gap.address) for gap in gaps)
