"""Norms, dropout and the residual sum."""

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter, vector
from memtwin.tape.autograd import Storage, Tape, Tensor, pass_on


def norm_statistics(tape: Tape, model: Model, size: int, width: int) -> list[Storage]:
    """One float per row for RMSNorm, two for LayerNorm."""
    rows = size // model.item // width
    return [tape.floats(rows) for _ in range(1 if model.settings.normalization == "RMSNorm" else 2)]


def norm_parameters(model: Model, width: int) -> tuple[Parameter, ...]:
    return (vector(width),) * (1 if model.settings.normalization == "RMSNorm" else 2)


def norm(model: Model, width: int, from_te: bool) -> Module:
    def forward(tape: Tape, self: Module, x: Tensor) -> Tensor:
        x = tape.contiguous(x)
        return tape.op(x.size, x, weights=self.parameters, saves=(x, norm_statistics(tape, model, x.size, width)))

    kind = model.settings.normalization
    return Module(kind if from_te or kind == "RMSNorm" else "FusedLayerNorm", forward, norm_parameters(model, width))


def dropout(model: Model, probability: float) -> Module:
    return Module("Dropout", lambda tape, _, x: _drop(tape, model, x, probability))


def _drop(tape: Tape, model: Model, x: Tensor, probability: float, trains_bias: bool = False) -> Tensor:
    if not probability:
        return x
    return tape.op(x.size, x, saves=(_mask(tape, model, x, trains_bias),))


def _mask(tape: Tape, model: Model, x: Tensor, trains_bias: bool) -> Storage:
    mask = tape.storage(x.size // model.item)
    if trains_bias and not tape.recording:
        # Megatron enables gradients for the residual sum even in a checkpoint, and saves the mask for the bias's sake.
        tape.hold_through_checkpoint(mask)
    return mask


def bias_dropout_add(tape: Tape, model: Model, x: Tensor, residual: Tensor, bias: Parameter | None) -> Tensor:
    settings, trains_bias = model.settings, bool(bias and bias.requires_grad)
    if not settings.bias_dropout_fusion:
        biased = tape.copy(x) if bias else x
        dropped = _drop(tape, model, biased, settings.hidden_dropout, trains_bias)
        return tape.op(x.size, residual, dropped, backward=pass_on)
    if not settings.hidden_dropout:
        return tape.op(x.size, residual, x, backward=pass_on)
    # It is compiled, so it makes a mask only to save it.
    size, mask = x.size, (tape.recording or trains_bias) and _mask(tape, model, x, trains_bias)
    return tape.op(size, residual, x, saves=(mask,), backward=lambda grads, _: (grads[0], tape.storage(size)))


def gated(tape: Tape, x: Tensor, gate: Tensor) -> Tensor:
    """`x` times a function of the gate. It is compiled, so it saves its two inputs and nothing in fp32."""
    return tape.op(x.size, x, gate, saves=(x, gate))


def cast(tape: Tape, x: Tensor, item: int, new_item: int) -> Tensor:
    return x if item == new_item else tape.op(x.size // item * new_item, x)
