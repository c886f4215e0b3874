"""What a rank holds for its parameters under each stage of ZeRO."""

from collections.abc import Sequence
from typing import NamedTuple

from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import rounded

Sizes = Sequence[tuple[int, int]]
"""Tensors as their elements, and how many there are of that size."""
_COUNTER = rounded(4)


class State(NamedTuple):
    """In bytes. The first five outlast a step."""

    weights: int
    gradients: int
    master: int
    moments: int
    """Adam's two moments and its step counters."""
    bucket: int
    reduced: int
    """The gradients that backward leaves for the optimizer."""
    widening: int
    """The most that the optimizer holds of gradients while it makes them fp32."""
    updating: int
    """The same while Adam runs, with Adam's scratch."""


def sizes_of(tree: Module) -> Sizes:
    return [(size, times) for _, module, times in tree.walk() if module.shapes for size in module.own]


def state(job: DeepSpeedJob, sizes: Sizes) -> State:
    if job.zero.stage == 0:
        return _replicated(job, sizes)
    return _partitioned(job, sizes) if job.zero.stage == 3 else _flat(job, sizes)


def _apart(sizes: Sizes, item: int) -> int:
    return sum(rounded(size * item) * times for size, times in sizes)


def _replicated(job: DeepSpeedJob, sizes: Sizes) -> State:
    own, wide = _apart(sizes, job.item), _apart(sizes, 4)
    master = wide * (job.item < 4)
    # DeepSpeed's own Adam gets its fp32 gradients flattened, which holds them twice.
    widening = own + master * (2 if job.optimizer == "deepspeed" else 1)
    moments = 2 * wide + _counters(job, sum(times for size, times in sizes if size))
    return State(own, 0, master, moments, 0, own, widening, own + master + wide * (job.optimizer == "foreach"))


def _counters(job: DeepSpeedJob, tensors: int) -> int:
    """Only torch's fused Adam counts its steps on the device."""
    return tensors * _COUNTER * (job.optimizer == "fused")


def _flat(job: DeepSpeedJob, sizes: Sizes) -> State:
    """Stages 1 and 2: one flat buffer of weights, padded to two elements a rank."""
    ranks = job.parallel.data
    share = -(-sum(size * times for size, times in sizes) // (2 * ranks)) * 2
    weights, master = rounded(share * ranks * job.item), rounded(4 * share)
    moments, scratch = 2 * master + _counters(job, 1), master * (job.optimizer == "foreach")
    if accumulates_whole(job):
        return State(weights, rounded(4 * share * ranks), master, moments, 0, 0, 0, scratch)
    reduced = rounded(share * (4 if job.fp32_accumulation else job.item))
    return State(weights, 0, master, moments, 0, reduced, 2 * reduced + master * (reduced < master), master + scratch)


def accumulates_whole(job: DeepSpeedJob) -> bool:
    """Whether DeepSpeed takes its BF16 optimizer, which keeps every gradient in fp32 on every rank."""
    return job.zero.stage == 1 and job.dtype == "bf16" and job.fp32_accumulation


def _partitioned(job: DeepSpeedJob, sizes: Sizes) -> State:
    """Stage 3: each parameter is split on its own, and small ones are also kept whole."""
    zero, ranks = job.zero, job.parallel.data
    share = sum(-(-size // ranks) * times for size, times in sizes)
    whole, room = 0, zero.model_persistence
    for size, times in sizes:
        if ranks > 1 and 0 < size <= zero.persistence:
            count = min(times, room // size)
            whole, room = whole + count * gathered(job, size), room - count * size
    groups = -(-share // max(zero.sub_group, 1))
    master, gradients = rounded(4 * share), rounded(share * (4 if job.fp32_accumulation else job.item))
    group = min(share, zero.sub_group + max(size for size, _ in sizes) // (2 * ranks))
    widening = rounded(4 * group) + rounded(gradients * group // share) * (gradients < master)
    updating = rounded(4 * group) * (2 if job.optimizer == "foreach" else 1)
    weights, moments = rounded(share * job.item) + whole, 2 * master + _counters(job, groups)
    return State(weights, gradients, master, moments, bucket_bytes(job), 0, widening, updating)


def gathered(job: DeepSpeedJob, size: int) -> int:
    return rounded(-(-size // job.parallel.data) * job.parallel.data * job.item)


class Fetched(NamedTuple):
    """The bytes of the weights that stage 3 holds gathered as forward ends."""

    first: int = 0
    """In the first micro-batch, while DeepSpeed is still learning the order of the modules."""
    later: int = 0
    total: int = 0
    """If it held them all."""


def fetched(job: DeepSpeedJob, tree: Module) -> Fetched:
    zero = job.zero
    if zero.stage < 3 or job.parallel.data == 1:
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
    window = max(zero.reuse_distance // 2, zero.max_live * (zero.prefetch > 0))
    return Fetched(held(0), held(window), sum(size for size, _ in weights) * job.item)


def bucket_bytes(job: DeepSpeedJob) -> int:
    """The reduce bucket. Stages 1 and 2 hold it while they reduce, and two of them if they overlap."""
    zero = job.zero
    if zero.stage == 0 or accumulates_whole(job):
        return 0
    return rounded(zero.reduce_bucket * job.item) * (2 if zero.overlaps and zero.stage < 3 else 1)
