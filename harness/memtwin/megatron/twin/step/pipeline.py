"""What a step adds to each stage's state: its activations under the schedule, and its workspaces."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from memtwin.megatron.job import Job
from memtwin.megatron.twin.layout import Chunk, Chunks, with_keeper
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees, micro_batch
from memtwin.megatron.twin.modules.latent_attention import rope_tables
from memtwin.megatron.twin.modules.offload import Offloading, fetch_ahead
from memtwin.megatron.twin.state.fsdp import Sharding
from memtwin.megatron.twin.step.capture import chunks_in_flight
from memtwin.megatron.twin.step.paired import cut_backward, cut_forward, paired
from memtwin.megatron.twin.step.schedule import (
    FirstUse,
    Interleaved,
    OneForwardOneBackward,
    Order,
    Paired,
    Passes,
    Peak,
    last_inputs,
)
from memtwin.megatron.twin.step.sharded_tape import ShardedTape
from memtwin.tape.autograd import Path, Span, Tape, rounded
from memtwin.tape.folding import FoldingTape, Summary

Schedule = Interleaved | OneForwardOneBackward | Paired


class ForwardWorkspaces(dict[Hashable, int]):
    """A tape's workspaces as they stood between the two passes."""


def _union(*workspaces: Mapping[Hashable, int]) -> dict[Hashable, int]:
    """Each is charged once, however many use it."""
    union: dict[Hashable, int] = {}
    for each in workspaces:
        union |= {name: max(size, union.get(name, 0)) for name, size in each.items()}
    return union


def run_chunk(tape: Tape, trees: Trees, chunk: Chunk, defers: bool, follows: bool = False) -> Passes:
    """One micro-batch forward and backward, with the schedule's part played as Megatron plays it."""
    model = trees.model
    received = None if chunk.is_first else tape.new(model.hidden * chunk.depths_in)
    start = len(tape.log)
    output = micro_batch(tape, trees, chunk, received, defers)
    forward = tape.span(start)
    forward_cut = cut_forward(tape, start) if model.runs_in_nodes else None
    edge = output.edge
    del output
    in_flight, remembered, cached = sum(tape.log), tape.remembered(), tape.cached
    tape.state(ForwardWorkspaces).update(tape.workspaces)
    edge.grad = _held_by_schedule = tape.storage(edge.size)
    start = len(tape.log)
    if follows and tape.state(Offloading).on_host:
        _for_next_chunk = fetch_ahead(tape.state(Offloading))
        forward = forward._replace(peak=forward.peak + sum(tape.log[start:]))
    tape.backward()
    left_over = sum(storage.bytes for storage in {getattr(kept, "storage", kept) for kept in tape.left_over})
    is_graphs_buffer = received and received.edge.grad and not received.edge.grad.bytes
    if left_over:
        # What is kept holds on to its graph, and that to the chunk's input and its gradient.
        left_over += (1 if is_graphs_buffer else 2) * rounded(model.hidden)
    kept_by_graph = sum(storage.bytes for storage in tape.kept_by_graph)
    receives, sends = chunk.depths_in * (not chunk.is_first), chunk.depths_out * (not chunk.is_last)
    passes = Passes(
        forward, tape.span(start), in_flight, left_over, receives, sends, *remembered, kept_by_graph, cached
    )
    return passes._replace(
        has_own_gradient=not is_graphs_buffer,
        input_kept_by_graph=rounded(model.hidden) if received and received.edge.grad in tape.kept_by_graph else 0,
        cuts=forward_cut and (forward_cut, cut_backward(tape, start)),
    )


def _higher(*spans: Span) -> Span:
    return max(spans, key=lambda span: span.peak)


def _keeping_last_groups(chunk: Chunk, offloaded: Passes, keeping: Passes) -> Passes:
    """The micro-batch whose backward pass comes first keeps its last offload group of each name on the GPU."""
    kept = keeping.in_flight - offloaded.in_flight
    forward = keeping.forward if chunk.is_last else offloaded.forward._replace(peak=offloaded.forward.peak + kept)
    return offloaded._replace(forward=forward, backward=keeping.backward._replace(peak=keeping.backward.peak + kept))


class Step(NamedTuple):
    """What one training step adds to a stage's state."""

    activations: Peak
    first_step_saving: int
    """How much lower that peak is in step 1, which allocates workspaces as it first needs them."""
    workspace: int
    lingering: int
    """Activations that outlast the step."""
    workspaces: Mapping[Hashable, int]
    """The part of `workspace` that ops allocate as they first run."""
    gathered: int = 0
    unreduced: int = 0
    """The parts of the activations' peak that are FSDP's buckets, of weights and of gradients."""


class Pipeline:
    """The stages of one pipeline, which share the work done for like chunks and like layers."""

    def __init__(self, job: Job, context_rank: int, quick: bool = False) -> None:
        self._quick = quick
        self.job, self.model = job, Model.of(job, context_rank)
        self.trees = Trees(self.model)
        self._order = Order(self.model, job.micro_batches)
        self._summaries: dict[Hashable, Summary] = {}
        self._first_runs: dict[Hashable, tuple[Passes, Tape]] = {}
        self._buckets: dict[tuple[str, Path], tuple[int, int]] = {}
        self._passes: dict[tuple[Chunk, bool, bool], tuple[Passes, dict[Hashable, int]]] = {}

    def step(self, stage: int, chunks: Chunks, hidden_below: int = 0) -> Step:
        """Where step 1 adds less than `hidden_below`, another phase holds its peak, and an upper bound will do."""
        step = self._schedule(stage, chunks, hidden_below)
        gathered, unreduced = self._buckets.get((step.activations.phase, step.activations.place), (0, 0))
        is_part = gathered + unreduced <= step.activations.bytes
        return step._replace(gathered=gathered, unreduced=unreduced) if is_part else step

    def tape_for(self, chunk: Chunk) -> Tape:
        settings = self.model.settings
        if settings.use_megatron_fsdp:
            return ShardedTape(Sharding(self.model, self.trees[chunk]))
        offloads = settings.cpu_offloading_num_layers or settings.fine_grained_activation_offloading
        # Folding takes it that a layer holds its input, and nothing of another layer's.
        runs_every_layer = offloads or settings.cuda_graph_impl != "none" or self.model.runs_in_nodes
        return Tape() if runs_every_layer else FoldingTape(self._summaries)

    def _run(self, chunk: Chunk, defers: bool, keeps: bool = False) -> tuple[Passes, dict[Hashable, int]]:
        key = chunk, defers, keeps
        if key not in self._passes:
            tape = self.tape_for(chunk)
            passes = run_chunk(tape, self.trees, chunk, defers, follows=not keeps)
            if isinstance(tape, ShardedTape):
                self._buckets |= tape.buckets_held
            if keeps and (groups := tape.state(Offloading).groups):
                keeping = self.tape_for(chunk)
                keeping.state(Offloading).kept_groups = groups
                kept = run_chunk(keeping, self.trees, chunk, defers)
                # Where each backward pass runs beside the next forward pass, every micro-batch keeps them.
                passes = kept if self._pairs_alone() else _keeping_last_groups(chunk, passes, kept)
            self._passes[key] = passes, tape.workspaces
        return self._passes[key]

    def _keeping_none(self, chunk: Chunk, defers: bool, follows: bool) -> Passes:
        alone = run_chunk(self.tape_for(chunk), self.trees, chunk, defers and chunk.is_last)
        return alone._replace(backward=self._run(chunk, False)[0].backward) if follows else alone

    def _first_run(self, chunk: Chunk, existing: Mapping[Hashable, int]) -> tuple[Passes, Tape]:
        """A run that finds only the `existing` workspaces."""
        key = chunk, frozenset(existing.items())
        if key not in self._first_runs:
            tape = self.tape_for(chunk)
            tape.workspaces, tape.logs_workspaces = _union(tape.workspaces, existing), True
            before = sum(tape.workspaces.values())
            defers = chunk.is_last and self.model.settings.defer_embedding_wgrad_compute
            passes, forward = run_chunk(tape, self.trees, chunk, defers), tape.state(ForwardWorkspaces)
            # Its backward pass is also that of a run which finds all that its forward pass allocates.
            passes = passes._replace(
                in_flight=passes.in_flight - sum(forward.values()) + before,
                forward=passes.forward._replace(peak=passes.forward.peak + before),
            )
            self._first_runs[key] = self._first_runs[chunk, frozenset(forward.items())] = passes, tape
        return self._first_runs[key]

    def _first_use(self, chunks: Chunks, workspace: int) -> FirstUse:
        """Every chunk has run forward by the time that the first runs backward."""
        existing = _union(*(self._first_run(chunk, {})[1].state(ForwardWorkspaces) for chunk, _ in chunks))
        absent, peaks = [workspace - sum(existing.values())], []
        forward = self._first_run(chunks[-1][0], {})[0].forward.peak - sum(existing.values())
        for chunk, number in reversed(chunks):
            for _ in range(number):
                passes, tape = self._first_run(chunk, existing)
                existing = tape.workspaces
                absent.append(workspace - sum(existing.values()))
                peaks.append(passes.backward.peak + passes.in_flight - self._run(chunk, False)[0].in_flight)
        if self._pairs_alone() and passes.cuts and (steady := self._run(chunk, False)[0].cuts):
            peaks = [paired(steady[0], passes.cuts[1])[0]]
        return FirstUse(absent, peaks, forward)

    def _pairs_alone(self) -> bool:
        return self.model.runs_in_nodes and self.model.parallel.pipeline == 1 and self.job.micro_batches > 1

    def _ordered(self, stage: int, runs: list[tuple[Passes, int]], defers: bool) -> Schedule:
        if self.model.parallel.virtual > 1:
            return Interleaved(self.model, stage, self._order, runs, defers)
        if self._pairs_alone():
            return Paired(self.job.micro_batches, runs[0][0])
        return OneForwardOneBackward(self.model, stage, self.job.micro_batches, runs[0][0])

    def _schedule(self, stage: int, chunks: Chunks, hidden_below: int) -> Step:
        model, settings, micro_batches = self.model, self.model.settings, self.job.micro_batches
        defers = settings.defer_embedding_wgrad_compute and chunks[-1][0].is_last
        defers_some = defers and 0 < settings.wgrad_deferral_limit < micro_batches
        has_later_batch = chunks_in_flight(model, stage, micro_batches) > 1
        workspaces: dict[Hashable, int] = {}
        runs: list[tuple[Passes, int]] = []
        for chunk, number, keeps in with_keeper(settings, chunks):
            passes, needed = self._run(chunk, chunk.is_last and defers and not defers_some, keeps)
            if keeps and model.parallel.virtual == 1 and has_later_batch:
                # Later micro-batches keep nothing, but have their last groups fetched by the backward pass before.
                later = self._run(chunk, False)[0]
                passes = passes._replace(
                    forward=_higher(passes.forward, later.forward), backward=_higher(passes.backward, later.backward)
                )
            runs.append((passes, number))
            workspaces = _union(workspaces, needed)
        if settings.optimizer == "muon" and model.rules.cublas_workspace_lasts:
            # Its products are torch's, in the thread of the forward pass.
            workspaces.setdefault("cublas", model.rules.cublas_workspace)
        workspace, schedule = sum(workspaces.values()), self._ordered(stage, runs, defers)
        peak = schedule.peak()
        remembered = sum(passes.remembered * number for passes, number in runs)
        # What the latest micro-batch has also saved is counted with it.
        more = remembered - sum(passes.also_saved * number for passes, number in runs)
        if defers_some:
            more += settings.wgrad_deferral_limit * self._run(chunks[-1][0], True)[0].left_over
        cached = sum(passes.cached * number for passes, number in runs)
        # Each chunk caches RoPE's angles, and as a step ends, deferred inputs are gathered into two buffers by turns.
        cached += sum(rope_tables(model, chunk) * number for chunk, number in chunks)
        gather_buffers = 2 * rounded(model.full_hidden) * (defers and model.parallel.sequence)
        if settings.fine_grained_activation_offloading:
            # Step 1 finds out what the groups are, and meanwhile offloads them all.
            offloading = [(self._keeping_none(chunk, defers, has_later_batch), number) for chunk, number in chunks]
            schedule = self._ordered(stage, offloading, defers)
        saving = peak.bytes - self._first_peak(schedule, chunks, workspace, hidden_below - more - workspace - cached)
        saving, cached = saving + gather_buffers, cached + gather_buffers
        kept_by_graph = sum((passes.kept_by_graph - passes.input_kept_by_graph) * number for passes, number in runs)
        lingering = last_inputs(model, runs) + remembered + kept_by_graph
        return Step(peak._replace(bytes=peak.bytes + more), saving, workspace + cached, lingering, workspaces)

    def _first_peak(self, schedule: Schedule, chunks: Chunks, workspace: int, hidden_below: int) -> int:
        """The activations' peak in step 1, less the workspaces that it has yet to allocate."""
        model, settings, steady = self.model, self.model.settings, schedule.peak().bytes
        is_late = self._quick or steady <= hidden_below or schedule.peaks_late()
        peak = steady if is_late else 0
        # What FSDP fetches again at the first loss shows only where little is trained, or much is fetched ahead.
        has_frozen = bool(settings.lora_rank or settings.freeze_parameters)
        fetches_much = settings.suggested_communication_unit_size or not model.rules.fsdp_caps_communication
        shows_refetch = settings.use_megatron_fsdp and (has_frozen or fetches_much)
        # The first backward pass has zeros for each cached FP8 weight, and without fusion no placeholder to spare.
        has_zeros = model.recipe and not settings.fp8_param_gather and settings.cuda_graph_impl == "none"
        has_zeros = has_zeros and (has_frozen or not settings.gradient_accumulation_fusion)
        if not is_late or shows_refetch or (has_zeros and not self._quick):
            peak = max(peak, schedule.first_peak(self._first_use(chunks, workspace)))
        if shows_refetch:
            peak = max(peak, self._first_run(chunks[0][0], {})[0].forward.peak - workspace)
        return peak
