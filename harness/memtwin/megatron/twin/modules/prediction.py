"""Multi-token prediction: layers that each look one token further ahead, and their losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import norm
from memtwin.megatron.twin.modules.layer import Kind, layer
from memtwin.megatron.twin.modules.loss import token_losses
from memtwin.megatron.twin.modules.recompute import checkpoint
from memtwin.tape.autograd import Tape, Tensor, pass_on

Embed = Callable[[Tensor], Tensor]


def predict_ahead(
    tape: Tape, model: Model, kind: Kind, embed: Embed, hidden: Tensor, tokens: Tensor, mask: Tensor | None
) -> Tensor:
    """The hidden states of every depth, end to end, the decoder's first."""
    depths = [hidden]
    for index in range(model.settings.mtp_num_layers or 0):
        depths.append(tape.call(f"layers.{index}", _depth, model, kind, embed, depths[-1], tokens, mask))
    count = len(depths)
    return tape.op(count * hidden.size, *depths, backward=lambda grads, _: grads * count)


def _depth(
    tape: Tape, model: Model, kind: Kind, embed: Embed, hidden: Tensor, tokens: Tensor, mask: Tensor | None
) -> Tensor:
    embedded, run = embed(tape.new(tokens.size)), partial(_project_and_attend, tape, model, kind)
    if (model.settings.recompute_granularity, model.settings.recompute_method) == ("full", "uniform"):
        split_over = model.parallel.tensor * model.settings.distribute_saved_activations
        return checkpoint(tape, run, hidden, embedded, mask, split_over=split_over)
    return run(hidden, embedded, mask)


def _project_and_attend(
    tape: Tape, model: Model, kind: Kind, hidden: Tensor, embedded: Tensor, mask: Tensor | None
) -> Tensor:
    hidden = _join(tape, model, hidden, embedded)
    hidden = tape.call("mtp_model_layer", layer, model, hidden, mask, kind)
    return tape.call("final_layernorm", norm, model, hidden, model.settings.hidden_size)


def _join(tape: Tape, model: Model, hidden: Tensor, embedded: Tensor) -> Tensor:
    channels, ranks = model.settings.hidden_size, model.parallel.tensor
    halves = tape.call("enorm", norm, model, embedded, channels), tape.call("hnorm", norm, model, hidden, channels)
    # Each half's gradient is a strided view, which its norm copies.
    x = tape.op(2 * hidden.size, *halves)
    x = tape.call("eh_proj", linear.bare_column, model, x, 2 * channels, channels // ranks)
    if ranks == 1:
        return x
    _by_rank = tape.storage(model.full_hidden)
    whole = tape.op(model.full_hidden, x)
    if not model.parallel.sequence:
        return whole
    # This rank's tokens are a view, which keeps those of all.
    share = Tensor(whole.storage, model.hidden)
    tape.record((share,), (whole,), (), None)
    return share


def attach_losses(
    tape: Tape, model: Model, joined: Tensor, labels: Tensor, project: Callable[[Tensor], Tensor]
) -> Tensor:
    """Hangs each depth's loss on the decoder's hidden states, so that their gradient sets it off."""
    main, *ahead = parts = [Tensor(joined.storage, model.hidden) for _ in range(joined.size // model.hidden)]
    tape.record(parts, (joined,), (), None)

    def backward(grads: list[Any], _: list[Any]) -> Sequence[Any]:
        return grads[0], tape.storage(4 * model.tokens)

    for hidden in ahead:
        logits = project(hidden)
        losses = token_losses(tape, model, logits, tape.new(labels.size))
        if model.rules.mtp_releases_logits:
            del logits
        masked = tape.op(losses.size, losses, saves=(tape.storage(4 * model.tokens),), backward=pass_on)
        main, earlier = Tensor(main.storage, main.size), main
        tape.record((main,), (earlier, masked), (masked,), backward)
    return main
