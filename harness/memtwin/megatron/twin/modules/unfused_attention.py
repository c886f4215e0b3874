"""Attention that holds the whole matrix of scores: TE's unfused backend and Megatron's local one."""

from collections.abc import Callable, Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module
from memtwin.megatron.twin.modules.basic import dropout
from memtwin.megatron.twin.modules.linear import use_cublas
from memtwin.tape.autograd import Storage, Tape, Tensor, pass_on


def te(model: Model) -> Module:
    def forward(tape: Tape, self: Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        square = model.length**2
        # TE builds its causal mask from three int32 matrices of distances, and joins it with the one it is given.
        distances = [tape.storage(4 * square) for _ in range(3)]
        tape.scratch(square, square, square)
        causal = tape.storage(square)
        full_mask = tape.storage(mask.size) if mask else causal
        del distances, causal
        key, value = _for_every_head(tape, model, key), _for_every_head(tape, model, value)
        unused = tape.storage(_scores_size(model))
        scores = _scores(tape, model, query, key)
        del unused
        return _weigh(tape, model, self, self.call(tape, "scale_mask_softmax", scores, full_mask), value)

    return Module("UnfusedDotProductAttention", forward, (), _children(model, _te_softmax))


def local(model: Model) -> Module:
    def forward(tape: Tape, self: Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        key, value = _for_every_head(tape, model, key), _for_every_head(tape, model, value)
        if query.strided and (model.heads > model.groups or model.shares_groups) and min(model.batch, model.heads) > 1:
            query = tape.copy(query)
        tape.keep("global buffer", _scores_size(model))
        scores = _scores(tape, model, query, key)
        return _weigh(tape, model, self, self.call(tape, "scale_mask_softmax", scores, mask), value)

    return Module("DotProductAttention", forward, (), _children(model, _local_softmax))


def _children(model: Model, softmax: Callable[..., Tensor]) -> dict[str, Module]:
    return {
        "scale_mask_softmax": Module("FusedScaleMaskSoftmax", lambda tape, _, *inputs: softmax(tape, model, *inputs)),
        "attention_dropout": dropout(model, model.settings.attention_dropout),
    }


def _scores_size(model: Model) -> int:
    return model.batch * model.heads * model.length**2 * model.item


def _for_every_head(tape: Tape, model: Model, x: Tensor) -> Tensor:
    # Megatron counts a shared group's query heads before it splits them between ranks.
    repeats = model.heads // model.groups
    return tape.op(x.size * repeats, x) if repeats > 1 else x


def _transposed(*tensors: Tensor) -> list[Tensor]:
    return [Tensor(x.storage, x.size, strided=True) for x in tensors]


def _scores(tape: Tape, model: Model, query: Tensor, key: Tensor) -> Tensor:
    size = query.size

    def backward(*_: list[Any]) -> Sequence[Any]:
        grads = tape.storage(size), tape.storage(size)
        use_cublas(tape, model)
        # The second product, before it is scaled.
        tape.scratch(size)
        return grads

    scores = tape.op(_scores_size(model), query, key, saves=_transposed(query, key), backward=backward)
    use_cublas(tape, model)
    return scores


def _weigh(tape: Tape, model: Model, attention: Module, weights: Tensor, value: Tensor) -> Tensor:
    weights = attention.call(tape, "attention_dropout", weights)
    sizes = weights.size, value.size

    def backward(*_: list[Any]) -> Sequence[Any]:
        grads = [tape.storage(size) for size in sizes]
        use_cublas(tape, model)
        return grads

    by_head = tape.op(value.size, weights, value, saves=(weights, *_transposed(value)), backward=backward)
    use_cublas(tape, model)
    return tape.copy(by_head) if model.batch * model.heads > 1 else by_head


def _softmax(tape: Tape, scores: Tensor, in_place_gradient: bool) -> Tensor:
    weights = tape.new(scores.size)
    tape.record((weights,), (scores,), (weights.storage,), pass_on if in_place_gradient else None)
    return weights


def _te_softmax(tape: Tape, model: Model, scores: Tensor, mask: Storage) -> Tensor:
    length = model.length
    rows_per_block = 8 if length <= 128 else 4
    has_kernel = 16 < length < 16384 and not length % 8 and not length % rows_per_block
    if has_kernel and model.item == 2 and not model.batch * model.heads % 4:
        return _softmax(tape, scores, model.rules.te_softmax_gradient_in_place)
    scales = model.settings.apply_query_key_layer_scaling and model.settings.params_dtype == "fp16"
    if model.settings.window_size:
        return _torch_softmax(tape, model, scores, mask, in_fp32=True, scales=scales)
    tape.keep("TE's causal mask", length**2)
    return _torch_softmax(tape, model, scores, mask.bytes, in_fp32=True, scales=scales)


def _local_softmax(tape: Tape, model: Model, scores: Tensor, mask: Tensor | None) -> Tensor:
    settings, length = model.settings, model.length
    has_kernel = 16 < length <= 4096 and not length % 4 and not model.batch * model.heads % 4
    if has_kernel and model.item == 2 and settings.masked_softmax_fusion and not settings.window_size:
        return _softmax(tape, scores, in_place_gradient=True)
    # A window's mask is made for each call, and then joined with the one that is given.
    _window = tape.storage(length**2) if settings.window_size and mask else None
    if not mask and not settings.window_size:
        # The causal mask is the upper triangle of a matrix of floats.
        tape.scratch(4 * length**2, 4 * length**2)
    given = mask and (mask.size if settings.window_size else mask.storage)
    return _torch_softmax(
        tape,
        model,
        scores,
        given or length**2,
        in_fp32=settings.attention_softmax_in_fp32,
        scales=settings.apply_query_key_layer_scaling,
    )


def _torch_softmax(
    tape: Tape, model: Model, scores: Tensor, mask: Storage | int, in_fp32: bool, scales: bool
) -> Tensor:
    """`mask` is a tensor to save, or the size of one to make."""
    x = tape.op(2 * scores.size, scores) if in_fp32 and model.item == 2 else scores
    if scales:
        x = tape.op(x.size, x)
    size = x.size

    def through_view(*_: list[Any]) -> Sequence[Any]:
        # The mask is filled in place. Done to a view, that makes autograd copy the gradient twice more.
        grad = tape.storage(size)
        tape.scratch(size, size)
        return (grad,)

    masked = Tensor(x.storage, size)
    saved_mask = tape.storage(mask) if isinstance(mask, int) else mask
    tape.record((masked,), (x,), (saved_mask,), through_view if x is scores else None)
    weights = _softmax(tape, masked, in_place_gradient=False)
    return weights if size == scores.size else tape.op(scores.size, weights)
