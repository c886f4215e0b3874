"""Tensor-parallel linear layers, TE's and Megatron's own."""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.basic import norm_statistics
from memtwin.megatron.twin.modules.quantized_linear import Shape, quantized_linear
from memtwin.tape.autograd import Storage, Tape, Tensor

OVERLAPPING_STREAMS = 3


def use_cublas(tape: Tape, model: Model, stream: str = "") -> None:
    """A product of torch's own, whose result has just been allocated. Backward runs in a second thread."""
    if model.rules.cublas_workspace_lasts:
        tape.keep(f"cublas{stream}", 2 * model.rules.cublas_workspace)
    else:
        tape.scratch(model.rules.cublas_workspace)


def _local_weight_gradient(tape: Tape, model: Model, rows: int, columns: int) -> Storage | None:
    if grad := weight_gradient(tape, model, rows, columns):
        use_cublas(tape, model)
    return grad


def weight_gradient(tape: Tape, model: Model, rows: int, columns: int) -> Storage | None:
    """With accumulation fusion, autograd gets a placeholder that TE keeps for each shape of weight."""
    if model.settings.gradient_accumulation_fusion:
        tape.fetch_main_grad()
        tape.keep(("placeholder", rows, columns), rows * columns * model.item)
        return None
    return tape.storage(rows * columns * model.item)


def _gathered(tape: Tape, model: Model, size: int) -> Storage | None:
    """Every tensor rank's tokens, where each has `size` bytes of them."""
    return tape.storage(size * model.parallel.tensor) if model.parallel.sequence else None


def _exchanged(tape: Tape, model: Model, size: int) -> Storage | None:
    """The same for TE's layers, which under overlap gather into buffers outside the allocator."""
    if not model.overlaps_exchanges:
        return _gathered(tape, model, size)
    tape.keep("te, on overlapping streams", OVERLAPPING_STREAMS * model.rules.te_workspace)
    return None


def _quantized(tape: Tape, model: Model, x: Tensor, shape: Shape, **options: bool) -> Tensor:
    def weight_gradients() -> list[Storage | None]:
        return [weight_gradient(tape, model, shape.width, shape.channels) for _ in shape.loads]

    assert model.recipe
    if model.recipe.name == "nvfp4":
        # Its Hadamard matrix is a product that torch computes, in the forward thread.
        tape.keep("cublas", model.rules.cublas_workspace * model.rules.cublas_workspace_lasts)
    if model.overlaps_exchanges:
        _exchanged(tape, model, 0)
    return quantized_linear(tape, model, model.recipe, x, shape, weight_gradients, **options)


def _column_shape(model: Model, channels: int, width: int) -> Shape:
    ranks = model.parallel.tensor if model.parallel.sequence else 1
    return Shape((model.tokens // ranks,), channels, width, gathers=ranks)


def te_norm_column(tape: Tape, model: Model, x: Tensor, channels: int, width: int) -> Tensor:
    """`TELayerNormColumnParallelLinear`. It saves its share of the norm's output and gathers it again in backward."""
    tape.keep("te", model.rules.te_workspace)
    x = tape.contiguous(x)
    if model.recipe:
        return _quantized(tape, model, x, _column_shape(model, channels, width), has_norm=True)
    size, statistics = x.size, norm_statistics(tape, model, x.size, channels)
    normed = tape.storage(size)
    _all_tokens = _exchanged(tape, model, size)

    def backward(_: list[Any], saved: list[Any]) -> Sequence[Any]:
        all_tokens = _exchanged(tape, model, size)
        _normed_grad = _exchanged(tape, model, size), tape.storage(size)
        weight_grad = weight_gradient(tape, model, width, channels)
        # TE empties the norm's output, whoever else holds it.
        saved[0].resize(0)
        del all_tokens
        return tape.storage(size), weight_grad

    return tape.op(model.wide(width), x, saves=(normed, x, statistics), backward=backward)


def te_column(tape: Tape, model: Model, x: Tensor, channels: int, width: int, saves_original: bool = False) -> Tensor:
    x = tape.contiguous(x)
    if model.recipe:
        return _quantized(tape, model, x, _column_shape(model, channels, width), saves_original=saves_original)
    size = x.size
    _all_tokens = _exchanged(tape, model, size)

    def backward(*_: list[Any]) -> Sequence[Any]:
        _all_tokens, _all_grads = (_exchanged(tape, model, size) for _ in range(2))
        return tape.storage(size), weight_gradient(tape, model, width, channels)

    return tape.op(model.wide(width), x, saves=(x,), backward=backward)


def te_row(tape: Tape, model: Model, x: Tensor, width: int, saves_original: bool) -> Tensor:
    def backward(*_: list[Any]) -> Sequence[Any]:
        _all_tokens = _exchanged(tape, model, model.hidden)
        return tape.storage(model.wide(width)), weight_gradient(tape, model, model.settings.hidden_size, width)

    tape.keep("te", model.rules.te_workspace)
    if model.recipe:
        shape = Shape((model.tokens,), width, model.settings.hidden_size, scatters=model.full_hidden // model.hidden)
        return _quantized(tape, model, x, shape, saves_original=saves_original)
    _partial_sums = _gathered(tape, model, model.hidden)
    return tape.op(model.hidden, x, saves=(x,), backward=backward)


def plain(
    tape: Tape,
    model: Model,
    x: Tensor,
    channels: int,
    width: int,
    saves_original: bool = False,
    loads: Sequence[int] = (),
) -> Tensor:
    """A layer that talks to no other rank. With `loads` it has several matrices, each for so many of the rows."""
    size, matrices = x.size, len(loads) or 1
    if model.recipe:
        shape = Shape(loads or (size // model.item // channels,), channels, width)
        return _quantized(tape, model, x, shape, saves_original=saves_original)

    def backward(*_: list[Any]) -> Sequence[Any]:
        return tape.storage(size), *(weight_gradient(tape, model, width, channels) for _ in range(matrices))

    return tape.op(size // channels * width, x, saves=(x,), backward=backward)


def local_column(tape: Tape, model: Model, x: Tensor, width: int, adds_bias: bool, *tied: Tensor) -> Tensor:
    """`ColumnParallelLinear`. The gradient of a `tied` weight waits for that of its other use."""
    size, channels = x.size, model.settings.hidden_size * x.size // model.hidden
    if model.parallel.sequence:
        tape.keep("global buffer", size * model.parallel.tensor)

    def backward(*_: list[Any]) -> Sequence[Any]:
        grad = _gathered(tape, model, size) or tape.storage(size)
        use_cublas(tape, model)
        if model.parallel.sequence:
            _all_tokens, grad = grad, tape.storage(size)
        # Nothing can be added in place to the shared placeholder; an empty storage has the same effect.
        return grad, _local_weight_gradient(tape, model, width, channels) or placeholder

    placeholder = tape.storage(0)
    product = tape.op(model.wide(width), x, *tied, saves=(x,), backward=backward)
    use_cublas(tape, model)
    return tape.copy(product) if adds_bias else product


def local_row(tape: Tape, model: Model, x: Tensor, width: int) -> Tensor:
    def backward(*_: list[Any]) -> Sequence[Any]:
        grad = tape.storage(model.wide(width))
        use_cublas(tape, model)
        return grad, _local_weight_gradient(tape, model, model.settings.hidden_size, width)

    partial_sums = tape.op(model.full_hidden, x, saves=(x,), backward=backward)
    use_cublas(tape, model)
    return tape.op(model.hidden, partial_sums) if model.parallel.sequence else partial_sums


def column(tape: Tape, model: Model, x: Tensor, width: int, adds_bias: bool) -> Tensor:
    """The first linear layer of a block. TE's holds the block's norm too."""
    if model.uses_te:
        return te_norm_column(tape, model, x, model.settings.hidden_size, width)
    return local_column(tape, model, x, width, adds_bias)


def bare_column(tape: Tape, model: Model, x: Tensor, channels: int, width: int, saves_original: bool = False) -> Tensor:
    """One without norm or bias."""
    if model.uses_te:
        return te_column(tape, model, x, channels, width, saves_original)
    return local_column(tape, model, x, width, False)


def row(tape: Tape, model: Model, x: Tensor, width: int, saves_original: bool = False) -> Tensor:
    """The last linear layer of a block. It leaves its bias to the residual sum."""
    return te_row(tape, model, x, width, saves_original) if model.uses_te else local_row(tape, model, x, width)
