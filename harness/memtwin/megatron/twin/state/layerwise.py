"""How distributed Muon deals parameters out. It needs each matrix whole, so ranks own whole parameters."""

from collections.abc import Iterator, Sequence
from heapq import heapreplace
from math import lcm

from memtwin.megatron.twin.state.buckets import START_ALIGNMENT, round_up
from memtwin.megatron.twin.state.optimizers import Pieces
from memtwin.megatron.twin.structure import Parameter


def by_turns(parameters: Pieces, ranks: int, rank: int) -> Pieces:
    """Smallest first, the parameters go up the ranks and down again."""
    own, start = Pieces(), 0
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
    total, own, multiple = 0, Pieces(), lcm(START_ALIGNMENT, alignment // ranks)
    work = [0] * ranks

    def cost(matrix: Parameter) -> int:
        return matrix.elements * min(matrix.rows, matrix.columns)

    for bucket in _buckets(matrices, size, multiple, ranks):
        ends, elements = [0] * ranks, sum(matrix.elements for matrix in bucket)
        for matrix in sorted(bucket, key=cost, reverse=True):
            roomy = [each for each, end in enumerate(ends) if 10 * ranks * (end + matrix.elements) <= 13 * elements]
            owner = min(roomy, key=work.__getitem__) if roomy else ends.index(min(ends))
            ends[owner] += round_up(matrix.elements, START_ALIGNMENT)
            work[owner] += cost(matrix)
            own[matrix] += owner == rank
        total += ranks * round_up(max(ends), multiple)
    return total, +own


def _buckets(matrices: Sequence[Parameter], size: int | None, multiple: int, ranks: int) -> Iterator[list[Parameter]]:
    """A bucket stays open until it could be 90% full, and while the next matrix fits its padding."""
    bucket: list[Parameter] = []
    ends, largest = [0] * ranks, 0
    for matrix in matrices:
        is_full = size is not None and sum(ends) >= max(size, ranks * largest * 9 // 10)
        if is_full and ends[0] + matrix.elements > round_up(max(ends), multiple):
            yield bucket
            bucket, ends, largest = [], [0] * ranks, 0
        bucket.append(matrix)
        largest = max(largest, matrix.elements)
        heapreplace(ends, ends[0] + round_up(matrix.elements, START_ALIGNMENT))
    yield bucket
