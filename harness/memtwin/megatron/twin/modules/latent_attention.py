"""Multi-head latent attention: queries, keys and values are expanded from narrow latents."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.layout import Chunk, Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import IDENTITY, Module
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.attention import attend, core_and_projection, project
from memtwin.megatron.twin.modules.core_attention import core_attention
from memtwin.megatron.twin.modules.offload import Group
from memtwin.tape.autograd import Tape, Tensor, pass_on, rounded
from memtwin.tape.recompute import checkpoint_without_output

YARN_FIRST_POSITIONS = 4096
"""YaRN starts with a table for Megatron's default of the original context length."""
_ROTARY_EMBEDDINGS = {"latent_attention": 1, "sparse_attention": 2}
"""How many a layer has, by its mixer. The second is the indexer's."""


def rope_tables(model: Model, chunk: Chunk) -> int:
    """Bytes that a chunk's rotary embeddings cache: the angles, and for YaRN their cosines and sines."""
    settings, unused = model.settings, YARN_FIRST_POSITIONS // model.parallel.context
    if settings.multi_latent_attention:
        depths = 1 if settings.mtp_use_repeated_layer else settings.mtp_num_layers or 0
        count = sum([_ROTARY_EMBEDDINGS.get(kind.mixer, 0) for kind in chunk.layers + chunk.mtp_layers * depths])
        unused *= settings.rope_type != "rope"
        positions = model.positions if settings.apply_rope_fusion else unused
        if model.item == 4:
            # The first table is in fp32, and stays if it is long enough.
            positions = max(positions, unused)
        turned = _turned_channels(model)
    else:
        count, positions, turned = 1, unused * (settings.position_embedding_type == "yarn"), model.rotary_width
    return count * (rounded(4 * model.positions * turned) + 2 * rounded(positions * turned * model.item))


def _turned_channels(model: Model) -> int:
    """YaRN turns every channel."""
    settings = model.settings
    return int(settings.qk_pos_emb_head_dim * (min(settings.rotary_percent, 1) if settings.rope_type == "rope" else 1))


def rotary_embedding(model: Model) -> Module:
    return Module("RotaryEmbedding" if model.settings.rope_type == "rope" else "YarnRotaryEmbedding")


def latent_attention(model: Model, kind: Kind) -> Module:
    def forward(tape: Tape, self: Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
        group = Group(tape, model, "qkv_linear")
        query_latent, latent, position = compress(tape, model, self, hidden)
        expand, discard = partial(_expand, tape, model, self), None
        if "mla_up_proj" in model.recomputed:
            projected, discard = checkpoint_without_output(tape, expand, query_latent, latent, position)
        else:
            projected = expand(query_latent, latent, position)
        del position
        group.commit(hidden)
        context = attend(tape, model, self, *projected, mask, pads_values=pads)
        context = tape.op(model.context, context) if pads else context
        context = discard(context) if discard else context
        if model.settings.tp_comm_overlap:
            # The first layer's output projection was built before Megatron turned overlap off.
            linear.use_overlapping_streams(tape, model)
        return project(tape, model, self, context)

    children = core_and_projection(model, kind) | projections(model, holds_norms=model.settings.qk_layernorm)
    # For packed sequences Megatron pads the values to the keys' width, unless the model has a variant of attention.
    pads = model.settings.packs_sequences and not model.settings.experimental_attention_variant
    if pads := pads and model.key_channels != model.value_channels:
        children["core_attention"] = core_attention(
            model._replace(value_channels=model.key_channels), kind.cp_comm_type
        )
    if model.settings.q_lora_rank:
        children["q_layernorm"] = IDENTITY
    children["kv_layernorm"] = IDENTITY
    return Module("MLASelfAttention", forward, (), children)


def projections(model: Model, holds_norms: bool) -> dict[str, Module]:
    """The rotary embedding, and the layers down to the latents and up from them."""
    settings, channels = model.settings, model.settings.hidden_size

    def down(width: int) -> Module:
        own = linear.parameters(model, channels, width, bias=False)
        return linear.plain(model, "TELinear", own, saves_original="layernorm" in model.recomputed)

    def up(rank: int, width: int) -> Module:
        build = linear.norm_column if holds_norms else linear.column
        return build(model, rank, model.heads * width)

    children = {"rotary_pos_emb": rotary_embedding(model)}
    if settings.q_lora_rank:
        children["linear_q_down_proj"] = down(settings.q_lora_rank)
        children["linear_q_up_proj"] = up(settings.q_lora_rank, model.key_channels)
    else:
        children["linear_q_proj"] = up(channels, model.key_channels)
    children["linear_kv_down_proj"] = down(settings.kv_lora_rank + settings.qk_pos_emb_head_dim)
    children["linear_kv_up_proj"] = up(settings.kv_lora_rank, settings.qk_head_dim + model.value_channels)
    return children


def compress(tape: Tape, model: Model, attention: Module, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Every tensor rank has the whole of both down projections, and runs them on its own tokens."""
    settings = model.settings
    channels, rank, turned = settings.hidden_size, settings.kv_lora_rank, settings.qk_pos_emb_head_dim
    query_latent = attention.call(tape, "linear_q_down_proj", hidden) if settings.q_lora_rank else hidden
    both = attention.call(tape, "linear_kv_down_proj", hidden)
    latent, position = (Tensor(both.storage, hidden.size // channels * width, True) for width in (rank, turned))
    tape.record((latent, position), (both,), (), None)
    return query_latent, latent, tape.op(model.wide(turned), position) if model.parallel.sequence else position


def _expand(
    tape: Tape, model: Model, attention: Module, query_latent: Tensor, latent: Tensor, position: Tensor
) -> Sequence[Tensor]:
    settings = model.settings
    query = attention.call(tape, "linear_q_up_proj" if settings.q_lora_rank else "linear_q_proj", query_latent)
    copies = model.rules.latent_copied_before_projection
    copies = copies and attention.children["linear_kv_up_proj"].type != "LoRALinear"
    pair = attention.call(tape, "linear_kv_up_proj", tape.contiguous(latent) if copies else latent)
    if not settings.apply_rope_fusion:
        return _rotate_and_join(tape, model, query, pair, position)
    # The kernel turns the queries in place.
    turned, key, value = Tensor(query.storage, query.size), tape.new(query.size), tape.new(model.context)
    tape.record((turned,), (query,), (), pass_on)
    tape.record((key, value), (pair, position), (), None)
    return turned, key, value


def _rotate_and_join(tape: Tape, model: Model, query: Tensor, pair: Tensor, position: Tensor) -> Sequence[Tensor]:
    size, turned = query.size, model.wide(_turned_channels(model) * model.heads)
    table = model.length * _turned_channels(model) * model.item
    cosines_and_sines = [tape.storage(table) for _ in range(4 if tape.recording else 0)]

    def backward(*_: list[Any]) -> Sequence[Any]:
        tape.scratch(turned, turned, turned)
        _turned_grad = tape.storage(turned)
        return (tape.storage(size),)

    tape.scratch(turned, turned, turned, turned)
    _rotated = tape.storage(position.size * model.heads), tape.storage(position.size)
    query = tape.op(size, query, saves=cosines_and_sines, backward=backward)
    key, value = tape.new(size), tape.new(model.context)
    tape.record((key, value), (pair, position), (), None)
    return query, key, value
