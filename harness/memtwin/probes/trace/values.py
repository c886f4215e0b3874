"""Real contents for small tensors that follow from constants, so that counts and flags read true."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from memtwin.probes.trace.ledger import Allocation, Ledger, source_line

LARGEST_KNOWN_BYTES = 1 << 16

is_meta = torch._C.TensorBase.is_meta.__get__
_empty, _plain = torch.empty, torch.Tensor.__torch_dispatch__


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def allocation_of(tensor: Any) -> Allocation | None:
    return getattr(tensor.untyped_storage(), "allocation", None)


def is_unbuilt(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is _plain and hasattr(tensor.untyped_storage(), "is_unbuilt")


def unwritten(like: Any, dtype: Any) -> Any:
    """The host's copy of a large tensor. Nothing reads it, so it stays unwritten and takes no memory here."""
    copy = _empty(like.shape, dtype=dtype or like.dtype)
    copy.untyped_storage().is_unwritten = True
    return copy


def known(tensor: Any) -> Any:
    """A CPU view of the tensor's contents, or None."""
    if not is_meta(tensor):
        return tensor
    allocation = allocation_of(tensor)
    if allocation is None or allocation.values is None:
        return None
    return _empty(0, dtype=tensor.dtype).set_(allocation.values, tensor.storage_offset(), tensor.shape, tensor.stride())


def can_be_known(tensor: Any, routes: bool) -> bool:
    """Token counts follow from masks and indices of any size, so those are followed where `routes` says so."""
    return tensor.untyped_storage().nbytes() <= LARGEST_KNOWN_BYTES or (routes and not tensor.is_floating_point())


def remember(tensor: Any, contents: Any) -> None:
    """Set the contents of a tensor, unless it is only a part of a storage whose rest is unknown."""
    allocation = allocation_of(tensor)
    if allocation is None:
        return
    if allocation.values is None and tensor.numel() * tensor.element_size() == allocation.nbytes:
        allocation.values = torch.UntypedStorage(allocation.nbytes)
    if allocation.values is not None:
        known(tensor).copy_(contents)


def forget(tensor: Any) -> None:
    if allocation := allocation_of(tensor):
        allocation.values = None


def read_as_sizes(tensor: Any, ledger: Ledger) -> Any:
    """Contents that decide how large a result is. An unknown mask selects everything."""
    contents = known(tensor)
    if contents is None:
        ledger.guessed[source_line()] = None
        return torch.ones(tensor.shape, dtype=tensor.dtype)
    return contents


def read(tensor: Any, ledger: Ledger) -> Any:
    """The contents for the host. Unknown ones read as a healthy run's might: no flag set, every number 1."""
    contents = known(tensor)
    if contents is not None:
        return contents
    line = source_line()
    print(f"trace: guessed a {tensor.dtype} value at {line}", file=sys.stderr)
    if not tensor.is_floating_point() and tensor.dtype != torch.bool:
        # An integer may be a size, and then the guess moves the result.
        ledger.guessed[line] = None
    return torch.full(tensor.shape, tensor.dtype != torch.bool, dtype=tensor.dtype)
