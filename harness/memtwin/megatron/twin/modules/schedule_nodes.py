"""The nodes into which expert-parallel overlap cuts a pass, so that it can run those of two passes by turns.

Each node is an autograd graph of its own. It keeps its input, and the gradient that it is given, until it is done.
"""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.tape.autograd import Storage, Tape, Tensor

FIRST_OF_A_LAYER = "attention"


class Nodes:
    """Where they stand on a tape."""

    def __init__(self) -> None:
        self.forward: list[tuple[str, int]] = []
        """Each node, and the place in the log where its forward pass begins."""
        self.backward: list[tuple[str, int]] = []
        """Each node, and where its backward pass ends. Its delayed weight gradients count as a node after it."""
        self.to_free: Storage | None = None
        self.gradient: list[Any] = []
        self.until_layer_is_done: list[Any] = []
        self.delayed: list[Any] = []
        self.plan: list[Any] = []
        self.follows_sent_output = False


def begin(tape: Tape, model: Model, name: str, x: Tensor, frees_input: bool = False, keeps: bool = True) -> Tensor:
    """End the running node, and begin the next with `x` as its input. Without overlap this does nothing."""
    if not (model.runs_in_nodes and tape.recording) or tape.is_in_backward:
        return x
    nodes, is_outermost = tape.state(Nodes), name in (FIRST_OF_A_LAYER, "loss")
    if nodes.to_free:
        nodes.to_free.resize(0)
    nodes.to_free = x.storage if frees_input else None
    edge = x.edge
    nodes.forward.append((name, len(tape.log)))

    def hand_on(grads: list[Any], _: list[Any]) -> Sequence[Any]:
        nodes.gradient = list(grads)
        if is_outermost:
            nodes.until_layer_is_done = list(grads)
        if nodes.follows_sent_output:
            # The schedule holds the output that it sent, so that node's graph, and so its input's gradient.
            nodes.plan += grads
        nodes.follows_sent_output = not keeps
        return grads

    def finish() -> None:
        if not edge.requires_grad:
            hand_on([], [])
        nodes.backward.append((name, len(tape.log)))
        nodes.delayed.clear()
        nodes.backward.append((f"{name} weights", len(tape.log)))

    tape.before_backward(finish)
    detached = Tensor(x.storage, x.size, x.strided)
    tape.record((detached,), (x,), (keeps and x,), hand_on)
    return detached


def carried(tape: Tape, model: Model, x: Tensor) -> Tensor:
    """A result of a layer's first node that its last node uses. The layer keeps it, and a copy of its gradient."""
    if not (model.runs_in_nodes and tape.recording):
        return x

    def backward(_: list[Any], saved: list[Any]) -> Sequence[Any]:
        grad = tape.storage(saved[0].size)
        tape.state(Nodes).until_layer_is_done += saved[0], grad
        return (grad,)

    detached = Tensor(x.storage, x.size)
    tape.record((detached,), (x,), (x,), backward)
    return detached


def delay(tape: Tape, model: Model, *factors: object) -> bool:
    """Under `--delay-wgrad-compute`, what a weight's gradient is the product of waits until its node is done."""
    if model.settings.delay_wgrad_compute:
        tape.state(Nodes).delayed += factors
    return model.settings.delay_wgrad_compute
