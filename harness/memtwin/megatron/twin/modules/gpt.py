"""A model chunk: the part of `GPTModel` that one virtual stage runs, with the batch that feeds it."""

from collections.abc import Iterator
from functools import partial

from memtwin.megatron.twin.layout import Chunk, Runs
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import norm
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES, embedding, fuses_gradient
from memtwin.megatron.twin.modules.layer import Kind, layer
from memtwin.megatron.twin.modules.loss import token_losses
from memtwin.megatron.twin.modules.offload import layers_with_offload
from memtwin.megatron.twin.modules.prediction import attach_losses, predict_ahead
from memtwin.megatron.twin.modules.recompute import checkpoint
from memtwin.tape.autograd import Tape, Tensor, pass_on
from memtwin.tape.folding import repeat


def micro_batch(tape: Tape, model: Model, chunk: Chunk, received: Tensor | None, defers: bool = False) -> Tensor:
    """The forward step for one micro-batch. With `defers`, the output layer leaves its weight gradient for later."""
    has_labels = chunk.is_last or chunk.predicts is not None
    tokens, positions = (_per_token(tape, model, INDEX_BYTES * chunk.has_embedding) for _ in range(2))
    labels, loss_mask = (_per_token(tape, model, size * has_labels) for size in (INDEX_BYTES, 4))
    mask = None
    if (chunk.is_first or has_labels) and model.settings.create_attention_mask_in_dataloader:
        mask = _per_token(tape, model, model.settings.seq_length)
    output = tape.call("", _gpt, model, chunk, received, tokens, positions, labels, mask, defers)
    return tape.op(4, output, saves=(loss_mask,)) if chunk.is_last else output


def _per_token(tape: Tape, model: Model, size: int) -> Tensor:
    """A tensor of the batch, which arrives whole and is then cut down to this context rank's share."""
    _whole = tape.storage(model.tokens * model.parallel.context * size * (model.parallel.context > 1))
    return tape.new(model.tokens * size)


def _gpt(
    tape: Tape,
    model: Model,
    chunk: Chunk,
    received: Tensor | None,
    tokens: Tensor,
    positions: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    defers: bool,
) -> Tensor:
    settings, root = model.settings, tape.path
    is_tied = chunk.has_embedding and chunk.is_last and not settings.untie_embeddings_and_output_weights
    # With fusion under FSDP the output layer hands autograd no gradient at all.
    is_tied &= not (settings.use_megatron_fsdp and settings.gradient_accumulation_fusion)
    uses = chunk.is_first + (settings.mtp_num_layers or 0) * (chunk.predicts is not None) + is_tied
    table = _weight_used_again(tape, model) if uses > 1 and not fuses_gradient(model) else []
    head = table * is_tied

    def embed(tokens: Tensor) -> Tensor:
        return tape.call_at((*root, "embedding"), embedding, model, tokens, positions, *table)

    def project(hidden: Tensor) -> Tensor:
        logits = tape.call("output_layer", linear.local_column, model, hidden, model.vocabulary, False, *head)
        return _keep_for_weight_gradient(tape, hidden, logits) if defers else logits

    hidden = received or embed(tokens)
    # The decoder cannot split a view in place, so the embedding's output then stays whole beside its share.
    is_view = chunk.is_first and model.batch == 1 and not settings.hidden_dropout
    splittable = tape.copy(hidden) if settings.distribute_saved_activations and is_view else hidden
    output = decoded = tape.call("decoder", _decoder, model, chunk, splittable, mask)
    if chunk.predicts:
        output = tape.call("mtp", predict_ahead, model, chunk.predicts, embed, decoded, tokens, mask)
    if not chunk.is_last:
        return output
    if settings.mtp_num_layers:
        head = head or _weight_used_again(tape, model)
        output = attach_losses(tape, model, output, labels, project)
    return token_losses(tape, model, project(output), labels)


def _weight_used_again(tape: Tape, model: Model) -> list[Tensor]:
    """A table of the vocabulary, whose gradients from several uses wait for each other until the first is reached."""
    tensor = Tensor(tape.storage(0), model.vocabulary * model.settings.hidden_size * model.item)
    tape.record((tensor,), (), (), pass_on)
    return [tensor]


def _keep_for_weight_gradient(tape: Tape, hidden: Tensor, logits: Tensor) -> Tensor:
    def backward(grads: list[object], saved: list[object]) -> list[object]:
        tape.left_over += grads + saved
        return grads

    watched = Tensor(logits.storage, logits.size)
    tape.record((watched,), (logits,), (hidden,), backward)
    return watched


def _decoder(tape: Tape, model: Model, chunk: Chunk, hidden: Tensor, mask: Tensor | None) -> Tensor:
    if model.settings.cpu_offloading_num_layers:
        kinds = [kind for kind, count in chunk.runs for _ in range(count)]
        layers = [partial(_layer, model, kind, tape, number, mask=mask) for number, kind in enumerate(kinds)]
        hidden = layers_with_offload(tape, model, layers, hidden)
    for recomputed, runs, starts in () if model.settings.cpu_offloading_num_layers else _blocks(model, chunk):
        if recomputed:
            hidden = repeat(tape, ("recomputed", runs), partial(_recomputed, model, runs), starts, hidden, mask)
        else:
            hidden = _layers(model, runs, tape, starts[0], hidden, mask)
    if not chunk.has_final_norm:
        # A decoder with nothing to do must not hand its input on as its output.
        return hidden if chunk.layers or chunk.is_first else tape.copy(hidden)
    return tape.call("final_layernorm", norm, model, hidden, model.settings.hidden_size)


def _blocks(model: Model, chunk: Chunk) -> Iterator[tuple[bool, Runs, range]]:
    """The layers as full recompute groups them: whether a block is a checkpoint, its layers, and where each starts."""
    settings, total, start = model.settings, chunk.layers, 0
    width = recomputed = 0
    if settings.recompute_granularity == "full":
        number = settings.recompute_num_layers or 0
        width, recomputed = (number, total) if settings.recompute_method == "uniform" else (1, min(number, total))
    while start < recomputed:
        rest = _cut(chunk.runs, start, recomputed)
        stop = start + max(rest[0][1] // width, 1) * width
        yield True, _cut(rest, 0, width), range(start, stop, width)
        start = stop
    if start < total:
        yield False, _cut(chunk.runs, start, total), range(start, start + 1)


def _cut(runs: Runs, start: int, stop: int) -> Runs:
    kept, position = [], 0
    for kind, count in runs:
        kept.append((kind, min(position + count, stop) - max(position, start)))
        position += count
    return tuple(run for run in kept if run[1] > 0)


def _recomputed(model: Model, runs: Runs, tape: Tape, first: int, hidden: Tensor, mask: Tensor | None) -> Tensor:
    split_over = model.parallel.tensor * model.settings.distribute_saved_activations
    return checkpoint(tape, partial(_layers, model, runs, tape, first), hidden, mask, split_over=split_over)


def _layers(model: Model, runs: Runs, tape: Tape, first: int, hidden: Tensor, mask: Tensor | None) -> Tensor:
    for kind, count in runs:
        hidden = repeat(tape, kind, partial(_layer, model, kind), range(first, first + count), hidden, mask)
        first += count
    return hidden


def _layer(model: Model, kind: Kind, tape: Tape, number: int, hidden: Tensor, mask: Tensor | None) -> Tensor:
    return tape.call(number, layer, model, hidden, mask, kind)
