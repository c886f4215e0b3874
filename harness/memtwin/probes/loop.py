"""Follows the training loop of Megatron-LM or Megatron-Bridge through two steps, whoever starts it."""

import gc
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from memtwin.errors import ProbeError
from memtwin.probes import hooks, peers, routing, timeline
from memtwin.probes.meter import Meter
from memtwin.probes.recorder import Recorder, is_out_of_memory, unwrapped
from memtwin.probes.request import Outcome, Request
from memtwin.profile import RankProfile

STEPS = 2
# A fork may keep its copy of Megatron's training.py in a package of its own.
_LOOPS = ("*training", "megatron.bridge.training.train")


class _Finished(BaseException):
    """Leaves the loop, past its handlers for errors."""


def capped_batch(settings: Any, world_size: int, micro_batch_size: int, global_batch_size: int) -> int:
    """The global batch of the few micro-batches that already reach the schedule's steady state."""
    stages = settings.pipeline_model_parallel_size
    # An interleaved schedule runs whole groups, and needs a second one to fill up.
    group = settings.microbatch_group_size_per_vp_stage or 1
    cap = max(-(-max(4, 2 * stages) // group), 2) * group
    if settings.defer_embedding_wgrad_compute:
        # Each deferred micro-batch keeps its logits' gradient, so all of them count.
        if not settings.wgrad_deferral_limit:
            return global_batch_size
        cap += -(-settings.wgrad_deferral_limit // (group * stages)) * group * stages
    replicas = world_size // (settings.tensor_model_parallel_size * settings.context_parallel_size * stages)
    return min(global_batch_size, cap * micro_batch_size * max(replicas, 1))


class Loop:
    """A process can have one."""

    def __init__(self, request: Request, meter: Meter, imbalance: float) -> None:
        self.warnings: list[str] = []
        self.chunks: Sequence[Any] = ()
        self.preparations: list[Callable[[Sequence[Any], Any], None]] = []
        """Each is given the wrapped model and its optimizer, once they are built."""
        self.further_peaks: Callable[[], Mapping[str, int]] | None = None
        """Runs the phases outside a step, once the steps are done."""
        self._request, self._imbalance = request, imbalance
        self._recorder = Recorder(meter, request.rank)
        self._figures: RankProfile | None = None
        self._is_in_step = False
        self._place: dict[str, Any] = {}
        hooks.wrap("*training", "setup_model_and_optimizer", self._set_up)
        for phase in ("forward", "backward"):
            hooks.wrap("megatron.core.pipeline_parallel.schedules", f"{phase}_step", partial(self._in_phase, phase))

    def follow(self, train: Callable[[], object]) -> Outcome:
        try:
            train()
        except BaseException as problem:
            # Once the steps are done, it is all one how a script's own handlers let it end.
            if self._figures is None and not is_out_of_memory(problem):
                raise
            self._figures = self._figures or self._recorder.out_of_memory()
        if self._figures is None:
            raise ProbeError(f"Training ended after {self._recorder.steps_done} of {STEPS} optimizer steps.")
        figures = replace(self._figures, **self._place)
        if self.further_peaks and figures.out_of_memory_in_step is None:
            figures = replace(figures, phase_peak_bytes=self.further_peaks())
        if self.chunks and self.chunks[0].config.overlap_moe_expert_parallel_comm:
            figures = replace(figures, modules=None)
            self.warnings.append(
                "Expert-parallel overlap runs the layers' parts itself, so there are no figures per module."
            )
        return Outcome(figures, [*self.warnings, *self._recorder.meter.warnings()])

    def place(self, stage: int) -> None:
        from megatron.core.num_microbatches_calculator import get_num_microbatches

        self._place = {"stage": stage, "micro_batches": get_num_microbatches()}

    def watch(self, model: Sequence[Any], optimizer: Any) -> None:
        self.chunks = [unwrapped(chunk) for chunk in model]
        routing.steer(self.chunks, self._imbalance, peers.are_absent())
        self._recorder.watch(self.chunks, optimizer)
        optimizer.step = partial(self._in_phase, "optimizer", optimizer.step)
        for prepare in self.preparations:
            prepare(model, optimizer)
        # Only now, since a script may have put a step of its own in the place of Megatron's.
        for pattern in _LOOPS:
            hooks.after_import(pattern, self._count_steps)

    def _count_steps(self, module: Any) -> None:
        if train_step := vars(module).get("train_step"):
            module.train_step = partial(self._step, train_step)

    def begin(self, settings: Any) -> None:
        """Comes before the model is built. `settings` are Megatron's `args`, or the config of a model."""
        self._request.tell("building the model")
        # The imports are over. Without this, every search for cycles would walk through all that they made.
        gc.freeze()
        gc.enable()
        if settings.fine_grained_activation_offloading:
            from memtwin.probes import offload

            offload.keep_place(self.warnings)
        if settings.cuda_graph_impl == "transformer_engine":
            # Nothing can be captured from the default stream, which Megatron leaves only where it makes the group.
            torch.cuda.set_stream(torch.cuda.Stream())

    def _set_up(self, set_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        from megatron.core import parallel_state

        self.place(parallel_state.get_pipeline_model_parallel_rank())
        built = set_up(*args, **kwargs)
        self.watch(*built[:2])
        return built

    def _in_phase(self, phase: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._recorder.phase(phase)
        return function(*args, **kwargs)

    def _step(self, train_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._is_in_step:  # A fork's step may call Megatron's.
            return train_step(*args, **kwargs)
        recorder = self._recorder
        self._request.tell(f"step {recorder.steps_done + 1} of {STEPS}")
        recorder.begin_step()
        self._is_in_step = True
        result = train_step(*args, **kwargs)
        self._is_in_step = False
        skipped = result[1]
        if skipped:
            raise ProbeError(f"The optimizer skipped step {recorder.steps_done + 1}: its gradients were not finite.")
        recorder.end_step()
        if recorder.steps_done < STEPS:
            return result
        self._figures = recorder.finish()
        if folder := self._request.snapshots:
            timeline.write(folder / str(self._request.rank), recorder.history())
        raise _Finished
