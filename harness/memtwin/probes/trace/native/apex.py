"""The kernels of Apex that Megatron calls."""

from typing import Any

from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.native.norms import FusedNorm
from memtwin.probes.trace.runtime import always


def modules(tracer: Tracer) -> dict[str, dict[str, Any]]:
    def accumulate_weight_gradient(*_: Any) -> None:
        # Where torch keeps no workspace, an extension gets cuBLAS's own, which is not the allocator's.
        if tracer.keeps_workspaces:
            tracer.use_cublas()

    softmax = {
        "forward": lambda scores, *_: scores.new_empty(scores.shape),
        "backward": lambda grad, *_: grad.contiguous(),
        "get_batch_per_block": always(4),
    }
    return {
        "apex.normalization.fused_layer_norm": {"FusedLayerNormAffineFunction": FusedNorm},
        "apex.contrib.layer_norm.layer_norm": {"FastLayerNormFN": FusedNorm},
        "fused_weight_gradient_mlp_cuda": {
            "wgrad_gemm_accum_fp16": accumulate_weight_gradient,
            "wgrad_gemm_accum_fp32": accumulate_weight_gradient,
        },
        "scaled_softmax_cuda": softmax,
        "scaled_masked_softmax_cuda": softmax,
        "scaled_upper_triang_masked_softmax_cuda": softmax,
    }
