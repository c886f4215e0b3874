"""Shape-only tensors and a small autograd for them.

A storage is charged when it is made and released with its last Python reference, as in PyTorch. So a module's
forward function gets sharing and lifetimes right by holding its tensors in the variables that the real code uses.
"""

import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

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

    __slots__ = ("grad", "requires_grad", "size")

    def __init__(self, size: int) -> None:
        self.size, self.requires_grad = size, True
        self.grad: Storage | None = None


class Tensor:
    """`size` bytes of a storage. `strided` says that they are not contiguous."""

    __slots__ = ("edge", "size", "storage", "strided")

    def __init__(self, storage: Storage, size: int, strided: bool = False) -> None:
        self.storage, self.size, self.strided = storage, size, strided
        self.edge = Edge(size)

    def detach(self) -> "Tensor":
        """The same bytes as the start of a new graph, which computes a gradient for them if this one does."""
        other = Tensor(self.storage, self.size, self.strided)
        other.edge.requires_grad = self.edge.requires_grad
        return other


Backward = Callable[[list[Any], list[Any]], Sequence[Any]]
"""From the outputs' gradients and the saved values to the inputs' gradients, all as storages.

Entries past the inputs are weight gradients, which the gradient buffer absorbs as soon as the op is done.
"""


Node = tuple[Path, list[Edge], list[Edge], Backward | None, list[Any]]
"""An op: its place, its outputs, its inputs, its backward function, and what it has saved."""


class Weight(Protocol):
    @property
    def requires_grad(self) -> bool: ...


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
        self.logs_workspaces = False
        """They enter the log as they are first used, as happens in step 1."""
        self.is_in_backward = False
        self.cached = 0
        """Bytes that the modules run so far each cache for good."""
        self.left_over: list[Any] = []
        """What outlives the backward pass, until the end of the step."""
        self.attributes: list[tuple[int, Callable[[], object]]] = []
        """Bytes that modules keep until their next forward pass, each with a test of whether others hold them too."""
        self.remembers_graph = False
        """One of those has a gradient function, and so keeps the inputs of its graph, with their gradients."""
        self.kept_by_graph: list[Storage] = []
        """Such inputs and gradients, left by recompute until the next forward pass."""
        self._states: dict[type, Any] = {}
        self._positions = [0]
        self._places: list[Path] = [()]

    def state[T](self, kind: type[T]) -> T:
        """What a feature has to keep track of during one run. Each tape has one object of each `kind`."""
        state: T = self._states[kind] if kind in self._states else self._states.setdefault(kind, kind())
        return state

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
        if size > (before := self.workspaces.get(name, 0)):
            self.workspaces[name] = rounded(size)
            if self.logs_workspaces:
                self.log.append(rounded(size) - before)

    def release_from_last_step(self, size: int) -> None:
        """The first forward pass of a step releases so many bytes here. That shows only in modules' own figures."""

    def hold_through_checkpoint(self, storage: Storage) -> None:
        """Until the running checkpoint's first pass ends. The second needs more, so this too shows only in modules."""

    def before_weight_gradient(self) -> None:
        """An op is about to add to its weight's gradient buffer. A tape that allocates those on demand does so here."""

    def remember(self, *storages: Storage, with_graph: bool = False) -> None:
        """A module stores these on itself. One set exists however many micro-batches are in flight."""
        self.attributes += [(storage.bytes, weakref.ref(storage)) for storage in storages]
        self.remembers_graph |= with_graph

    def remembered(self) -> tuple[int, int]:
        """Those bytes, and the part of them that is now also saved for backward."""
        return sum(size for size, _ in self.attributes), sum(size for size, held in self.attributes if held())

    def record(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        saves: Sequence[Any],
        backward: Backward | None,
        weights: Sequence[Weight] = (),
        saves_for_weights: Sequence[Any] = (),
    ) -> None:
        """Note an op. Without `backward`, each input gets a fresh gradient of its own size.

        `saves_for_weights` come first among the saved values, each as None where the weights are frozen. An op with
        nothing to compute a gradient for is not noted, and saves nothing.
        """
        if not self.recording:
            return
        trains = False
        for weight in weights:
            trains |= weight.requires_grad
        edges, needed = [], trains or not (inputs or weights)
        for tensor in inputs:
            edges.append(tensor.edge)
            needed |= tensor.edge.requires_grad
        if needed:
            saved = [*(saves_for_weights if trains else [None] * len(saves_for_weights)), *saves]
            self.nodes.append((self.path, [tensor.edge for tensor in outputs], edges, backward, saved))
        else:
            for tensor in outputs:
                tensor.edge.requires_grad = False

    def before_backward(self, action: Callable[[], object]) -> None:
        """Run `action` when the backward pass comes to this point."""

        def backward(*_: list[Any]) -> Sequence[Any]:
            action()
            return ()

        self.record((), (), (), backward)

    def holding_gradient(self, tensor: Tensor, held: list[Any]) -> Tensor:
        """The same tensor. Its gradient goes into `held`, and so lives until that is cleared."""

        def backward(grads: list[Any], _: list[Any]) -> Sequence[Any]:
            held.extend(grads)
            return grads

        watched = Tensor(tensor.storage, tensor.size)
        self.record((watched,), (tensor,), (), backward)
        return watched

    def op(
        self,
        size: int,
        *inputs: Tensor,
        weights: Sequence[Weight] = (),
        saves: Sequence[Any] = (),
        saves_for_weights: Sequence[Any] = (),
        backward: Backward | None = None,
    ) -> Tensor:
        """An op with one fresh output."""
        output = Tensor(self.storage(size), size)
        self.record((output,), inputs, saves, backward, weights, saves_for_weights)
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
        nodes, path, was_in_backward, self.is_in_backward = self.nodes, self.path, self.is_in_backward, True
        while nodes:
            place, outputs, inputs, rule, saved = nodes.pop()
            if place is not self.path:
                self.move_to(place)
            grads = [edge.grad for edge in outputs]
            for edge in outputs:
                edge.grad = None
            results = list(rule(grads, saved) if rule else [self.storage(edge.size) for edge in inputs])
            del grads, saved
            for index, edge in enumerate(inputs):
                if edge.grad is None:
                    edge.grad = results[index] if edge.requires_grad else None
                else:
                    # Releasing first makes the sum free exactly when PyTorch can do it in place.
                    edge.grad = None
                    edge.grad = self.storage(edge.size)
                results[index] = None
            del results
        self.move_to(path)
        self.is_in_backward = was_in_backward

    def run_aside(self, function: Callable[[Tensor], Tensor], size: int) -> tuple[Span, dict[Hashable, int]]:
        """Run `function` forward and backward, and take that out of the log again.

        Gives what it holds between its two passes with its peak, and the workspaces that it needs.
        """
        start, moves = len(self.log), len(self._positions)
        nodes, workspaces, self.nodes, self.workspaces = self.nodes, self.workspaces, [], {}
        output = function(Tensor(self.storage(0), size))
        held = sum(self.log[start:])
        output.edge.grad = self.storage(0)
        self.backward()
        del output
        found = self.span(start)._replace(net=held), self.workspaces
        self.nodes, self.workspaces = nodes, workspaces
        del self.log[start:], self._positions[moves:], self._places[moves:]
        return found

    def span(self, start: int, without: int | None = None, stop: int | None = None) -> Span:
        """The log from `start` on, as if its entry number `without` had not happened."""
        changes = self.log[start:stop]
        if without is not None:
            changes[without - start] = 0
        levels = list(accumulate(changes, initial=0))
        peak = max(levels)
        moment = start + levels.index(peak) - 1
        return Span(levels[-1], peak, self._places[max(bisect_right(self._positions, moment) - 1, 0)])
