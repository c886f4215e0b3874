"""CUDA graphs. A graph's activations and outputs lie in its private pool, which PyTorch does not count as allocated."""

from collections.abc import Callable

from memtwin.megatron.twin.model import Model
from memtwin.tape.autograd import Tape, Tensor


def is_graphed(model: Model, scope: str) -> bool:
    settings = model.settings
    return settings.cuda_graph_impl != "none" and scope in (settings.cuda_graph_modules or [scope])


def replayed(tape: Tape, block: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    size = x.size
    tape.rehearse(block, size)
    output = Tensor(tape.storage(0), size)
    tape.record((output,), (x,), (), lambda *_: (tape.storage(0),))
    return output
