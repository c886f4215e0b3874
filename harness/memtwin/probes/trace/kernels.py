"""Code that allocates differently on a GPU than it would on meta tensors."""

from typing import Any

import torch

from memtwin.probes import hooks
from memtwin.probes.trace import compiler, launches
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.native.norms import FusedNorm
from memtwin.probes.trace.runtime import always, nothing


def install(tracer: Tracer) -> None:
    eager_dropout = torch.nn.functional.dropout

    def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        # Only CUDA takes the fused kernel, whose mask is one byte per element.
        if training and 0 < p < 1 and not inplace:
            return torch.native_dropout(input, p, True)[0]
        return eager_dropout(input, p, training, inplace)

    def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        return FusedNorm.apply(input, weight, None)

    compiler.install(tracer)
    launches.install(tracer)
    torch.nn.functional.dropout, torch.nn.functional.rms_norm = dropout, rms_norm


def _share_storage(target: Any, source: Any) -> None:
    """Megatron compiles C++ for this: two storages over one allocation, which lives as long as either."""
    storage, shared = target.untyped_storage(), source.untyped_storage()
    torch._C.StorageBase.resize_(storage, shared.nbytes())
    storage.allocation = shared.allocation


def install_in_megatron() -> None:
    # On Hopper FLA refuses its Triton kernel for its numerics, and asks for TileLang's, which has the same outputs.
    hooks.replace("fla.ops.common.chunk_o", IS_NVIDIA_HOPPER=False)
    # This asks the driver which CPUs are near the GPU.
    hooks.replace("megatron.core.pipeline_parallel.utils", set_ideal_affinity_for_current_gpu=nothing)
    # Its error cannot be known and reads as 1. Every round allocates alike, so one is enough.
    hooks.wrap("megatron.core.transformer.moe.moe_utils", "sinkhorn", lambda sinkhorn, cost, *_: sinkhorn(cost, tol=1))
    hooks.wrap("megatron.core.*", "_get_share_storage", always(_share_storage))
    # The warm-up differentiates compiled functions directly. They save only their inputs, so this is the same.
    hooks.wrap("megatron.*training.initialize", "_warmup_jit_function", _without_gradients)
    hooks.wrap("megatron.core.fusions.fused_cross_entropy", "calculate_gradients", _with_copy_of_logits)


@torch.no_grad()
def _without_gradients(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _with_copy_of_logits(gradients: Any, softmax: Any, *args: Any) -> Any:
    """Inductor cannot do this function's indexed update in place, and holds a second fp32 copy of the logits."""
    _copy = torch.empty_like(softmax) if hasattr(gradients, "__wrapped__") else None
    return gradients(softmax, *args)
