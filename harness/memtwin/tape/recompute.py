"""Two kinds of activation checkpoint: one keeps its output, and one does not."""

from collections.abc import Callable, Sequence
from typing import Any

from memtwin.tape.autograd import Tape, Tensor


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
        detached = [tensor and tensor.detach() for tensor in saved]
        tape.remembers_graph = False
        again = function(*detached)
        keeps_graph = tape.remembers_graph
        again.edge.grad = grads[0]
        tape.backward()
        tape.nodes = outer
        results: list[Any] = [tensor.edge.grad for tensor in detached if tensor]
        # Gradients that are views of one storage are copied as the inputs take them.
        sizes = [tensor.size for tensor in detached if tensor]
        results = [
            tape.storage(size) if grad and results.count(grad) > 1 else grad
            for grad, size in zip(results, sizes, strict=True)
        ]
        if keeps_graph:
            # The input is about to be released, so a storage of its size stands in for it.
            del again
            tape.kept_by_graph += results[0], tape.storage(saved[0].size)
        return results

    tape.record((output,), [tensor for tensor in inputs if tensor], inputs, replay)
    return output


def checkpoint_without_output(
    tape: Tape, function: Callable[..., Sequence[Tensor]], *inputs: Tensor
) -> tuple[Sequence[Tensor], Callable[[Tensor], Tensor]]:
    """Keep the inputs and not even the outputs, which their users have saved.

    Gives the outputs, and a function to call on the result of their last user. That empties them, and `function`
    runs again when the gradient reaches that result.
    """
    recording, tape.recording = tape.recording, False
    outputs = function(*inputs)
    tape.recording = recording
    path, storages, replay = tape.path, [output.storage for output in outputs], list[Any]()

    def backward(grads: list[Any], _: list[Any]) -> Sequence[Any]:
        detached, again, nodes = replay
        replay.clear()
        for output, grad in zip(again, grads, strict=True):
            output.edge.grad = grad
        outer, tape.nodes = tape.nodes, nodes
        tape.backward()
        tape.nodes = outer
        return [tensor.edge.grad for tensor in detached]

    def refill(grads: list[Any], _: list[Any]) -> Sequence[Any]:
        outer, tape.nodes = tape.nodes, []
        detached = [tensor.detach() for tensor in saved]
        tape.move_to(path)
        replay.extend((detached, function(*detached), tape.nodes))
        tape.nodes = outer
        return grads

    def discard(last_result: Tensor) -> Tensor:
        for storage in storages:
            storage.resize(0)
        hooked = Tensor(last_result.storage, last_result.size)
        tape.record((hooked,), (last_result,), (), refill)
        return hooked

    tape.record(outputs, inputs, inputs, backward)
    if not outputs[0].edge.requires_grad:
        return outputs, lambda last_result: last_result
    saved = tape.nodes[-1][-1] if recording else []
    return outputs, discard
