"""One layer: a mixer and a feed-forward block, each from a table, each with its norm and its residual sum."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from memtwin.megatron.twin.layout import Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import IDENTITY, Module, Parameter
from memtwin.megatron.twin.modules import schedule_nodes
from memtwin.megatron.twin.modules.attention import self_attention
from memtwin.megatron.twin.modules.basic import bias_dropout_add, norm
from memtwin.megatron.twin.modules.gated_delta_net import gated_delta_net
from memtwin.megatron.twin.modules.graphs import graphs_router, is_graphed, replayed
from memtwin.megatron.twin.modules.latent_attention import latent_attention
from memtwin.megatron.twin.modules.mamba import mamba
from memtwin.megatron.twin.modules.mlp import mlp
from memtwin.megatron.twin.modules.moe import moe
from memtwin.megatron.twin.modules.offload import Group
from memtwin.megatron.twin.modules.sparse_attention import sparse_attention
from memtwin.tape.autograd import Tape, Tensor
from memtwin.tape.recompute import checkpoint, checkpoint_without_output


class Slot(NamedTuple):
    """What a layer calls a block and its norm, and what `--offload-modules` calls the norm."""

    name: str
    norm: str
    offload_group: str


class Block(NamedTuple):
    build: Callable[[Model, Kind], Module]
    """The module's forward function takes the hidden states, and a mixer's the mask as well."""
    slot: Slot
    scope: str
    """Its name in `--cuda-graph-modules`."""
    holds_norm: bool = True
    """With TE, its first linear layer holds its norm."""
    bias_of: str = ""
    """The linear layer whose bias it leaves to the residual sum."""


_ATTENTION = Slot("self_attention", "input_layernorm", "attn_norm")
_MLP = Slot("mlp", "pre_mlp_layernorm", "mlp_norm")
MIXERS = {
    "attention": Block(self_attention, _ATTENTION, "attn", bias_of="linear_proj"),
    "latent_attention": Block(latent_attention, _ATTENTION, "attn", holds_norm=False, bias_of="linear_proj"),
    "sparse_attention": Block(sparse_attention, _ATTENTION, "attn", holds_norm=False, bias_of="linear_proj"),
    "gated_delta_net": Block(gated_delta_net, _ATTENTION, "attn"),
    "mamba": Block(mamba, Slot("mixer", "norm", ""), "mamba"),
}
FEED_FORWARDS = {
    "mlp": Block(mlp, _MLP, "mlp", bias_of="linear_fc2"),
    "moe": Block(moe, _MLP, "moe", holds_norm=False),
}
_NO_SUM = Module("IdentityFuncOp")


def _empty_layer(kind: Kind) -> tuple[str, dict[str, Module]]:
    """The class of a layer, and the children that stand in for whatever it lacks."""
    if kind.mixer == "mamba":
        return "MambaLayer", {"mixer": IDENTITY, "norm": IDENTITY}
    children = {"input_layernorm": IDENTITY, "self_attention": IDENTITY}
    if not kind.mixer:
        children["self_attn_bda"] = _NO_SUM
    children |= {"pre_cross_attn_layernorm": IDENTITY, "cross_attention": IDENTITY, "cross_attn_bda": _NO_SUM}
    children |= {"pre_mlp_layernorm": IDENTITY, "mlp": IDENTITY}
    if not kind.feed_forward:
        children["mlp_bda"] = _NO_SUM
    alone = {"mlp": "MLPLayer", "moe": "MoETransformerLayer"}
    return "TransformerLayer" if kind.mixer else alone[kind.feed_forward], children


def layer(model: Model, kind: Kind) -> Module:
    if kind.stays_bf16:
        model = model._replace(recipe=None)
    if kind.changes:
        model = model.with_settings(**dict(kind.changes))
    name, children = _empty_layer(kind)
    blocks = [block for block in (MIXERS.get(kind.mixer), FEED_FORWARDS.get(kind.feed_forward)) if block]
    for block in blocks:
        children[block.slot.name] = block.build(model, kind)
        if not (block.holds_norm and model.uses_te):
            children[block.slot.norm] = norm(model, model.settings.hidden_size, model.uses_te)
        if model.settings.post_layernorm:
            children[f"post_{block.slot.name}_layernorm"] = norm(model, model.settings.hidden_size, model.uses_te)

    def forward(tape: Tape, self: Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
        for block in blocks:
            if block is blocks[0] or block.scope == "mlp":
                hidden = schedule_nodes.begin(tape, model, "attention" if block is blocks[0] else "mlp", hidden)
            run = partial(_residual, tape, model, self, block, [] if block.slot is _MLP else [mask])
            if block.scope == "attn" and is_graphed(model, "attn") and not mask:
                # Megatron makes a mask to replay the graph with.
                tape.scratch(model.tokens * model.settings.seq_length)
            hidden = replayed(tape, run, hidden) if is_graphed(model, block.scope) else run(hidden)
        return hidden

    return Module(name, forward, (), children, is_fsdp_unit=True)


def _bias(linear: Module) -> Parameter:
    return linear.children.get("to_wrap", linear).parameters[-1]


def _residual(
    tape: Tape, model: Model, layer: Module, block: Block, inputs: Sequence[Tensor | None], x: Tensor
) -> Tensor:
    slot = block.slot
    bias = (
        _bias(layer.children[slot.name].children[block.bias_of])
        if block.bias_of and model.settings.add_bias_linear
        else None
    )

    def normalize(x: Tensor) -> tuple[Tensor]:
        return (layer.call(tape, slot.norm, x),)

    def call(x: Tensor) -> Tensor:
        output = layer.call(tape, slot.name, x, *inputs)
        return layer.call(tape, f"post_{slot.name}_layernorm", output) if model.settings.post_layernorm else output

    run = partial(checkpoint, tape, call) if block.scope == "mlp" and "mlp" in model.recomputed else call
    if layer.children[slot.norm] is IDENTITY:
        return bias_dropout_add(tape, model, run(x), x, bias)
    if block.scope == "moe" and graphs_router(model):
        output = run(replayed(tape, partial(layer.call, tape, slot.norm), x))
        return bias_dropout_add(tape, model, output, schedule_nodes.carried(tape, model, x), bias)
    group = Group(tape, model, slot.offload_group)
    (normed,), discard = (
        checkpoint_without_output(tape, normalize, x) if "layernorm" in model.recomputed else (normalize(x), None)
    )
    group.end()
    output = discard(run(normed)) if discard else run(normed)
    residual = schedule_nodes.carried(tape, model, x) if block.scope == "moe" else x
    output = bias_dropout_add(tape, model, output, residual, bias)
    group.commit(x)
    return output
