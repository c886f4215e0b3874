"""What each native call of TE allocates, after the C++ of `transformer-engine-torch`.

The workspace that the norms' backward asks for at run time is not known here, nor what cuDNN's attention kernels add
to that of cudnn-frontend.
"""

import math
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch

from memtwin.errors import ProbeError
from memtwin.probes.trace.native import quantized
from memtwin.probes.trace.native.norms import row_statistics
from memtwin.probes.trace.runtime import CUDNN_VERSION, always, nothing
from memtwin.probes.trace.tensors import CUDA

TE_VERSION = tuple(int(part) for part in version("transformer-engine").split(".")[:2])

_DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}
_IN_PLACE = (
    "multi_tensor_adam multi_tensor_adam_param_remainder multi_tensor_adam_fp8 multi_tensor_scale "
    "multi_tensor_scale_tensor multi_tensor_sgd fused_topk_with_score_function_bwd fused_score_for_moe_aux_loss_bwd "
    "compute_amax fused_amax_and_scale_update_after_reduction multi_tensor_compute_scale_and_scale_inv "
    "multi_tensor_compute_scale_inv_e8m0 fp8_block_scaling_compute_partial_amax fp8_block_scaling_partial_cast "
    "mxfp8_scaling_compute_partial_amax mxfp8_scaling_partial_cast swizzle_scales_for_gemm_ "
    "fused_multi_row_padding fused_multi_row_unpadding thd_second_half_lse_correction thd_out_correction "
    "thd_grad_correction thd_copy_valid_tokens_from_per_split_to_rank_local"
)
_QUANTIZING = "quantize split_quantize bgrad_quantize fp8_transpose swap_first_dims"

RULES: dict[str, Callable[..., Any]] = dict.fromkeys(_IN_PLACE.split(), nothing) | {
    "get_cublasLt_version": always(130100),
    "get_cudnn_version": always(CUDNN_VERSION),
    "get_num_cublas_streams": always(4),
    "create_empty_quantized_tensor": quantized.create,
    **{name: getattr(quantized, name) for name in _QUANTIZING.split()},
}


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


def _output(like: Any, shape: Any, dtype: Any, quantizer: Any) -> Any:
    dtype = like.dtype if dtype is None else _DTYPES[dtype.name]
    if quantizer is not None:
        return quantized.create(quantizer, shape, dtype)
    return torch.empty(shape, dtype=dtype, device=CUDA)


def _normalized(x: Any, out: Any, quantizer: Any, dtype: Any) -> Any:
    """Only delayed scaling knows its scale in time for the norm's own kernel. Other recipes quantize its result."""
    out = _output(x, x.shape, dtype, quantizer) if out is None else out
    if quantizer is not None and type(quantizer).__name__ != "Float8Quantizer":
        _unquantized = _output(x, x.shape, dtype, None)
    return out


@rule()
def dequantize(x: Any, dtype: Any) -> Any:
    return _output(x, x.size(), dtype, None)


@rule()
def layernorm_fwd(x: Any, weight: Any, bias: Any, eps: float, out: Any, quantizer: Any, dtype: Any, *_: Any) -> Any:
    mean, deviation = row_statistics(x), row_statistics(x)
    return _normalized(x, out, quantizer, dtype), mean, deviation


@rule()
def rmsnorm_fwd(x: Any, weight: Any, eps: float, out: Any, quantizer: Any, dtype: Any, *_: Any) -> Any:
    deviation = row_statistics(x)
    return _normalized(x, out, quantizer, dtype), None, deviation


@rule()
def layernorm_bwd(grad: Any, x: Any, mean: Any, deviation: Any, weight: Any, *_: Any) -> Any:
    grad, x = grad.contiguous(), x.contiguous()
    return torch.empty_like(x), torch.empty_like(weight), torch.empty_like(weight)


@rule()
def rmsnorm_bwd(grad: Any, x: Any, deviation: Any, weight: Any, *_: Any) -> Any:
    grad, x = grad.contiguous(), x.contiguous()
    return torch.empty_like(x), torch.empty_like(weight)


@rule()
def generic_gemm(
    a: Any,
    transpose_a: bool,
    b: Any,
    transpose_b: bool,
    out: Any,
    quantizer: Any,
    dtype: Any,
    bias: Any,
    bias_dtype: Any,
    gelu: bool,
    gelu_input: Any,
    is_gradient: bool,
    *_: Any,
    extra_output: Any = None,
    **__: Any,
) -> Any:
    if gelu:
        raise ProbeError("The trace has no shape rule for transformer_engine_torch.generic_gemm with a fused GELU.")
    if out is None:
        rows = _shape(b)[-1:] if transpose_b else _shape(b)[:-1]
        columns = math.prod(_shape(a)[:-1]) if transpose_a else _shape(a)[-1]
        out = _output(a, (*rows, columns), dtype, quantizer)
    bias_grad = out.new_empty(_shape(b)[-1]) if is_gradient and bias is not None else None
    return out, bias_grad, None, extra_output


def _shape(matrix: Any) -> Any:
    """In TE 2.16 an FP8 tensor that has only its transpose gives a wrong size, which native code does not ask for."""
    if getattr(matrix, "_data", True) is None:
        return (*matrix._transpose.shape[1:], matrix._transpose.shape[0])
    return matrix.size()


@rule("gelu", "relu", "srelu", "silu")
def _activation(x: Any, quantizer: Any, *_: Any) -> Any:
    return _output(x, x.shape, None, quantizer)


@rule("swiglu", "geglu")
def _gated_activation(x: Any, quantizer: Any, *_: Any) -> Any:
    return _output(x, (*x.shape[:-1], x.shape[-1] // 2), None, quantizer)


@rule("dgelu", "drelu", "dsrelu", "dsilu", "dswiglu", "dgeglu")
def _activation_gradient(grad: Any, x: Any, quantizer: Any, *_: Any) -> Any:
    return _activation(x, quantizer)


@rule("dbias_dgelu", "dbias_drelu")
def _bias_and_activation_gradients(grad: Any, x: Any, quantizer: Any) -> Any:
    return grad.new_empty(x.shape[-1]), _activation(x, quantizer)


@rule("scaled_swiglu", "scaled_clamped_swiglu")
def _scaled_gated_activation(x: Any, scales: Any, quantizer: Any, *_: Any) -> Any:
    return _gated_activation(x, quantizer)


@rule("scaled_dswiglu", "scaled_clamped_dswiglu", "scaled_dsrelu")
def _scaled_activation_gradient(grad: Any, x: Any, scales: Any, quantizer: Any, *options: Any) -> Any:
    """The last option says whether the scales need a gradient."""
    return _activation(x, quantizer), torch.empty_like(scales) if options[-1] else None


@rule()
def scaled_srelu(x: Any, scales: Any, quantizer: Any) -> Any:
    return _activation(x, quantizer)


@rule()
def te_general_grouped_gemm(*arguments: Any) -> Any:
    """Its caller has allocated the outputs and the biases' gradients."""
    return arguments[7]


@rule()
def fused_topk_with_score_function_fwd(logits: Any, *arguments: Any) -> Any:
    indices = arguments[8] if len(arguments) > 8 else None
    choices = torch.empty_like(logits, dtype=torch.bool) if indices is None else indices
    return torch.empty_like(logits), choices, torch.empty_like(logits, dtype=torch.float32)


@rule()
def fused_score_for_moe_aux_loss_fwd(logits: Any, **_: Any) -> Any:
    return [torch.empty_like(logits, dtype=dtype) for dtype in (torch.float32, torch.bool, torch.float32)]


@rule("fused_moe_aux_loss_fwd", "fused_moe_aux_loss_fwd_graph_safe")
def _aux_loss(probs: Any, **_: Any) -> Any:
    return probs.new_empty(()), probs.new_empty(2, dtype=torch.float32)


@rule()
def get_moe_aux_loss_workspace_config() -> Any:
    """Scratch for partial sums. Native code decides its length, so this one is a guess."""
    return (256,), sys.modules["transformer_engine_torch"].DType.kFloat32


@rule()
def fused_moe_aux_loss_bwd(grad_aux_loss: Any, num_rows: int, num_cols: int, **_: Any) -> Any:
    return grad_aux_loss.new_empty((num_rows, num_cols))


_SOFTMAXES = [f"scaled_{mask}softmax" for mask in ("", "masked_", "upper_triang_masked_", "aligned_causal_masked_")]


@rule("thd_cp_rank_order_to_sequence_order", "thd_sequence_order_to_cp_rank_order")
@rule("fused_rope_forward", "fused_rope_backward", *(f"{name}_forward" for name in _SOFTMAXES))
def _same_shape(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape)


@rule(*(f"{name}_backward" for name in _SOFTMAXES))
def _softmax_backward(grad: Any, *_: Any) -> Any:
    grad = grad.contiguous()
    return torch.empty_like(grad) if TE_VERSION >= (2, 19) else grad


@rule()
def multi_tensor_l2norm(chunk_size: int, flag: Any, tensors: Any, per_tensor: bool = False) -> Any:
    _partial_sums = flag.new_empty(320, dtype=torch.float32)
    return _partial_sums.new_empty(1), _partial_sums.new_empty(len(tensors[0]) if per_tensor else 0)


@rule()
def get_fused_attn_backend(*arguments: Any) -> Any:
    """cuDNN takes what TE's Python lets through, but not heads over 128 wide on Ampere, nor on Blackwell repeatable
    gradients with dropout.
    """
    backends = sys.modules["transformer_engine_torch"].NVTE_Fused_Attn_Backend
    bundled = len(arguments) == 1
    if bundled:
        dropout, deterministic = arguments[0].dropout, arguments[0].deterministic
        width = arguments[0].head_dim_qk
    else:
        position = [type(item) for item in arguments].index(float)
        dropout, width, deterministic = arguments[position], arguments[position + 5], arguments[-1]
    major = torch.cuda.get_device_capability()[0]
    refused = (major == 10 and deterministic and dropout) or (major < 9 and width > 128)
    backend = backends.NVTE_No_Backend if refused else backends.NVTE_F16_arbitrary_seqlen
    return (backend, "") if bundled else backend


def _attention_arguments(arguments: tuple[Any, ...]) -> tuple[Any, Any, Any, list[str]]:
    """Q, K, V and the layouts' names. Their positions differ between versions of TE."""
    query, key, value = [item for item in arguments if torch.is_tensor(item) and item.is_floating_point()][:3]
    layouts = [item.name.removeprefix("NVTE_") for item in arguments if type(item).__name__ == "NVTE_QKV_Layout"]
    return query, key, value, layouts


def _has_sinks(arguments: tuple[Any, ...]) -> bool:
    return any(type(item).__name__ == "NVTE_Softmax_Type" and "VANILLA" not in item.name for item in arguments)


@rule()
def fused_attn_fwd(longest_query: int, *arguments: Any) -> Any:
    query, _, value, layouts = _attention_arguments(arguments)
    if layouts[0].startswith("T"):
        rows = query.shape[:2]
    else:
        rows = (query.shape[1 if layouts[0].startswith("S") else 0], query.shape[2], longest_query)
    out = query.new_empty((*query.shape[:-1], value.shape[-1]))
    random_state = query.new_empty(2, dtype=torch.int64)
    outputs = [out, query.new_empty((*rows, 1), dtype=torch.float32), random_state]
    if _has_sinks(arguments):
        outputs.append([item for item in arguments if torch.is_tensor(item)][-1])
    return outputs


@rule()
def fused_attn_bwd(*arguments: Any) -> Any:
    *inputs, layouts = _attention_arguments(arguments)
    last_group = layouts[-1].split("_")[-1]
    # The gradients are interleaved in one storage wherever the layout says that the inputs are.
    count = 3 if "3" in last_group else 2 if "2" in last_group else 0
    grads = [tensor.new_empty(tensor.shape) for tensor in inputs[: 3 - count]]
    if count:
        shape, axis = inputs[-1].shape, -3 if last_group.endswith("HD") else -2
        grads += inputs[-1].new_empty((*shape[: axis + 1], count, *shape[axis + 1 :])).unbind(axis)
    heads = inputs[0].shape[-2]
    sinks_grad = inputs[0].new_empty((1, heads, 1, 1), dtype=torch.float32) if _has_sinks(arguments) else None
    _workspace = inputs[0].new_empty(_backward_workspace(arguments, inputs[0], layouts[0]), dtype=torch.uint8)
    return [*grads, None, sinks_grad]


def _backward_workspace(arguments: tuple[Any, ...], query: Any, layout: str) -> int:
    """After cudnn-frontend: softmax's row sums, and Q's gradient in fp32 or, if deterministic, the scores'."""
    longest_query, longest_key = arguments[:2]
    first_tensor = next(index for index, item in enumerate(arguments) if torch.is_tensor(item))
    deterministic, starts = arguments[first_tensor - 1 : first_tensor + 1]
    row_sums = query.numel() // query.shape[-1] * 4
    if not deterministic:
        return row_sums + query.numel() * 4
    batch = len(starts) - 1 if layout.startswith("T") else query.shape[layout.index("B")]
    tiles = math.ceil(longest_query / 64) * math.ceil(longest_key / 64)
    return row_sums + batch * query.shape[-2] * tiles * 64 * 64 * query.element_size()


@rule()
def fa_prepare_fwd(query: Any) -> Any:
    length, batch, heads, width = query.shape
    return query.new_empty((3, batch, length, heads, width))


@rule()
def fa_prepare_bwd(query: Any, key: Any, value: Any) -> Any:
    batch, length, heads, width = query.shape
    return query.new_empty((length, batch, heads, 3 * width))


@rule()
def thd_get_partitioned_indices(starts: Any, tokens: int, ranks: int, _rank: int) -> Any:
    return starts.new_empty(tokens // ranks)


@rule()
def thd_read_half_tensor(x: Any, *_: Any) -> Any:
    return x.new_empty((*x.shape[:-3], x.shape[-3] // 2, *x.shape[-2:]))


@rule()
def thd_read_second_half_lse(log_sums: Any, starts: Any, is_packed: bool, length: int) -> Any:
    return log_sums.new_empty((*log_sums.shape[:-1], length))
