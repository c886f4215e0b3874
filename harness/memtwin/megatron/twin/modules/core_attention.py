"""The attention core: TE's choice of backend, and the two backends that are one kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import attention_kernel, context_parallel, unfused_attention
from memtwin.tape.autograd import Tape, Tensor


def core_attention(
    tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, exchange: str
) -> Tensor:
    if not model.uses_te:
        return unfused_attention.local(tape, model, query, key, value, mask)
    # TE reads Q, K and V in place only while they are still interleaved head by head.
    interleaved = query.storage is value.storage and model.heads == model.groups and not model.shares_groups
    if not interleaved:
        query, key, value = map(tape.contiguous, (query, key, value))
    if model.rules.attention_backend == "unfused":
        return tape.call("unfused_attention", unfused_attention.te, model, query, key, value, mask)
    if model.rules.attention_backend == "flash" and model.key_channels != model.value_channels:
        return _padded_flash(tape, model, query, key, value, exchange)
    if model.rules.attention_backend == "flash":
        return tape.call("flash_attention", _flash, model, query, key, value, exchange)
    return tape.call("fused_attention", _fused, model, query, key, value, exchange)


def _fused(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor, exchange: str) -> Tensor:
    if model.parallel.context > 1:
        query, key, value = map(tape.contiguous, (query, key, value))
    return _attend(tape, model, query, key, value, exchange)


def _flash(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor, exchange: str) -> Tensor:
    """flash-attn wants the batch first, which costs copies on the way in and out."""
    if query.strided and model.settings.kv_channels == 128 and model.tokens >= 512:
        query, key, value = _transpose_together(tape, query, key, value)
    else:
        query, key, value = (tape.copy(x) if model.batch > 1 or x.strided else x for x in (query, key, value))
    context = _attend(tape, model, query, key, value, exchange)
    return tape.copy(context) if model.batch > 1 else context


def _padded_flash(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor, exchange: str) -> Tensor:
    """flash-attn 2 needs keys and values of one width, so TE pads the narrower and trims the output."""
    widest = max(model.key_channels, model.value_channels)
    padded = replace(model, key_channels=widest, value_channels=widest)
    query, key, value = (x if x.size == padded.context else tape.op(padded.context, x) for x in (query, key, value))
    context = tape.call("flash_attention", _flash, padded, query, key, value, exchange)
    return context if context.size == model.context else tape.op(model.context, context)


def _transpose_together(tape: Tape, *inputs: Tensor) -> Sequence[Tensor]:
    size = inputs[0].size
    storage = tape.storage(3 * size)
    outputs = [Tensor(storage, size) for _ in inputs]
    tape.record(outputs, inputs, (), lambda *_: [tape.storage(3 * size)] * 3)
    return outputs


def _attend(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor, exchange: str) -> Tensor:
    if model.parallel.context > 1:
        return context_parallel.attention(tape, model, query, key, value, exchange)
    call, interleaved = attention_kernel.Call(model.length, model.length, model.heads, model.groups), query.strided

    def backward(*_: list[Any]) -> Sequence[Any]:
        return attention_kernel.backward(tape, model, call, interleaved)

    storage, statistics = attention_kernel.forward(tape, model, call)
    context = Tensor(storage, model.context)
    tape.record((context,), (query, key, value), (query, key, value, storage, statistics), backward)
    return context
