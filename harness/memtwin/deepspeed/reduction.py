"""What becomes of the weights' gradients in backward: the buckets that they pass through, and the copies made there."""

from collections.abc import Hashable
from itertools import groupby
from typing import NamedTuple

from memtwin.deepspeed import releases, zero
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.tape.autograd import rounded

_ALL_REDUCE_ELEMENTS = 500_000_000
"""Outside ZeRO's buckets, gradients are flattened for their all-reduce in pieces of this size."""
_NORM_ELEMENTS = 250_000_000


class Backward(NamedTuple):
    """The last micro-batch of a step, in bytes."""

    earlier: int  # What the micro-batches before it have left.
    arrivals: list[tuple[int, int]]  # Last parameter first: the most held as its gradient comes, and what then stays.
    closing: int  # The most that is held once the last has come.


def backward(job: DeepSpeedJob, sizes: zero.Sizes, replica: int) -> Backward:
    if job.zero.stage == 0 or zero.accumulates_whole(job):
        reducer = _AllReduce(job, sizes)
    else:
        reducer = _Scatter(job, sizes) if job.zero.stage == 3 else _Flat(job, sizes, replica)
    if job.micro_batches > 1:
        reducer.run(is_last=False)
    return reducer.run(is_last=True)


class _AllReduce:
    """Every gradient stays until backward ends. The stages of ZeRO build on this."""

    def __init__(self, job: DeepSpeedJob, sizes: zero.Sizes) -> None:
        self.job, self.sizes, self.is_last = job, sizes, True
        self.alive: dict[Hashable, int] = {}  # A gradient goes by its parameter's index.
        self.held = self.highest = 0
        self.bucket, self.filled = list[int](), 0

    def run(self, is_last: bool) -> Backward:
        self.is_last, earlier, arrivals = is_last, self.held, []
        for index in reversed(range(len(self.sizes))):
            self.highest = 0
            self.arrive(index)
            arrivals.append((self.highest, self.held))
        self.highest = self.held
        self.close()
        return Backward(earlier, arrivals, self.highest)

    def scratch(self, size: int) -> None:
        if (level := self.held + rounded(size)) > self.highest:
            self.highest = level

    def keep(self, name: Hashable, size: int) -> None:
        if name not in self.alive:
            self.scratch(size)
            self.alive[name] = rounded(size)
            self.held += self.alive[name]

    def free(self, name: Hashable) -> None:
        self.held -= self.alive.pop(name, 0)

    def arrive(self, index: int) -> None:
        """A later micro-batch's gradient is added to the first's."""
        self.scratch(self.sizes[index] * self.job.item)
        self.keep(index, self.sizes[index] * self.job.item)

    def close(self) -> None:
        if self.job.zero.stage:
            # The BF16 optimizer widens each gradient and adds it to its flat buffer, which is reduced whole.
            self.scratch(max(4 * max(self.sizes), self.copies([sum(self.sizes)], 4)))
        else:
            self.scratch(max(self.copies(run, self.job.item) for run in zero.runs(self.sizes, _ALL_REDUCE_ELEMENTS)))

    def copies(self, tensors: list[int], item: int) -> int:
        """Several tensors are flattened into one for a collective, and then converted to the type for that."""
        sent = self.job.communication_item
        return sum(tensors) * (item * (len(tensors) > 1) + sent * self.job.converts(item))

    def add(self, index: int) -> None:
        """A gradient that is larger than the bucket waits alone, where it is, until the next one comes."""
        size, settings = self.sizes[index], self.job.zero
        if self.filled + size > settings.reduce_bucket:
            self.flush()
        if settings.contiguous and size <= settings.reduce_bucket:
            self.free(index)
        self.bucket.append(index)
        self.filled += size

    def flush(self) -> None:
        if self.filled:
            self.reduce()
        self.bucket, self.filled = [], 0

    def reduce(self) -> None:
        raise NotImplementedError


class _Flat(_AllReduce):
    """Stages 1 and 2. Stage 1 reduces only in a step's last micro-batch, and without overlap only as that ends."""

    def __init__(self, job: DeepSpeedJob, sizes: zero.Sizes, replica: int) -> None:
        super().__init__(job, sizes)
        self.partition, self.item = zero.Partition(job, sizes, replica), zero.gradient_item(job)
        self.buckets, self.is_wide = zero.bucket_bytes(job), zero.has_fp32_partition(job)
        self.clones = job.zero.offloads_optimizer and job.has(releases.OFFLOAD_CLONES)

    def arrive(self, index: int) -> None:
        job, size = self.job, self.sizes[index]
        self.keep("buckets", self.buckets)
        self.scratch(size * job.item + size * self.item * (self.item > job.item))
        self.keep(index, size * self.item)
        if job.zero.stage == 2 or (job.zero.overlaps and self.is_last):
            self.add(index)

    def add(self, index: int) -> None:
        super().add(index)
        if self.clones and self.filled > self.job.zero.reduce_bucket:
            self.scratch(self.filled * self.item)

    def reduce(self) -> None:
        job, partition = self.job, self.partition
        own = {index: partition.own[index] for index in self.bucket if index in partition.own}
        collectives = self._collectives()
        if own and self.is_wide:
            # What comes back is widened a parameter at a time.
            self.keep("reduced", partition.reduced)
            sent, largest = job.communication_item, max(collectives, key=sum)
            result = sum(largest) * sent * bool(self.copies(largest, self.item))
            self.scratch(result + 4 * max(own.values()) * (sent < 4))
        self.scratch(max(self.copies(tensors, self.item) for tensors in collectives))
        for index in self.bucket:
            if index not in own:
                if job.zero.stage == 2:
                    self.free(index)
            elif self.is_wide:
                if job.zero.stage == 1 or (job.zero.offloads_optimizer and self.is_last):
                    self.free(index)
            elif job.zero.offloads_optimizer:
                if self.is_last:
                    self.scratch(max(8 * own[index], zero.overflow_check(job, self.sizes[index])))
                    self.free(index)
            elif job.zero.contiguous:
                self.keep("collected", partition.reduced)
                self.free(index)

    def _collectives(self) -> list[list[int]]:
        """The tensors of each collective: a slice of the bucket wherever another replica's share begins."""
        settings = self.job.zero
        if not settings.contiguous:
            return [[self.sizes[index] for index in self.bucket]]
        if not settings.scatters:
            return [[self.filled]]
        pieces = [piece for index in self.bucket for piece in self.partition.pieces(index)]
        slices: dict[int, list[int]] = {}
        for replica, run in groupby(pieces, lambda piece: piece[0]):
            sizes = [size for _, size in run]
            is_apart = self.is_wide and replica == self.partition.replica
            slices.setdefault(0 if settings.all_reduces else replica, []).extend(sizes if is_apart else [sum(sizes)])
        return [tensors for sizes in slices.values() for tensors in zero.runs(sizes, settings.reduce_bucket)]

    def close(self) -> None:
        settings = self.job.zero
        if settings.stage == 1 and not self.is_last:
            return
        for index in range(len(self.sizes)) if settings.stage == 1 and not settings.overlaps else ():
            self.add(index)
        self.flush()
        if self.is_wide and settings.offloads_optimizer:
            self.scratch(8 * max(self.partition.own.values(), default=0))
        for name in list(self.alive):
            self.free(name)
        if self.is_wide or not settings.offloads_optimizer:
            self.keep("reduced", self.partition.reduced)


class _Scatter(_AllReduce):
    """Stage 3. Its bucket and its share of the gradients outlast the step."""

    def arrive(self, index: int) -> None:
        super().arrive(index)
        self.add(index)

    def reduce(self) -> None:
        job, sizes = self.job, [self.sizes[index] for index in self.bucket]
        sent, replicas, width = job.communication_item, job.parallel.data, 4 if job.fp32_accumulation else job.item
        is_inside = job.zero.contiguous and self.filled <= job.zero.reduce_bucket
        converted = self.filled * sent * (job.converts(job.item) and not is_inside)
        if is_inside and not job.zero.scatters:
            held = self.filled * width * job.converts(width)
        else:
            # The gradients are interleaved by replica, in a buffer that this rank's shards are then views of.
            interleaved = self.filled * sent if len(sizes) > 1 or self.filled % replicas else 0
            shards = self.filled // replicas * width * job.converts(width)
            self.scratch(converted + interleaved + shards)
            held = shards or interleaved
        if job.zero.offloads_optimizer:
            # Each shard comes back from the host, for its norm in fp64.
            shard = -(-max(sizes) // replicas)
            held += shard * width + max(8 * min(shard, _NORM_ELEMENTS), 4 * shard) * self.is_last
        self.scratch(held)
        for index in self.bucket:
            self.free(index)

    def close(self) -> None:
        self.flush()
