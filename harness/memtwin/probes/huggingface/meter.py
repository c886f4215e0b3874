"""The CPU's stand-in for the CUDA allocator's records: every storage that an op returns, for as long as it lives."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from memtwin.probes.attribution import Event, History, charged


class StorageMeter(TorchDispatchMode):
    """Implements `Meter`. What a CPU kernel allocates for itself is not seen: a GPU's kernel has other needs."""

    def __init__(self) -> None:
        super().__init__()
        self._events: list[Event] = []
        self._alive: dict[int, int] = {}
        self._host: dict[int, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        # A tensor made from Python data arrives as the input of this op. Those that are one number stay on the host.
        from_data = op is torch.ops.aten.lift_fresh.default and result.dim()
        given = () if from_data else {storage.data_ptr() for storage in _storages((args, kwargs))}
        # An op on tensors of the host runs there.
        on_host = given and all(address in self._host for address in given)
        for storage in _storages(result):
            address = storage.data_ptr()
            if storage.nbytes() and address not in given and address not in self._alive:
                if on_host:
                    self._host[address] = charged(storage.nbytes())
                self._alive[address] = size = 0 if on_host else charged(storage.nbytes())
                self._events.append(Event(address, size, node=_running_node()))
                weakref.finalize(storage, self._release, address)
        return result

    def _release(self, address: int) -> None:
        self._events.append(Event(address, -self._alive.pop(address)))
        self._host.pop(address, None)

    def move_to_host(self, tensors: Sequence[Any]) -> None:
        """These have been on the host since they were made."""
        for address in {storage.data_ptr() for storage in _storages(tensors)}:
            if self._alive.get(address):
                made = max(index for index, event in enumerate(self._events) if event.address == address)
                self._events[made] = Event(address, 0)
                self._host[address], self._alive[address] = self._alive[address], 0

    def is_on_host(self, tensor: Any) -> bool:
        return any(storage.data_ptr() in self._host for storage in _storages(tensor))

    def host_bytes(self) -> int:
        return sum(self._host.values())

    def restart(self) -> None:
        """Forget all that has been released. Until the model is placed, the CPU stands for the host too."""
        self._events = [Event(address, size) for address, size in self._alive.items()]

    def allocated(self) -> int:
        return sum(self._alive.values())

    def peak(self) -> int:
        return max(History(self._events, ()).levels)

    def reserved_peak(self) -> None:
        return None

    def position(self) -> int:
        return len(self._events)

    def events(self) -> Sequence[Event]:
        return self._events

    def warnings(self) -> Sequence[str]:
        return ()


def _storages(values: Any) -> list[Any]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu"]


def _running_node() -> int | None:
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()
