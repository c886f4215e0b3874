"""Puts a rank together: its state, its workspaces and its schedule, over two steps."""

from collections.abc import Sequence
from math import inf

from memtwin.megatron.job import Job
from memtwin.megatron.twin.layout import chunks_of
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.rows import LazyRows
from memtwin.megatron.twin.state.fsdp import ShardedPlanner
from memtwin.megatron.twin.state.planner import Planner
from memtwin.megatron.twin.step.capture import capture, first_replayed_step, without_graphs
from memtwin.megatron.twin.step.phases import moments_of, resident_bytes
from memtwin.megatron.twin.step.pipeline import Pipeline
from memtwin.megatron.twin.step.schedule import Peak
from memtwin.profile import Place, Profile, RankProfile
from memtwin.version import __version__


def estimate(job: Job, ranks: Sequence[int] | None = None) -> Profile:
    """Predict the memory of the given global ranks, or else of one rank of each pipeline stage."""
    parallel, twins, figures = job.parallel, {}, []
    for rank in parallel.select(list(ranks or ())):
        place = parallel.context_rank_of(rank), parallel.data_rank_of(rank), parallel.expert_data_rank_of(rank)
        if place not in twins:
            twins[place] = _Twin(job, *place)
        figures.append(twins[place].rank(rank))
    versions = {"memtwin": __version__, **job.stack.to_dict()}
    return Profile("twin", job.gpu, tuple(figures), versions, job.unmodelled, job.warnings)


def uncounted_pool(job: Job) -> int:
    """How far the graphs' pool, which no other tensor can use, takes a replayed step above the allocated peak.

    A graph of the whole iteration needs what the eager step does.
    """
    if first_replayed_step(job) == inf:
        return 0
    twin, most = _Twin(job, 0, 0, 0), 0
    graphed = Pipeline(job, 0) if twin.second is twin.eager else twin.second
    for rank in job.parallel.select([]):
        stage = job.parallel.stage_of(rank)
        chunks = chunks_of(job, stage)
        replaying = moments_of(twin.planner.state(tuple(chunks)), graphed.loads(stage, chunks), 2)
        need = max(size for size, _, _ in replaying) + sum(capture(graphed.model, stage, job.micro_batches, chunks))
        most = max(most, need - (twin.rank(rank).peak_bytes or 0))
    return most


class _Twin:
    """The ranks of one pipeline."""

    def __init__(self, job: Job, context_rank: int, data_rank: int, expert_data_rank: int) -> None:
        self.job, self.replays_from = job, first_replayed_step(job)
        self.eager = Pipeline(without_graphs(job), context_rank)
        self.second = Pipeline(job, context_rank) if self.replays_from <= 2 else self.eager
        self.model = self.second.model
        planner = ShardedPlanner if job.settings.use_megatron_fsdp else Planner
        self.planner = planner(self.model, data_rank * job.parallel.context + context_rank, expert_data_rank)
        self.warm_up = _warm_up_bytes(self.model)

    def rank(self, rank: int) -> RankProfile:
        model, stage = self.model, self.job.parallel.stage_of(rank)
        chunks = chunks_of(self.job, stage)
        state = self.planner.state(tuple(chunks))
        loads = self.second.loads(stage, chunks)
        second: list[tuple[int, Place, tuple[int, ...]]] = []
        if self.second is self.eager:
            first = moments_of(state, loads, 1)
        else:
            static, pool = capture(model, stage, self.job.micro_batches, chunks)
            loads = loads._replace(workspace=loads.workspace + static)
            first = moments_of(state, loads if self.replays_from == 1 else self.eager.loads(stage, chunks), 1)
            # Only TE's capture after a warm-up step finds the optimizer's moments in place.
            is_late = self.replays_from == 2 and self.job.settings.cuda_graph_impl == "transformer_engine"
            capturing = moments_of(state, loads._replace(activations=Peak(pool, "capture", ())), 1 + is_late)[0]
            (second if is_late else first).append(capturing)
        second += moments_of(state, loads, 2)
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
            modules=LazyRows(model, chunks),
        )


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
