"""Self-attention around its core: projections, QK norm and RoPE."""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import norm
from memtwin.megatron.twin.modules.core_attention import core_attention
from memtwin.megatron.twin.modules.offload import Group
from memtwin.megatron.twin.modules.recompute import checkpoint
from memtwin.tape.autograd import Tape, Tensor


def self_attention(tape: Tape, model: Model, hidden: Tensor, mask: Tensor | None, exchange: str) -> Tensor:
    group = Group(tape, model, "qkv_linear")
    projected = _query_key_value(tape, model, hidden)
    group.commit()
    query, key, value = projected
    if model.rotary_width:
        query, key = rope(tape, model, query), rope(tape, model, key)
    context = attend(tape, model, exchange, query, key, value, mask)
    if model.rules.attention_releases_inputs_early:
        del projected, query, key, value
    return project(tape, model, context)


def project(tape: Tape, model: Model, context: Tensor) -> Tensor:
    group, width = Group(tape, model, "attn_proj"), model.heads * model.value_channels
    output = tape.call("linear_proj", linear.row, model, context, width, model.requantizes)
    group.commit(context)
    return output


def attend(tape: Tape, model: Model, exchange: str, *inputs: Tensor | None) -> Tensor:
    """The core, on Q, K, V and the mask."""

    def core(*inputs: Tensor | None) -> Tensor:
        return tape.call("core_attention", core_attention, model, *inputs, exchange)

    if model.recomputes("core_attn"):
        return checkpoint(tape, core, *inputs)
    group = Group(tape, model, "core_attn")
    context = core(*inputs)
    group.commit(*filter(None, inputs[:3]))
    return context


def _query_key_value(tape: Tape, model: Model, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    settings = model.settings
    head = model.wide(settings.kv_channels)
    mixed = tape.call("linear_qkv", linear.column, model, hidden, model.qkv_width, settings.add_qkv_bias)
    if model.shares_groups:
        mixed = _gather_heads(tape, model, mixed)
    query, key, value = (Tensor(mixed.storage, head * count, True) for count in (model.heads, *[model.groups] * 2))
    if model.shares_groups:
        _split_shared_group(tape, model, mixed, (query, key, value))
    else:
        tape.record((query, key, value), (mixed,), (), None)
    if model.heads > model.groups > 1:
        # Each group's queries lie before its key and value, so lining up the heads takes a copy.
        query = tape.copy(query)
    if settings.qk_layernorm:
        query = tape.call("q_layernorm", norm, model, query, settings.kv_channels)
        key = tape.call("k_layernorm", norm, model, key, settings.kv_channels)
    return query, key, value


def _gather_heads(tape: Tape, model: Model, mixed: Tensor) -> Tensor:
    """Ranks that share a key head each gather the whole projection."""
    own, whole = mixed.size, mixed.size * model.parallel.tensor

    def backward(*_: list[Any]) -> Sequence[Any]:
        _by_rank = tape.storage(whole)
        return (tape.storage(own),)

    _by_rank = tape.storage(whole)
    return tape.op(whole, mixed, backward=backward)


def _split_shared_group(tape: Tape, model: Model, mixed: Tensor, parts: Sequence[Tensor]) -> None:
    whole, group = mixed.size, mixed.size // (model.settings.num_query_groups or 1)

    def backward(grads: list[Any], _: list[Any]) -> Sequence[Any]:
        _group_grad = tape.storage(group)
        grads.clear()
        return (tape.storage(whole),)

    tape.record(parts, (mixed,), (), backward)


def rope(tape: Tape, model: Model, x: Tensor) -> Tensor:
    if model.settings.apply_rope_fusion:
        return tape.op(x.size, x)
    size, turned = x.size, x.size // model.settings.kv_channels * model.rotary_width
    cosine_and_sine = [tape.storage(model.length * model.rotary_width * model.item) for _ in range(2)]

    def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        tape.scratch(turned, turned, turned // 2)
        saved.clear()
        _turned_grad = tape.storage(turned)
        # The turned and the untouched channels each give a gradient of the full size.
        _untouched_grad = tape.storage(size)
        grads.clear()
        return (tape.storage(size),)

    tape.scratch(turned, turned, turned)
    _rotated = tape.storage(turned)
    return tape.op(size, x, saves=cosine_and_sine, backward=backward)
