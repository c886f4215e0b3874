"""What a step adds to each stage's state: its activations under the schedule, and its workspaces."""

from collections.abc import Hashable
from typing import NamedTuple

from memtwin.megatron.job import Job
from memtwin.megatron.twin.layout import Chunk, Chunks, with_keeper
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees, micro_batch
from memtwin.megatron.twin.modules.latent_attention import rope_tables
from memtwin.megatron.twin.modules.offload import Offloading, fetch_ahead
from memtwin.megatron.twin.state.fsdp import Sharding
from memtwin.megatron.twin.step.schedule import Interleaved, Order, Passes, Peak, one_forward_one_backward
from memtwin.megatron.twin.step.sharded_tape import ShardedTape
from memtwin.tape.autograd import Path, Tape, rounded
from memtwin.tape.folding import FoldingTape, Summary


def run_chunk(tape: Tape, trees: Trees, chunk: Chunk, defers: bool, follows: bool = False) -> Passes:
    """One micro-batch forward and backward, with the schedule's part played as Megatron plays it."""
    model = trees.model
    received = None if chunk.is_first else tape.new(model.hidden * chunk.depths_in)
    start = len(tape.log)
    output = micro_batch(tape, trees, chunk, received, defers)
    forward = tape.span(start)
    edge = output.edge
    del output
    in_flight, remembered, cached = sum(tape.log), tape.remembered(), tape.cached
    edge.grad = _held_by_schedule = tape.storage(edge.size)
    start = len(tape.log)
    if follows and tape.state(Offloading).on_host:
        _for_next_chunk = fetch_ahead(tape.state(Offloading))
        forward = forward._replace(peak=forward.peak + sum(tape.log[start:]))
    tape.backward()
    left_over = sum(getattr(kept, "storage", kept).bytes for kept in tape.left_over)
    if left_over:
        # What is kept holds on to its graph, and that to the chunk's input and its gradient.
        left_over += 2 * rounded(model.hidden)
    kept_by_graph = sum(storage.bytes for storage in tape.kept_by_graph)
    receives, sends = chunk.depths_in * (not chunk.is_first), chunk.depths_out * (not chunk.is_last)
    return Passes(forward, tape.span(start), in_flight, left_over, receives, sends, *remembered, kept_by_graph, cached)


def _keeping_last_groups(chunk: Chunk, offloaded: Passes, keeping: Passes) -> Passes:
    """The micro-batch whose backward pass comes first keeps its last offload group of each name on the GPU."""
    kept = keeping.in_flight - offloaded.in_flight
    forward = keeping.forward if chunk.is_last else offloaded.forward._replace(peak=offloaded.forward.peak + kept)
    return offloaded._replace(forward=forward, backward=keeping.backward._replace(peak=keeping.backward.peak + kept))


class Step(NamedTuple):
    """What one training step adds to a stage's state."""

    activations: Peak
    workspace: int
    lingering: int
    """Activations that outlast the step."""
    gathered: int = 0
    unreduced: int = 0
    """The parts of the activations' peak that are FSDP's buckets, of weights and of gradients."""


class Pipeline:
    """The stages of one pipeline, which share the work done for like chunks and like layers."""

    def __init__(self, job: Job, context_rank: int) -> None:
        self.job, self.model = job, Model.of(job, context_rank)
        self.trees = Trees(self.model)
        self._order = Order(self.model, job.micro_batches)
        self._summaries: dict[Hashable, Summary] = {}
        self._buckets: dict[tuple[str, Path], tuple[int, int]] = {}
        self._passes: dict[tuple[Chunk, bool, bool], tuple[Passes, dict[Hashable, int]]] = {}

    def step(self, stage: int, chunks: Chunks) -> Step:
        model = self.model
        activations, workspace, remembered = self._schedule(stage, chunks)
        # Each chunk keeps its last input, and that keeps its gradient.
        inputs = model.parallel.virtual - (stage == 0) + chunks[-1][0].depths_in - 1
        buckets = self._buckets.get((activations.phase, activations.place), (0, 0))
        buckets = buckets if sum(buckets) <= activations.bytes else (0, 0)
        return Step(activations, workspace, 2 * rounded(model.hidden) * inputs + remembered, *buckets)

    def tape_for(self, chunk: Chunk) -> Tape:
        settings = self.model.settings
        if settings.use_megatron_fsdp:
            return ShardedTape(Sharding(self.model, self.trees[chunk]))
        offloads = settings.cpu_offloading_num_layers or settings.fine_grained_activation_offloading
        # Folding takes it that a layer holds its input, and nothing of another layer's.
        return Tape() if offloads or settings.cuda_graph_impl != "none" else FoldingTape(self._summaries)

    def _run(self, chunk: Chunk, defers: bool, keeps: bool = False) -> tuple[Passes, dict[Hashable, int]]:
        key = chunk, defers, keeps
        if key not in self._passes:
            tape = self.tape_for(chunk)
            passes = run_chunk(tape, self.trees, chunk, defers, follows=not keeps)
            if isinstance(tape, ShardedTape):
                self._buckets |= tape.held
            if keeps and (groups := tape.state(Offloading).groups):
                keeping = self.tape_for(chunk)
                keeping.state(Offloading).kept_groups = groups
                passes = _keeping_last_groups(chunk, passes, run_chunk(keeping, self.trees, chunk, defers))
            self._passes[key] = passes, tape.workspaces
        return self._passes[key]

    def _schedule(self, stage: int, chunks: Chunks) -> tuple[Peak, int, int]:
        """The activations' peak; the workspaces, each charged once however many use it; and what modules remember."""
        model, settings, micro_batches = self.model, self.model.settings, self.job.micro_batches
        defers = settings.defer_embedding_wgrad_compute and chunks[-1][0].is_last
        defers_some = defers and 0 < settings.wgrad_deferral_limit < micro_batches
        workspaces: dict[Hashable, int] = {}
        runs: list[tuple[Passes, int]] = []
        for chunk, number, keeps in with_keeper(settings, chunks):
            passes, needed = self._run(chunk, chunk.is_last and defers and not defers_some, keeps)
            runs.append((passes, number))
            workspaces |= {name: max(size, workspaces.get(name, 0)) for name, size in needed.items()}
        if settings.optimizer == "muon" and model.rules.cublas_workspace_lasts:
            # Its products are torch's, in the thread of the forward pass.
            workspaces.setdefault("cublas", model.rules.cublas_workspace)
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
        kept_by_graph = sum(passes.kept_by_graph * number for passes, number in runs)
        cached = sum(passes.cached * number for passes, number in runs)
        # Each chunk caches RoPE's angles, and deferred inputs are gathered into two buffers by turns.
        angles = model.parallel.virtual * rounded(4 * model.positions * model.rotary_width)
        if settings.multi_latent_attention:
            angles = sum(rope_tables(model, chunk) * number for chunk, number in chunks)
        gather_buffers = 2 * rounded(model.full_hidden) * (defers and model.parallel.sequence)
        return peak, sum(workspaces.values()) + cached + angles + gather_buffers, remembered + kept_by_graph
