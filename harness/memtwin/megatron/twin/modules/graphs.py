"""CUDA graphs. A graph's activations and outputs lie in its private pool, which PyTorch does not count as allocated."""

from collections.abc import Callable, Hashable

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.schedule_nodes import Nodes
from memtwin.tape.autograd import Span, Tape, Tensor


class Captured(list[Span]):
    """For each graph that a tape has met, what it holds between its two passes, and its peak."""

    workspaces: frozenset[Hashable] = frozenset()


def is_graphed(model: Model, scope: str) -> bool:
    settings = model.settings
    return settings.cuda_graph_impl != "none" and scope in (settings.cuda_graph_modules or [scope])


def graphs_router(model: Model) -> bool:
    """A partial graph of a layer with experts ends before the dispatch. It has the norm, router and shared expert."""
    return model.settings.cuda_graph_impl != "none" and "moe_router" in model.settings.cuda_graph_modules


def replayed(tape: Tape, block: Callable[[Tensor], Tensor], x: Tensor, size: int | None = None) -> Tensor:
    """`size` is the output's, where that is not the input's."""

    def captured(given: Tensor) -> Tensor:
        # What it delays of its weights' gradients lies in the pool too.
        tape.before_backward(tape.state(Nodes).delayed.clear)
        return block(given)

    span, workspaces = tape.run_aside(captured, x.size)
    tape.state(Captured).append(span)
    if "cublas" in workspaces:
        workspaces["cublas, on the streams of warm-up and capture"] = 2 * workspaces.pop("cublas")
    tape.state(Captured).workspaces |= frozenset(workspaces)
    for name, workspace in workspaces.items():
        tape.keep(name, workspace)
    output = Tensor(tape.storage(0), size or x.size)
    tape.record((output,), (x,), (), lambda *_: (tape.storage(0),))
    return output
