"""Context parallelism for recurrent mixers: each rank takes the whole sequence for its share of the heads."""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES
from memtwin.tape.autograd import Tape, Tensor


def by_heads(tape: Tape, model: Model, x: Tensor, size: int) -> Tensor:
    """The parts of `x` are exchanged and joined into `size` bytes, and the sequence is then put in order."""
    if model.parallel.context == 1:
        return x
    _parts_and_joined = tape.storage(size), tape.storage(size)
    return _exchanged(tape, model, x, size)


def by_sequence(tape: Tape, model: Model, x: Tensor) -> Tensor:
    if model.parallel.context == 1:
        return x
    _reordered_and_received = tape.storage(x.size), tape.storage(x.size)
    return _exchanged(tape, model, x, x.size)


def _exchanged(tape: Tape, model: Model, x: Tensor, size: int) -> Tensor:
    given = x.size

    def backward(grads: list[Any], _: list[Any]) -> Sequence[Any]:
        _sent = tape.storage(size)
        grads.clear()
        return (tape.storage(given),)

    # Packed sequences are put in order by an index.
    order = tape.storage(INDEX_BYTES * model.tokens * model.parallel.context * model.settings.packs_sequences)
    return tape.op(size, x, saves=(order,), backward=backward)
