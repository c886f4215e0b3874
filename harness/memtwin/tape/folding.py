"""Runs a block of layers once, and plays any number of like blocks from its spans."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from memtwin.tape.autograd import Path, Span, Tape, Tensor, rounded

Block = Callable[[Tape, int, Tensor, Tensor | None], Tensor]
"""From the number of its first layer, the hidden states and the mask to new hidden states of the same size."""
_FEW_RUNS = 4


class Summary(NamedTuple):
    """A block that starts at layer 0, with its caller holding the input throughout."""

    forward: Span
    backward: Span
    """It starts with the output released and the output's gradient in place, and releases that gradient."""
    backward_with_gradient_held: Span
    saves_input: bool
    saves_mask: bool
    workspaces: dict[Hashable, int]
    remembered: tuple[int, int]
    remembers_graph: bool
    cached: int
    kept_by_graph: int
    keeps_gradient: bool
    """The input's gradient is among those bytes."""


class FoldingTape(Tape):
    def __init__(self, summaries: dict[Hashable, Summary]) -> None:
        super().__init__()
        self.summaries = summaries


def in_turn[T: Hashable](
    run: Callable[..., Tensor],
    width: int,
    blocks: Sequence[T],
    tape: Tape,
    first: int,
    hidden: Tensor,
    mask: Tensor | None,
) -> Tensor:
    """Run blocks of `width` layers each. `run` takes a block, and then a `Block`'s arguments.

    Where kinds alternate, as in a hybrid, the row is cut into stretches that come again, and those are folded whole.
    """
    done = 0
    for stretch, like in groupby(_stretches(blocks)):
        count, length = len(list(like)), len(stretch)
        numbers = range(first + done * width, first + (done + count * length) * width, length * width)
        block = partial(run, stretch[0]) if length == 1 else partial(in_turn, run, width, stretch)
        done += count * length
        comes_again = tape.logs_workspaces and set(blocks[done:]).issuperset(stretch)
        hidden = _repeat(tape, stretch, block, numbers, hidden, mask, comes_again)
    return hidden


def _stretches[T: Hashable](blocks: Sequence[T]) -> list[tuple[T, ...]]:
    """Each ends in the rarest kind. A row with few changes of kind is best taken block by block."""
    if len(list(groupby(blocks))) <= _FEW_RUNS:
        return list(zip(blocks))
    rarest = Counter(blocks[:-1]).most_common()[-1][0]
    ends = [number for number, block in enumerate(blocks[:-1], 1) if block == rarest]
    return [tuple(blocks[start:stop]) for start, stop in pairwise([0, *ends, len(blocks)])]


def _repeat(
    tape: Tape, kind: Hashable, block: Block, layers: range, hidden: Tensor, mask: Tensor | None, comes_again: bool
) -> Tensor:
    """Run `block` at each of `layers`. Blocks of one `kind` must behave alike. A plain tape runs every one."""
    # Until gradients begin to flow, a block saves less than its like do later.
    while layers and not (isinstance(tape, FoldingTape) and hidden.edge.requires_grad):
        hidden, layers = block(tape, layers[0], hidden, mask), layers[1:]
    if not layers:
        return hidden
    assert isinstance(tape, FoldingTape)
    if comes_again or not tape.logs_workspaces:
        return _folded(tape, kind, block, layers, hidden, mask)
    # The last block runs backward first, and has to allocate the workspaces as it goes.
    if len(layers) > 1:
        hidden = _folded(tape, kind, block, layers[:-1], hidden, mask)
    return block(tape, layers[-1], hidden, mask)


def _folded(
    tape: FoldingTape, kind: Hashable, block: Block, layers: range, hidden: Tensor, mask: Tensor | None
) -> Tensor:
    key = (kind, tape.recording, mask is None)
    if key not in tape.summaries:
        tape.summaries[key] = _summarize(tape, block, hidden.size, mask.size if mask else None)
    summary, size, count, path = tape.summaries[key], rounded(hidden.size), len(layers), tape.path
    held = size if summary.saves_input else 0
    if not tape.logs_workspaces:
        for name, workspace in summary.workspaces.items():
            tape.keep(name, workspace)
    tape.remembers_graph |= summary.remembers_graph
    tape.cached += count * summary.cached
    if remembered := summary.remembered[0]:
        saved = summary.remembered[1]
        tape.attributes += (count * saved, lambda: True), (count * (remembered - saved), lambda: False)

    def play(before: int, span: Span, first: int) -> None:
        tape.move_to(_shifted(span.place, first))
        tape.log += before + span.peak, -before - span.peak
        tape.move_to(path)

    def backward(grads: list[Any], _: list[Any]) -> Sequence[Any]:
        incoming = weakref.ref(grads.pop())
        opening = summary.backward_with_gradient_held if incoming() else summary.backward
        level = 0 if incoming() else size
        play(level, opening, layers[-1])
        # From here on each block also releases its input, which the one before had made.
        later = summary.backward_with_gradient_held if summary.keeps_gradient else summary.backward
        level, step = level + opening.net - held, later.net - held
        if count > 1:
            play(level, later, layers[-2])
            play(level + (count - 2) * step, later, layers[0])
        others = count * summary.kept_by_graph - size * summary.keeps_gradient
        tape.log.append(level + (count - 1) * step - (size - held) - others)
        grad = tape.storage(size)
        if summary.kept_by_graph:
            tape.kept_by_graph += [tape.storage(others)] + [grad] * summary.keeps_gradient
        return (grad,)

    # Where nothing saves a block's input, only the latest output is held.
    kept = summary.forward.net - (size - held) if tape.recording else 0
    play((count - 1) * kept + min(count - 1, 1) * (size - held), summary.forward, layers[-1])
    tape.log.append(count * kept - held)
    saves = summary.saves_input and hidden, summary.saves_mask and mask
    return tape.op(hidden.size, hidden, saves=saves, backward=backward)


def _shifted(path: Path, layers: int) -> Path:
    return tuple([part + layers if type(part) is int else part for part in path])


def _summarize(outer: FoldingTape, block: Block, size: int, mask_size: int | None) -> Summary:
    tape = FoldingTape(outer.summaries)
    tape.recording = outer.recording
    hidden, mask = tape.new(size), tape.new(mask_size) if mask_size else None
    start = len(tape.log)
    tape.move_to(outer.path)
    output = block(tape, 0, hidden, mask)
    forward, remembered = tape.span(start), (tape.remembered(), tape.remembers_graph, tape.cached)
    saves_mask = mask is not None and any(saved in (mask, mask.storage) for node in tape.nodes for saved in node[-1])

    edge, input_edge, given, released_at = output.edge, hidden.edge, weakref.ref(hidden.storage), []
    del output, hidden
    saved_input = given() if tape.recording else None
    edge.grad = tape.storage(size)
    # The callback runs just after the release has been logged.
    _watch = weakref.ref(edge.grad, lambda _: released_at.append(len(tape.log) - 1))
    start = len(tape.log)
    tape.backward()
    spans = forward, tape.span(start), tape.span(start, *released_at)
    kept_by_graph = sum(storage.bytes for storage in tape.kept_by_graph), input_edge.grad in tape.kept_by_graph
    return Summary(*spans, saved_input is not None, saves_mask, tape.workspaces, *remembered, *kept_by_graph)
