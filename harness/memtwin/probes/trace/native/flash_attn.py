"""What flash-attn 2 allocates, after its `flash_api.cpp`.

Left out: the split-KV buffers of forward passes too small to fill the GPU, and the padding of head sizes that are
no multiple of 8.
"""

from typing import Any

import torch

VERSION = "2.7.4.post1"


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def _forward(query: Any, *_: Any, **__: Any) -> Any:
    *batch, length, heads, _width = query.shape
    out, log_sum_exp = torch.empty_like(query), query.new_empty((*batch, heads, length), dtype=torch.float32)
    return out, log_sum_exp, query.new_empty(0), query.new_empty(2, dtype=torch.int64)


def _backward(grad: Any, query: Any, key: Any, *others: Any, deterministic: bool = False, **_: Any) -> Any:
    length, heads, width = query.shape[-3:]
    if query.dim() == 4:
        batch = len(query)
        rows = (batch * _round_up(length, 128), heads)
    else:
        batch = next(len(starts) for starts in others if starts.dtype == torch.int32) - 1
        rows = (length + 128 * batch, heads)
    row_sums = query.new_empty(rows, dtype=torch.float32)
    splits = -(-torch.cuda.get_device_properties().multi_processor_count // (batch * heads)) if deterministic else 1
    padded_width = _round_up(width, 32) if width <= 192 else 256
    _query_grad_sums = query.new_empty((splits, *rows, padded_width), dtype=torch.float32)
    if key.shape[-2] != heads:
        _key_value_grads_per_head = [key.new_empty((*key.shape[:-2], heads, width)) for _ in range(2)]
    return row_sums


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, starts: Any, deterministic: bool) -> Any:
        out, log_sum_exp, _, random_state = _forward(query)
        ctx.save_for_backward(query, key, value, out, log_sum_exp, random_state)
        ctx.starts, ctx.deterministic = starts, deterministic
        return out

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        inputs = ctx.saved_tensors[:3]
        grads = [torch.empty_like(tensor) for tensor in inputs]
        _backward(grad, *inputs, ctx.starts, deterministic=ctx.deterministic)
        return *grads, None, None


def _attention(query: Any, key: Any, value: Any, *others: Any, deterministic: bool = False, **_: Any) -> Any:
    """Packed sequences have no batch dimension, and give where each document starts."""
    return _Attention.apply(query, key, value, others[0] if query.dim() == 3 else None, deterministic)


def modules() -> dict[str, dict[str, Any]]:
    interface: dict[str, Any] = {}
    for name in ("flash_attn", "flash_attn_varlen"):
        interface[f"{name}_func"] = _attention
        interface[f"_{name}_forward"] = _forward
        interface[f"_{name}_backward"] = _backward
    return {
        "flash_attn": {"__version__": VERSION},
        "flash_attn.flash_attn_interface": interface,
        "flash_attn_2_cuda": {"varlen_bwd": _backward},
    }
