"""Activations that wait for their backward pass on the host. These tapes run every layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from memtwin.twin.model import Model
from memtwin.twin.tape import Node, Storage, Tape, Tensor

LAYER_OFFLOAD_MINIMUM = 256 * 1024
"""Elements below which TE leaves a tensor on the GPU."""


class Offloaded:
    """The large tensors that some ops have saved. The ops get empty stand-ins, which `reload` fills.

    A tensor that something else holds too stays on the GPU, and then comes back as a second copy.
    """

    def __init__(self, tape: Tape, nodes: Sequence[Node], least_bytes: int, shares_copies: bool) -> None:
        self._sizes: list[tuple[Storage, int]] = []
        copies: dict[int, Storage] = {}

        def stand_in(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [stand_in(item) for item in value]
            storage = value.storage if isinstance(value, Tensor) else value
            if not isinstance(storage, Storage):
                return value
            size = value.size if isinstance(value, Tensor) and not shares_copies else storage.bytes
            if size < least_bytes:
                return value
            if id(storage) not in copies or not shares_copies:
                copies[id(storage)] = tape.storage(0)
                self._sizes.append((copies[id(storage)], size))
            return Tensor(copies[id(storage)], value.size) if isinstance(value, Tensor) else copies[id(storage)]

        # All are replaced before any is released, so that no address comes twice.
        for node, saved in [(node, stand_in(node.saved)) for node in nodes]:
            node.saved[:] = saved

    def reload(self) -> list[Storage]:
        sizes, self._sizes = self._sizes, []
        for storage, size in sizes:
            storage.resize(size)
        return [storage for storage, _ in sizes]


def _before_backward(tape: Tape, action: Callable[[], object]) -> None:
    """Run `action` when the backward pass comes to this point."""

    def backward(*_: list[Any]) -> Sequence[Any]:
        action()
        return ()

    tape.record((), (), (), backward)


def layers_with_offload(
    tape: Tape, model: Model, layers: Sequence[Callable[[Tensor], Tensor]], hidden: Tensor
) -> Tensor:
    """`--cpu-offloading-num-layers`. The first layers leave as late, and return as early, as keeps the rest's size."""
    on_gpu = len(layers) - model.settings.cpu_offloading_num_layers
    starts, away, held = [], dict[int, Offloaded](), dict[int, list[Storage]]()

    def turn_to(number: int) -> None:
        # A layer's reloaded tensors are released together, when it is done.
        held.pop(number + 1, None)
        if (early := number - on_gpu + 1) in away:
            held[early] = away[early].reload()

    _before_backward(tape, held.clear)
    for number, layer in enumerate(layers):
        starts.append(len(tape.nodes))
        if (leaving := number - on_gpu) >= 0:
            nodes = tape.nodes[starts[leaving] : starts[leaving + 1]]
            away[leaving] = Offloaded(tape, nodes, LAYER_OFFLOAD_MINIMUM * model.item, shares_copies=True)
        hidden = layer(hidden)
        _before_backward(tape, partial(turn_to, number))
    return hidden


class Group:
    """One use of a module that `--offload-modules` may name. Make it before the module runs, and then `commit` it.

    Whenever the backward pass leaves a group, the latest one that is still on the host is fetched.
    """

    def __init__(self, tape: Tape, model: Model, name: str) -> None:
        settings = model.settings
        self._tape, self._name, self._least_bytes = tape, name, settings.min_offloaded_tensor_size * model.item
        self._is_on = settings.fine_grained_activation_offloading and name in (settings.offload_modules or ())
        self._is_on &= tape.recording
        self._nodes: Sequence[Node] | None = None
        if self._is_on:
            waiting = tape.offloaded
            _before_backward(tape, lambda: waiting and waiting.pop().reload())
            self._start = len(tape.nodes)

    def end(self) -> None:
        """Where the module ends before its group is committed."""
        if self._is_on:
            self._nodes = self._tape.nodes[self._start :]

    def commit(self, *emptied: Tensor) -> None:
        """`emptied` are released at once, whoever holds them."""
        tape = self._tape
        if not self._is_on:
            return
        tape.offload_groups[self._name] += 1
        nodes, self._nodes = tape.nodes[self._start :] if self._nodes is None else self._nodes, None
        if tape.offload_groups[self._name] == tape.kept_groups.get(self._name):
            return
        offloaded = Offloaded(tape, nodes, self._least_bytes, shares_copies=False)
        tape.offloaded.append(offloaded)
        _before_backward(tape, offloaded.reload)
        for tensor in emptied:
            if tensor.size >= self._least_bytes:
                tensor.storage.resize(0)
