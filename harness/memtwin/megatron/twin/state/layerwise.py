"""How distributed Muon deals parameters out. It needs each matrix whole, so ranks own whole parameters."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from heapq import heapreplace
from math import lcm

from memtwin.megatron.twin.module import Parameter
from memtwin.megatron.twin.state.buckets import START_ALIGNMENT, Pieces, round_up


def by_turns(parameters: Pieces, ranks: int, rank: int) -> Pieces:
    """Smallest first, the parameters go up the ranks and down again."""
    own, start = Counter[Parameter](), 0
    for parameter in sorted(parameters, key=lambda each: each.elements):
        stop = start + parameters[parameter]
        for turn in (rank, 2 * ranks - 1 - rank):
            own[parameter] += len(range(turn, stop, 2 * ranks)) - len(range(turn, start, 2 * ranks))
        start = stop
    return +own


def padded(
    matrices: Sequence[Parameter], size: int | None, alignment: int, ranks: int, rank: int
) -> tuple[int, Pieces]:
    """The elements of a buffer in which every rank's part of a bucket is as long as the longest, and `rank`'s matrices.

    The costliest to orthogonalize go first, each to the least busy rank that it leaves within 130% of an even share.
    """
    total, own, multiple = 0, Counter[Parameter](), lcm(START_ALIGNMENT, alignment // ranks)
    if matrices and ranks >= 2 * len(matrices):
        # They make one bucket, in which each has a rank to itself.
        longest = round_up(max(matrix.elements for matrix in set(matrices)), multiple)
        return ranks * longest, Counter(sorted(matrices, key=_cost, reverse=True)[rank : rank + 1])
    # Ties go to the lowest rank, so those past the number of matrices get none.
    work = [0] * min(ranks, len(matrices))
    least_busy = [(0, each) for each in range(len(work))]
    for bucket in _buckets(matrices, size, multiple, ranks):
        ends, most = [0] * len(work), 13 * sum(matrix.elements for matrix in bucket) // (10 * ranks)
        shortest = [(0, each) for each in range(len(work))]
        for matrix in sorted(bucket, key=_cost, reverse=True):
            while shortest[0][0] != ends[owner := shortest[0][1]]:
                heapreplace(shortest, (ends[owner], owner))
            if ends[owner] + matrix.elements <= most:
                owner = next(each for _, each in least_busy if ends[each] + matrix.elements <= most)
            del least_busy[bisect_left(least_busy, (work[owner], owner))]
            ends[owner] += round_up(matrix.elements, START_ALIGNMENT)
            work[owner] += _cost(matrix)
            insort(least_busy, (work[owner], owner))
            own[matrix] += owner == rank
        total += ranks * round_up(max(ends), multiple)
    return total, {matrix: own[matrix] for matrix in matrices if own[matrix]}


def _cost(matrix: Parameter) -> int:
    return matrix.elements * min(matrix.shape)


def _buckets(matrices: Sequence[Parameter], size: int | None, multiple: int, ranks: int) -> Iterator[list[Parameter]]:
    """A bucket stays open until it could be 90% full, and while the next matrix fits its padding."""
    bucket: list[Parameter] = []
    ends = [0] * min(ranks, len(matrices))
    total = longest = largest = 0
    for matrix in matrices:
        is_full = size is not None and total >= max(size, ranks * largest * 9 // 10)
        if is_full and ends[0] + matrix.elements > round_up(longest, multiple):
            yield bucket
            bucket, ends = [], [0] * len(ends)
            total = longest = largest = 0
        bucket.append(matrix)
        length = round_up(matrix.elements, START_ALIGNMENT)
        total, longest, largest = total + length, max(longest, ends[0] + length), max(largest, matrix.elements)
        heapreplace(ends, ends[0] + length)
    yield bucket
