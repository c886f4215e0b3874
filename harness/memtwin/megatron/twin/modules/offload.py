"""Activations that wait for their backward pass on the host. These tapes run every layer."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.tape.autograd import Node, Storage, Tape, Tensor

LAYER_OFFLOAD_MINIMUM = 256 * 1024
"""Elements below which TE leaves a tensor on the GPU."""


def pinned(size: int) -> int:
    """torch's allocator of pinned memory hands out powers of two."""
    return 1 << (size - 1).bit_length() if size else 0


class Offloaded:
    """The large tensors that some ops have saved. The ops get empty stand-ins, which `reload` fills.

    A tensor that something else holds too stays on the GPU, and then comes back as a second copy.
    """

    def __init__(self, tape: Tape, model: Model, nodes: Sequence[Node], least: int, shares_copies: bool) -> None:
        self._tape, self._item, self._least, self._shares_copies = tape, model.item, least, shares_copies
        self._sizes: list[tuple[Storage, int]] = []
        self._held: list[Storage] = []
        copies: dict[int, Storage] = {}
        # All are replaced before any is released, so that no address comes twice.
        for saved, stand_ins in [(saved, self._stand_in(saved, copies)) for *_, saved in nodes]:
            saved[:] = stand_ins
        tape.state(Offloading).host_bytes += sum(pinned(size) for _, size in self._sizes)

    @property
    def bytes(self) -> int:
        return sum(size for _, size in self._sizes)

    def _stand_in(self, value: Any, copies: dict[int, Storage]) -> Any:
        if isinstance(value, list | tuple):
            return [self._stand_in(item, copies) for item in value]
        storage = value.storage if isinstance(value, Tensor) else value
        if not isinstance(storage, Storage):
            return value
        if self._shares_copies and isinstance(value, Tensor) and value.strided:
            # TE offloads only contiguous tensors.
            return value
        size = value.size if isinstance(value, Tensor) and not self._shares_copies else storage.bytes
        if size < self._least * getattr(storage, "item", self._item):
            return value
        if id(storage) not in copies or not self._shares_copies:
            copies[id(storage)] = self._tape.storage(0)
            self._sizes.append((copies[id(storage)], size))
        return Tensor(copies[id(storage)], value.size) if isinstance(value, Tensor) else copies[id(storage)]

    def like(self) -> "Offloaded":
        """The same tensors of another micro-batch."""
        other = copy(self)
        other._sizes = [(self._tape.storage(0), size) for _, size in self._sizes]
        other._held = [storage for storage, _ in other._sizes]
        return other

    def reload(self) -> list[Storage]:
        sizes, self._sizes = self._sizes, []
        for storage, size in sizes:
            storage.resize(size)
        return [storage for storage, _ in sizes]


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

    tape.before_backward(held.clear)
    for number, layer in enumerate(layers):
        starts.append(len(tape.nodes))
        if (leaving := number - on_gpu) >= 0:
            nodes = tape.nodes[starts[leaving] : starts[leaving + 1]]
            away[leaving] = Offloaded(tape, model, nodes, LAYER_OFFLOAD_MINIMUM, shares_copies=True)
        hidden = layer(hidden)
        tape.before_backward(partial(turn_to, number))
    return hidden


class Offloading:
    """Where offloading stands on a tape."""

    def __init__(self) -> None:
        self.on_host: list[Offloaded] = []
        """Oldest first."""
        self.host_bytes = 0
        self.groups = Counter[str]()
        self.kept_groups: Mapping[str, int] = {}
        """For each name, the number of the group that stays on the GPU."""


class Group:
    """One use of a module that `--offload-modules` may name. Make it before the module runs, and then `commit` it.

    Whenever the backward pass leaves a group, the latest one that is still on the host is fetched.
    """

    def __init__(self, tape: Tape, model: Model, name: str) -> None:
        settings = model.settings
        self._tape, self._name, self._model = tape, name, model
        self._is_on = settings.fine_grained_activation_offloading and name in (settings.offload_modules or ())
        self._is_on &= tape.recording
        self._nodes: Sequence[Node] | None = None
        self._is_offloaded = False
        if self._is_on:
            waiting = tape.state(Offloading).on_host
            tape.before_backward(lambda: waiting and waiting.pop().reload())
            self._start = len(tape.nodes)

    def end(self) -> None:
        """Where the module ends before its group is committed."""
        if self._is_on:
            self._nodes = self._tape.nodes[self._start :]

    def commit(self, *emptied: Tensor) -> None:
        """`emptied` are released at once, whoever holds them."""
        if not self._is_on:
            return
        tape, least, state = self._tape, self._model.settings.min_offloaded_tensor_size, self._tape.state(Offloading)
        state.groups[self._name] += 1
        nodes, self._nodes = tape.nodes[self._start :] if self._nodes is None else self._nodes, None
        if state.groups[self._name] == state.kept_groups.get(self._name):
            return
        offloaded = Offloaded(tape, self._model, nodes, least, shares_copies=False)
        if self._model.settings.delay_offload_until_cuda_graph:
            # A layer's tensors then leave only as the next layer begins.
            tape.keep(("delayed offload", self._name), offloaded.bytes)
        state.on_host.append(offloaded)
        tape.before_backward(offloaded.reload)
        self._is_offloaded = True
        self.empty(*emptied)

    def empty(self, *tensors: Tensor) -> None:
        """Release those that the group has offloaded, whoever holds them."""
        for tensor in tensors:
            if self._is_offloaded and tensor.size >= self._model.settings.min_offloaded_tensor_size * self._model.item:
                tensor.storage.resize(0)


def fetch_ahead(state: Offloading) -> list[Offloaded]:
    """Begin a backward pass that follows another chunk's, which has fetched one group of each name for it.

    It does the same for the next. Those groups are returned, and last as long as they are held.
    """
    first = state.on_host[-len(state.groups) :]
    following = [group.like() for group in first]
    state.on_host[:] = following + state.on_host[: -len(first)]
    for group in first:
        group.reload()
    return following
