"""What TE's native quantizers allocate: FP8 with one scale per tensor or per block, MXFP8 and NVFP4.

A quantized tensor has a copy for products along its rows and one along its columns, each only if asked for.
"""

import sys
from typing import Any

import torch

from memtwin.errors import ProbeError
from memtwin.probes.trace.tensors import CUDA

_BYTE = torch.uint8
_CLASSES = {
    "Float8Quantizer": ("float8_tensor", "Float8Tensor"),
    "Float8CurrentScalingQuantizer": ("float8_tensor", "Float8Tensor"),
    "Float8BlockQuantizer": ("float8_blockwise_tensor", "Float8BlockwiseQTensor"),
    "MXFP8Quantizer": ("mxfp8_tensor", "MXFP8Tensor"),
    "NVFP4Quantizer": ("nvfp4_tensor", "NVFP4Tensor"),
}
_ARGUMENTS = {"_transpose": "data_transpose", "_scale_inv": "fp8_scale_inv"}

Parts = dict[str, tuple[tuple[int, ...], Any] | None]


def _parts(quantizer: Any, shape: tuple[int, ...]) -> Parts:
    """The shape and dtype of each tensor inside, by attribute; None for one that this usage does without."""
    kind, transposed = type(quantizer).__name__, (*shape[-1:], *shape[:-1])
    rows, columns = quantizer.rowwise_usage, quantizer.columnwise_usage
    if _CLASSES[kind][1] == "Float8Tensor":
        # Blackwell multiplies FP8 in any layout, so one copy serves both ways.
        any_layout = torch.cuda.get_device_capability()[0] == 10
        return {
            "_data": (shape, _BYTE) if rows or any_layout else None,
            "_transpose": (transposed, _BYTE) if columns and not any_layout else None,
            "_scale_inv": ((1,), torch.float32),
        }
    parts: Parts = {}
    for way, wanted in (("rowwise", rows), ("columnwise", columns)):
        data = transposed if way == "columnwise" and kind != "MXFP8Quantizer" else shape
        if kind == "NVFP4Quantizer":
            data = (*data[:-1], data[-1] // 2) if way == "rowwise" else (data[0], torch.Size(data[1:]).numel() // 2)
            parts[f"_amax_{way}"] = ((1,), torch.float32) if wanted else None
        scale = tuple(quantizer.get_scale_shape(shape, way == "columnwise"))
        parts[f"_{way}_data"] = (data, _BYTE) if wanted else None
        parts[f"_{way}_scale_inv"] = (
            (scale, torch.float32 if kind == "Float8BlockQuantizer" else _BYTE) if wanted else None
        )
    return parts


def _make(part: tuple[tuple[int, ...], Any] | None, device: Any = CUDA) -> Any:
    return part and torch.empty(part[0], dtype=part[1], device=device)


def create(quantizer: Any, shape: Any, dtype: Any, device: Any = CUDA, *_: Any) -> Any:
    kind = type(quantizer).__name__
    if kind not in _CLASSES:
        raise ProbeError(f"The trace has no shape rule for outputs quantized by {kind}.")
    parts = _parts(quantizer, tuple(shape))
    members = {_ARGUMENTS.get(name, name[1:]): _make(part, device) for name, part in parts.items()}
    members |= {"quantizer": quantizer, "fp4_dtype" if kind == "NVFP4Quantizer" else "fp8_dtype": quantizer.dtype}
    if kind == "Float8BlockQuantizer":
        members["is_2D_scaled"] = quantizer.block_scaling_dim == 2
    elif kind in ("MXFP8Quantizer", "NVFP4Quantizer"):
        members["with_gemm_swizzled_scales"] = quantizer.optimize_for_gemm
    if hasattr(quantizer, "scale_dtype"):
        members["scale_dtype"] = quantizer.scale_dtype
    module, name = _CLASSES[kind]
    classes = sys.modules[f"transformer_engine.pytorch.tensor.{module}"]
    if quantizer.internal:
        return getattr(classes, f"{name}Storage")(fake_dtype=dtype, **members)
    return getattr(classes, name)(shape=torch.Size(shape), dtype=dtype, device=device, **members)


def quantize(x: Any, quantizer: Any, out: Any = None, *_: Any) -> Any:
    x = x.contiguous()
    if quantizer is None:
        return x
    if out is None:
        return create(quantizer, x.shape, x.dtype)
    for name, part in _parts(quantizer, tuple(out.size())).items():
        if part is None or getattr(out, name) is None:
            setattr(out, name, _make(part))
    if hasattr(out, "_transpose"):
        out._transpose_invalid = out._transpose is None
    return out


def split_quantize(x: Any, splits: Any, quantizers: Any, *_: Any, **__: Any) -> Any:
    pieces = x.contiguous().split([int(rows) for rows in splits])
    return [quantize(piece, quantizer) for piece, quantizer in zip(pieces, quantizers, strict=True)]


def bgrad_quantize(grad: Any, quantizer: Any) -> Any:
    return grad.new_empty(grad.shape[-1]), quantize(grad, quantizer)


def fp8_transpose(data: Any, dtype: Any, out: Any = None) -> Any:
    return data.new_empty((*data.shape[-1:], *data.shape[:-1])) if out is None else out


def swap_first_dims(x: Any, out: Any = None) -> Any:
    return x.new_empty((x.shape[1], x.shape[0], *x.shape[2:])) if out is None else out
