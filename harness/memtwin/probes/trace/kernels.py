"""Code that allocates differently on a GPU than it would on meta tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import triton.runtime.jit

from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.native.norms import FusedNorm
from memtwin.probes.trace.runtime import always, nothing


def install(tracer: Tracer) -> None:
    def compile_(function: Callable[..., Any] | None = None, **_: Any) -> Any:
        if function is None:
            return compile_

        @wraps(function)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            with tracer.ledger.compiled():
                return function(*args, **kwargs)

        return compiled

    eager_dropout = torch.nn.functional.dropout

    def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        # Only CUDA takes the fused kernel, whose mask is one byte per element.
        if training and 0 < p < 1 and not inplace:
            return torch.native_dropout(input, p, True)[0]
        return eager_dropout(input, p, training, inplace)

    def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        return FusedNorm.apply(input, weight, None)

    torch.compile = torch.jit.script = compile_
    torch.nn.functional.dropout, torch.nn.functional.rms_norm = dropout, rms_norm
    # A Triton kernel writes to tensors that its Python caller has allocated.
    triton.runtime.jit.KernelInterface.__getitem__ = always(nothing)


def install_in_megatron() -> None:
    from megatron.core.fusions import fused_cross_entropy

    gradients = fused_cross_entropy.calculate_gradients
    if not hasattr(gradients, "__wrapped__"):
        return

    def compiled_gradients(softmax: Any, *args: Any) -> Any:
        # Inductor cannot do this function's indexed update in place, and holds a second fp32 copy of the logits.
        _copy = torch.empty_like(softmax)
        return gradients(softmax, *args)

    fused_cross_entropy.calculate_gradients = compiled_gradients
