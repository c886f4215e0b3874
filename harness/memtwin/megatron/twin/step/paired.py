"""Expert-parallel overlap: one micro-batch runs forward, node by node, beside another that runs backward."""

from collections.abc import Iterator
from itertools import pairwise, zip_longest
from typing import NamedTuple

from memtwin.megatron.twin.modules.schedule_nodes import FIRST_OF_A_LAYER, Nodes
from memtwin.tape.autograd import Path, Span, Tape

FORWARD, BACKWARD = 0, 1
TURNS = (
    (BACKWARD, "combine"),
    (FORWARD, "attention"),
    (BACKWARD, "mlp"),
    (FORWARD, "dispatch"),
    (BACKWARD, "mlp weights"),
    (BACKWARD, "combine weights"),
    (BACKWARD, "dispatch"),
    (FORWARD, "mlp"),
    (FORWARD, "combine"),
    (BACKWARD, "attention"),
    (BACKWARD, "attention weights"),
)
"""The order in which the nodes of two layers run."""


class Cut(NamedTuple):
    """A pass, as the spans of its nodes."""

    before: Span
    layers: list[dict[str, Span]]
    after: Span


def cut_forward(tape: Tape, start: int) -> Cut:
    *nodes, (_, end) = tape.state(Nodes).forward
    layers: list[dict[str, Span]] = []
    for (name, begins), (_, ends) in pairwise([*nodes, ("", end)]):
        if name == FIRST_OF_A_LAYER or not layers:
            layers.append({})
        layers[-1][name] = tape.span(begins, stop=ends)
    return Cut(tape.span(start, stop=nodes[0][1] if nodes else end), layers, tape.span(end))


def cut_backward(tape: Tape, start: int) -> Cut:
    _, *nodes = tape.state(Nodes).backward
    layers: list[dict[str, Span]] = [{}]
    for (_, begins), (name, ends) in pairwise(nodes):
        layers[-1][name] = tape.span(begins, stop=ends)
        if name == f"{FIRST_OF_A_LAYER} weights":
            layers.append({})
    return Cut(tape.span(start, stop=nodes[0][1]), layers, tape.span(nodes[-1][1]))


def paired(forward: Cut, backward: Cut, received: int = 0) -> tuple[int, str, Path]:
    """The peak of the two together, the direction that holds it, and its place.

    `received` bytes arrive from the neighbouring stages as soon as the layers are done.
    """

    def in_turn() -> Iterator[tuple[int, Span]]:
        yield from ((FORWARD, forward.before), (BACKWARD, backward.before))
        for layers in zip_longest(forward.layers, backward.layers, fillvalue=dict[str, Span]()):
            yield from ((direction, layers[direction][name]) for direction, name in TURNS if name in layers[direction])
        yield FORWARD, Span(received, received, ())
        yield from ((FORWARD, forward.after), (BACKWARD, backward.after))

    level, peaks = 0, []
    for direction, span in in_turn():
        peaks.append((level + span.peak, "forward" if direction == FORWARD else "backward", span.place))
        level += span.net
    return max(peaks, key=lambda peak: peak[0])
