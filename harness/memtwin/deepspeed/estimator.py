"""Puts a DeepSpeed rank together: its shards, its ZeRO state and one micro-batch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from memtwin.deepspeed import surprises, zero
from memtwin.deepspeed.families import as_llama
from memtwin.deepspeed.forward import FORWARDS
from memtwin.deepspeed.forward.ops import Pass, inputs_bytes
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.sharding import Sharder
from memtwin.deepspeed.tree import Module
from memtwin.profile import ModuleRow, Place, Profile, RankProfile
from memtwin.tape.autograd import Tape, rounded
from memtwin.tape.rows import LazyRows, OwnerTape, dotted
from memtwin.version import __version__

_PARTS = ("weights", "gradients", "optimizer", "activations", "workspace")
_ALL_REDUCE_ELEMENTS = 500_000_000
"""Outside ZeRO's buckets, gradients are flattened for their all-reduce in pieces of this size."""
Moment = tuple[Place, tuple[int, int, int, int]]
"""A place, and what is held there above the lasting state: weights, gradients, activations and workspace."""


def estimate(job: DeepSpeedJob, ranks: Sequence[int] | None = None) -> Profile:
    """Predict the memory of the given global ranks, or else of every tensor rank of the first replica."""
    wanted = job.select(ranks)
    tensor_ranks = [job.parallel.tensor_rank_of(rank) for rank in wanted]
    sharder = Sharder(job, tensor_ranks)
    trees = sharder.trees()
    proxy_job, proxies = job, trees
    if job.model.family not in FORWARDS:
        plain = replace(job.autotp, preset="llama", custom=None, uses_preset=True, strict=False)
        proxy_job = replace(job, model=as_llama(job.model), autotp=plain)
        proxies = Sharder(proxy_job, tensor_ranks).trees()
    known: dict[Module, RankProfile] = {}
    figures = []
    for rank, tree, proxy in zip(wanted, trees, proxies, strict=True):
        if tree not in known:
            known[tree] = _rank(job, tree, proxy_job, proxy)
        figures.append(replace(known[tree], rank=rank))
    warnings = (*job.warnings, *surprises.warnings(job, sharder.source, dict(zip(wanted, trees, strict=True))))
    unmodelled = (*job.unmodelled, *surprises.unmodelled(job))
    versions = {"memtwin": __version__, **job.versions}
    return Profile("twin", job.gpu, tuple(figures), versions, unmodelled, warnings, job.system)


def _rank(job: DeepSpeedJob, tree: Module, proxy_job: DeepSpeedJob, proxy: Module) -> RankProfile:
    sizes = zero.sizes_of(tree)
    state, parameters = zero.state(job, sizes), sum(size * times for size, times in sizes)
    lasting = _lasting(job, tree)
    phases = dict(_hybrid(job, tree))
    fetched = zero.fetched(job, tree)
    early = [
        *_micro_batch(job, state, parameters, fetched, proxy_job, proxy),
        (Place("optimizer"), (0, state.widening, 0, 0)),
    ]
    late = [(Place("optimizer"), (0, state.updating, 0, 0))]
    moments = [*early, *late, *((Place(phase), (rise, 0, 0, 0)) for phase, rise in phases.items())]
    place, (weights, gradients, activations, workspace) = max(moments, key=lambda moment: sum(moment[1]))
    stepping = max(gradients - state.reduced, 0) * (place.phase == "optimizer")
    parts = (
        state.weights + weights,
        state.gradients + gradients - stepping,
        state.master + state.moments + stepping,
        activations,
        state.bucket + lasting + workspace,
    )
    resident = sum(state[:5]) + lasting
    # Adam makes its moments in the first step, except where DeepSpeed takes a step of its own at the start.
    missing = state.moments * (job.item == 4 or job.zero.stage > 0)
    unlearnt = (fetched.later - fetched.first) * (job.micro_batches == 1)
    first = max(max(sum(held) - min(held[0], unlearnt) for _, held in early) - missing, state.updating)
    if job.parallel.tensor > 1:
        phases["sharding"] = rounded(max(module.making for _, module, _ in tree.walk()) * job.item)
    return RankProfile(
        rank=0,
        stage=0,
        parameters=parameters,
        resident_bytes=resident,
        first_step_peak_bytes=resident + first,
        peak_bytes=sum(parts),
        peak_at=place,
        at_peak=dict(zip(_PARTS, parts, strict=True)),
        phase_peak_bytes=phases or None,
        modules=LazyRows(_rows, job, tree) if proxy is tree else None,
    )


def _lasting(job: DeepSpeedJob, tree: Module) -> int:
    """The model's buffers, the inputs, and what DeepSpeed keeps on the side."""
    model = job.model
    buffers = sum(rounded(size) * times for _, module, times in tree.walk() for size in module.buffers)
    scalars = (0, 1, 1, 2)[job.zero.stage] * rounded(4)
    # Every rank has all of bigcode's one KV head, and holds a copy of its gradient to sum.
    copies = model.family == "gpt_bigcode" and model.config.switch("multi_query", True) and not job.older
    shared = sum(rounded(2 * model.head_size * width * job.item) for width in (model.hidden, 1)) * model.layers
    return buffers + inputs_bytes(job) + scalars + shared * (copies and job.parallel.tensor > 1)


def _micro_batch(
    job: DeepSpeedJob, state: zero.State, parameters: int, fetched: zero.Fetched, proxy_job: DeepSpeedJob, proxy: Module
) -> Iterator[Moment]:
    """The peak of forward, and that of each stretch of backward between two weight gradients."""
    tape = Tape()
    run = Pass(tape, proxy_job, folds=True)
    loss, logits = run.call(proxy, FORWARDS[proxy_job.model.family])
    forward = tape.span(0)
    del logits
    start = len(tape.log)
    loss.edge.grad = tape.storage(4)
    tape.backward()
    levels = list(accumulate(tape.log, initial=0))

    stage, item = job.zero.stage, job.item
    # A later micro-batch finds the gradients of the first.
    earlier = state.reduced * (job.micro_batches > 1)
    as_made = stage == 2 or (stage == 1 and job.zero.overlaps)
    bucket = zero.bucket_bytes(job) * (stage < 3)
    yield Place("forward", dotted(forward.place) or None), (fetched.later, earlier, forward.peak, 0)

    total, done = sum(elements for _, elements, _ in run.gradients), 0
    best: tuple[int, tuple[int, int, int, int]] | None = None
    for position, elements, largest in [*run.gradients, (len(tape.log), 0, 0)]:
        if stage == 3:
            held = 0
        elif stage == 2:
            held = earlier + state.reduced * (done * parameters > job.zero.reduce_bucket * total)
        else:
            held = earlier if stage == 0 and earlier else earlier + done * parameters * item // total
        rest = min(fetched.later, fetched.total * (total - done) // total), bucket * (as_made and done > 0)
        highest = levels.index(max(levels[start : position + 1]), start)
        for at, fresh in ((highest, 0), (position, rounded(largest * item))):
            parts = rest[0], held + fresh, levels[at], rest[1]
            if best is None or sum(parts) > sum(best[1]):
                best = at, parts
        start, done = position, done + elements
    assert best
    del tape.log[best[0] :]
    yield Place("backward", dotted(tape.span(best[0]).place) or None), best[1]
    if stage == 0 or zero.accumulates_whole(job):
        flattened = rounded(min(parameters, _ALL_REDUCE_ELEMENTS) * (4 if stage else item))
        yield Place("backward"), (0, state.reduced, 0, flattened)
    elif stage < 3:
        yield Place("backward"), (0, earlier + state.reduced + parameters * item * (stage == 1), 0, bucket)


def _hybrid(job: DeepSpeedJob, tree: Module) -> Iterator[tuple[str, int]]:
    """The hybrid engine reorders one layer's QKV at a time. Of its containers only GPT-NeoX's has that layout."""
    if job.hybrid and job.model.family == "gpt_neox":
        sizes = max(module.own for _, module, _ in tree.walk() if module.name == "query_key_value")
        fetched = sum(zero.gathered(job, size) for size in sizes if job.zero.stage == 3 and size > job.zero.persistence)
        weight = sizes[0] * job.item
        yield "to_inference", fetched + 3 * rounded(weight // 3) + rounded(weight)
        yield "to_training", fetched + rounded(weight)


def _rows(job: DeepSpeedJob, tree: Module) -> Iterator[ModuleRow]:
    tape = OwnerTape()
    Pass(tape, job, folds=False).call(tree, FORWARDS[job.model.family])
    for path, module in tree.each():
        yield ModuleRow(0, path, module.type, sum(module.own), tape.held[path], tape.peaks.get(path, 0))
