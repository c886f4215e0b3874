"""What lets a CPU stand for a GPU under DeepSpeed: kernels that keep what a GPU's keep, and a host apart from it."""

from collections.abc import Callable
from typing import Any

import cpuinfo  # type: ignore[import-untyped,import-not-found,unused-ignore]
import deepspeed
import torch
from deepspeed.ops.op_builder.builder import OpBuilder
from deepspeed.ops.op_builder.cpu.no_impl import NotImplementedBuilder
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from memtwin.probes.huggingface.meter import StorageMeter

_OFFLOADED_OPTIMIZER = (
    *("single_partition_of_fp32_groups", "param_buffer_of_bit16_for_cpu_offload_groups", "accumulated_grads_in_cpu"),
    *("temp_grad_buffer_for_cpu_offload", "fp32_partitioned_groups_flat", "grad_partitions_flat_buffer"),
)
"""The attributes under which ZeRO's optimizers keep what they make on `self.device`, which offload sets to the host."""


class _Kernels:
    """DeepSpeed's compiled optimizers work in place, so leaving them out changes values alone."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_: None


def install(hybrid: bool) -> None:
    if hybrid:
        # Its kernels are for generation, which the probe never comes to.
        NotImplementedBuilder.load = lambda *_, **__: _Kernels()
    OpBuilder.load = lambda *_, **__: _Kernels()
    cpuinfo.get_cpu_info = dict
    # DeepSpeed refuses fp16 on a CPU that would be slow at it.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    attention: Any = functional.scaled_dot_product_attention
    # A GPU's attention keeps only the seed of its dropout, and its other dropout a mask of one byte an element.
    functional.scaled_dot_product_attention = lambda *args, **options: attention(*args, **options | {"dropout_p": 0})
    functional.dropout = _dropout


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return torch.native_dropout(input, p, True)[0] if p and training else input


def find_host(engine: Any, meter: StorageMeter) -> None:
    """Tell the meter what DeepSpeed has offloaded so far."""
    outer, tensors = engine.optimizer, []
    if engine.zero_optimization() and engine.zero_use_cpu_optimizer():
        tensors = tree_leaves([getattr(outer, name, None) for name in _OFFLOADED_OPTIMIZER])
        tensors += [tensor.grad for tensor in tensors if torch.is_tensor(tensor) and tensor.is_leaf]
        tensors += tree_leaves(list(outer.optimizer.state.values()))
    meter.move_to_host([*tensors, *getattr(outer, "param_groups_fp16_flat_cpu_memory", ())])


def copy_from_host(meter: StorageMeter) -> None:
    """From here on, moving a tensor from the host to a device makes a copy, as it does where the two differ."""
    move = torch.Tensor.to

    def to(tensor: Any, *args: Any, **options: Any) -> Any:
        target = options.get("device", args[0] if args else None)
        if not (isinstance(target, str | torch.device) and meter.is_on_host(tensor)):
            return move(tensor, *args, **options)
        return torch.empty(tensor.shape, dtype=options.get("dtype", tensor.dtype)).copy_(tensor)

    torch.Tensor.to = to
    deepspeed.get_accelerator().on_accelerator = lambda tensor: not meter.is_on_host(tensor)
