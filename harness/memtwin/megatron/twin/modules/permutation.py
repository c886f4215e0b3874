"""Sorting tokens by expert and back, with TE's fused kernels or with torch's indexing."""

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES
from memtwin.tape.autograd import Storage, Tape, Tensor


def permute(
    tape: Tape, model: Model, x: Tensor, probs: Tensor | None, experts: int, rows: int, padded: bool = False
) -> tuple[Tensor, Tensor | None, Storage]:
    """`rows` rows from the tokens in `x`, their probabilities if those are given, and the way back."""
    row = model.settings.hidden_size * model.item
    tokens = x.size // row
    if model.settings.moe_permute_fusion:
        mapping = order = tape.storage(4 * tokens * (2 * experts + 1))
    else:
        # The chosen cells are the start of a sort of all cells, which a view of them keeps whole.
        order = tape.storage(INDEX_BYTES * (rows if padded else tokens * experts))
        mapping = tape.storage(INDEX_BYTES * rows)
    row_probs = probs and tape.op(probs.size // (tokens * experts) * rows, probs, saves=(order,))
    return tape.op(rows * row, x, saves=(mapping,)), row_probs, mapping


def unpermute(tape: Tape, model: Model, rows: Tensor, mapping: Storage, size: int) -> Tensor:
    """The repeatable way to add rows up saves them, only to know their shape."""
    saves_rows = model.settings.deterministic_mode and not model.settings.moe_permute_fusion
    return tape.op(size, rows, saves=(mapping, saves_rows and rows))
