"""Tensor-parallel linear layers, TE's and Megatron's own."""

from collections.abc import Sequence
from typing import Any

from memtwin.twin.model import Model
from memtwin.twin.modules.basic import norm_statistics
from memtwin.twin.tape import Storage, Tape, Tensor


def use_cublas(tape: Tape, model: Model) -> None:
    tape.keep("cublas", 2 * model.rules.cublas_workspace)


def weight_gradient(tape: Tape, model: Model, rows: int, columns: int) -> Storage | None:
    """With accumulation fusion, autograd gets a placeholder that TE keeps for each shape of weight."""
    if model.settings.gradient_accumulation_fusion:
        tape.keep(("placeholder", rows, columns), rows * columns * model.item)
        return None
    return tape.storage(rows * columns * model.item)


def _gathered(tape: Tape, model: Model) -> Storage | None:
    return tape.storage(model.full_hidden) if model.parallel.sequence else None


def _scattered(tape: Tape, model: Model, full: Storage) -> Storage:
    return tape.storage(model.hidden) if model.parallel.sequence else full


def te_norm_column(tape: Tape, model: Model, x: Tensor, width: int) -> Tensor:
    """`TELayerNormColumnParallelLinear`. It saves its share of the norm's output and gathers it again in backward."""
    tape.keep("te", model.rules.te_workspace)
    statistics = norm_statistics(tape, model, x.size, model.settings.hidden_size)
    normed = tape.storage(x.size)
    _all_tokens = _gathered(tape, model)

    def backward(_: list[Any], saved: list[Any]) -> Sequence[Any]:
        all_tokens = _gathered(tape, model)
        full_grad = tape.storage(model.full_hidden)
        _normed_grad = _scattered(tape, model, full_grad)
        weight_grad = weight_gradient(tape, model, width, model.settings.hidden_size)
        del saved[0], all_tokens
        return tape.storage(model.hidden), weight_grad

    return tape.op(model.wide(width), x, saves=(normed, x, statistics), backward=backward)


def te_row(tape: Tape, model: Model, x: Tensor, width: int) -> Tensor:
    def backward(*_: list[Any]) -> Sequence[Any]:
        _all_tokens = _gathered(tape, model)
        return tape.storage(model.wide(width)), weight_gradient(tape, model, model.settings.hidden_size, width)

    _partial_sums = _gathered(tape, model)
    return tape.op(model.hidden, x, saves=(x,), backward=backward)


def local_column(tape: Tape, model: Model, x: Tensor, width: int, adds_bias: bool, *tied: Tensor) -> Tensor:
    """`ColumnParallelLinear`. The gradient of a `tied` weight waits for that of its other use."""
    use_cublas(tape, model)
    if model.parallel.sequence:
        tape.keep("global buffer", model.full_hidden)

    def backward(*_: list[Any]) -> Sequence[Any]:
        full_grad = tape.storage(model.full_hidden)
        grad = _scattered(tape, model, full_grad)
        # Nothing can be added in place to the shared placeholder; an empty storage has the same effect.
        return grad, weight_gradient(tape, model, width, model.settings.hidden_size) or placeholder

    placeholder = tape.storage(0)
    product = tape.op(model.wide(width), x, *tied, saves=(x,), backward=backward)
    return tape.copy(product) if adds_bias else product


def local_row(tape: Tape, model: Model, x: Tensor, width: int) -> Tensor:
    def backward(*_: list[Any]) -> Sequence[Any]:
        return tape.storage(model.wide(width)), weight_gradient(tape, model, model.settings.hidden_size, width)

    partial_sums = tape.op(model.full_hidden, x, saves=(x,), backward=backward)
    return tape.op(model.hidden, partial_sums) if model.parallel.sequence else partial_sums


def column(tape: Tape, model: Model, x: Tensor, width: int, adds_bias: bool) -> Tensor:
    """The first linear layer of a block. TE's holds the block's norm too."""
    return te_norm_column(tape, model, x, width) if model.uses_te else local_column(tape, model, x, width, adds_bias)


def row(tape: Tape, model: Model, x: Tensor, width: int) -> Tensor:
    """The last linear layer of a block. It leaves its bias to the residual sum."""
    return (te_row if model.uses_te else local_row)(tape, model, x, width)
