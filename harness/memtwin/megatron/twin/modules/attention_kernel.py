"""One call of cuDNN's or flash-attn's attention kernel."""

from typing import NamedTuple

from memtwin.megatron.twin.model import Model
from memtwin.tape.autograd import Storage, Tape

RANDOM_STATE_BYTES = 16


class Call(NamedTuple):
    queries: int
    keys: int
    heads: int
    groups: int


def _size(model: Model, length: int, heads: int, channels: int) -> int:
    return model.batch * length * heads * channels * model.item


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def forward(tape: Tape, model: Model, call: Call) -> tuple[Storage, tuple[Storage, Storage]]:
    """The output, then each row's log-sum-exp and the random state."""
    output = tape.storage(_size(model, call.queries, call.heads, model.value_channels))
    return output, (tape.floats(model.batch * call.heads * call.queries), tape.storage(RANDOM_STATE_BYTES))


def backward(tape: Tape, model: Model, call: Call, interleaved: bool = False) -> list[Storage]:
    """The gradients of Q, K and V, which share one storage where those are `interleaved`."""
    channels = model.key_channels
    sizes = [_size(model, call.queries, call.heads, channels)]
    sizes += [_size(model, call.keys, call.groups, each) for each in (channels, model.value_channels)]
    grads = [tape.storage(sum(sizes))] * 3 if interleaved else [tape.storage(size) for size in sizes]
    if model.rules.attention_backend == "flash":
        batch = model.settings.micro_batch_size
        rows = call.queries + 128 * batch if model.settings.packs_sequences else batch * _round_up(call.queries, 128)
        row_floats = 4 * rows * call.heads
        # Q's gradient is summed in fp32: in one buffer, or repeatably in one per thread block of a head.
        buffers = -(-model.rules.sm_count // (batch * call.heads)) if model.rules.deterministic_kernels else 1
        sums = buffers * row_floats * (_round_up(channels, 32) if channels <= 192 else 256)
        # Grouped keys and values first get a gradient for every query head.
        per_head = _size(model, call.keys, call.heads, channels) if call.heads > call.groups else 0
        tape.scratch(row_floats, sums, per_head, per_head)
    else:
        tape.scratch(_cudnn_workspace(model, call))
    return grads


def _cudnn_workspace(model: Model, call: Call) -> int:
    """A float for each row, and Q's gradient summed in fp32. If deterministic, every score's gradient instead."""
    rows = model.batch * call.heads * call.queries
    if not model.rules.deterministic_kernels:
        return 4 * rows * (1 + model.key_channels)
    documents = model.settings.micro_batch_size // model.batch
    queries, keys = (_round_up(length // documents, 64) for length in (call.queries, call.keys))
    return 4 * rows + 2 * model.settings.micro_batch_size * call.heads * queries * keys
