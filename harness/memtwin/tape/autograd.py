"""Shape-only tensors and a small autograd for them.

A storage is charged when it is made and released with its last Python reference, as in PyTorch. So a module's
forward function gets sharing and lifetimes right by holding its tensors in the variables that the real code uses.
"""

import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

Path = tuple[str | int, ...]
"""A module's place in a chunk. Layer numbers are integers."""


def rounded(size: int) -> int:
    """The CUDA allocator hands out multiples of 512 bytes."""
    return (size + 511) & -512


class Span(NamedTuple):
    """What a stretch of the run does to allocated memory, measured from where it starts."""

    net: int
    peak: int
    place: Path


class Storage:
    __slots__ = ("__weakref__", "bytes", "item", "log")
    item: int
    """Set only where its elements are not of the model's dtype, and that matters."""

    def __init__(self, log: list[int], size: int) -> None:
        self.log = log
        self.bytes = size = (size + 511) & -512
        log.append(size)

    def __del__(self) -> None:
        self.log.append(-self.bytes)

    def resize(self, size: int) -> None:
        self.log.append(rounded(size) - self.bytes)
        self.bytes = rounded(size)


class Edge:
    """Where a tensor's gradient collects. It does not keep the tensor alive."""

    __slots__ = ("grad", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.grad: Storage | None = None


class Tensor:
    """`size` bytes of a storage. `strided` says that they are not contiguous."""

    __slots__ = ("edge", "size", "storage", "strided")

    def __init__(self, storage: Storage, size: int, strided: bool = False) -> None:
        self.storage, self.size, self.strided = storage, size, strided
        self.edge = Edge(size)


Backward = Callable[[list[Any], list[Any]], Sequence[Any]]
"""From the outputs' gradients and the saved values to the inputs' gradients, all as storages.

Entries past the inputs are weight gradients, which the gradient buffer absorbs as soon as the op is done.
"""


class Node(NamedTuple):
    path: Path
    outputs: list[Edge]
    inputs: list[Edge]
    saved: list[Any]
    backward: Backward | None


def pass_on(grads: list[Any], _: list[Any]) -> Sequence[Any]:
    """The backward of views, sums and in-place collectives: up to two inputs share the output's gradient."""
    return grads * 2


class Tape:
    def __init__(self) -> None:
        self.log: list[int] = []
        self.path: Path = ()
        self.recording = True
        self.nodes: list[Node] = []
        self.workspaces: dict[Hashable, int] = {}
        self.offloaded: list[Any] = []
        """Groups of saved tensors that are on the host, oldest first."""
        self.offload_groups: Counter[str] = Counter()
        self.kept_groups: Mapping[str, int] = {}
        """For each name, the number of the group that stays on the GPU."""
        self.cached = 0
        """Bytes that the modules run so far each cache for good."""
        self.left_over: list[Any] = []
        """What outlives the backward pass, until the end of the step."""
        self.attributes: list[tuple[int, Callable[[], object]]] = []
        """Bytes that modules keep until their next forward pass, each with a test of whether others hold them too."""
        self.remembers_graph = False
        """One of those has a gradient function, and so keeps the inputs of its graph, with their gradients."""
        self.stranded: list[Storage] = []
        """Such inputs and gradients, left by recompute until the next forward pass."""
        self.rehearsals: list[Span] = []
        """For each, what it holds between its two passes, and its peak."""
        self._positions = [0]
        self._places: list[Path] = [()]

    def storage(self, size: int) -> Storage:
        return Storage(self.log, size)

    def floats(self, count: int) -> Storage:
        storage = self.storage(4 * count)
        storage.item = 4
        return storage

    def new(self, size: int) -> Tensor:
        return Tensor(self.storage(size), size)

    def scratch(self, *sizes: int) -> None:
        """Storages that live together for a moment."""
        total = sum(map(rounded, sizes))
        self.log += total, -total

    def keep(self, name: Hashable, size: int) -> None:
        """A buffer that the rank allocates once and reuses for good."""
        if size > self.workspaces.get(name, 0):
            self.workspaces[name] = rounded(size)

    def fetch_main_grad(self) -> None:
        """A linear layer is about to add to its weight's gradient buffer, which only FSDP has to allocate."""

    def remember(self, *storages: Storage, with_graph: bool = False) -> None:
        """A module stores these on itself. One set exists however many micro-batches are in flight."""
        self.attributes += [(storage.bytes, weakref.ref(storage)) for storage in storages]
        self.remembers_graph |= with_graph

    def remembered(self) -> tuple[int, int]:
        """Those bytes, and the part of them that is now also saved for backward."""
        return sum(size for size, _ in self.attributes), sum(size for size, held in self.attributes if held())

    def record(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], saves: Sequence[Any], backward: Backward | None
    ) -> None:
        """Note an op. Without `backward`, each input gets a fresh gradient of its own size."""
        if self.recording:
            edges = [tensor.edge for tensor in outputs], [tensor.edge for tensor in inputs]
            self.nodes.append(Node(self.path, *edges, list(saves), backward))

    def before_backward(self, action: Callable[[], object]) -> None:
        """Run `action` when the backward pass comes to this point."""

        def backward(*_: list[Any]) -> Sequence[Any]:
            action()
            return ()

        self.record((), (), (), backward)

    def op(self, size: int, *inputs: Tensor, saves: Sequence[Any] = (), backward: Backward | None = None) -> Tensor:
        """An op with one fresh output."""
        output = Tensor(self.storage(size), size)
        self.record((output,), inputs, saves, backward)
        return output

    def copy(self, tensor: Tensor) -> Tensor:
        return self.op(tensor.size, tensor, backward=pass_on)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return self.copy(tensor) if tensor.strided else tensor

    def call[T](self, name: str | int, module: Callable[..., T], *args: Any) -> T:
        """Run a child module. As in PyTorch, its arguments live until it returns."""
        return self.call_at((*self.path, name), module, *args)

    def call_at[T](self, path: Path, module: Callable[..., T], *args: Any) -> T:
        """Run a module that belongs to another."""
        parent = self.path
        self.move_to(path)
        output = module(self, *args)
        self.move_to(parent)
        return output

    def move_to(self, path: Path) -> None:
        self.path = path
        self._positions.append(len(self.log))
        self._places.append(path)

    def backward(self) -> None:
        """Run and drop the recorded ops, last first, releasing in the order of PyTorch's engine."""
        nodes, path = self.nodes, self.path
        while nodes:
            place, outputs, inputs, saved, rule = nodes.pop()
            if place is not self.path:
                self.move_to(place)
            grads = [edge.grad for edge in outputs]
            for edge in outputs:
                edge.grad = None
            results = list(rule(grads, saved) if rule else [self.storage(edge.size) for edge in inputs])
            del grads, saved
            for index, edge in enumerate(inputs):
                if edge.grad is None:
                    edge.grad = results[index]
                else:
                    # Releasing first makes the sum free exactly when PyTorch can do it in place.
                    edge.grad = None
                    edge.grad = self.storage(edge.size)
                results[index] = None
            del results
        self.move_to(path)

    def rehearse(self, function: Callable[[Tensor], Tensor], size: int) -> None:
        """Run `function` forward and backward, for what it keeps for good. Its other allocations leave the log."""
        lengths, outer, self.nodes = (len(self.log), len(self._positions)), self.nodes, []
        workspaces, self.workspaces = self.workspaces, {}
        output = function(Tensor(self.storage(0), size))
        held = sum(self.log[lengths[0] :])
        output.edge.grad = self.storage(0)
        self.backward()
        del output
        needed, self.workspaces = self.workspaces, workspaces
        if "cublas" in needed:
            needed["cublas, on the streams of warm-up and capture"] = 2 * needed.pop("cublas")
        for name, workspace in needed.items():
            self.keep(name, workspace)
        self.rehearsals.append(self.span(lengths[0])._replace(net=held))
        self.nodes = outer
        del self.log[lengths[0] :], self._positions[lengths[1] :], self._places[lengths[1] :]

    def span(self, start: int, without: int | None = None) -> Span:
        """The log from `start` on, as if its entry number `without` had not happened."""
        changes = self.log[start:]
        if without is not None:
            changes[without - start] = 0
        levels = list(accumulate(changes, initial=0))
        peak = max(levels)
        moment = start + levels.index(peak) - 1
        return Span(levels[-1], peak, self._places[max(bisect_right(self._positions, moment) - 1, 0)])
