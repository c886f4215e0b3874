"""Megatron's two kinds of activation checkpoint."""

from collections.abc import Callable, Sequence
from typing import Any

from memtwin.twin.tape import Tape, Tensor


def checkpoint(tape: Tape, function: Callable[..., Tensor], *inputs: Tensor | None, split_over: int = 0) -> Tensor:
    """Keep only the inputs, and run `function` again in backward.

    With `split_over`, the first input is replaced by this rank's share of it until then.
    """
    recording, tape.recording = tape.recording, False
    output = function(*inputs)
    tape.recording = recording
    if split_over and inputs[0]:
        inputs[0].storage = tape.storage(inputs[0].size // split_over)

    def replay(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        if split_over:
            saved[0].storage = tape.storage(saved[0].size)
        outer, tape.nodes = tape.nodes, []
        detached = [tensor and Tensor(tensor.storage, tensor.size, tensor.strided) for tensor in saved]
        again = function(*detached)
        again.edge.grad = grads[0]
        tape.backward()
        tape.nodes = outer
        return [tensor.edge.grad for tensor in detached if tensor]

    tape.record((output,), [tensor for tensor in inputs if tensor], inputs, replay)
    return output


def discard_until_backward(tape: Tape, made: Sequence[Any], last_user: Tensor) -> Tensor:
    """Empty the storages in `made`, and fill them again when the gradient reaches `last_user`."""
    sizes = [storage.bytes for storage in made]
    for storage in made:
        storage.resize(0)

    def refill(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        for storage, size in zip(saved, sizes, strict=True):
            storage.resize(size)
        return grads

    hooked = Tensor(last_user.storage, last_user.size)
    tape.record((hooked,), (last_user,), made, refill)
    return hooked
