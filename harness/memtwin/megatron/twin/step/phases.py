"""The phases of a run. Each gives the moments at which it can hold a rank's peak; to add one, add it to `PHASES`."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

from memtwin.megatron.twin.layout import Chunks
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.state.planner import State
from memtwin.megatron.twin.step import checkpoints
from memtwin.megatron.twin.step.evaluation import evaluation_bytes
from memtwin.megatron.twin.step.pipeline import Pipeline, Step
from memtwin.tape.autograd import Path

PARTS = ("weights", "gradients", "optimizer", "activations", "workspace")


class Stage(NamedTuple):
    """What the phases know of a rank."""

    trees: Trees
    chunks: Chunks
    state: State
    first: Step
    second: Step
    """The two differ where CUDA graphs are captured in between."""
    graph_pool: int | None = None
    """The highest that activations come while graphs are captured, if that happens by the second step."""
    evaluating: Pipeline | None = None

    @property
    def model(self) -> Model:
        return self.trees.model


class Moment(NamedTuple):
    bytes: int
    step: int
    """Building counts with the first. 0 is for what a fresh run of two steps does not go through."""
    phase: str
    path: Path
    parts: tuple[int, ...]


def _moment(step: int, phase: str, *parts: int, path: Path = ()) -> Moment:
    return Moment(sum(parts), step, phase, path, parts)


def highest(moments: Iterable[Moment]) -> Moment:
    return max(moments, key=attrgetter("bytes"))


def _optimizer_before(state: State, step: int) -> int:
    return state.optimizer.main + (state.optimizer.moments if step > 1 else 0)


def _warm_up(stage: Stage) -> Iterator[Moment]:
    """Before it builds the model, every stage runs Megatron's compiled functions on tensors of the full size."""
    model = stage.model
    settings, rules = model.settings, model.rules
    width = model.ffn_width
    if not rules.warms_up_what_runs:
        # An input, and the outputs of two calls.
        copies = 2 if settings.swiglu else 3
    elif model.gating == 1 or (model.fuses_activation and settings.swiglu):
        # An input and an output, and the gradients of both.
        copies = 2 * (model.gating + 1)
    else:
        # Unfused, SwiGLU has a double input and three results in each.
        copies = 8
    if rules.warms_up_what_runs:
        width = max(width, (settings.moe_shared_expert_intermediate_size or 0) // model.parallel.tensor)
    most = copies * model.wide(width)
    if (
        rules.warms_up_what_runs
        and settings.cross_entropy_loss_fusion
        and settings.cross_entropy_fusion_impl == "native"
    ):
        # The logits, their softmax and their gradient.
        most = max(most, model.tokens * model.vocabulary * (4 if model.item == 4 else 2 + 4 + 2))
    yield _moment(1, "build", 0, 0, 0, 0, most)


def _early_workspace(stage: Stage) -> int:
    model = stage.model
    has_te_layers = model.uses_te and any(chunk.layers or chunk.mtp_layers for chunk, _ in stage.chunks)
    return model.rules.te_workspace if model.rules.te_workspace_comes_first and has_te_layers else 0


def _build(stage: Stage) -> Iterator[Moment]:
    state, workspace = stage.state, _early_workspace(stage)
    yield _moment(1, "build", state.build_peak - state.build_gradients, state.build_gradients, 0, 0, workspace)
    yield _moment(1, "build", state.weights, state.gradients, state.optimizer.main, 0, workspace)


def _load(stage: Stage) -> Iterator[Moment]:
    state, settings = stage.state, stage.model.settings
    if (settings.load or settings.pretrained_checkpoint) and checkpoints.is_modelled(settings):
        added = checkpoints.load(stage.trees, stage.chunks, state)
        weights, others = state.weights + added.weights, (state.gradients, state.optimizer.main + added.optimizer, 0)
        yield _moment(0, "load", weights + added.merged, *others, _early_workspace(stage))
        if added.merged:
            yield _moment(0, "load_on_a_full_gpu", weights, *others, _early_workspace(stage))


def _capture(stage: Stage) -> Iterator[Moment]:
    if stage.graph_pool is not None:
        state, settings = stage.state, stage.model.settings
        # Only TE's capture after a warm-up step finds the optimizer's moments in place.
        step = 2 if settings.cuda_graph_impl == "transformer_engine" and settings.cuda_graph_warmup_steps else 1
        lasting = state.weights, state.gradients, _optimizer_before(state, step)
        yield _moment(step, "capture", *lasting, stage.graph_pool, stage.second.workspace)


def _forward_and_backward(stage: Stage) -> Iterator[Moment]:
    state = stage.state
    for number, step in ((1, stage.first), (2, stage.second)):
        peak = step.activations
        weights, gradients = state.weights + step.gathered, state.gradients + step.unreduced
        activations, optimizer = peak.bytes - step.gathered - step.unreduced, _optimizer_before(state, number)
        workspace = step.workspace - (step.first_step_saving if number == 1 else 0)
        yield _moment(number, peak.phase, weights, gradients, optimizer, activations, workspace, path=peak.place)


def _optimizer_step(stage: Stage) -> Iterator[Moment]:
    state, needs = stage.state, stage.state.optimizer
    gradients, after = state.gradients + needs.main_gradients, needs.main + needs.moments
    for number, step in ((1, stage.first), (2, stage.second)):
        scratch = max(needs.scratch - needs.after_scratch, 0) if number == 1 else needs.scratch
        stepping = max(_optimizer_before(state, number) + state.zero_count_scratch, after + scratch)
        yield _moment(number, "optimizer", state.weights, gradients, stepping, step.lingering, step.workspace)
        if state.prefetched:
            weights = state.weights + state.prefetched
            yield _moment(number, "optimizer", weights, gradients, after, step.lingering, step.workspace)


def _between_steps(stage: Stage, phase: str, weights: int = 0, optimizer: int = 0, activations: int = 0) -> Moment:
    state, needs, step = stage.state, stage.state.optimizer, stage.second
    weights, optimizer = weights + state.weights + state.prefetched, optimizer + needs.main + needs.moments
    gradients = state.gradients + needs.main_gradients
    return _moment(0, phase, weights, gradients, optimizer, activations + step.lingering, step.workspace)


def _evaluate(stage: Stage) -> Iterator[Moment]:
    if stage.evaluating:
        yield _between_steps(stage, "evaluation", activations=evaluation_bytes(stage.evaluating, stage.chunks))


def _save(stage: Stage) -> Iterator[Moment]:
    if stage.model.settings.save and checkpoints.is_modelled(stage.model.settings):
        yield _between_steps(stage, "save", *checkpoints.save(stage.trees, stage.chunks, stage.state))


PHASES: tuple[Callable[[Stage], Iterable[Moment]], ...] = (
    _warm_up,
    _build,
    _load,
    _capture,
    _forward_and_backward,
    _optimizer_step,
    _evaluate,
    _save,
)


def resident_bytes(stage: Stage) -> int:
    """What is left after a step."""
    return _between_steps(stage, "").bytes


def phase_peaks(moments: Iterable[Moment]) -> dict[str, int]:
    """Those of the phases other than a training step."""
    peaks: dict[str, int] = {}
    for moment in moments:
        if moment.phase not in ("forward", "backward", "optimizer"):
            peaks[moment.phase] = max(moment.bytes, peaks.get(moment.phase, 0))
    return peaks
