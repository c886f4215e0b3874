"""The attention core: TE's choice of backend, and the two backends that are one kernel."""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module
from memtwin.megatron.twin.modules import attention_kernel, context_parallel, unfused_attention
from memtwin.megatron.twin.modules.quantized_linear import amax_histories
from memtwin.tape.autograd import Tape, Tensor


def core_attention(model: Model, cp_comm_type: str) -> Module:
    if not model.uses_te:
        return unfused_attention.local(model)
    backend, widest = f"{model.rules.attention_backend}_attention", max(model.key_channels, model.value_channels)
    # flash-attn 2 needs keys and values of one width, so TE pads the narrower and trims the output.
    pads = backend == "flash_attention" and model.key_channels != model.value_channels
    padded = model._replace(key_channels=widest, value_channels=widest) if pads else model

    def forward(tape: Tape, self: Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        amax_histories(tape, model, 3, model.settings.recompute_granularity == "full" and not tape.recording)
        # TE reads Q, K and V in place only while they are still interleaved head by head.
        interleaved = query.storage is value.storage and model.heads == model.groups and not model.shares_groups
        if not interleaved or model.settings.attention_output_gate:
            query, key, value = map(tape.contiguous, (query, key, value))
        if not pads:
            return self.call(tape, backend, query, key, value, mask)
        wide = [x if x.size == padded.context else tape.op(padded.context, x) for x in (query, key, value)]
        context = self.call(tape, backend, *wide, mask)
        return context if context.size == model.context else tape.op(model.context, context)

    children = {
        "flash_attention": _flash(padded, cp_comm_type),
        "fused_attention": _fused(model, cp_comm_type),
        "unfused_attention": unfused_attention.te(model),
    }
    return Module("TEDotProductAttention", forward, (), children)


def _fused(model: Model, cp_comm_type: str) -> Module:
    def forward(tape: Tape, _: Module, query: Tensor, key: Tensor, value: Tensor, _mask: Tensor | None) -> Tensor:
        if model.parallel.context > 1:
            query, key, value = map(tape.contiguous, (query, key, value))
        return _attend(tape, model, query, key, value, cp_comm_type)

    return Module("FusedAttention", forward)


def _flash(model: Model, cp_comm_type: str) -> Module:
    """flash-attn wants the batch first, which costs copies on the way in and out."""

    def forward(tape: Tape, _: Module, query: Tensor, key: Tensor, value: Tensor, _mask: Tensor | None) -> Tensor:
        if model.settings.packs_sequences:
            if model.parallel.context > 1:
                query, key, value = map(tape.contiguous, (query, key, value))
            return _attend(tape, model, query, key, value, cp_comm_type)
        if query.strided and model.settings.kv_channels == 128 and model.tokens >= 512:
            query, key, value = _transpose_together(tape, query, key, value)
        else:
            query, key, value = (tape.copy(x) if model.batch > 1 or x.strided else x for x in (query, key, value))
        context = _attend(tape, model, query, key, value, cp_comm_type)
        return tape.copy(context) if model.batch > 1 else context

    return Module("FlashAttention", forward)


def _transpose_together(tape: Tape, *inputs: Tensor) -> Sequence[Tensor]:
    size = inputs[0].size
    storage = tape.storage(3 * size)
    outputs = [Tensor(storage, size) for _ in inputs]
    tape.record(outputs, inputs, (), lambda *_: [tape.storage(3 * size)] * 3)
    return outputs


def _attend(tape: Tape, model: Model, query: Tensor, key: Tensor, value: Tensor, cp_comm_type: str) -> Tensor:
    if model.parallel.context > 1:
        return context_parallel.attention(tape, model, query, key, value, cp_comm_type)
    call, interleaved = (
        attention_kernel.Call(model.length, model.length, model.heads, model.groups),
        query.strided and model.rules.attention_backend != "flash",
    )

    def backward(*_: list[Any]) -> Sequence[Any]:
        return attention_kernel.backward(tape, model, call, interleaved)

    storage, statistics = attention_kernel.forward(tape, model, call)
    context = Tensor(storage, model.context)
    # TE marks these views so that they can be offloaded like contiguous tensors.
    views = [Tensor(x.storage, x.size) for x in (query, key, value)]
    tape.record((context,), (query, key, value), (views, storage, statistics), backward)
    return context
