"""Word and position embeddings."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter, whole_matrix
from memtwin.megatron.twin.modules.basic import dropout
from memtwin.tape.autograd import Tape, Tensor, pass_on

INDEX_BYTES = 8
FUSED_GRADIENT_TOKENS = range(3073, 8193)
"""Outside this range, Megatron's fused embedding gradient falls back on torch's dense one."""


def vocabulary_table(model: Model, has_copies: bool) -> Parameter:
    shape, is_tied = (model.vocabulary, model.settings.hidden_size), has_copies and model.parallel.pipeline > 1
    return Parameter(shape[0] * shape[1], shape, is_tied_across_stages=is_tied)


def embedding(model: Model) -> Module:
    settings = model.settings

    def forward(tape: Tape, self: Module, tokens: Tensor, positions: Tensor, *tied: Tensor) -> Tensor:
        words = x = self.call(tape, "word_embeddings", tokens, *tied)
        if model.learned_positions:
            places = self.call(tape, "position_embeddings", positions)
            x = tape.op(x.size, words, places, backward=pass_on)
        if not _scatters_words(model) and model.batch > 1:
            x = tape.copy(x)
        if model.parallel.sequence:
            # A copy of this rank's share, so that the whole can be released.
            x = tape.copy(x) if _scatters_words(model) else tape.op(model.hidden, x)
        return self.call(tape, "embedding_dropout", x)

    table = vocabulary_table(model, bool(settings.mtp_num_layers) or not settings.untie_embeddings_and_output_weights)
    children = {"word_embeddings": Module("VocabParallelEmbedding", partial(_words, model), (table,))}
    if model.learned_positions:
        table = whole_matrix(settings.max_position_embeddings, settings.hidden_size)
        children["position_embeddings"] = Module("Embedding", partial(_positions, model), (table,))
    children["embedding_dropout"] = dropout(model, settings.hidden_dropout)
    return Module("LanguageModelEmbedding", forward, (), children)


def _scatters_words(model: Model) -> bool:
    return model.parallel.sequence and not model.learned_positions


def _positions(model: Model, tape: Tape, self: Module, positions: Tensor) -> Tensor:
    def backward(*_: list[Any]) -> Sequence[Any]:
        return (tape.storage(self.parameters[0].elements * model.item),)

    return tape.op(model.full_hidden, weights=self.parameters, saves=(positions,), backward=backward)


def _words(model: Model, tape: Tape, self: Module, tokens: Tensor, *tied: Tensor) -> Tensor:
    def backward(*_: list[Any]) -> Sequence[Any]:
        return _table_gradient(tape, model)

    split = model.parallel.tensor > 1
    elsewhere = tape.storage(model.tokens) if split else None
    rows = tape.storage(INDEX_BYTES * model.tokens) if split else tokens
    x = tape.op(model.full_hidden, *tied, weights=self.parameters, saves=(rows,), backward=backward)
    if split:
        # Rows of other ranks are zeroed in place, and so is a copy of their gradient.
        x, looked_up = Tensor(x.storage, x.size), x
        tape.record((x,), (looked_up,), (elsewhere,), None)
        del looked_up
    if not _scatters_words(model):
        return x
    _lookup = x if model.rules.embedding_keeps_lookup else None
    if model.batch > 1:
        x = tape.copy(x)
    return tape.op(model.hidden, x)


def fuses_gradient(model: Model) -> bool:
    """Whether the table's gradient goes straight to its buffer. One that a single stage uses twice does not."""
    settings = model.settings
    is_shared = settings.mtp_num_layers or not settings.untie_embeddings_and_output_weights
    allowed = settings.gradient_accumulation_fusion and not settings.deterministic_mode
    return model.rules.fused_embedding_gradient and allowed and not (is_shared and model.parallel.pipeline == 1)


def _table_gradient(tape: Tape, model: Model) -> Sequence[Any]:
    settings = model.settings
    table = model.vocabulary * settings.hidden_size * model.item
    if not fuses_gradient(model):
        return (tape.storage(table),)
    if model.tokens in FUSED_GRADIENT_TOKENS and settings.params_dtype != "fp16":
        transposed = model.batch > 1 and model.parallel.tensor == 1
        tape.scratch(model.full_hidden * transposed, 4 * model.tokens * settings.hidden_size)
    else:
        tape.scratch(table)
    return ()
