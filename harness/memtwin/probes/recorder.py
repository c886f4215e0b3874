"""Watches a training run from the inside and turns what the meter saw into a rank's figures."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch

from memtwin.probes.attribution import History, Mark
from memtwin.probes.meter import Meter
from memtwin.profile import ModuleRow, RankProfile

PEAK_LINES = 15


class Recorder:
    def __init__(self, meter: Meter, rank: int) -> None:
        self.meter = meter
        self.figures = RankProfile(rank)
        self.steps_done = 0
        self._marks: list[Mark] = []
        self._last_step_begins = 0
        self._chunks: Sequence[Any] = ()
        self._optimizer: Any = None

    def watch(self, chunks: Sequence[Any], optimizer: Any) -> None:
        """Follow the model's chunks, given without their wrappers."""
        self._chunks, self._optimizer = chunks, optimizer
        for index, chunk in enumerate(chunks):
            for path, module in chunk.named_modules():
                # Hooks would change how torch and TE call the module, so wrap its forward instead.
                module.forward = partial(self._call, index, path, module.forward)
        parameters = sum(_elements(chunk.parameters()) for chunk in chunks)
        trainable = sum(_elements(each for each in chunk.parameters() if each.requires_grad) for chunk in chunks)
        self.figures = replace(
            self.figures, parameters=parameters, trainable_parameters=trainable if trainable < parameters else None
        )

    def _call(self, chunk: int, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._mark("enter", path, chunk)
        output = forward(*args, **kwargs)
        self._mark("exit", path, chunk)
        return output

    def _mark(self, kind: Literal["phase", "enter", "exit"], name: str, chunk: int = 0) -> None:
        self._marks.append(Mark(self.meter.position(), kind, name, chunk, torch._C._autograd._get_sequence_nr()))

    def phase(self, name: str) -> None:
        self._mark("phase", name)

    def begin_step(self) -> None:
        self._last_step_begins = len(self._marks)
        self.phase("forward")

    def end_step(self) -> None:
        self.steps_done += 1
        self.figures = replace(self.figures, resident_bytes=self.meter.allocated())
        if self.steps_done == 1:
            self.figures = replace(self.figures, first_step_peak_bytes=self.meter.peak())

    def out_of_memory(self) -> RankProfile:
        """The figures known so far. Step 0 is the building of the model."""
        return replace(self.figures, out_of_memory_in_step=self.steps_done + 1 if self._chunks else 0)

    def history(self) -> History:
        return History(self.meter.events(), self._marks)

    def finish(self) -> RankProfile:
        history = self.history()
        peak = self.meter.peak()
        parts = history.peak_parts(dict(self._roles()))
        # On a GPU the counter also holds the slack of blocks handed out larger than asked.
        parts["workspace"] += peak - sum(parts.values())
        return replace(
            self.figures,
            peak_bytes=peak,
            peak_at=history.peak_place(),
            at_peak=parts,
            reserved_peak_bytes=self.meter.reserved_peak(),
            peak_lines=history.peak_lines(PEAK_LINES) or None,
            modules=tuple(self._rows(history)),
        )

    def _rows(self, history: History) -> Iterator[ModuleRow]:
        forward = history.forward_figures(self._last_step_begins)
        replayed = history.replayed_modules(self._last_step_begins)
        for index, chunk in enumerate(self._chunks):
            for path, module in chunk.named_modules():
                yield ModuleRow(
                    chunk=index,
                    path=path,
                    type=type(module).__name__,
                    parameters=_elements(module.parameters(recurse=False)),
                    activation_bytes=forward.activation_bytes[index, path],
                    forward_peak_bytes=None if (index, path) in replayed else forward.forward_peak_bytes[index, path],
                )

    def _roles(self) -> Iterator[tuple[int, str]]:
        """Storage addresses with their roles. Later entries win: an fp32 weight is its own main copy."""
        for part in leaves(self._optimizer):
            if part.optimizer is None:
                continue
            tensors = [tensor for group in part.optimizer.param_groups for tensor in group["params"]]
            tensors += [value for state in part.optimizer.state.values() for value in state.values()]
            yield from _with_role("optimizer", tensors)
        for chunk in self._chunks:
            for parameter in chunk.parameters():
                yield from _with_role("weights", [getattr(parameter, "orig_param", parameter)])
                yield from _with_role("gradients", [getattr(parameter, "main_grad", None)])
            for buffers in _fsdp_groups(chunk):
                yield from _with_role("weights", _data(buffers.model_weight_buffer, buffers.transpose_weight_buffer))
                yield from _with_role("gradients", _data(buffers.main_grad_buffer))


def is_out_of_memory(problem: BaseException | None) -> bool:
    """torch has an exception for its own allocator only. cuBLAS, NCCL, Triton and the compiler say it in words."""
    if problem is None:
        return False
    says_so = re.search(r"out of memory|_ALLOC_FAILED", str(problem))
    return isinstance(problem, torch.OutOfMemoryError) or bool(says_so) or is_out_of_memory(problem.__cause__)


def unwrapped(chunk: Any) -> Any:
    """The model inside its wrappers. Megatron's own function stops short at FSDP's."""
    return unwrapped(chunk.module) if hasattr(chunk, "module") else chunk


def _elements(parameters: Iterable[Any]) -> int:
    """Between passes, FSDP puts a tensor that spans all ranks in each parameter's place."""
    return sum(getattr(parameter, "orig_param", parameter).numel() for parameter in parameters)


def leaves(optimizer: Any) -> list[Any]:
    parts = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def _fsdp_groups(chunk: Any) -> Sequence[Any]:
    wrapper = getattr(next(chunk.parameters(), None), "_megatron_fsdp_model", None)
    return wrapper.param_and_grad_buffer.parameter_groups if wrapper else ()


def _data(*buffers: Any) -> list[Any]:
    return [buffer.data for buffer in buffers if buffer]


def _with_role(role: str, tensors: Iterable[Any]) -> Iterator[tuple[int, str]]:
    """The addresses of their storages. A sharded or quantized tensor keeps its bytes in attributes."""
    for tensor in filter(torch.is_tensor, tensors):
        if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
            yield tensor.untyped_storage().data_ptr(), role
        elif hasattr(tensor, "_local_tensor"):
            yield from _with_role(role, [tensor._local_tensor])
        else:
            yield from _with_role(role, vars(tensor).values())
