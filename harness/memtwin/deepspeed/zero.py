"""What a rank holds for its parameters under each stage of ZeRO, on its GPU and on the host."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from memtwin.deepspeed import releases
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import rounded

Sizes = Sequence[int]
"""The elements of each parameter, in the order of `parameters()`."""
_COUNTER = rounded(4)


class State(NamedTuple):
    """In bytes. The first five stay on the GPU between steps."""

    weights: int
    gradients: int = 0
    master: int = 0
    moments: int = 0  # Adam's two, and its step counters.
    buffers: int = 0
    widening: int = 0  # The most that the optimizer holds of gradients while it checks them and makes them fp32.
    updating: int = 0  # The same while Adam runs, with Adam's scratch.
    host: int = 0


class Partition:
    """Stages 1 and 2 lay the parameters end to end, pad them to two elements a replica, and cut equal shares."""

    def __init__(self, job: DeepSpeedJob, sizes: Sizes, replica: int) -> None:
        replicas, order = job.parallel.data, list(range(len(sizes)))
        if job.zero.round_robin:
            order.sort(key=lambda index: index % replicas)
        self.sizes, self.replica, self.share = sizes, replica, -(-sum(sizes) // (2 * replicas)) * 2
        self.starts = dict(zip(order, accumulate((sizes[index] for index in order), initial=0), strict=False))
        low, high = replica * self.share, (replica + 1) * self.share
        self.own = {
            index: min(start + sizes[index], high) - max(start, low)
            for index, start in self.starts.items()
            if low - sizes[index] < start < high
        }
        """The elements that this replica has of each parameter that reaches into its share."""
        # What backward leaves for the optimizer. A parameter that straddles a cut is kept whole on both sides.
        whole = sum(sizes[index] for index in self.own)
        self.reduced = rounded(4 * self.share if has_fp32_partition(job) else whole * job.item)

    def pieces(self, index: int) -> Iterator[tuple[int, int]]:
        """Each replica that has some of this parameter, with its elements."""
        start, end = self.starts[index], self.starts[index] + self.sizes[index]
        for replica in range(start // self.share, -(-end // self.share)):
            yield replica, min(end, (replica + 1) * self.share) - max(start, replica * self.share)


def state(job: DeepSpeedJob, sizes: Sizes, replica: int) -> State:
    if job.zero.stage == 0:
        return _replicated(job, sizes)
    return _partitioned(job, sizes) if job.zero.stage == 3 else _flat(job, Partition(job, sizes, replica))


def accumulates_whole(job: DeepSpeedJob) -> bool:
    """Whether DeepSpeed takes its BF16 optimizer, which keeps every gradient in fp32 on every rank."""
    return job.zero.stage == 1 and job.dtype == "bf16" and job.fp32_accumulation and not job.zero.offloads_optimizer


def has_fp32_partition(job: DeepSpeedJob) -> bool:
    return job.fp32_accumulation and job.item < 4 and job.has(releases.FP32_PARTITION)


def overflow_check(job: DeepSpeedJob, elements: int) -> int:
    if job.has(releases.OVERFLOW_CHECK_IN_PLACE):
        return 0
    return 3 * rounded(elements) + rounded(4 * elements) * (1 if job.item == 4 else 2)


def runs(sizes: Sizes, limit: int) -> list[list[int]]:
    """DeepSpeed's way of grouping tensors: a group is closed once it has more than `limit` elements."""
    groups, elements = list[list[int]](), limit + 1
    for size in sizes:
        if elements > limit:
            groups.append([])
            elements = 0
        groups[-1].append(size)
        elements += size
    return groups


def _replicated(job: DeepSpeedJob, sizes: Sizes) -> State:
    own, wide = (sum(rounded(size * item) for size in sizes) for item in (job.item, 4))
    moments = 2 * wide + _counters(job, sum(map(bool, sizes)))
    scratch = wide * (job.optimizer == "foreach")
    if job.item == 4:
        return State(own, moments=moments, updating=own + scratch)
    if job.optimizer == "deepspeed":
        # DeepSpeed's own Adam gets flat buffers. It holds the fp32 gradients twice while it flattens them.
        own, wide = rounded(sum(sizes) * job.item), rounded(4 * sum(sizes))
        return State(own, master=wide, moments=2 * wide, widening=own + 2 * wide, updating=wide)
    return State(own, master=wide, moments=moments, widening=own + wide, updating=own + wide + scratch)


def _counters(job: DeepSpeedJob, tensors: int) -> int:
    """Only torch's fused Adam counts its steps on the device."""
    return tensors * _COUNTER * (job.optimizer == "fused")


def _flat(job: DeepSpeedJob, partition: Partition) -> State:
    share, replicas, largest = partition.share, job.parallel.data, rounded(max(partition.sizes) * job.item)
    weights, master = rounded(share * replicas * job.item), rounded(4 * share)
    if job.zero.offloads_optimizer:
        # The master weights, their gradients and two moments; the updated weights on their way back; and the sum
        # over micro-batches. Each side also has a buffer for the largest gradient.
        own, summed = rounded(share * job.item), job.micro_batches > 1 and not has_fp32_partition(job)
        host = 4 * master + own + (own if job.has(releases.FLAT_HOST_SUMS) else partition.reduced) * summed + largest
        return State(weights, buffers=largest, host=host)
    moments, scratch = 2 * master + _counters(job, 1), master * (job.optimizer == "foreach")
    if accumulates_whole(job):
        return State(weights, rounded(4 * share * replicas), master, moments, updating=weights + scratch)
    # The norm is taken in fp64, a parameter at a time.
    piece = max(partition.own.values(), default=0)
    checking = max(rounded(8 * piece), overflow_check(job, piece) * job.checks_overflow)
    flattened = rounded(share * job.item) * (len(partition.own) > 1) + master * (job.item < 4)
    widening = partition.reduced + max(checking, 0 if has_fp32_partition(job) else flattened)
    return State(weights, 0, master, moments, 0, widening, master + scratch)


def _partitioned(job: DeepSpeedJob, sizes: Sizes) -> State:
    """Stage 3: each parameter is split on its own, and small ones are also kept whole."""
    zero, replicas = job.zero, job.parallel.data
    shards = [-(-size // replicas) for size in sizes]
    whole, room = 0, zero.model_persistence
    for size in sizes if _gathers(job) else ():
        if size <= min(zero.persistence, room):
            whole, room = whole + gathered(job, size), room - size
    groups = [sum(group) for group in runs(shards, zero.sub_group - 1)]
    own, master = rounded(sum(shards) * job.item), sum(rounded(4 * group) for group in groups)
    width = 4 if job.fp32_accumulation else job.item
    gradients, wide = rounded(sum(shards) * width), rounded(4 * max(groups))
    host = own * zero.offloads_parameters
    weights, bucket = own - host + whole, bucket_bytes(job)
    if zero.offloads_optimizer:
        returns = zero.pins and job.dtype != "bf16" and not host and job.has(releases.MASTER_THROUGH_GPU)
        return State(weights, buffers=bucket, updating=wide * returns, host=host + 4 * master + gradients)
    moments = 2 * master + _counters(job, len(groups))
    widening = max(rounded(8 * max(shards)), wide + rounded(max(groups) * width) * (width < 4))
    if job.item == 4 and job.has(releases.SHARED_MASTER) and not host:
        master = 0
    updating = wide * (2 if job.optimizer == "foreach" else 1)
    return State(weights, gradients, master, moments, bucket, widening, updating, host)


def _gathers(job: DeepSpeedJob) -> bool:
    """A lone replica computes with its shard itself, unless that is on the host."""
    return job.zero.stage == 3 and (job.parallel.data > 1 or job.zero.offloads_parameters)


def gathered(job: DeepSpeedJob, size: int) -> int:
    return rounded(-(-size // job.parallel.data) * job.parallel.data * job.item)


class Fetched(NamedTuple):
    """The bytes of the weights that stage 3 holds gathered as forward ends."""

    first: int = 0  # In the first micro-batch, while DeepSpeed is still learning the order of the modules.
    later: int = 0
    total: int = 0  # If it held them all.


def fetched(job: DeepSpeedJob, tree: Module) -> Fetched:
    zero = job.zero
    if not _gathers(job):
        return Fetched()
    # A split layer multiplies by a view of its weight, which keeps the gathered storage until its backward has run.
    weights = [
        (size * times, module.is_split and "Embedding" not in module.type and not job.checkpointing)
        for _, module, times in tree.walk()
        for size in module.own
        if size > zero.persistence
    ]

    def held(window: int) -> int:
        """With the model's last `window` elements gathered."""
        elements = 0
        for size, viewed in reversed(weights):
            elements, window = elements + (size if viewed else min(size, window)), max(window - size, 0)
        return elements * job.item

    # Every module's call prefetches at least one more weight, and there are more modules than weights. So however
    # small its bucket, the prefetch runs ahead, into backward's weights, until the limit on live parameters stops it.
    window = max(zero.reuse_distance // 2, zero.max_live * (zero.prefetch > 0), tree.sizes()[0])
    return Fetched(held(0), held(window), sum(size for size, _ in weights) * job.item)


def gradient_item(job: DeepSpeedJob) -> int:
    """The bytes of an element of the reduce bucket."""
    if job.zero.stage == 3:
        return job.communication_item
    return 4 if job.zero.stage == 1 and job.fp32_accumulation else job.item


def bucket_bytes(job: DeepSpeedJob) -> int:
    """The reduce bucket. Stages 1 and 2 hold it while they reduce, and two of them if they overlap."""
    zero = job.zero
    if zero.stage == 0 or accumulates_whole(job) or not zero.contiguous:
        return 0
    return rounded(zero.reduce_bucket * gradient_item(job)) * (2 if zero.overlaps and zero.stage < 3 else 1)
