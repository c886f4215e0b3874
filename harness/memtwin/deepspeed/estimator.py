"""Puts a DeepSpeed rank together: its shards, its ZeRO state and one micro-batch."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from memtwin.deepspeed import reduction, releases, surprises, zero
from memtwin.deepspeed.families import as_llama
from memtwin.deepspeed.forward import BODIES, causal_lm
from memtwin.deepspeed.forward.ops import Pass, inputs_bytes
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.sharding import Sharder
from memtwin.deepspeed.tree import Module
from memtwin.profile import ModuleRow, Place, Profile, RankProfile
from memtwin.tape.autograd import Tape, rounded
from memtwin.tape.rows import LazyRows, OwnerTape, dotted
from memtwin.version import __version__

_PARTS = ("weights", "gradients", "optimizer", "activations", "workspace")
Moment = tuple[Place, tuple[int, int, int, int]]
"""A place, and what is held there above the lasting state: weights, gradients, activations and workspace."""


def estimate(job: DeepSpeedJob, ranks: Sequence[int] | None = None) -> Profile:
    """Predict the memory of the given global ranks, or else of every tensor rank of the first replica."""
    wanted = job.select(ranks)
    tensor_ranks = [job.parallel.tensor_rank_of(rank) for rank in wanted]
    sharder = Sharder(job, tensor_ranks)
    trees = sharder.trees()
    proxy_job, proxies = job, trees
    if job.model.family not in BODIES:
        plain = replace(job.autotp, preset="llama", custom=None, uses_preset=True, strict=False)
        proxy_job = replace(job, model=as_llama(job.model), autotp=plain)
        proxies = Sharder(proxy_job, tensor_ranks).trees()
    known: dict[tuple[Module, int], RankProfile] = {}
    figures = []
    for rank, tree, proxy in zip(wanted, trees, proxies, strict=True):
        replica = job.parallel.data_rank_of(rank) if job.zero.stage in (1, 2) else 0
        if (tree, replica) not in known:
            known[tree, replica] = _rank(job, tree, replica, proxy_job, proxy)
        figures.append(replace(known[tree, replica], rank=rank))
    warnings = (*job.warnings, *surprises.warnings(job, sharder.source, dict(zip(wanted, trees, strict=True))))
    unmodelled = (*job.unmodelled, *surprises.unmodelled(job))
    versions = {"memtwin": __version__, **job.versions}
    return Profile("twin", job.gpu, tuple(figures), versions, unmodelled, warnings, job.system)


def _rank(job: DeepSpeedJob, tree: Module, replica: int, proxy_job: DeepSpeedJob, proxy: Module) -> RankProfile:
    sizes, lasting, phases = tree.sizes(), _lasting(job, tree), dict(_hybrid(job, tree))
    state, fetched = zero.state(job, sizes, replica), zero.fetched(job, tree)
    early = list(_micro_batch(Pass(Tape(), proxy_job, folds=True), proxy, job, tree, replica))
    early.append((Place("optimizer"), (0, state.widening, 0, 0)))
    moments = [*early, (Place("optimizer"), (0, state.updating, 0, 0))]
    moments += [(Place(phase), (rise, 0, 0, 0)) for phase, rise in phases.items()]
    place, (weights, gradients, activations, workspace) = max(moments, key=lambda moment: sum(moment[1]))
    stepping = gradients * (place.phase == "optimizer")
    optimizer, workspace = state.master + state.moments + stepping, state.buffers + lasting + workspace
    parts = state.weights + weights, state.gradients + gradients - stepping, optimizer, activations, workspace
    resident = sum(state[:5]) + lasting
    # Adam makes its moments in the first step, except where DeepSpeed takes a step of its own at the start.
    missing = state.moments * (job.item == 4 or job.zero.stage > 0)
    first = state.updating
    for where, held in early:
        # The first micro-batch gathers each weight as it needs it. Only the embedding and the head are large.
        is_outer = not re.search(r"\d", where.module) if where.module else not held[2]
        known = fetched.later if job.micro_batches > 1 else max(fetched.first, sizes[0] * job.item * is_outer)
        first = max(first, min(held[0], known) + sum(held[1:]) - missing)
    if job.parallel.tensor > 1:
        phases["sharding"] = rounded(max(module.making for _, module, _ in tree.walk()) * job.item)
    return RankProfile(
        rank=0,
        stage=0,
        parameters=sum(sizes),
        resident_bytes=resident,
        first_step_peak_bytes=resident + first,
        peak_bytes=sum(parts),
        peak_at=place,
        at_peak=dict(zip(_PARTS, parts, strict=True)),
        phase_peak_bytes=phases or None,
        host_bytes=state.host or None,
        modules=LazyRows(_rows, tree, proxy_job, proxy),
    )


def _lasting(job: DeepSpeedJob, tree: Module) -> int:
    """The model's buffers, the inputs, and what DeepSpeed keeps on the side."""
    model = job.model
    buffers = sum(rounded(size) * times for _, module, times in tree.walk() for size in module.buffers)
    scalars = (0, 1, 1, 2)[job.zero.stage] * rounded(4)
    # Every rank has all of bigcode's one KV head, and holds a copy of its gradient to sum.
    copies = model.family == "gpt_bigcode" and model.kv_heads == 1 and job.has(releases.KV_COPIES)
    shared = sum(rounded(2 * model.head_size * width * job.item) for width in (model.hidden, 1)) * model.layers
    if job.relayouts:
        # The inference layers share one buffer for a QKV weight, and one for the first of an MLP that is 4 wide.
        column = model.hidden * job.item // job.parallel.tensor
        buffers += sum(rounded(times * column * width) for times in (3, 4) for width in (model.hidden, 1))
    return buffers + inputs_bytes(job) + scalars + shared * (copies and job.parallel.tensor > 1)


def _micro_batch(run: Pass, proxy: Module, job: DeepSpeedJob, tree: Module, replica: int) -> Iterator[Moment]:
    """The peaks of forward, of backward, and of the reduction after it."""
    tape, sizes, fetched = run.tape, tree.sizes(), zero.fetched(job, tree)
    reduced = reduction.backward(job, sizes, replica)
    loss, logits = run.call(proxy, causal_lm)
    forward = tape.span(0)
    del logits
    start = len(tape.log)
    loss.edge.grad = tape.storage(4)
    tape.backward()
    levels = list(accumulate(tape.log, initial=0))
    ends, total, done = list(accumulate(elements for _, elements in run.gradients)), sum(sizes), 0
    held, best = reduced.earlier, (0, 0, 0, 0)
    for size, (highest, left) in zip(reversed(sizes), reduced.arrivals, strict=True):
        # Gradients come in about the reverse order of the parameters. Under a stand-in's forward pass, each comes
        # when the same share of the stand-in's have.
        position = run.gradients[bisect_right(ends, (done + size // 2) * ends[-1] // total, hi=len(ends) - 1)][0]
        weights = min(fetched.later, fetched.total * (total - done) // total)
        for since, gradients in ((start, held), (position, highest)):
            level = max(levels[since : position + 1])
            if weights + gradients + level > best[0]:
                best = weights + gradients + level, weights, gradients, levels.index(level, since)
        start, held, done = position, left, done + size

    def moment(place: Place, weights: int, gradients: int, activations: int) -> Moment:
        bucket = zero.bucket_bytes(job) if job.zero.stage < 3 and place.phase == "backward" else 0
        workspace = bucket if gradients >= bucket else 0
        return place, (weights, gradients - workspace, activations, workspace)

    closing = moment(Place("backward"), weights, reduced.closing, 0)
    _, weights, gradients, at = best
    del tape.log[at:]
    yield moment(Place("forward", dotted(forward.place) or None), fetched.later, reduced.earlier, forward.peak)
    yield moment(Place("backward", dotted(tape.span(at).place) or None), weights, gradients, levels[at])
    yield closing
    # Weights that are prefetched together are copied out of one buffer, which lives until the last of them is used.
    prefetched = min(fetched.later, job.zero.prefetch * job.item)
    yield moment(Place("forward"), fetched.later + prefetched, reduced.earlier, run.before_head)


def _hybrid(job: DeepSpeedJob, tree: Module) -> Iterator[tuple[str, int]]:
    """The hybrid engine reorders one layer's QKV at a time."""
    if job.relayouts:
        sizes = max(module.own for _, module, _ in tree.walk() if module.name == "query_key_value")
        fetched = sum(zero.gathered(job, size) for size in sizes if job.zero.stage == 3 and size > job.zero.persistence)
        weight = sizes[0] * job.item
        yield "to_inference", fetched + 3 * rounded(weight // 3) + rounded(weight)
        yield "to_training", fetched + rounded(weight)


def _rows(tree: Module, job: DeepSpeedJob, proxy: Module) -> Iterator[ModuleRow]:
    tape = OwnerTape()
    Pass(tape, job, folds=False).call(proxy, causal_lm)
    held, peaks = tape.held, tape.peaks
    if proxy is not tree:
        # What a stand-in keeps goes to the layer of the same number, and the rest to the model as a whole.
        layers, held, peaks = [path for path, _ in tree.each() if re.fullmatch(r"\D+\.\d+", path)], Counter(), {}
        for path, size in tape.held.items():
            held[layers[int(path.split(".")[2])] if path.startswith("model.layers.") else ""] += size
    for path, module in tree.each():
        yield ModuleRow(0, path, module.type, sum(module.own), held[path], peaks.get(path, 0))
