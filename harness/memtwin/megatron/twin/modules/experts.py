"""The routed experts, grouped or one after another, and the shared expert."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import cast
from memtwin.megatron.twin.modules.mlp import activation
from memtwin.megatron.twin.modules.offload import Group
from memtwin.megatron.twin.modules.recompute import checkpoint_without_output
from memtwin.megatron.twin.routing import Experts
from memtwin.tape.autograd import Tape, Tensor, pass_on, rounded

GROUPED_GEMM_STREAMS = 4


def is_grouped(model: Model) -> bool:
    return model.settings.moe_grouped_gemm and model.uses_te


def routed_experts(tape: Tape, model: Model, experts: Experts, rows: Tensor, probs: Tensor) -> Tensor:
    if is_grouped(model):
        return _grouped(tape, model, experts, rows, probs)
    if experts.local == 1:
        return _padded_expert(tape, model, experts, 0, rows, probs)
    loads = experts.loads if rows.size == experts.rows * model.settings.hidden_size * model.item else model.padded_loads
    shares = [[Tensor(x.storage, x.size // sum(loads) * load) for load in loads] for x in (rows, probs)]
    for parts, whole in zip(shares, (rows, probs), strict=True):
        tape.record(parts, (whole,), (), None)
    outputs = [
        _padded_expert(tape, model, experts, index, *share) for index, share in enumerate(zip(*shares, strict=True))
    ]
    return tape.op(rows.size, *outputs, backward=lambda grads, _: grads * experts.local)


def _padded(tape: Tape, x: Tensor, rows: int, new_rows: int) -> Tensor:
    return x if rows == new_rows else tape.op(x.size // rows * new_rows, x)


def _grouped(tape: Tape, model: Model, experts: Experts, rows: Tensor, probs: Tensor) -> Tensor:
    tape.keep("grouped GEMM", GROUPED_GEMM_STREAMS * rounded(model.rules.te_workspace))
    given, wanted = rows.size // model.item // model.settings.hidden_size, sum(loads := model.padded_loads)
    if given == wanted:
        return _grouped_layers(tape, model, experts, rows, probs, loads)
    rows, probs = (tape.call("quantization_padding", _padded, x, given, wanted) for x in (rows, probs))
    return tape.call(
        "quantization_unpadding", _padded, _grouped_layers(tape, model, experts, rows, probs, loads), wanted, given
    )


def _grouped_layers(
    tape: Tape, model: Model, experts: Experts, rows: Tensor, probs: Tensor, loads: Sequence[int]
) -> Tensor:
    channels, activate = model.settings.hidden_size, partial(_weighted_activation, tape, model, experts)
    if model.settings.use_transformer_engine_op_fuser:
        model = model.in_op_fuser
        x = linear.plain(tape, model, rows, channels, experts.width * model.gating, loads=loads)
        x = tape.op(x.size // model.gating, x, probs, saves=(x, probs))
        return linear.plain(tape, model, x, experts.width, channels, loads=loads)
    group = Group(tape, model, "expert_fc1")
    x = tape.call("linear_fc1", linear.plain, model, rows, channels, experts.width * model.gating, False, loads)
    group.commit(rows)
    group = Group(tape, model, "moe_act")
    if recomputes := model.recomputes("moe_act"):
        activated, discard = checkpoint_without_output(tape, activate, x, probs)
    else:
        activated, discard = activate(x, probs), None
    group.end()
    output = tape.call("linear_fc2", linear.plain, model, *activated, experts.width, channels, recomputes, loads)
    output = discard(output) if discard else output
    group.commit(x)
    if not model.settings.add_bias_linear:
        return output
    # Each expert's bias is weighted by the probabilities, in their dtype.
    item = _product_item(model, probs, output, channels)
    sums = tape.op(output.size // model.item * item, output)
    return cast(tape, tape.copy(sums), item, model.item)


def _padded_expert(tape: Tape, model: Model, experts: Experts, index: int, rows: Tensor, probs: Tensor) -> Tensor:
    given, wanted = rows.size // model.item // model.settings.hidden_size, model.padded_loads[index]
    if not given:
        wanted = 0
    padded = [_padded(tape, x, given, wanted) for x in (rows, probs)]
    output = tape.call(f"local_experts.{index}", _expert, model, experts, *padded)
    if given == wanted:
        return output
    trimmed = Tensor(output.storage, rows.size)
    tape.record((trimmed,), (output,), (), None)
    return trimmed


def _expert(tape: Tape, model: Model, experts: Experts, rows: Tensor, probs: Tensor) -> Tensor:
    channels, has_bias = model.settings.hidden_size, model.settings.add_bias_linear
    x = tape.call("linear_fc1", linear.plain, model, rows, channels, experts.width * model.gating)
    x = tape.copy(x) if has_bias else x
    (x,) = _weighted_activation(tape, model, experts, x, probs)
    output = tape.call("linear_fc2", linear.plain, model, x, experts.width, channels)
    if has_bias:
        tape.scratch(output.size // model.item * _product_item(model, probs, output, channels))
    return output


def _product_item(model: Model, probs: Tensor, rows: Tensor, channels: int) -> int:
    """Bytes of an element of `rows * probs`. DeepEP and HybridEP make the probabilities fp32."""
    return max(model.item, probs.size * channels * model.item // max(rows.size, 1))


def _weighted_activation(tape: Tape, model: Model, experts: Experts, x: Tensor, probs: Tensor) -> Sequence[Tensor]:
    if model.fuses_activation:
        return (tape.op(x.size // model.gating, x, probs, saves=(x, probs)),)
    x = activation(tape, model, x)
    size, probs_size, item = x.size, probs.size, _product_item(model, probs, x, experts.width)
    product = size // model.item * item

    def backward(*_: list[Any]) -> Sequence[Any]:
        # Both factors first get a gradient of the product's shape and dtype.
        _for_probs, grad = tape.storage(product), tape.storage(product)
        return grad if product == size else tape.storage(size), tape.storage(probs_size)

    return (cast(tape, tape.op(product, x, probs, saves=(x, probs), backward=backward), item, model.item),)


def shared_width(model: Model) -> int:
    return (model.settings.moe_shared_expert_intermediate_size or 0) // model.parallel.tensor


def _shares_input(model: Model) -> bool:
    """The router saves the shared expert's input, so that needs no quantized copy of it."""
    return model.requantizes and not model.recomputes("shared_experts")


def shared_expert(tape: Tape, model: Model, hidden: Tensor) -> Tensor:
    width = shared_width(model)
    sizes = model.settings.hidden_size, width * model.gating
    x = tape.call("linear_fc1", linear.bare_column, model, hidden, *sizes, _shares_input(model))
    x = activation(tape, model, x)
    output = tape.call("linear_fc2", linear.row, model, x, width)
    return _gated(tape, output, _gate(tape, model, hidden))


def _gate(tape: Tape, model: Model, hidden: Tensor) -> Tensor | None:
    if not model.settings.moe_shared_expert_gate:
        return None
    linear.use_cublas(tape, model)
    return tape.op(hidden.size // model.settings.hidden_size, hidden, saves=(hidden,))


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

    def __init__(self, tape: Tape, model: Model) -> None:
        self._tape, self._model = tape, model
        self._width = shared_width(model) * model.settings.moe_shared_expert_overlap
        self._held: list[Tensor] = []
        self._score: Tensor | None = None

    def gather(self, hidden: Tensor) -> None:
        tape, model = self._tape, self._model
        if self._width:
            self._score = _gate(tape, model, hidden)
            if self._score:
                linear.use_cublas(tape, model, stream=" on the shared expert's stream")
            self._held = [tape.op(model.full_hidden, hidden) if model.parallel.sequence else hidden]

    def first_half(self) -> None:
        tape, model = self._tape, self._model
        if self._width:
            sizes = model.settings.hidden_size, self._width * model.gating
            x = tape.call(
                "shared_experts.linear_fc1", linear.plain, model, self._held.pop(), *sizes, _shares_input(model)
            )
            self._held = [activation(tape, model, x, model.rules.overlapped_expert_adds_offset)]

    def second_half(self) -> None:
        tape, model = self._tape, self._model
        if self._width:
            sizes = self._width, model.settings.hidden_size
            x = tape.call("shared_experts.linear_fc2", linear.plain, model, self._held.pop(), *sizes)
            self._held = [tape.op(model.hidden, x) if model.parallel.sequence else x]

    def add_to(self, output: Tensor) -> Tensor:
        if not self._width:
            return output
        total = Tensor(output.storage, output.size)
        self._tape.record((total,), (output, _gated(self._tape, self._held.pop(), self._score)), (), pass_on)
        return total
