"""One transformer layer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.attention import self_attention
from memtwin.megatron.twin.modules.basic import bias_dropout_add, norm
from memtwin.megatron.twin.modules.graphs import is_graphed, replayed
from memtwin.megatron.twin.modules.latent_attention import latent_attention
from memtwin.megatron.twin.modules.mlp import mlp
from memtwin.megatron.twin.modules.moe import moe
from memtwin.megatron.twin.modules.offload import Group
from memtwin.megatron.twin.modules.recompute import checkpoint, checkpoint_without_output
from memtwin.tape.autograd import Span, Tape, Tensor


class Kind(NamedTuple):
    """All that tells one layer of a model from another."""

    exchange: str
    """How its context-parallel ranks share keys and values."""
    is_sparse: bool
    stays_bf16: bool = False
    """It is exempt from the model's FP8 or FP4."""


def separate_norms(model: Model, kind: Kind) -> tuple[bool, bool]:
    """Whether attention and the feed-forward block have a norm module. TE's first linear layer can hold it."""
    return model.settings.multi_latent_attention or not model.uses_te, kind.is_sparse or not model.uses_te


def layer(tape: Tape, model: Model, hidden: Tensor, mask: Tensor | None, kind: Kind) -> Tensor:
    if kind.stays_bf16:
        model = replace(model, recipe=None)

    def attend(x: Tensor) -> Tensor:
        module = latent_attention if model.settings.multi_latent_attention else self_attention
        return tape.call("self_attention", module, model, x, mask, kind.exchange)

    def feed_forward(x: Tensor) -> Tensor:
        return tape.call("mlp", moe if kind.is_sparse else mlp, model, x)

    def recomputed_feed_forward(x: Tensor) -> Tensor:
        return checkpoint(tape, feed_forward, x)

    biased, (first_norm, second_norm) = model.settings.add_bias_linear, separate_norms(model, kind)
    second = recomputed_feed_forward if model.recomputes("mlp") and not kind.is_sparse else feed_forward
    # Under expert-parallel overlap another micro-batch goes forward meanwhile: through attention before this one's
    # feed-forward block runs backward, and through its own feed-forward block before this one's attention does.
    paired: list[Span] = []

    def go_forward() -> None:
        span = paired.pop(0)
        tape.log += span.peak, span.net - span.peak

    for scope, name, block, has_bias in (
        ("attn", "input_layernorm" * first_norm, attend, biased),
        ("moe" if kind.is_sparse else "mlp", "pre_mlp_layernorm" * second_norm, second, biased and not kind.is_sparse),
    ):
        run = partial(_residual_block, tape, model, name, block, has_bias)
        start = len(tape.log)
        hidden = replayed(tape, run, hidden) if is_graphed(model, scope) else run(hidden)
        if model.pairs_passes:
            paired.append(tape.span(start))
            tape.before_backward(go_forward)
    return hidden


def _residual_block(
    tape: Tape, model: Model, norm_name: str, block: Callable[[Tensor], Tensor], has_bias: bool, x: Tensor
) -> Tensor:
    def normalize(x: Tensor) -> tuple[Tensor]:
        return (tape.call(norm_name, norm, model, x, model.settings.hidden_size),)

    if not norm_name:
        return bias_dropout_add(tape, model, block(x), x, has_bias)
    group = Group(tape, model, "attn_norm" if norm_name == "input_layernorm" else "mlp_norm")
    (normed,), discard = (
        checkpoint_without_output(tape, normalize, x) if model.recomputes("layernorm") else (normalize(x), None)
    )
    group.end()
    output = bias_dropout_add(tape, model, discard(block(normed)) if discard else block(normed), x, has_bias)
    group.commit(x)
    return output
