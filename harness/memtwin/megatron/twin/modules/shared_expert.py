"""The expert that every token goes through, on its own or in between the dispatcher's communication."""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, matrix
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.mlp import activation
from memtwin.tape.autograd import Tape, Tensor, pass_on


def shared_expert(model: Model) -> Module:
    settings = model.settings

    def forward(tape: Tape, self: Module, hidden: Tensor) -> Tensor:
        x = self.call(tape, "linear_fc1", hidden)
        x = activation(tape, model, x)
        output = self.call(tape, "linear_fc2", x)
        del x
        return _gated(tape, output, _gate(tape, model, self, hidden))

    width = (settings.moe_shared_expert_intermediate_size or 0) // model.parallel.tensor
    # The router saves this module's input, so that needs no quantized copy of it.
    shares_input = model.requantizes and "shared_experts" not in model.recomputed
    fc1, fc2 = linear.column(model, settings.hidden_size, width * model.gating, shares_input), linear.row(model, width)
    if settings.moe_shared_expert_overlap:
        # It then does its layers' communication itself.
        fc1 = linear.plain(model, fc1.type, fc1.parameters, shares_input)
        fc2 = linear.plain(model, fc2.type, fc2.parameters)
    gate = (matrix(1, settings.hidden_size),) if settings.moe_shared_expert_gate else ()
    return Module("SharedExpertMLP", forward, gate, {"linear_fc1": fc1, "linear_fc2": fc2})


def _gate(tape: Tape, model: Model, expert: Module, hidden: Tensor) -> Tensor | None:
    if not expert.parameters:
        return None
    size = hidden.size

    def backward(*_: list[Any]) -> Sequence[Any]:
        grad = tape.storage(size)
        linear.use_cublas(tape, model)
        return (grad,)

    linear.use_cublas(tape, model)
    rows = size // model.settings.hidden_size
    return tape.op(rows, hidden, weights=expert.parameters, saves_for_weights=(hidden,), backward=backward)


def _gated(tape: Tape, output: Tensor, gate: Tensor | None) -> Tensor:
    if not gate:
        return output
    size, gate_size = output.size, gate.size

    def backward(*_: list[Any]) -> Sequence[Any]:
        _for_gate = tape.storage(size)
        return tape.storage(size), tape.storage(gate_size)

    return tape.op(size, output, gate, saves=(output, gate), backward=backward)


class OverlappedSharedExpert:
    """The shared expert in the steps that a dispatcher runs between its own. Without overlap they do nothing."""

    def __init__(self, tape: Tape, model: Model, moe: Module) -> None:
        self._tape, self._model, self._moe = tape, model, moe
        self._is_on = model.settings.moe_shared_expert_overlap and "shared_experts" in moe.children
        self._held: list[Tensor] = []
        self._score: Tensor | None = None

    def gather(self, hidden: Tensor) -> None:
        tape, model = self._tape, self._model
        if self._is_on:
            self._score = _gate(tape, model, self._moe.children["shared_experts"], hidden)
            if self._score:
                linear.use_cublas(tape, model, stream=" on the shared expert's stream")
            self._held = [tape.op(model.full_hidden, hidden) if model.parallel.sequence else hidden]

    def first_half(self) -> None:
        tape, model = self._tape, self._model
        if self._is_on:
            x = self._moe.call_item(tape, "shared_experts", "linear_fc1", self._held.pop())
            self._held = [activation(tape, model, x, model.rules.overlapped_expert_has_whole_glu)]

    def second_half(self) -> None:
        tape, model = self._tape, self._model
        if self._is_on:
            x = self._moe.call_item(tape, "shared_experts", "linear_fc2", self._held.pop())
            self._held = [tape.op(model.hidden, x) if model.parallel.sequence else x]

    def add_to(self, output: Tensor) -> Tensor:
        if not self._is_on:
            return output
        total = Tensor(output.storage, output.size)
        self._tape.record((total,), (output, _gated(self._tape, self._held.pop(), self._score)), (), pass_on)
        return total
