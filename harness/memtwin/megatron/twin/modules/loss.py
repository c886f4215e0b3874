"""The three cross entropies."""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES
from memtwin.tape.autograd import Tape, Tensor


def token_losses(tape: Tape, model: Model, logits: Tensor, labels: Tensor) -> Tensor:
    """Labels and losses are batch first and logits sequence first, so both are transposed."""
    settings = model.settings
    if model.batch > 1:
        labels = tape.new(labels.size)
    if settings.cross_entropy_loss_fusion and settings.cross_entropy_fusion_impl == "te":
        losses = _te(tape, model, logits, labels)
    else:
        losses = _megatron(tape, model, logits, settings.cross_entropy_loss_fusion)
    return tape.copy(losses) if model.batch > 1 else losses


def _te(tape: Tape, model: Model, logits: Tensor, labels: Tensor) -> Tensor:
    """The gradient is written over the logits."""
    if model.rules.te_cross_entropy_gradient_is_fp32:
        grad = tape.floats(model.tokens * model.vocabulary)
        # Autograd casts it to the logits' dtype, where that is narrower.
        uncast = (lambda _, saved: saved) if model.item == 4 else None
        return tape.op(4 * model.tokens, logits, saves=(grad,), backward=uncast)
    extras = (tape.storage(8 * model.tokens), labels) if model.rules.te_cross_entropy_saves_statistics else ()
    return tape.op(4 * model.tokens, logits, saves=(logits.storage, extras), backward=lambda _, saved: saved[:1])


def _megatron(tape: Tape, model: Model, logits: Tensor, fused: bool) -> Tensor:
    """An fp32 copy of the logits turns into the softmax, and then into the gradient."""
    size, floats, rules = logits.size, 4 * model.tokens * model.vocabulary, model.rules
    softmax = logits.storage if model.item == 4 else tape.storage(floats)
    other_ranks_labels, own_labels = tape.storage(model.tokens), tape.storage(INDEX_BYTES * model.tokens)
    # The rows' maxima, sums and predicted logits, and the indices that pick those.
    tape.scratch(*[4 * model.tokens] * 4, INDEX_BYTES * model.tokens)

    def backward(_: list[Any], saved: list[Any]) -> Sequence[Any]:
        via_bf16 = fused and rules.cross_entropy_gradient_is_bf16
        copy = tape.storage(floats if fused and rules.compiled_cross_entropy_gradient else 0)
        grad = tape.storage(floats // 2) if via_bf16 or size < floats else saved[0]
        del copy
        return (tape.storage(size) if via_bf16 and model.settings.params_dtype != "bf16" else grad,)

    return tape.op(4 * model.tokens, logits, saves=(softmax, other_ranks_labels, own_labels), backward=backward)
