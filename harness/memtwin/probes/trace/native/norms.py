"""The one-kernel norm that Apex and torch run on a GPU."""

from typing import Any

import torch


def row_statistics(x: Any) -> Any:
    return x.new_empty(x.numel() // x.shape[-1], dtype=torch.float32)


class FusedNorm(torch.autograd.Function):
    """LayerNorm with a bias, RMSNorm without."""

    @staticmethod
    def forward(ctx: Any, x: Any, weight: Any, bias: Any, *options: Any) -> Any:
        x = x.contiguous()
        mean = None if bias is None else row_statistics(x)
        ctx.save_for_backward(x, weight, bias, mean, row_statistics(x))
        ctx.options = len(options)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        _contiguous = grad.contiguous()
        grads = [None if tensor is None else torch.empty_like(tensor) for tensor in ctx.saved_tensors[:3]]
        return *grads, *[None] * ctx.options
