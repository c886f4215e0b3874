"""Tensor-parallel linear layers, TE's and Megatron's own: first the modules, then the ops that they run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter, matrix, vector
from memtwin.megatron.twin.modules.basic import norm_parameters, norm_statistics
from memtwin.megatron.twin.modules.quantized_linear import Shape, quantized_linear
from memtwin.megatron.twin.modules.schedule_nodes import delay
from memtwin.tape.autograd import Storage, Tape, Tensor

OVERLAPPING_STREAMS = 3


@dataclass(slots=True)
class Linear:
    """The forward function of a linear layer."""

    op: Callable[..., Tensor]
    model: Model
    weight_at: int
    options: tuple[Any, ...]

    def __call__(self, tape: Tape, module: Module, x: Tensor, *more: Any) -> Tensor:
        return self.op(tape, self.model, module.parameters[self.weight_at], x, *self.options, *more)

    @property
    def communicates(self) -> bool:
        return self.op is not _plain


class NormOutput(NamedTuple):
    """Asks a layer that holds a norm for the norm's output too."""

    is_gathered: bool
    tensor: list[Tensor]


def _module(kind: str, op: Callable[..., Tensor], model: Model, own: tuple[Parameter, ...], *options: Any) -> Module:
    weight_at = next(index for index, each in enumerate(own) if len(each.shape) == 2)
    return Module(kind, Linear(op, model, weight_at, options), own)


def parameters(model: Model, channels: int, width: int, bias: bool, is_expert: bool = False) -> tuple[Parameter, ...]:
    """The weight and the bias of a layer from so many `channels` to `width`."""
    weight = matrix(width, channels, model.recipe is not None and model.settings.fp8_param_gather, is_expert)
    return (weight, vector(width, is_expert)) if bias else (weight,)


def norm_column(model: Model, channels: int, width: int, bias: bool = False, adds_bias: bool = False) -> Module:
    """The first linear layer of a block. TE's holds the block's norm too."""
    own = parameters(model, channels, width, bias)
    if model.uses_te:
        return _module(
            "TELayerNormColumnParallelLinear", _te_norm_column, model, norm_parameters(model, channels) + own
        )
    return _module("ColumnParallelLinear", local_column, model, own, adds_bias)


def column(model: Model, channels: int, width: int, saves_original: bool = False) -> Module:
    """One without norm or bias."""
    own = parameters(model, channels, width, False)
    if model.uses_te:
        return _module("TEColumnParallelLinear", _te_column, model, own, saves_original)
    return _module("ColumnParallelLinear", local_column, model, own, False)


def row(model: Model, channels: int, saves_original: bool = False, has_bias: bool = True) -> Module:
    """The last linear layer of a block. It leaves its bias to the residual sum."""
    own = parameters(model, channels, model.settings.hidden_size, has_bias and model.settings.add_bias_linear)
    if model.uses_te:
        return _module("TERowParallelLinear", _te_row, model, own, saves_original)
    return _module("RowParallelLinear", _local_row, model, own)


def plain(
    model: Model, kind: str, own: tuple[Parameter, ...], saves_original: bool = False, splits: Sequence[int] = ()
) -> Module:
    """A layer that talks to no other rank. With `splits` it has several matrices, each for so many of the rows."""
    if kind == "TELinear":
        own = tuple(each._replace(is_whole=True) for each in own)
    return _module(kind, _plain, model, own * (len(splits) or 1), saves_original, splits)


def use_cublas(tape: Tape, model: Model, stream: str = "") -> None:
    """A product of torch's own, whose result has just been allocated. Backward runs in a second thread."""
    if model.rules.cublas_workspace_lasts:
        tape.keep(f"cublas{stream}", (2 if tape.is_in_backward else 1) * model.rules.cublas_workspace)
    else:
        tape.scratch(model.rules.cublas_workspace)


def _weight_gradient(tape: Tape, model: Model, weight: Parameter) -> Storage | None:
    """With accumulation fusion, autograd gets a placeholder that TE keeps for each shape of weight."""
    if not weight.requires_grad:
        return None
    if model.settings.gradient_accumulation_fusion:
        tape.before_weight_gradient()
        if not (model.is_in_op_fuser and model.settings.use_megatron_fsdp):
            tape.keep(("placeholder", weight.shape), weight.elements * model.item)
        return None
    return tape.storage(weight.elements * model.item)


def _weight_gradients(tape: Tape, model: Model, weight: Parameter, count: int) -> list[Storage | None]:
    return [_weight_gradient(tape, model, weight) for _ in range(count)]


def _local_weight_gradient(tape: Tape, model: Model, weight: Parameter) -> Storage | None:
    if grad := _weight_gradient(tape, model, weight):
        use_cublas(tape, model)
    elif weight.requires_grad and model.settings.use_megatron_fsdp:
        # TE's product writes it into FSDP's bucket.
        tape.keep("te", model.rules.te_workspace)
    return grad


def _gathered(tape: Tape, model: Model, size: int) -> Storage | None:
    """Every tensor rank's tokens, where each has `size` bytes of them."""
    return tape.storage(size * model.parallel.tensor) if model.parallel.sequence else None


def _te_gathered(tape: Tape, model: Model, size: int) -> Storage | None:
    """The same for TE's layers, which under overlap gather into buffers outside the allocator."""
    if not model.tp_comm_overlap:
        return _gathered(tape, model, size)
    use_overlapping_streams(tape, model)
    return None


def use_overlapping_streams(tape: Tape, model: Model) -> None:
    tape.keep("te, on overlapping streams", OVERLAPPING_STREAMS * model.rules.te_workspace)


def _quantized(tape: Tape, model: Model, weight: Parameter, x: Tensor, shape: Shape, **options: bool) -> Tensor:
    assert model.recipe
    if model.recipe.name == "nvfp4":
        # Its Hadamard matrix is a product that torch computes, in the forward thread.
        tape.keep("cublas", model.rules.cublas_workspace * model.rules.cublas_workspace_lasts)
    if model.tp_comm_overlap:
        _te_gathered(tape, model, 0)
    gradients = partial(_weight_gradients, tape, model, weight, len(shape.splits))
    return quantized_linear(tape, model, model.recipe, weight, x, shape, gradients, **options)


def _column_shape(model: Model) -> Shape:
    ranks = model.parallel.tensor if model.parallel.sequence else 1
    return Shape((model.tokens // ranks,), gathers=ranks)


def _te_norm_column(tape: Tape, model: Model, weight: Parameter, x: Tensor, wanted: NormOutput | None = None) -> Tensor:
    """It saves its share of the norm's output and gathers it again in backward."""
    tape.keep("te", model.rules.te_workspace)
    x, (width, channels) = tape.contiguous(x), weight.shape
    if model.tp_comm_overlap and not (tape.recording or model.rules.norm_overlaps_without_gradients):
        model = model._replace(settings=replace(model.settings, tp_comm_overlap=False))
    if wanted:
        return _with_norm_output(tape, model, weight, x, wanted)
    if model.recipe:
        return _quantized(tape, model, weight, x, _column_shape(model), has_norm=True)
    size, statistics = x.size, norm_statistics(tape, model, x.size, channels)
    normed = tape.storage(size)
    _all_tokens = _te_gathered(tape, model, size)

    def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        all_tokens = saved[0] and _te_gathered(tape, model, size)
        _normed_grad = _te_gathered(tape, model, size), tape.storage(size)
        weight_grad = _weight_gradient(tape, model, weight)
        if saved[0] and not delay(tape, model, grads[0], all_tokens or saved[0]):
            # TE empties the norm's output, whoever else holds it.
            saved[0].resize(0)
        del all_tokens
        return tape.storage(size), weight_grad

    return tape.op(
        model.wide(width), x, weights=(weight,), saves_for_weights=(normed,), saves=(x, statistics), backward=backward
    )


def _with_norm_output(tape: Tape, model: Model, weight: Parameter, x: Tensor, wanted: NormOutput) -> Tensor:
    """Norm and product are then two steps, and the norm's output has a gradient from outside as well."""
    statistics = norm_statistics(tape, model, x.size, weight.shape[1])
    normed, rows = tape.new(x.size), x.size // model.item // weight.shape[1]
    # TE then saves it, as the product reads it, even for a frozen weight.
    saved = tape.storage(0) if model.recipe else normed.storage
    size = model.recipe.copy(rows, weight.shape[1]) if model.recipe else saved.bytes
    tape.record((normed,), (x,), (x, statistics, saved), None, (weight,))
    if model.recipe and not (normed.edge.requires_grad or model.settings.fp8_param_gather):
        # A layer with a norm caches both copies of its weight, whatever its input.
        width, channels = weight.shape
        tape.cached += model.recipe.both(width, channels, True) - model.recipe.copy(width, channels, True)
    if not wanted.is_gathered:
        wanted.tensor.append(normed)
        # TE does not overlap the gathering of a norm's output that it has to return.
        _all_tokens = _gathered(tape, model, size) if model.tp_comm_overlap else None
        product = _te_column(tape, model, weight, normed, False)
        saved.resize(size)
        return product
    saved.resize(size)
    wanted.tensor.append(tape.op(x.size * model.parallel.tensor, normed))
    del normed
    return _plain(tape, model, weight, wanted.tensor[0], False, ())


def _te_column(tape: Tape, model: Model, weight: Parameter, x: Tensor, saves_original: bool) -> Tensor:
    x = tape.contiguous(x)
    if model.recipe:
        return _quantized(tape, model, weight, x, _column_shape(model), saves_original=saves_original)
    size = x.size
    _all_tokens = _te_gathered(tape, model, size)

    def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        all_tokens, _all_grads = saved[0] and _te_gathered(tape, model, size), _te_gathered(tape, model, size)
        delay(tape, model, grads[0], all_tokens or saved[0])
        return tape.storage(size), _weight_gradient(tape, model, weight)

    return tape.op(model.wide(weight.shape[0]), x, weights=(weight,), saves_for_weights=(x,), backward=backward)


def _te_row(tape: Tape, model: Model, weight: Parameter, x: Tensor, saves_original: bool) -> Tensor:
    def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        all_tokens = _te_gathered(tape, model, model.hidden)
        delay(tape, model, all_tokens or grads[0], saved[0])
        grad = tape.storage(model.wide(weight.shape[1]))
        if model.settings.gradient_accumulation_fusion:
            # The placeholder comes last, when the product is done.
            del all_tokens
        return grad, _weight_gradient(tape, model, weight)

    tape.keep("te", model.rules.te_workspace)
    if model.recipe:
        shape = Shape((model.tokens,), scatters=model.full_hidden // model.hidden)
        return _quantized(tape, model, weight, x, shape, saves_original=saves_original)
    _partial_sums = _gathered(tape, model, model.hidden)
    return tape.op(model.hidden, x, weights=(weight,), saves_for_weights=(x,), backward=backward)


def _plain(
    tape: Tape, model: Model, weight: Parameter, x: Tensor, saves_original: bool, splits: Sequence[int]
) -> Tensor:
    size, (width, channels) = x.size, weight.shape
    if model.recipe:
        shape = Shape(splits or (size // model.item // channels,))
        return _quantized(tape, model, weight, x, shape, saves_original=saves_original)
    if not model.uses_te:
        return local(tape, model, weight, x)

    def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        delay(tape, model, grads[0], saved[0])
        return tape.storage(size), *_weight_gradients(tape, model, weight, len(splits) or 1)

    return tape.op(size // channels * width, x, weights=(weight,), saves_for_weights=(x,), backward=backward)


def local_column(tape: Tape, model: Model, weight: Parameter, x: Tensor, adds_bias: bool, *tied: Tensor) -> Tensor:
    """`ColumnParallelLinear`. The gradient of a `tied` weight waits for that of its other use."""
    size = x.size
    if model.parallel.sequence and weight.requires_grad:
        tape.keep("global buffer", size * model.parallel.tensor)
    _all_tokens = None if weight.requires_grad else _gathered(tape, model, size)

    def backward(*_: list[Any]) -> Sequence[Any]:
        grad = _gathered(tape, model, size) or tape.storage(size)
        use_cublas(tape, model)
        if model.parallel.sequence:
            _all_tokens, grad = grad, tape.storage(size)
        # Nothing can be added in place to the shared placeholder; an empty storage has the same effect.
        return grad, _local_weight_gradient(tape, model, weight) or placeholder

    placeholder, wide = tape.storage(0), model.wide(weight.shape[0])
    product = tape.op(wide, x, *tied, weights=(weight,), saves_for_weights=(x,), backward=backward)
    use_cublas(tape, model)
    del _all_tokens
    return tape.copy(product) if adds_bias else product


def local(tape: Tape, model: Model, weight: Parameter, x: Tensor) -> Tensor:
    """The product of one of Megatron's own layers, on the rows that it is given."""
    size, (width, channels) = x.size, weight.shape

    def backward(*_: list[Any]) -> Sequence[Any]:
        grad = tape.storage(size)
        use_cublas(tape, model)
        return grad, _local_weight_gradient(tape, model, weight)

    product = tape.op(size // channels * width, x, weights=(weight,), saves_for_weights=(x,), backward=backward)
    use_cublas(tape, model)
    return product


def _local_row(tape: Tape, model: Model, weight: Parameter, x: Tensor) -> Tensor:
    partial_sums = local(tape, model, weight, x)
    return tape.op(model.hidden, partial_sums) if model.parallel.sequence else partial_sums
