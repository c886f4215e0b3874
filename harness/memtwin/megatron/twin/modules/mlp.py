"""The feed-forward block."""

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import linear
from memtwin.tape.autograd import Tape, Tensor


def mlp(tape: Tape, model: Model, hidden: Tensor) -> Tensor:
    if model.settings.use_transformer_engine_op_fuser and not model.experts:
        # TE runs its own ops on the layers' weights, without calling the layers.
        model = model.in_op_fuser
        x = linear.column(tape, model, hidden, model.fc1_width, False)
        return linear.row(tape, model, tape.op(x.size // model.gating, x, saves=(x,)), model.ffn_width)
    x = tape.call("linear_fc1", linear.column, model, hidden, model.fc1_width, False)
    if model.settings.add_bias_linear and not model.fuses_activation:
        x = tape.copy(x)
    x = activation(tape, model, x)
    return tape.call("linear_fc2", linear.row, model, x, model.ffn_width)


def activation(tape: Tape, model: Model, x: Tensor, adds_offset: bool = True) -> Tensor:
    settings = model.settings
    if model.fuses_activation:
        return tape.op(x.size // model.gating, x, saves=(x,))
    if settings.swiglu:
        return swiglu(tape, x, adds_offset)
    return (squared_relu if settings.squared_relu else gelu)(tape, x)


def gelu(tape: Tape, x: Tensor) -> Tensor:
    return tape.op(x.size, x, saves=(x,))


def squared_relu(tape: Tape, x: Tensor) -> Tensor:
    """Compiled, so it saves its input and its backward is one kernel."""
    return tape.op(x.size, x, saves=(x,))


def swiglu(tape: Tape, x: Tensor, adds_offset: bool) -> Tensor:
    half = x.size // 2
    gate, value = Tensor(x.storage, half), Tensor(x.storage, half)
    tape.record((gate, value), (x,), (), None)
    opened = tape.op(half, gate, saves=(gate,))
    # Megatron adds an offset to the linear half even when it is 0.
    shifted = tape.copy(value) if adds_offset else value
    return tape.op(half, opened, shifted, saves=(opened, shifted))
