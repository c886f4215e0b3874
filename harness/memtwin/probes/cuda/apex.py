"""PyTorch code for the kernels of Apex that Megatron calls, on a machine without Apex.

Turning those fusions off would measure another job. Each of these computes what its kernel does, and keeps and returns
the same tensors. Besides them, it takes at most `SCRATCH_BYTES` or one number for each row of its input.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch

SCRATCH_BYTES = 2**20

_used: set[str] = set()


def _stands_in_for(kernel: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def noted(*args: Any) -> Any:
            _used.add(kernel)
            return function(*args)

        return noted

    return decorate


@_stands_in_for("gradient accumulation")
def accumulate_weight_gradient(input: Any, grad_output: Any, main_grad: Any) -> None:
    input, grad_output = input.view(-1, input.shape[-1]), grad_output.view(-1, grad_output.shape[-1]).t()
    if main_grad.dtype == input.dtype:
        main_grad.addmm_(grad_output, input)
        return
    # The product has the input's dtype, so it cannot be summed in place. A few rows at a time take little room.
    rows = max(1, SCRATCH_BYTES // (input.shape[1] * input.element_size()))
    for sums, grads in zip(main_grad.split(rows), grad_output.split(rows), strict=True):
        sums.add_(grads @ input)


@_stands_in_for("softmax")
def causal_softmax(scores: Any, scale: Any) -> Any:
    masked = scores.new_full(scores.shape, -torch.inf).triu_(1).add_(scores, alpha=float(scale))
    return torch.softmax(masked, -1, out=masked)


@_stands_in_for("softmax")
def masked_softmax(scores: Any, mask: Any, scale: Any) -> Any:
    masked = scores * float(scale)
    if mask is not None:
        masked.masked_fill_(mask, -10000.0)
    return torch.softmax(masked, -1, out=masked)


def softmax_gradient(grad: Any, probs: Any, scale: Any) -> Any:
    """In the place of `grad`."""
    grad = grad.contiguous().mul_(probs)
    return grad.addcmul_(probs, grad.sum(-1, keepdim=True), value=-1).mul_(float(scale))


class LayerNorm:
    """On a GPU, torch's is one kernel too, and saves the same: the input and two floats for each row."""

    @staticmethod
    @_stands_in_for("LayerNorm")
    def forward(input: Any, weight: Any, bias: Any, shape: Any, epsilon: float) -> Any:
        return torch.nn.functional.layer_norm(input.contiguous(), shape, weight, bias, epsilon)

    apply = forward


def _softmax(forward: Callable[..., Any]) -> dict[str, Any]:
    return {"forward": forward, "backward": softmax_gradient, "get_batch_per_block": _batch_per_block}


def _batch_per_block(queries: int, keys: int, batch: int, heads: int) -> int:
    """The rows that a block of 128 threads takes. Megatron fuses only where they come out even."""
    width = 1 << (keys - 1).bit_length()
    return 128 // min(width, 32) * (2 if width <= 128 else 1)


def install() -> None:
    """Comes before Megatron's import. What the machine has of Apex stays."""
    modules: dict[str, dict[str, Any]] = {
        "fused_weight_gradient_mlp_cuda": {
            "wgrad_gemm_accum_fp16": accumulate_weight_gradient,
            "wgrad_gemm_accum_fp32": accumulate_weight_gradient,
        },
        "scaled_upper_triang_masked_softmax_cuda": _softmax(causal_softmax),
        "scaled_masked_softmax_cuda": _softmax(masked_softmax),
        "scaled_softmax_cuda": _softmax(lambda scores, scale: masked_softmax(scores, None, scale)),
    }
    modules = {name: members for name, members in modules.items() if not find_spec(name)}
    if not find_spec("apex"):
        modules |= {"apex": {}, "apex.normalization.fused_layer_norm": {"FusedLayerNormAffineFunction": LayerNorm}}
    for name, members in modules.items():
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(sys.modules[name]).update(members)


def warnings() -> list[str]:
    if not _used:
        return []
    return [
        f"Apex is not installed. For its fused {' and '.join(sorted(_used))}, PyTorch code that allocates alike ran."
    ]
