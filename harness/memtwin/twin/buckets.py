"""How the distributed optimizer lays a chunk's parameters out in buckets, and which pieces one rank gets."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from memtwin.twin.structure import Parameter

START_ALIGNMENT = 64


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class ParameterList:
    """Parameters end to end, each start aligned: some, then a layer's many times over, then some more.

    No method takes longer with more layers.
    """

    def __init__(self, head: Sequence[Parameter], layer: Sequence[Parameter], layers: int, tail: Sequence[Parameter]):
        self.head, self.layer, self.layers, self.tail = head, layer, layers, tail
        self.tail_start = len(head) + len(layer) * layers
        self.count = self.tail_start + len(tail)
        self._head_offsets, self._layer_offsets, self._tail_offsets = (
            list(accumulate((round_up(each.elements, START_ALIGNMENT) for each in part), initial=0))
            for part in (head, layer, tail)
        )

    def __getitem__(self, index: int) -> Parameter:
        if index < len(self.head):
            return self.head[index]
        if index < self.tail_start:
            return self.layer[(index - len(self.head)) % len(self.layer)]
        return self.tail[index - self.tail_start]

    def start(self, index: int) -> int:
        if index <= len(self.head):
            return self._head_offsets[index]
        whole, rest = divmod(min(index, self.tail_start) - len(self.head), len(self.layer))
        layers = whole * self._layer_offsets[-1] + self._layer_offsets[rest]
        return self._head_offsets[-1] + layers + self._tail_offsets[max(index - self.tail_start, 0)]

    def end(self, index: int) -> int:
        return self.start(index) + self[index].elements

    def tally(self, first: int, stop: int) -> Counter[Parameter]:
        counts = Counter(self.head[first:stop])
        counts.update(self.tail[max(first - self.tail_start, 0) : max(stop - self.tail_start, 0)])
        low, high = max(first, len(self.head)), min(stop, self.tail_start)
        for index in range(low, min(high, low + len(self.layer))):
            counts[self[index]] += len(range(index, high, len(self.layer)))
        return counts

    def pieces(self, first: int, stop: int, low: int, high: int) -> Counter[Parameter]:
        """The parts of parameters `first` to `stop` that lie between the offsets `low` and `high`."""
        begin = bisect_right(range(stop), low, first, key=self.end)
        finish = bisect_left(range(stop), high, first, key=self.start)
        counts = self.tally(begin + 1, max(finish - 1, 0))
        for index in {begin, finish - 1} if begin < finish else ():
            counts[self[index]._replace(elements=min(self.end(index), high) - max(self.start(index), low))] += 1
        return counts

    def buckets(self, size: int | None) -> Iterator[tuple[int, int, int]]:
        """Each bucket's first parameter, the one after its last, and how often a bucket like it comes.

        A bucket closes once it holds `size` elements, and a weight tied across stages has one to itself.
        """
        ends = [*enumerate(self.head), *enumerate(self.tail, self.tail_start)]
        walls = [index + side for index, each in ends if each.is_tied_across_stages for side in (0, 1)]
        found: list[tuple[int, int]] = []
        opened_at: dict[int, int] = {}
        first = 0
        while first < self.count:
            if len(self.head) <= first < self.tail_start:
                # Two buckets that open at the same parameter of a layer begin a cycle.
                phase = (first - len(self.head)) % len(self.layer)
                if cycle := found[opened_at.setdefault(phase, len(found)) :]:
                    stride = first - cycle[0][0]
                    again = (self.tail_start - first) // stride
                    yield from ((*bucket, again) for bucket in cycle if again)
                    first += again * stride
                    opened_at.clear()
                    if again:
                        continue
            stop = min((wall for wall in walls if wall > first), default=self.count)
            if size is not None:
                stop = min(bisect_left(range(stop), self.start(first) + size, first, key=self.end) + 1, stop)
            found.append((first, stop))
            yield first, stop, 1
            first = stop


def shard(
    parameters: ParameterList, size: int | None, alignment: int, ranks: int, rank: int
) -> tuple[int, Counter[Parameter]]:
    """The elements of the padded buffer, and the pieces of parameters that fall to `rank` of `ranks`."""
    total, pieces = 0, Counter[Parameter]()
    for first, stop, times in parameters.buckets(size):
        start = parameters.start(first)
        padded = round_up(parameters.end(stop - 1) - start, alignment)
        total += times * padded
        low = start + padded // ranks * rank
        for piece, count in parameters.pieces(first, stop, low, low + padded // ranks).items():
            pieces[piece] += times * count
    return total, pieces
