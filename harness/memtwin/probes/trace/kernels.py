"""Code that allocates differently on a GPU than it would on meta tensors."""

import sys
from functools import partial
from typing import Any

import torch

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
    from megatron.core.fusions import fused_cross_entropy
    from megatron.core.pipeline_parallel import utils
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import router
    from megatron.training import initialize

    if fla := sys.modules.get("fla.ops.common.chunk_o"):
        # On Hopper it refuses its Triton kernel for its numerics, and asks for TileLang's, which has the same outputs.
        vars(fla)["IS_NVIDIA_HOPPER"] = False
    # This asks the driver which CPUs are near the GPU.
    utils.set_ideal_affinity_for_current_gpu = nothing
    # Its error cannot be known and reads as 1. Every round allocates alike, so one is enough.
    router.sinkhorn = partial(router.sinkhorn, tol=1)
    vars(sys.modules[random._get_share_storage.__module__])["_get_share_storage"] = always(_share_storage)
    # The warm-up differentiates compiled functions directly. They save only their inputs, so this is the same.
    initialize._warmup_jit_function = torch.no_grad()(initialize._warmup_jit_function)
    gradients = fused_cross_entropy.calculate_gradients
    if not hasattr(gradients, "__wrapped__"):
        return

    def compiled_gradients(softmax: Any, *args: Any) -> Any:
        # Inductor cannot do this function's indexed update in place, and holds a second fp32 copy of the logits.
        _copy = torch.empty_like(softmax)
        return gradients(softmax, *args)

    fused_cross_entropy.calculate_gradients = compiled_gradients
