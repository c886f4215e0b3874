"""Watches DeepSpeed's engine, whose parameters may be split, gathered for a moment, or shared."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any

import torch

from memtwin.probes.attribution import History
from memtwin.probes.meter import Meter
from memtwin.probes.recorder import Recorder
from memtwin.profile import ModuleRow, RankProfile

_MAKERS = {
    "reduce_independent_p_g_buckets_and_remove_grads": "gradients",
    "independent_gradient_partition_epilogue": "gradients",
    "setup_buckets": "workspace",
}
"""Methods of ZeRO's optimizers, with the role of what they allocate. Where one calls another, the later entry wins."""


def stretches(meter: Meter, owner: Any, method: str) -> list[tuple[int, int]]:
    """A list that gains the meter's positions before and after each call of `owner.method`."""
    found: list[tuple[int, int]] = []
    original: Callable[..., Any] = getattr(owner, method)

    @wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        start = meter.position()
        result = original(*args, **kwargs)
        found.append((start, meter.position()))
        return result

    setattr(owner, method, watched)
    return found


def highest_rise(meter: Meter, found: list[tuple[int, int]]) -> int:
    levels = History(meter.events(), ()).levels
    return max((max(levels[start : end + 1]) - levels[start] for start, end in found), default=0)


def _elements(parameter: Any) -> int:
    return getattr(parameter, "ds_numel", parameter.numel())


class EngineRecorder(Recorder):
    def watch_engine(self, engine: Any) -> None:
        self.watch([engine.module], engine.optimizer)
        self._fetches = []
        if engine.zero_optimization_stage() == 3:
            coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
            self._fetches = stretches(self.meter, coordinator, "fetch_sub_module")
        makers = [(name, role) for name, role in _MAKERS.items() if hasattr(engine.optimizer, name)]
        self._made = [(role, stretches(self.meter, engine.optimizer, name)) for name, role in makers]
        self._made.append(("weights", self._fetches))
        self._gradients: dict[int, set[int]] = {}
        for parameter in engine.module.parameters():
            parameter.register_hook(self._note_gradient)
        self.figures: RankProfile = replace(
            self.figures, stage=0, parameters=sum(map(_elements, engine.module.parameters()))
        )

    def _note_gradient(self, gradient: torch.Tensor) -> None:
        self._gradients.setdefault(self.meter.position(), set()).add(gradient.untyped_storage().data_ptr())

    def finish(self) -> RankProfile:
        """Not all that comes and goes in a pass is an activation: so do buckets, gradients and gathered weights."""
        figures, history = super().finish(), self.history()
        assert figures.at_peak and figures.peak_at
        if figures.peak_at.phase not in ("forward", "backward"):
            return figures
        roles = {index: role for role, found in self._made for start, end in found for index in range(start, end)}
        latest = {}
        for index, event in enumerate(history.events):
            latest[event.address] = index
            roles |= {latest[each]: "gradients" for each in self._gradients.get(index + 1, ()) if each in latest}
        at_peak, lasting = (set(history._alive(end).values()) for end in (history.peak_position, len(history.events)))
        parts = dict(figures.at_peak)
        for index in at_peak - lasting:
            parts["activations"] -= history.events[index].bytes
            parts[roles.get(index, "activations")] += history.events[index].bytes
        return replace(figures, at_peak=parts)

    def _rows(self, history: History) -> Iterator[ModuleRow]:
        """Weights that ZeRO 3 gathers are no activations, and a shared weight counts for its first owner."""
        fetching = {index for start, end in self._fetches for index in range(start, end)}
        events, fetched = [], set()
        for index, event in enumerate(history.events):
            if event.bytes > 0 and index in fetching:
                fetched.add(event.address)
            events.append(event._replace(bytes=0) if event.address in fetched else event)
            if event.bytes < 0:
                fetched.discard(event.address)
        counts: dict[str, int] = {}
        for name, parameter in self._chunks[0].named_parameters():
            owner = name.rpartition(".")[0]
            counts[owner] = counts.get(owner, 0) + _elements(parameter)
        for row in super()._rows(History(events, history.marks)):
            yield replace(row, parameters=counts.get(row.path, 0))

    def _roles(self) -> Iterator[tuple[int, str]]:
        outer = self._optimizer
        inner = getattr(outer, "optimizer", outer)
        roles = {
            "optimizer": [*inner.state, *(value for state in inner.state.values() for value in state.values())],
            "gradients": [
                getattr(outer, "grad_partitions_flat_buffer", None),
                *getattr(outer, "fp32_groups_gradients_flat", ()),
            ],
            "weights": [
                part for weight in self._chunks[0].parameters() for part in (weight, getattr(weight, "ds_tensor", None))
            ],
        }
        for role, tensors in roles.items():
            yield from ((tensor.untyped_storage().data_ptr(), role) for tensor in tensors if torch.is_tensor(tensor))
