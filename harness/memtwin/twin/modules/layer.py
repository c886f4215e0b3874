"""One transformer layer."""

from collections.abc import Callable

from memtwin.twin.model import Model
from memtwin.twin.modules.attention import self_attention
from memtwin.twin.modules.basic import bias_dropout_add, norm, norm_statistics
from memtwin.twin.modules.mlp import mlp
from memtwin.twin.recompute import checkpoint, discard_until_backward
from memtwin.twin.tape import Tape, Tensor


def layer(tape: Tape, model: Model, hidden: Tensor, mask: Tensor | None, exchange: str) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        return tape.call("self_attention", self_attention, model, x, mask, exchange)

    def feed_forward(x: Tensor) -> Tensor:
        return tape.call("mlp", mlp, model, x)

    def recomputed_feed_forward(x: Tensor) -> Tensor:
        return checkpoint(tape, feed_forward, x)

    hidden = _residual_block(tape, model, "input_layernorm", attend, hidden)
    second = recomputed_feed_forward if model.recomputes("mlp") else feed_forward
    return _residual_block(tape, model, "pre_mlp_layernorm", second, hidden)


def _residual_block(tape: Tape, model: Model, norm_name: str, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if model.uses_te:
        # The norm is part of the block's first linear layer.
        return bias_dropout_add(tape, model, block(x), x)
    if not model.recomputes("layernorm"):
        normed = tape.call(norm_name, norm, model, x, model.settings.hidden_size)
        return bias_dropout_add(tape, model, block(normed), x)
    normed, statistics = tape.call(norm_name, _forgetful_norm, model, x)
    return bias_dropout_add(tape, model, discard_until_backward(tape, [normed.storage, *statistics], block(normed)), x)


def _forgetful_norm(tape: Tape, model: Model, x: Tensor) -> tuple[Tensor, list[object]]:
    statistics = norm_statistics(tape, model, x.size, model.settings.hidden_size)
    normed = tape.new(x.size)
    tape.record((normed,), (x,), (x, statistics, normed.storage), None)
    return normed, list(statistics)
