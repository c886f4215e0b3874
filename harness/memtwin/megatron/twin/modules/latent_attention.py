"""Multi-head latent attention: queries, keys and values are expanded from narrow latents."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.attention import attend, project
from memtwin.megatron.twin.modules.offload import Group
from memtwin.megatron.twin.modules.recompute import checkpoint_without_output
from memtwin.tape.autograd import Tape, Tensor, pass_on, rounded

YARN_FIRST_POSITIONS = 4096
"""YaRN starts with a table for Megatron's default of the original context length."""


def rope_tables(model: Model) -> int:
    """Bytes that each layer's own rotary embedding caches: the angles, and for YaRN their cosines and sines."""
    settings = model.settings
    unused = YARN_FIRST_POSITIONS // model.parallel.context * (settings.rope_type != "rope")
    positions = model.positions if settings.apply_rope_fusion else unused
    turned = settings.qk_pos_emb_head_dim
    return rounded(4 * model.positions * turned) + 2 * rounded(positions * turned * model.item)


def latent_attention(tape: Tape, model: Model, hidden: Tensor, mask: Tensor | None, exchange: str) -> Tensor:
    group = Group(tape, model, "qkv_linear")
    query_latent, latent, position = _compress(tape, model, hidden)
    expand, discard = partial(_expand, tape, model), None
    if model.recomputes("mla_up_proj"):
        projected, discard = checkpoint_without_output(tape, expand, query_latent, latent, position)
    else:
        projected = expand(query_latent, latent, position)
    del position
    group.commit(hidden)
    context = attend(tape, model, exchange, *projected, mask)
    context = discard(context) if discard else context
    return project(tape, model, context)


def _compress(tape: Tape, model: Model, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Every tensor rank has the whole of both down projections, and runs them on its own tokens."""
    settings, query_latent = model.settings, hidden
    channels, rank, turned = settings.hidden_size, settings.kv_lora_rank, settings.qk_pos_emb_head_dim
    again = model.recomputes("layernorm")
    if settings.q_lora_rank:
        query_latent = tape.call(
            "linear_q_down_proj", linear.plain, model, hidden, channels, settings.q_lora_rank, again
        )
    both = tape.call("linear_kv_down_proj", linear.plain, model, hidden, channels, rank + turned, again)
    latent, position = (Tensor(both.storage, hidden.size // channels * width, True) for width in (rank, turned))
    tape.record((latent, position), (both,), (), None)
    return query_latent, latent, tape.op(model.wide(turned), position) if model.parallel.sequence else position


def _expand(tape: Tape, model: Model, query_latent: Tensor, latent: Tensor, position: Tensor) -> Sequence[Tensor]:
    settings = model.settings
    up, width = linear.te_norm_column if settings.qk_layernorm else linear.te_column, model.heads * model.key_channels
    if settings.q_lora_rank:
        query = tape.call("linear_q_up_proj", up, model, query_latent, settings.q_lora_rank, width)
    else:
        query = tape.call("linear_q_proj", up, model, query_latent, settings.hidden_size, width)
    if model.rules.latent_copied_before_projection:
        latent = tape.contiguous(latent)
    pair_width = model.heads * (settings.qk_head_dim + model.value_channels)
    pair = tape.call("linear_kv_up_proj", up, model, latent, settings.kv_lora_rank, pair_width)
    if not settings.apply_rope_fusion:
        return _rotate_and_join(tape, model, query, pair, position)
    # The kernel turns the queries in place.
    turned, key, value = Tensor(query.storage, query.size), tape.new(query.size), tape.new(model.context)
    tape.record((turned,), (query,), (), pass_on)
    tape.record((key, value), (pair, position), (), None)
    return turned, key, value


def _rotate_and_join(tape: Tape, model: Model, query: Tensor, pair: Tensor, position: Tensor) -> Sequence[Tensor]:
    size, turned = query.size, position.size * model.heads
    table = model.positions * model.settings.qk_pos_emb_head_dim * model.item
    cosines_and_sines = [tape.storage(table) for _ in range(4)]

    def backward(*_: list[Any]) -> Sequence[Any]:
        tape.scratch(turned, turned, turned)
        _turned_grad = tape.storage(turned)
        return (tape.storage(size),)

    tape.scratch(turned, turned, turned, turned)
    _rotated = tape.storage(turned), tape.storage(position.size)
    query = tape.op(size, query, saves=cosines_and_sines, backward=backward)
    key, value = tape.new(size), tape.new(model.context)
    tape.record((key, value), (pair, position), (), None)
    return query, key, value
