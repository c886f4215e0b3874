"""How the distributed optimizer lays a chunk's parameters out in buckets, and which pieces one rank gets."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Parameter

START_ALIGNMENT = 64


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def bucket_size(model: Model, elements: int) -> int | None:
    """The elements at which a bucket closes, in a stage that has so many."""
    settings, parallel = model.settings, model.parallel
    if not settings.overlap_grad_reduce or settings.overlap_param_gather_with_optimizer_step:
        return None
    if settings.ddp_num_buckets:
        return elements // settings.ddp_num_buckets
    return settings.ddp_bucket_size or max(40_000_000, 1_000_000 * parallel.data * parallel.context)


Pieces = dict[Parameter, int]
"""Parameters, or parts of them, each with its number."""
Run = tuple[list[Parameter], int]
"""Some parameters, so many times over."""


class ParameterList:
    """Runs of parameters end to end, each parameter's start aligned. No method takes longer with longer runs."""

    def __init__(self, runs: Iterable[Run]):
        self.runs = [run for run in runs if run[0] and run[1]]
        self._parts = {id(part): part for part, _ in self.runs}
        """The runs of a hybrid's like layers lie apart, but share one list."""
        offsets_of = {
            key: [0, *accumulate([-(-each.elements // START_ALIGNMENT) * START_ALIGNMENT for each in part])]
            for key, part in self._parts.items()
        }
        self._offsets = [offsets_of[id(part)] for part, _ in self.runs]
        self._firsts = list(accumulate((len(part) * times for part, times in self.runs), initial=0))
        sizes = (offsets[-1] * times for offsets, (_, times) in zip(self._offsets, self.runs, strict=True))
        self._starts = list(accumulate(sizes, initial=0))
        self.count = self._firsts[-1]

    def _find(self, index: int) -> tuple[int, int, int]:
        """A parameter's run, the repetition that it is in, and its place there."""
        run = bisect_right(self._firsts, index) - 1
        return run, *divmod(index - self._firsts[run], len(self.runs[run][0]))

    def __getitem__(self, index: int) -> Parameter:
        run, _, place = self._find(index)
        return self.runs[run][0][place]

    def start(self, index: int) -> int:
        run, times, place = self._find(index)
        return self._starts[run] + times * self._offsets[run][-1] + self._offsets[run][place]

    def end(self, index: int) -> int:
        return self.start(index) + self[index].elements

    def starting_before(self, offset: int) -> int:
        """How many parameters start before `offset`."""
        run = bisect_right(self._starts, offset) - 1
        if run == len(self.runs):
            return self.count
        offsets = self._offsets[run]
        times, rest = divmod(offset - self._starts[run], offsets[-1])
        return self._firsts[run] + times * (len(offsets) - 1) + bisect_left(offsets, rest)

    def tally(self, first: int, stop: int, counts: Pieces, times: int = 1) -> Pieces:
        """Adds the parameters `first` to `stop` to `counts`, so many times."""
        wholes: dict[int, int] = {}
        for run in range(bisect_right(self._firsts, first) - 1, bisect_left(self._firsts, stop)):
            part, begin = self.runs[run][0], self._firsts[run]
            low, high = max(first, begin), min(stop, self._firsts[run + 1])
            whole, rest = divmod(high - low, len(part))
            if whole:
                wholes[id(part)] = wholes.get(id(part), 0) + whole
            if rest:
                place = (low - begin) % len(part)
                for each in (part * 2)[place : place + rest]:
                    counts[each] = counts.get(each, 0) + times
        for key, whole in wholes.items():
            for each in self._parts[key]:
                counts[each] = counts.get(each, 0) + times * whole
        return counts

    def add_pieces(self, stop: int, low: int, high: int, counts: Pieces, times: int) -> None:
        """Adds the parts of the parameters before `stop` that lie between the offsets `low` and `high`."""
        begin, last = self.starting_before(low + 1) - 1, min(self.starting_before(high), stop) - 1
        if begin + 1 < last:
            self.tally(begin + 1, last, counts, times)
        for index in {begin, last} if begin <= last else ():
            parameter, start = self[index], self.start(index)
            if (elements := min(start + parameter.elements, high) - max(start, low)) > 0:
                piece = Parameter(elements, *parameter[1:])
                counts[piece] = counts.get(piece, 0) + times

    def buckets(self, size: int | None) -> Iterator[tuple[int, int, int]]:
        """Each bucket's first parameter, the one after its last, and how often a bucket like it comes.

        A bucket closes once it holds `size` elements, and a weight tied across stages has one to itself.
        """
        walls = [
            first + place + side
            for (part, _), first in zip(self.runs, self._firsts, strict=False)
            for place, each in enumerate(part)
            if each.is_tied_across_stages
            for side in (0, 1)
        ] + [self.count]
        found: list[tuple[int, int]] = []
        opened_at: dict[tuple[int, int], int] = {}
        first = 0
        while first < self.count:
            # Two buckets that open at the same place of a run begin a cycle.
            run, _, place = self._find(first)
            if cycle := found[opened_at.setdefault((run, place), len(found)) :]:
                stride = first - cycle[0][0]
                again = (self._firsts[run + 1] - first) // stride
                yield from ((*bucket, again) for bucket in cycle if again)
                first += again * stride
                opened_at.clear()
                if again:
                    continue
            stop = walls[bisect_right(walls, first)]
            if size is not None:
                stop = min(bisect_left(range(stop), self.start(first) + size, first, key=self.end) + 1, stop)
            found.append((first, stop))
            yield first, stop, 1
            first = stop


def shard(parameters: ParameterList, size: int | None, alignment: int, ranks: int, rank: int) -> tuple[int, Pieces]:
    """The elements of the padded buffer, and the pieces of parameters that fall to `rank` of `ranks`."""
    total, pieces = 0, Pieces()
    for first, stop, times in parameters.buckets(size):
        start = parameters.start(first)
        padded = round_up(parameters.end(stop - 1) - start, alignment)
        total += times * padded
        low = start + padded // ranks * rank
        parameters.add_pieces(stop, low, low + padded // ranks, pieces, times)
    return total, pieces
