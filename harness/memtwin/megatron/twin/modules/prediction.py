"""Multi-token prediction: layers that each look one token further ahead, and their losses."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, module_list
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import norm
from memtwin.megatron.twin.modules.loss import token_losses
from memtwin.tape.autograd import Tape, Tensor, pass_on
from memtwin.tape.recompute import checkpoint

Embed = Callable[[Tensor], Tensor]


def predicting(model: Model) -> Model:
    """The model as the prediction layers see it. One that is repeated quantizes its weights at every pass."""
    if model.recipe and model.settings.mtp_use_repeated_layer and not model.rules.repeated_layer_caches_weights:
        return model._replace(recipe=model.recipe._replace(caches_weights=False, saves_both_copies=True))
    return model


def multi_token_prediction(model: Model, layer: Module) -> Module:
    count, repeats = model.settings.mtp_num_layers or 0, model.settings.mtp_use_repeated_layer

    def forward(tape: Tape, self: Module, embed: Embed, hidden: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        """The hidden states of every depth, end to end, the decoder's first."""
        # It takes a view of the decoder's output, whose gradient waits until all depths are done.
        depths, remembered, left_over = [Tensor(hidden.storage, hidden.size)], len(tape.attributes), len(tape.left_over)
        tape.record(depths, (hidden,), (), pass_on)
        for index in range(count):
            cached, earlier = (
                tape.cached,
                (slice(remembered, len(tape.attributes)), slice(left_over, len(tape.left_over))),
            )
            depths.append(self.call_item(tape, "layers", 0 if repeats else index, embed, depths[-1], tokens, mask))
            if repeats and index:
                # One layer has one cache, and remembers its last pass only.
                tape.cached = cached
                del tape.attributes[earlier[0]], tape.left_over[earlier[1]]
        return tape.op(len(depths) * hidden.size, *depths, backward=lambda grads, _: grads * (count + 1))

    layers = module_list([_depth(predicting(model), layer)] * (1 if repeats else count))
    return Module("MultiTokenPredictionBlock", forward, (), {"layers": layers})


def _depth(model: Model, layer: Module) -> Module:
    settings, channels = model.settings, model.settings.hidden_size
    is_hybrid = settings.hybrid_layer_pattern is not None

    def forward(tape: Tape, self: Module, embed: Embed, hidden: Tensor, tokens: Tensor, mask: Tensor | None) -> Tensor:
        embedded, run = embed(tape.new(tokens.size)), partial(_project_and_attend, tape, model, self)
        # A hybrid's stack recomputes its own layers.
        if (settings.recompute_granularity, settings.recompute_method) == ("full", "uniform") and not is_hybrid:
            return checkpoint(tape, run, hidden, embedded, mask, split_over=model.checkpoint_ranks)
        return run(hidden, embedded, mask)

    unoverlapped = model.with_settings(tp_comm_overlap=False) if settings.tp_comm_overlap else model
    each_norm = norm(model, channels, model.uses_te)
    children = {
        "enorm": each_norm,
        "hnorm": each_norm,
        "eh_proj": linear.column(unoverlapped, 2 * channels, channels // model.parallel.tensor),
        "mtp_model_layer": layer,
        "final_layernorm": each_norm,
    }
    return Module("MultiTokenPredictionLayer", forward, (), children)


def _project_and_attend(
    tape: Tape, model: Model, depth: Module, hidden: Tensor, embedded: Tensor, mask: Tensor | None
) -> Tensor:
    hidden = _join(tape, model, depth, hidden, embedded)
    hidden = depth.call(tape, "mtp_model_layer", hidden, mask)
    return depth.call(tape, "final_layernorm", hidden)


def _join(tape: Tape, model: Model, depth: Module, hidden: Tensor, embedded: Tensor) -> Tensor:
    first, x = depth.call(tape, "enorm", embedded), depth.call(tape, "hnorm", hidden)
    # Each half's gradient is a strided view, which its norm copies.
    x = tape.op(2 * hidden.size, first, x)
    x = depth.call(tape, "eh_proj", x)
    if model.parallel.tensor == 1:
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
    tape: Tape, model: Model, joined: Tensor, decoded: Tensor, labels: Tensor, project: Callable[[Tensor], Tensor]
) -> Tensor:
    """Hangs each depth's loss on the decoder's hidden states, so that their gradient sets it off."""
    main, *ahead = parts = [Tensor(joined.storage, model.hidden) for _ in range(joined.size // model.hidden)]
    tape.record(parts, (joined,), (), None)
    if model.settings.hybrid_layer_pattern and model.rules.hybrid_keeps_own_hidden:
        main = decoded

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
