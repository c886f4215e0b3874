"""A model chunk: the part of `GPTModel` that one virtual stage runs, with the batch that feeds it."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import NamedTuple

from memtwin.job import Job
from memtwin.twin.folding import repeat
from memtwin.twin.model import Model
from memtwin.twin.modules import linear
from memtwin.twin.modules.basic import norm
from memtwin.twin.modules.embedding import INDEX_BYTES, embedding
from memtwin.twin.modules.layer import layer
from memtwin.twin.modules.loss import token_losses
from memtwin.twin.recompute import checkpoint
from memtwin.twin.tape import Tape, Tensor, pass_on

Runs = tuple[tuple[str, int], ...]
"""Consecutive like layers: their context-parallel exchange, and how many there are."""


class Chunk(NamedTuple):
    """All that tells one chunk's memory from another's."""

    is_first: bool
    is_last: bool
    runs: Runs

    @property
    def layers(self) -> int:
        return sum(count for _, count in self.runs)


def chunks_of(job: Job, stage: int) -> list[tuple[Chunk, int]]:
    """A stage's chunks in order, like neighbours given once with their number."""
    counts, exchanges = job.layers[stage], job.settings.cp_comm_type
    alike: list[tuple[Runs, int]]
    if len(set(exchanges)) == 1:
        alike = [(((exchanges[0], layers),), len(list(group))) for layers, group in groupby(counts)]
    else:
        alike = [(_runs(job, stage, index), 1) for index in range(len(counts))]
    chunks = [(Chunk(False, False, runs), number) for runs, number in alike]
    if stage == 0:
        chunk, number = chunks[0]
        chunks[:1] = [(chunk._replace(is_first=True), 1), (chunk, number - 1)][: min(number, 2)]
    if stage == job.parallel.pipeline - 1:
        chunk, number = chunks[-1]
        chunks[-1:] = [(chunk, number - 1), (chunk._replace(is_last=True), 1)][-min(number, 2) :]
    return chunks


def _runs(job: Job, stage: int, index: int) -> Runs:
    first = sum(sum(counts[: index + (other < stage)]) for other, counts in enumerate(job.layers))
    exchanges = job.settings.cp_comm_type[first : first + job.layers[stage][index]]
    return tuple((exchange, len(list(group))) for exchange, group in groupby(exchanges))


def micro_batch(tape: Tape, model: Model, chunk: Chunk, received: Tensor | None, defers: bool = False) -> Tensor:
    """The forward step for one micro-batch. With `defers`, the output layer leaves its weight gradient for later."""
    tokens, positions = (_per_token(tape, model, INDEX_BYTES * chunk.is_first) for _ in range(2))
    labels, loss_mask = (_per_token(tape, model, size * chunk.is_last) for size in (INDEX_BYTES, 4))
    mask = None
    if (chunk.is_first or chunk.is_last) and model.settings.create_attention_mask_in_dataloader:
        mask = _per_token(tape, model, model.settings.seq_length)
    output = tape.call("", _gpt, model, chunk, received or tokens, positions, labels, mask, defers)
    return tape.op(4, output, saves=(loss_mask,)) if chunk.is_last else output


def _per_token(tape: Tape, model: Model, size: int) -> Tensor:
    """A tensor of the batch, which arrives whole and is then cut down to this context rank's share."""
    _whole = tape.storage(model.tokens * model.parallel.context * size * (model.parallel.context > 1))
    return tape.new(model.tokens * size)


def _gpt(
    tape: Tape,
    model: Model,
    chunk: Chunk,
    source: Tensor,
    positions: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    defers: bool,
) -> Tensor:
    settings, tied = model.settings, []
    if chunk.is_first and chunk.is_last and not settings.untie_embeddings_and_output_weights:
        tied = [Tensor(tape.storage(0), model.vocabulary * settings.hidden_size * model.item)]
        tape.record(tied, (), (), pass_on)
    hidden = tape.call("embedding", embedding, model, source, positions, *tied) if chunk.is_first else source
    # The decoder cannot split a view in place, so the embedding's output then stays whole beside its share.
    is_view = chunk.is_first and model.batch == 1 and not settings.hidden_dropout
    splittable = tape.copy(hidden) if settings.distribute_saved_activations and is_view else hidden
    output = tape.call("decoder", _decoder, model, chunk, splittable, mask)
    if not chunk.is_last:
        return output
    logits = tape.call("output_layer", linear.local_column, model, output, model.vocabulary, False, *tied)
    if defers:
        logits = _keep_for_weight_gradient(tape, output, logits)
    return token_losses(tape, model, logits, labels)


def _keep_for_weight_gradient(tape: Tape, hidden: Tensor, logits: Tensor) -> Tensor:
    def backward(grads: list[object], saved: list[object]) -> list[object]:
        tape.left_over += grads + saved
        return grads

    watched = Tensor(logits.storage, logits.size)
    tape.record((watched,), (logits,), (hidden,), backward)
    return watched


def _decoder(tape: Tape, model: Model, chunk: Chunk, hidden: Tensor, mask: Tensor | None) -> Tensor:
    for recomputed, runs, starts in _blocks(model, chunk):
        if recomputed:
            hidden = repeat(tape, ("recomputed", runs), partial(_recomputed, model, runs), starts, hidden, mask)
        else:
            hidden = _layers(model, runs, tape, starts[0], hidden, mask)
    return tape.call("final_layernorm", norm, model, hidden, model.settings.hidden_size) if chunk.is_last else hidden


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
    for exchange, count in runs:
        kept.append((exchange, min(position + count, stop) - max(position, start)))
        position += count
    return tuple(run for run in kept if run[1] > 0)


def _recomputed(model: Model, runs: Runs, tape: Tape, first: int, hidden: Tensor, mask: Tensor | None) -> Tensor:
    split_over = model.parallel.tensor * model.settings.distribute_saved_activations
    return checkpoint(tape, partial(_layers, model, runs, tape, first), hidden, mask, split_over=split_over)


def _layers(model: Model, runs: Runs, tape: Tape, first: int, hidden: Tensor, mask: Tensor | None) -> Tensor:
    for exchange, count in runs:
        hidden = repeat(tape, exchange, partial(_layer, model, exchange), range(first, first + count), hidden, mask)
        first += count
    return hidden


def _layer(model: Model, exchange: str, tape: Tape, number: int, hidden: Tensor, mask: Tensor | None) -> Tensor:
    return tape.call(number, layer, model, hidden, mask, exchange)
