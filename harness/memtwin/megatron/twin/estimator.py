"""Puts a rank together: its state and what its steps take, through every phase of the run."""

from collections.abc import Iterator, Sequence
from math import inf

from memtwin.errors import InputError
from memtwin.megatron.job import Job
from memtwin.megatron.twin.layout import stages_of
from memtwin.megatron.twin.modules.tuning import unmatched
from memtwin.megatron.twin.rows import module_rows
from memtwin.megatron.twin.state.fsdp import ShardedPlanner
from memtwin.megatron.twin.state.planner import Planner
from memtwin.megatron.twin.step.capture import capture, first_replayed_step, without_graphs
from memtwin.megatron.twin.step.evaluation import evaluates, evaluation_pipeline
from memtwin.megatron.twin.step.phases import PARTS, PHASES, Stage, highest, phase_peaks, resident_bytes
from memtwin.megatron.twin.step.pipeline import Pipeline
from memtwin.profile import Place, Profile, RankProfile
from memtwin.tape.rows import LazyRows, dotted
from memtwin.version import __version__


def estimate(job: Job, ranks: Sequence[int] | None = None, quick: bool = False) -> Profile:
    """Predict the memory of the given global ranks, or else of one rank of each pipeline stage.

    With `quick`, step 1 is taken to have all workspaces from its start, which leaves the other figures as they are.
    """
    parallel, twins, figures = job.parallel, {}, []
    for rank in parallel.select(list(ranks or ())):
        place = parallel.context_rank_of(rank), parallel.data_rank_of(rank), parallel.expert_data_rank_of(rank)
        if place not in twins:
            twins[place] = Twin(job, *place, quick)
        figures.append(twins[place].rank(rank))
    versions = {"memtwin": __version__, **job.stack.to_dict()}
    return Profile("twin", job.gpu, tuple(figures), versions, job.unmodelled, (*job.warnings, *_misnamed(twins[place])))


def _misnamed(twin: "Twin") -> Iterator[str]:
    """Warnings about patterns that match nothing. LoRA that leaves nothing to train is an error."""
    settings = twin.job.settings
    given = "--lora-target-modules" in twin.job.flags and settings.lora_rank
    if not (given or settings.freeze_parameters):
        return
    trees = {twin.eager.trees[chunk] for chunks in twin.stages for chunk, _ in chunks}
    for pattern in unmatched(settings.freeze_parameters or (), trees, linear_only=False):
        yield f"--freeze-parameters {pattern} matches no module of this model."
    idle = unmatched(settings.lora_target_modules, trees, linear_only=True) if given else []
    if len(idle) == len(settings.lora_target_modules) and not twin.job.unmodelled:
        raise InputError(
            f"With --lora-target-modules {' '.join(idle)}, no layer gets an adapter. Name linear layers such as "
            "linear_qkv; `memtwin estimate --modules` shows them."
        )
    yield from (f"--lora-target-modules {pattern} matches no linear layer of this model." for pattern in idle)


def uncounted_pool(job: Job) -> int:
    """How far the graphs' pool, which no other tensor can use, takes a replayed step above the allocated peak.

    A graph of the whole iteration needs what the eager step does.
    """
    if first_replayed_step(job) == inf:
        return 0
    twin, most = Twin(job, 0, 0, 0), 0
    graphed = Pipeline(job, 0) if twin.second is twin.eager else twin.second
    for number, chunks in enumerate(twin.stages):
        stage, replayed = twin.stage(number), graphed.step(number, chunks)
        replaying = Stage(stage.trees, chunks, stage.state, replayed, replayed)
        need = highest([moment for phase in PHASES for moment in phase(replaying) if moment.step == 2]).bytes
        need += sum(capture(graphed.trees, number, job.micro_batches, chunks)[:2])
        most = max(most, need - highest([moment for phase in PHASES for moment in phase(stage) if moment.step]).bytes)
    return most


class Twin:
    """The ranks of one pipeline."""

    def __init__(self, job: Job, context_rank: int, data_rank: int, expert_data_rank: int, quick: bool = False) -> None:
        self.job, self.stages, self.replays_from = job, stages_of(job), first_replayed_step(job)
        self.eager = Pipeline(without_graphs(job), context_rank, quick)
        self.second = Pipeline(job, context_rank) if self.replays_from <= 2 else self.eager
        self.evaluating = evaluation_pipeline(job, context_rank) if evaluates(job.settings) else None
        planner = ShardedPlanner if job.settings.use_megatron_fsdp else Planner
        self.planner = planner(self.second.trees, data_rank * job.parallel.context + context_rank, expert_data_rank)

    def stage(self, number: int) -> Stage:
        trees, chunks = self.second.trees, self.stages[number]
        state = self.planner.state(chunks)
        building = state.build_peak - state.weights - state.gradients - state.optimizer.main
        first = second = self.second.step(number, chunks, hidden_below=max(state.optimizer.moments, building))
        pool = None
        if self.second is not self.eager:
            static, pool, used = capture(trees, number, self.job.micro_batches, chunks)
            second = second._replace(workspace=second.workspace + static)
            if self.replays_from == 1:
                # Nothing else has run by the time of the capture.
                pool -= sum(size for name, size in second.workspaces.items() if name not in used)
            first = second if self.replays_from == 1 else self.eager.step(number, chunks)
        return Stage(trees, chunks, state, first, second, pool, self.evaluating)

    def rank(self, rank: int) -> RankProfile:
        number = self.job.parallel.stage_of(rank)
        stage = self.stage(number)
        moments = [moment for phase in PHASES for moment in phase(stage)]
        peak, state = highest([moment for moment in moments if moment.step]), stage.state
        step = stage.first if peak.step == 1 else stage.second
        return RankProfile(
            rank=rank,
            stage=number,
            parameters=state.parameters,
            trainable_parameters=state.trainable if state.trainable < state.parameters else None,
            resident_bytes=resident_bytes(stage),
            first_step_peak_bytes=max([moment.bytes for moment in moments if moment.step == 1]),
            peak_bytes=peak.bytes,
            micro_batches_in_flight=step.activations.in_flight if peak.phase in ("forward", "backward") else 0,
            peak_at=Place(peak.phase, dotted(peak.path) or None),
            at_peak=dict(zip(PARTS, peak.parts, strict=True)),
            phase_peak_bytes=phase_peaks(moments),
            modules=LazyRows(module_rows, stage.model, self.stages[number]),
        )
