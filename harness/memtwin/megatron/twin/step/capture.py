"""The capture of CUDA graphs, which runs the graphed parts once in the schedule's order, and counts as allocated."""

from collections import Counter
from collections.abc import Hashable, Set
from dataclasses import replace
from math import inf
from typing import NamedTuple

from memtwin.megatron.job import Job
from memtwin.megatron.twin.layout import Chunks, Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.modules.graphs import Captured, graphs_router, is_graphed
from memtwin.megatron.twin.step.schedule import Order
from memtwin.tape.autograd import Tape, rounded

_BLOCKS = ("self_attention", "attn"), ("mlp", "mlp")


class Capture(NamedTuple):
    static: int
    """The tensors that graphs read their inputs from. They stay allocated."""
    pool: int
    """The highest that the graphs' activations come."""
    workspaces: Set[Hashable]
    """Those that the graphs use."""


def first_replayed_step(job: Job) -> float:
    """Megatron's own graphs are captured in step 1, and TE's after their warm-up steps."""
    settings = job.settings
    steps = {"local": 2, "transformer_engine": settings.cuda_graph_warmup_steps + 1}
    return steps.get(settings.cuda_graph_impl, inf)


def without_graphs(job: Job) -> Job:
    if job.settings.cuda_graph_impl == "none":
        return job
    return replace(job, settings=replace(job.settings, cuda_graph_impl="none"))


def chunks_in_flight(model: Model, stage: int, micro_batches: int) -> int:
    """The most forward passes of a stage's chunks that wait for their backward passes at once."""
    parallel, count = model.parallel, model.parallel.pipeline - stage
    if parallel.virtual > 1:
        group = model.settings.microbatch_group_size_per_vp_stage or parallel.pipeline
        count = 2 * count - 1 + (parallel.virtual - 1) * group
    return min(count, micro_batches * parallel.virtual)


def _most_in_flight(order: Order, sizes: list[int], in_flight: int) -> int:
    """Where each chunk holds so many bytes from a forward pass to its backward pass."""
    if len(set(sizes)) == 1:
        return sizes[0] * in_flight

    def through(passes: int, sizes: list[int]) -> int:
        done, group, chunk, rest = order[passes]
        return done * sum(sizes) + group * sum(sizes[:chunk]) + rest * sizes[chunk]

    # The schedule repeats with each group of micro-batches.
    moments = range(min(order.micro_batches, order.group) * len(sizes))
    return max(through(moment + in_flight, sizes) - through(moment, sizes[::-1]) for moment in moments)


def capture(trees: Trees, stage: int, micro_batches: int, chunks: Chunks) -> Capture:
    model = trees.model
    settings, parallel, hidden = model.settings, model.parallel, rounded(model.hidden)
    layers = Counter[Kind]()
    for chunk, number in chunks:
        for kind in chunk.layers + chunk.mtp_layers * (settings.mtp_num_layers or 0):
            layers[kind] += number
    # An attention graph gets a mask among its inputs even where the data has none.
    mask = model.tokens * settings.seq_length * is_graphed(model, "attn")
    inputs = Counter[Kind]()
    held = excess = weight_gradients = 0
    workspaces: set[Hashable] = {"te"}
    for kind, count in layers.items():
        tape, layer = Tape(), trees.layer(kind)
        layer.forward(tape, layer, tape.new(hidden), tape.new(mask) if mask else None)
        graphs = tape.state(Captured)
        workspaces |= graphs.workspaces
        inputs[kind] = (hidden + rounded(mask)) * bool(graphs)
        if not settings.gradient_accumulation_fusion:
            # The graphs of like layers write their weights' gradients to the same tensors.
            graphed = [
                layer.children[name] for name, scope in _BLOCKS if name in layer.children and is_graphed(model, scope)
            ]
            elements = sum(each.elements for block in graphed for each in block.all_parameters())
            weight_gradients = max(weight_gradients, elements * model.item)
        held += count * sum(span.net for span in graphs)
        excess = max([excess, *(span.peak - span.net for span in graphs)])
    in_flight = chunks_in_flight(model, stage, micro_batches)
    # The gradients of a graph's output and input take turns in two buffers.
    # One that ends at the router has one more for the norm's output, and another with attention or a shared expert.
    more = graphs_router(model) * (1 + bool(is_graphed(model, "attn") or settings.moe_shared_expert_intermediate_size))
    depths, each_chunk = settings.mtp_num_layers or 0, list[int]()
    for chunk, number in chunks:
        each_chunk += [sum(inputs[kind] for kind in chunk.layers + chunk.mtp_layers * depths)] * number
    static = _most_in_flight(Order(model, micro_batches), each_chunk, in_flight)
    if model.runs_in_nodes and any(each_chunk) and in_flight < micro_batches * parallel.virtual:
        # Expert-parallel overlap alternates layer by layer, so it needs one more layer's inputs and no larger pool.
        static += max(inputs.values()) + hidden * (parallel.virtual > 1)
    static += (2 + more) * hidden * any(each_chunk) + weight_gradients
    return Capture(static, held * in_flight // parallel.virtual + excess, workspaces)
