"""Puts a rank together: its state, its workspaces and its schedule, over two steps."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from memtwin import __version__
from memtwin.job import NEWEST_VERSION, Job
from memtwin.profile import Place, Profile, RankProfile
from memtwin.twin import graphs
from memtwin.twin.chunk import micro_batch
from memtwin.twin.folding import FoldingTape, Summary
from memtwin.twin.layout import Chunk, chunks_of
from memtwin.twin.model import Model
from memtwin.twin.modules.latent_attention import rope_tables
from memtwin.twin.rows import LazyRows
from memtwin.twin.schedule import Interleaved, Order, Passes, Peak, one_forward_one_backward
from memtwin.twin.state import Planner
from memtwin.twin.step import moments_of, resident_bytes
from memtwin.twin.tape import Tape, rounded


def estimate(job: Job, ranks: Sequence[int] | None = None) -> Profile:
    """Predict the memory of the given global ranks, or else of one rank of each pipeline stage."""
    parallel, twins, figures = job.parallel, {}, []
    for rank in parallel.select(list(ranks or ())):
        place = parallel.context_rank_of(rank), parallel.data_rank_of(rank), parallel.expert_data_rank_of(rank)
        if place not in twins:
            twins[place] = _Twin(job, *place)
        figures.append(twins[place].rank(rank))
    versions = {"memtwin": __version__, "megatron": job.megatron_version or NEWEST_VERSION}
    return Profile("twin", job.gpu, tuple(figures), versions, job.unmodelled, job.warnings)


def graph_pool_bytes(job: Job) -> int:
    """What CUDA graphs hold beyond a rank's allocated peak, on the stage where that is most."""
    if job.settings.cuda_graph_impl == "none":
        return 0
    twin = _Twin(job, 0, 0, 0)
    return max(twin.uncounted_pool(rank) for rank in job.parallel.select(None))


def run_chunk(tape: Tape, model: Model, chunk: Chunk, defers: bool) -> Passes:
    """One micro-batch forward and backward, with the schedule's part played as Megatron plays it."""
    received = None if chunk.is_first else tape.new(model.hidden * chunk.depths_in)
    start = len(tape.log)
    output = micro_batch(tape, model, chunk, received, defers)
    forward = tape.span(start)
    edge = output.edge
    del output
    in_flight, remembered, cached = sum(tape.log), tape.remembered(), tape.cached
    edge.grad = _held_by_schedule = tape.storage(edge.size)
    start = len(tape.log)
    tape.backward()
    left_over = sum(getattr(kept, "storage", kept).bytes for kept in tape.left_over)
    if left_over:
        # What is kept holds on to its graph, and that to the chunk's input and its gradient.
        left_over += 2 * rounded(model.hidden)
    stranded = sum(storage.bytes for storage in tape.stranded)
    receives, sends = chunk.depths_in * (not chunk.is_first), chunk.depths_out * (not chunk.is_last)
    return Passes(forward, tape.span(start), in_flight, left_over, receives, sends, *remembered, stranded, cached)


def _keeping_last_groups(
    model: Model, chunk: Chunk, defers: bool, offloaded: Passes, counts: Mapping[str, int]
) -> Passes:
    """The micro-batch whose backward pass comes first keeps its last offload group of each name on the GPU."""
    tape = Tape()
    tape.kept_groups = counts
    keeping = run_chunk(tape, model, chunk, defers)
    kept = keeping.in_flight - offloaded.in_flight
    forward = keeping.forward if chunk.is_last else offloaded.forward._replace(peak=offloaded.forward.peak + kept)
    return offloaded._replace(forward=forward, backward=keeping.backward._replace(peak=keeping.backward.peak + kept))


class _Loads(NamedTuple):
    """What a step adds to a rank's state."""

    activations: Peak
    workspace: int
    lingering: int
    """Activations that outlast the step."""


class _Twin:
    """The ranks of one pipeline, which share the work done for like chunks and like layers."""

    def __init__(self, job: Job, context_rank: int, data_rank: int, expert_data_rank: int) -> None:
        self.job, self.model = job, Model.of(job, context_rank)
        self.planner = Planner(self.model, data_rank * job.parallel.context + context_rank, expert_data_rank)
        self._place = context_rank, data_rank, expert_data_rank
        self.warm_up = _warm_up_bytes(self.model)
        self._order = Order(self.model, job.micro_batches)
        self._summaries: dict[Hashable, Summary] = {}
        self._passes: dict[tuple[Chunk, bool, bool], tuple[Passes, dict[Hashable, int]]] = {}

    def rank(self, rank: int) -> RankProfile:
        model, stage = self.model, self.job.parallel.stage_of(rank)
        chunks = chunks_of(self.job, stage)
        state = self.planner.state(tuple(chunks))
        replays_from = graphs.first_replayed_step(self.job)
        eager = loads = self._eager._loads(stage, chunks)
        first = moments_of(state, *eager, 1)
        if replays_from <= 2:
            loads = self._loads(stage, chunks)
            captured = eager.activations.bytes - loads.activations.bytes
            capture = loads._replace(activations=Peak(captured, "capture", ()))
            first = first if replays_from > 1 else moments_of(state, *loads, 1)
            first.append(moments_of(state, *capture, 1)[0])
        second = moments_of(state, *loads, 2)
        early = model.rules.te_workspace * (model.rules.te_workspace_comes_first and model.uses_te)
        building = state.build_peak - state.build_gradients, state.build_gradients, 0, 0, early
        first += [(sum(each), Place("build"), each) for each in (building, (0, 0, 0, 0, self.warm_up))]
        first_peak, _, _ = max(first, key=lambda moment: moment[0])
        peak, place, parts = max(first + second, key=lambda moment: moment[0])
        resident = resident_bytes(state) + loads.workspace + loads.lingering
        return RankProfile(
            rank=rank,
            stage=stage,
            parameters=state.parameters,
            resident_bytes=resident,
            first_step_peak_bytes=first_peak,
            peak_bytes=peak,
            peak_at=place,
            at_peak=dict(zip(("weights", "gradients", "optimizer", "activations", "workspace"), parts, strict=True)),
            modules=LazyRows(model if replays_from <= 2 else self._eager.model, chunks),
        )

    def uncounted_pool(self, rank: int) -> int:
        """Graphs need as much as eager code does, and their static tensors besides, whatever PyTorch counts."""
        stage = self.job.parallel.stage_of(rank)
        eager, counted = (twin.rank(rank).peak_bytes or 0 for twin in (self._eager, self))
        return max(eager + self._static_bytes(stage, chunks_of(self.job, stage)) - counted, 0)

    def _static_bytes(self, stage: int, chunks: Sequence[tuple[Chunk, int]]) -> int:
        if self.job.settings.cuda_graph_impl == "none":
            return 0
        layers = Counter[bool]()
        for chunk, number in chunks:
            for kind, count in chunk.runs:
                layers[kind.is_sparse] += count * number
        return graphs.static_bytes(self.model, stage, self.job.micro_batches, layers)

    @cached_property
    def _eager(self) -> "_Twin":
        return (
            self
            if self.job.settings.cuda_graph_impl == "none"
            else _Twin(graphs.without_graphs(self.job), *self._place)
        )

    def _loads(self, stage: int, chunks: Sequence[tuple[Chunk, int]]) -> _Loads:
        model = self.model
        activations, workspace, remembered = self._schedule(stage, chunks)
        workspace += self._static_bytes(stage, chunks)
        # Each chunk keeps its last input, and that keeps its gradient.
        inputs = model.parallel.virtual - (stage == 0) + chunks[-1][0].depths_in - 1
        return _Loads(activations, workspace, 2 * rounded(model.hidden) * inputs + remembered)

    def _run(self, chunk: Chunk, defers: bool, ends_stage: bool = False) -> tuple[Passes, dict[Hashable, int]]:
        key = chunk, defers, ends_stage
        if key not in self._passes:
            settings = self.model.settings
            offloads = settings.cpu_offloading_num_layers or settings.fine_grained_activation_offloading
            tape = Tape() if offloads else FoldingTape(self._summaries)
            passes = run_chunk(tape, self.model, chunk, defers)
            if ends_stage and tape.offload_groups:
                passes = _keeping_last_groups(self.model, chunk, defers, passes, tape.offload_groups)
            self._passes[key] = passes, tape.workspaces
        return self._passes[key]

    def _schedule(self, stage: int, chunks: Sequence[tuple[Chunk, int]]) -> tuple[Peak, int, int]:
        """The activations' peak; the workspaces, each charged once however many use it; and what modules remember."""
        model, settings, micro_batches = self.model, self.model.settings, self.job.micro_batches
        defers = settings.defer_embedding_wgrad_compute and chunks[-1][0].is_last
        defers_some = defers and 0 < settings.wgrad_deferral_limit < micro_batches
        workspaces: dict[Hashable, int] = {}
        runs: list[tuple[Passes, int]] = []
        for chunk, number in chunks:
            ends_stage = settings.fine_grained_activation_offloading and len(runs) == len(chunks) - 1
            passes, needed = self._run(chunk, chunk.is_last and defers and not defers_some, ends_stage)
            runs.append((passes, number))
            workspaces |= {name: max(size, workspaces.get(name, 0)) for name, size in needed.items()}
        if model.parallel.virtual > 1:
            peak = Interleaved(model, stage, self._order, runs, defers).peak()
        else:
            peak = one_forward_one_backward(model, stage, micro_batches, runs[0][0])
        if defers_some:
            deferred = settings.wgrad_deferral_limit * self._run(chunks[-1][0], True)[0].left_over
            peak = peak._replace(bytes=peak.bytes + deferred)
        remembered = sum(passes.remembered * number for passes, number in runs)
        # What the latest micro-batch has also saved is counted with it.
        peak = peak._replace(bytes=peak.bytes + remembered - sum(passes.also_saved * number for passes, number in runs))
        stranded = sum(passes.stranded * number for passes, number in runs)
        cached = sum(passes.cached * number for passes, number in runs)
        # Each chunk caches RoPE's angles, and deferred inputs are gathered into two buffers by turns.
        angles = model.parallel.virtual * rounded(4 * model.length * model.rotary_width)
        if settings.multi_latent_attention:
            predicting = (settings.mtp_num_layers or 0) * (stage == settings.mtp_stage)
            angles = rope_tables(model) * (sum(self.job.layers[stage]) + predicting)
        gather_buffers = 2 * rounded(model.full_hidden) * (defers and model.parallel.sequence)
        return peak, sum(workspaces.values()) + cached + angles + gather_buffers, remembered + stranded


def _warm_up_bytes(model: Model) -> int:
    """Before it builds the model, every stage runs Megatron's compiled functions on tensors of the full size."""
    settings, rules = model.settings, model.rules
    fused = model.fuses_activation
    # An input, and the outputs of two calls. Unfused, SwiGLU has a double input and three results in each.
    copies = (2 if settings.swiglu else 3) if fused or not rules.warms_up_what_runs else 8 * settings.swiglu
    activation = copies * model.wide(model.ffn_width)
    native = settings.cross_entropy_loss_fusion and settings.cross_entropy_fusion_impl == "native"
    # The logits, their softmax and their gradient.
    loss = model.tokens * model.vocabulary * (4 if model.item == 4 else 2 + 4 + 2)
    return max(activation, loss * (native and rules.warms_up_what_runs))
