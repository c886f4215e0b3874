"""Self-attention around its core: projections, QK norm, RoPE and the output gate."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.layout import Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import IDENTITY, Module, vector
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import gated, norm
from memtwin.megatron.twin.modules.core_attention import core_attention
from memtwin.megatron.twin.modules.offload import Group
from memtwin.tape.autograd import Tape, Tensor
from memtwin.tape.recompute import checkpoint


def self_attention(model: Model, kind: Kind) -> Module:
    settings = model.settings

    def forward(tape: Tape, self: Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
        group = Group(tape, model, "qkv_linear")
        projected = _query_key_value(tape, model, self, hidden)
        group.commit()
        query, key, value, *gate = projected
        if model.rotary_width:
            query, key = rope(tape, model, query), rope(tape, model, key)
        context = attend(tape, model, self, query, key, value, mask)
        if gate:
            context = gated(tape, context, *gate)
        if model.rules.attention_releases_inputs_early:
            del projected, query, key, value, gate
        return project(tape, model, self, context)

    children, bias = core_and_projection(model, kind), settings.add_qkv_bias
    children["linear_qkv"] = linear.norm_column(model, settings.hidden_size, model.qkv_width, bias, adds_bias=bias)
    if settings.optimizer == "muon" and settings.muon_split_qkv and not model.shares_groups:
        counts = [model.heads] * (1 + settings.attention_output_gate) + [model.groups] * 2
        parts, qkv = tuple(count * settings.kv_channels for count in counts), children["linear_qkv"]
        qkv.parameters = tuple(each._replace(parts=parts) if each.uses_muon else each for each in qkv.parameters)
    # Megatron's spec for dense local layers has no L2 norm, whatever the flag says.
    if settings.qk_l2_norm and (model.uses_te or model.experts):
        children["q_layernorm"] = children["k_layernorm"] = Module("L2Norm", partial(_l2_norm, model))
    elif settings.qk_layernorm_across_heads:
        for name, heads in (("q_layernorm", model.heads), ("k_layernorm", model.groups)):
            weight = vector(heads * settings.kv_channels)
            children[name] = Module("_FullDimRMSNorm", partial(_norm_across_heads, model), (weight,))
    elif settings.qk_layernorm:
        children["q_layernorm"] = children["k_layernorm"] = norm(model, settings.kv_channels, model.uses_te)
    elif settings.qk_l2_norm:
        children["q_layernorm"] = children["k_layernorm"] = IDENTITY
    return Module("SelfAttention", forward, (), children)


def core_and_projection(model: Model, kind: Kind) -> dict[str, Module]:
    """The children that every kind of attention begins with."""
    core = core_attention(model, kind.cp_comm_type)
    if model.settings.softmax_type == "learnable":
        # Each head's sink.
        core = Module(core.type, core.forward, (vector(model.heads),), core.children)
    projection = linear.row(model, model.heads * model.value_channels, model.requantizes)
    return {"core_attention": core, "linear_proj": projection}


def _norm_across_heads(model: Model, tape: Tape, self: Module, x: Tensor) -> Tensor:
    """It is plain torch, which saves the input in fp32, and the result before its weight."""
    floats = x.size // model.item
    saves = tape.floats(floats), tape.storage(x.size)
    tape.scratch(4 * floats)
    return tape.op(x.size, x, weights=self.parameters, saves=saves)


def _l2_norm(model: Model, tape: Tape, _: Module, x: Tensor) -> Tensor:
    """It is compiled, and stores each head's length only for a backward pass."""
    lengths = x.size // model.item // model.settings.kv_channels if tape.recording else 0
    return tape.op(x.size, x, saves=(x, tape.floats(lengths)))


def project(tape: Tape, model: Model, attention: Module, context: Tensor) -> Tensor:
    group = Group(tape, model, "attn_proj")
    output = attention.call(tape, "linear_proj", context)
    group.commit(context)
    return output


def attend(tape: Tape, model: Model, attention: Module, *inputs: Tensor | None, pads_values: bool = False) -> Tensor:
    """The core, on Q, K, V and the mask."""

    def core(query: Tensor, key: Tensor, value: Tensor, *rest: Tensor | None) -> Tensor:
        return attention.call(
            tape, "core_attention", query, key, tape.op(key.size, value) if pads_values else value, *rest
        )

    if "core_attn" in model.recomputed:
        return checkpoint(tape, core, *inputs)
    group = Group(tape, model, "core_attn")
    context = core(*inputs)  # type: ignore[arg-type]
    group.commit(*filter(None, inputs[:3]))
    return context


def _query_key_value(tape: Tape, model: Model, attention: Module, hidden: Tensor) -> Sequence[Tensor]:
    """And the output's gate, if there is one."""
    settings = model.settings
    head = model.wide(settings.kv_channels)
    mixed = attention.call(tape, "linear_qkv", hidden)
    if model.shares_groups:
        mixed = _gather_heads(tape, model, mixed)
    query, key, value = [Tensor(mixed.storage, head * n, True) for n in (model.heads, model.groups, model.groups)]
    gate = [Tensor(mixed.storage, query.size, True)] if settings.attention_output_gate else []
    if model.shares_groups:
        _split_shared_group(tape, model, mixed, (query, key, value, *gate))
    else:
        tape.record((query, key, value, *gate), (mixed,), (), None)
    if model.heads > model.groups > 1:
        # Each group's queries lie before its key and value, so lining up the heads takes a copy.
        query = tape.copy(query)
    if attention.children.get("q_layernorm", IDENTITY) is not IDENTITY:
        query = attention.call(tape, "q_layernorm", query)
        key = attention.call(tape, "k_layernorm", key)
    if gate and model.heads > model.groups > 1:
        gate = [tape.copy(*gate)]
    return query, key, value, *gate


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
