"""Lets one process be any rank of a large job: every absent peer behaves like a clone of this rank.

The stand-ins allocate nothing, and leave finite values in every buffer that a peer would have filled.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.testing._internal.distributed.fake_pg import FakeStore


class Work:
    """Like NCCL's handle, this keeps its tensors alive until it is waited for."""

    def __init__(self, *tensors: Any) -> None:
        self._tensors = tensors

    def wait(self, *_: Any, **__: Any) -> bool:
        self._tensors = ()
        return True

    def is_completed(self) -> bool:
        return True


def _collective(fill: Callable[..., None]) -> Callable[..., Work | None]:
    @wraps(fill)
    def call(*args: Any, async_op: bool = False, **kwargs: Any) -> Work | None:
        with torch.no_grad():
            fill(*args, **kwargs)
        return Work(args, kwargs) if async_op else None

    return call


def _shares_storage(one: Any, other: Any) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()


def all_reduce(tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None) -> None:
    # Counts must add up. Floats stay as they are, because repeated sums would overflow fp16.
    if op == dist.ReduceOp.SUM and tensor.dtype in (torch.int32, torch.int64):
        tensor.data.mul_(dist.get_world_size(group))


def all_gather_into_tensor(output_tensor: Any, input_tensor: Any, group: Any = None) -> None:
    if not _shares_storage(output_tensor, input_tensor):
        output_tensor.data.view(dist.get_world_size(group), *input_tensor.shape).copy_(input_tensor)


def reduce_scatter_tensor(output: Any, input: Any, op: Any = None, group: Any = None) -> None:
    if not _shares_storage(output, input):
        output.data.copy_(input.view(dist.get_world_size(group), *output.shape)[dist.get_rank(group)])


def all_gather(tensor_list: list[Any], tensor: Any, group: Any = None) -> None:
    for output in tensor_list:
        if not _shares_storage(output, tensor):
            all_to_all_single(output, tensor)


def reduce_scatter(output: Any, input_list: list[Any], op: Any = None, group: Any = None) -> None:
    output.data.copy_(input_list[dist.get_rank(group)])


def all_to_all_single(
    output: Any, input: Any, output_split_sizes: Any = None, input_split_sizes: Any = None, group: Any = None
) -> None:
    if output.shape == input.shape:
        output.data.copy_(input)
    else:
        _receive(output)


def all_to_all(output_tensor_list: list[Any], input_tensor_list: list[Any], group: Any = None) -> None:
    for output in output_tensor_list:
        output.data.copy_(input_tensor_list[dist.get_rank(group)])


def agree(*_: Any, **__: Any) -> None:
    """A clone already holds what this rank holds."""


def all_gather_object(object_list: list[Any], obj: Any, group: Any = None) -> None:
    object_list[:] = [obj] * len(object_list)


def _receive(tensor: Any) -> None:
    # Not zeros: a norm of zeros multiplies its gradient by 1/sqrt(epsilon), layer after layer.
    if tensor.is_floating_point():
        tensor.data.uniform_(-0.1, 0.1)
    else:
        tensor.data.zero_()


def isend(tensor: Any, *_: Any, **__: Any) -> Work:
    return Work(tensor)


def irecv(tensor: Any, *_: Any, **__: Any) -> Work:
    _receive(tensor)
    return Work(tensor)


def batch_isend_irecv(operations: list[Any]) -> list[Work]:
    return [operation.op(operation.tensor) for operation in operations]


@contextmanager
def _coalescing_manager(*_: Any, **__: Any) -> Iterator[Work]:
    yield Work()


def install() -> None:
    """Replace torch's collectives. Megatron and TE bind some as they are imported, so this comes first."""
    new_group = dist.new_group

    def own_group(ranks: Any = None, **options: Any) -> Any:
        # A large job has thousands of groups, nearly all of them other ranks'.
        if ranks is not None and dist.get_rank() not in ranks:
            return dist.GroupMember.NON_GROUP_MEMBER
        return new_group(ranks, backend="fake", group_desc=options.get("group_desc"))

    fills = {
        all_reduce: ["all_reduce"],
        all_gather_into_tensor: ["all_gather_into_tensor", "_all_gather_base", "all_gather_single"],
        reduce_scatter_tensor: ["reduce_scatter_tensor", "_reduce_scatter_base", "reduce_scatter_single"],
        all_gather: ["all_gather"],
        all_gather_object: ["all_gather_object"],
        reduce_scatter: ["reduce_scatter"],
        all_to_all_single: ["all_to_all_single"],
        all_to_all: ["all_to_all"],
        agree: ["barrier", "broadcast", "broadcast_object_list"],
    }
    stand_ins: dict[str, Any] = {name: _collective(fill) for fill, names in fills.items() for name in names}  # type: ignore[arg-type]
    stand_ins |= {function.__name__: function for function in (isend, irecv, batch_isend_irecv, _coalescing_manager)}
    stand_ins |= {"new_group": own_group, "is_backend_available": lambda backend: True}
    for name, function in stand_ins.items():
        for module in (dist, distributed_c10d):
            if hasattr(module, name):
                setattr(module, name, function)


def join(rank: int, world_size: int) -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)


def are_absent() -> bool:
    return dist.get_backend() == "fake"
