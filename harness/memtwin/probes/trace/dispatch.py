"""Runs every op on meta tensors, charging the storages that it makes and the scratch that its CUDA kernel takes."""

import os
import re
import sys
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from memtwin.errors import ProbeError
from memtwin.gpus import Gpu
from memtwin.probes.trace import unknown, values
from memtwin.probes.trace.ledger import Ledger
from memtwin.probes.trace.values import is_meta, tensors_in
from memtwin.stack import parse_version

aten = torch.ops.aten
META, CPU = torch.device("meta"), torch.device("cpu")
_empty_strided = torch.empty_strided

_GEMMS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
_CONSTANTS = {aten.zeros_like: 0, aten.new_zeros: 0, aten.zero_: 0, aten.ones_like: 1, aten.new_ones: 1}
_WITHOUT_EFFECT = {
    aten.record_stream,
    # Finds no overflow, so the flag that it would set stays 0.
    aten._amp_foreach_non_finite_check_and_unscale_,
}
_COPIES = {aten.clone.default, aten._to_copy.default}
_COUNT_TOKENS = {aten.copy_, aten.clone, aten.ne, aten.sum}
# Padding a routing map for FP8 takes these as well.
_COUNT_TOKENS |= {aten.eq, aten.cumsum, aten.le, aten.index_put_, aten.masked_fill_, aten._to_copy}
_SIZED_BY_CONTENTS = {aten.nonzero, aten.bincount, aten._unique2, aten.unique_consecutive, aten.unique_dim}
_IN_PLACE_IN_BACKWARD = {
    aten.add.Tensor,
    aten.index_add.default,
    aten.index_put.default,
    aten.masked_scatter.default,
    aten.scatter.src,
    aten.scatter_add.default,
}
"""Autograd takes the in-place form of these, except under a dispatch mode."""
_IN_PLACE = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_, aten.index_put_, aten._index_put_impl_}
_KNOWN_LIBRARIES = re.compile(
    r"aten|prims|_?c10d.*|_dtensor|fsdp|inductor|profiler|te_.+|transformer_engine.*|DaoAILab"
)
"""The shape functions of their ops tell all that those allocate."""


@dataclass(frozen=True, slots=True)
class _Traits:
    written: tuple[tuple[int, str], ...]
    """Position and name of each argument that the op writes to."""
    is_view: bool
    returns_self: bool
    is_opaque: bool
    """Its results do not follow from its arguments."""
    is_known: bool


@cache
def _traits(op: Any) -> _Traits:
    schema, packet = op._schema, op.overloadpacket
    written = tuple(
        (i, arg.name) for i, arg in enumerate(schema.arguments) if arg.alias_info and arg.alias_info.is_write
    )
    aliases = any(result.alias_info for result in schema.returns) or packet is aten._unsafe_view
    return _Traits(
        written=written,
        is_view=(aliases and not written) or (torch.Tag.inplace_view in op.tags and packet is not aten.resize_),
        returns_self=written == ((0, "self"),) and (torch.Tag.pointwise in op.tags or packet in _IN_PLACE),
        is_opaque="empty" in packet.__name__ or torch.Tag.nondeterministic_seeded in op.tags or packet in _GEMMS,
        is_known=bool(_KNOWN_LIBRARIES.fullmatch(op.namespace)),
    )


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, is_meta(value)
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value


def _is_mask(index: Any) -> bool:
    return index is not None and index.dtype == torch.bool


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return values.known(value)
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    return CPU if isinstance(value, torch.device) else value


class Tracer(TorchDispatchMode):
    def __init__(self, ledger: Ledger, gpu: Gpu) -> None:
        super().__init__()
        self.ledger, self.gpu = ledger, gpu
        self.torch_version = parse_version(torch.__version__)
        self.keeps_workspaces = self.torch_version < (2, 15) or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
        self.inside = False
        """Within an op, tensors must show their true device to torch's own shape functions."""
        self.backward_depth = 0
        self.stream = 0
        self._layouts: dict[Any, Any] = {}
        # DTensor works out the shape of a result on fake tensors, which take no memory.
        ShardingPropagator._propagate_tensor_meta_non_cached = self.unseen(
            ShardingPropagator._propagate_tensor_meta_non_cached
        )

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def unseen(self, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            was_inside, self.inside = self.inside, True
            try:
                with _disable_current_modes():
                    return function(*args, **kwargs)
            finally:
                self.inside = was_inside

        return call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            # A tensor that wraps others, as TE's quantized ones do, turns the op into ops on those.
            return NotImplemented
        accumulates = op in _IN_PLACE_IN_BACKWARD and sys._getframe(1).f_code.co_name == "run_backward"
        if op is aten.index_put.default and not any(args[3:]):
            # Without `accumulate` it is the backward of a masked assignment, which always copies the gradient.
            accumulates = False
        self.inside = True
        try:
            if op.overloadpacket is aten.to and CPU in (*args[1:2], (kwargs or {}).get("device")) and is_meta(args[0]):
                # Inside a wrapping tensor's own dispatch, `to` arrives whole.
                op, args, kwargs = aten._to_copy.default, args[:1], {"device": CPU}
            if _traits(op).is_view:
                return op(*args, **(kwargs or {}))
            self.ledger.begin_op(values.allocation_of(args[0]) if accumulates else None)
            return self._run(op, args, kwargs or {})
        finally:
            self.inside = False

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = [tensor for tensor in tensors_in((args, tuple(kwargs.values()))) if is_meta(tensor)]
        device = kwargs.get("device")
        if op in _COPIES and hasattr(args[0].untyped_storage(), "is_unwritten") and device != META:
            return values.unwritten(args[0], kwargs.get("dtype"))
        if not inputs and device != META:
            return op(*args, **kwargs)
        packet = op.overloadpacket
        if op.namespace == "c10d":
            raise ProbeError(f"The trace has no stand-in for the collective {op}.")
        if not _traits(op).is_known:
            self.inside = False
            with self:
                return unknown.call(op._schema.name, partial(self._guess, op), *args, **kwargs)
        if packet in _WITHOUT_EFFECT:
            return None
        if op is aten._local_scalar_dense.default:
            return values.read(args[0], self.ledger).item()
        if op is aten._to_copy.default and device == CPU:
            if args[0].is_floating_point() and args[0].nbytes > values.LARGEST_KNOWN_BYTES:
                return values.unwritten(args[0], kwargs.get("dtype"))
            return values.read(args[0], self.ledger).to(kwargs.get("dtype") or args[0].dtype, copy=True)
        if op is aten.copy_.default and not is_meta(args[0]):
            # An offloaded tensor's host copy stays unwritten, and so takes no memory here.
            is_offloaded = values.known(args[1]) is None and not values.can_be_known(args[1], False)
            return args[0] if is_offloaded else args[0].copy_(values.read(args[1], self.ledger))
        if op is aten.equal.default:
            return torch.equal(*(values.read(tensor, self.ledger) for tensor in args))

        if packet in _SIZED_BY_CONTENTS:
            return self._through_host(op, args, kwargs)
        if op is aten.index.Tensor and self._sized_by(op, args) is None and any(map(_is_mask, args[1])):
            # As on CUDA, a mask becomes one index for each of its dimensions.
            found = (
                self._through_host(aten.nonzero.default, [x], {}).unbind(1) if _is_mask(x) else [x] for x in args[1]
            )
            return self._run(op, (args[0], [index for indices in found for index in indices]), kwargs)
        if device == CPU:
            return op(*args, **kwargs)
        if packet is aten.__lshift__ and args[0].dtype == torch.bool:
            # CUDA promotes this, and the shape function refuses it.
            return self._run(
                op, (self._run(aten._to_copy.default, args[:1], {"dtype": torch.int64}), *args[1:]), kwargs
            )

        result = self._shape_only(op, args, kwargs)
        outputs = [tensor for tensor in tensors_in((result,)) if is_meta(tensor)]
        for tensor in outputs:
            self._charge(tensor)
        self._take_scratch(packet, args)
        self._follow_values(op, args, kwargs, inputs, outputs)
        return result

    def _through_host(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def on_gpu(contents: Any) -> Any:
            tensor = _empty_strided(contents.shape, contents.stride(), dtype=contents.dtype, device=META)
            self._charge(tensor)
            values.remember(tensor, contents)
            return tensor

        result = op(*(values.read_as_sizes(x, self.ledger) if torch.is_tensor(x) else x for x in args), **kwargs)
        return tuple(map(on_gpu, result)) if isinstance(result, tuple) else on_gpu(result)

    def _guess(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An op of another library gives what its own shape function says, if it has one."""
        try:
            result = self.unseen(op)(*args, **kwargs)
        except RuntimeError:
            made = tuple(unknown.like_first(*args, **kwargs) for _ in op._schema.returns)
            return made[0] if len(made) == 1 else made or None
        for tensor in filter(is_meta, tensors_in((result,))):
            self._charge(tensor)
        return result

    def _shape_only(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Many of torch's shape functions are slow Python, so each distinct call runs once."""
        traits = _traits(op)
        if traits.returns_self:
            return args[0]
        if (counted := self._sized_by(op, args)) is not None:
            length = int(values.read_as_sizes(counted, self.ledger).sum())
            return _empty_strided((length,), (1,), dtype=args[0].dtype, device=META)
        if traits.written:
            return op(*args, **kwargs)
        key = (op, _signature(args), _signature(tuple(kwargs.items())))
        if layouts := self._layouts.get(key):
            made = [_empty_strided(shape, stride, dtype=dtype, device=META) for shape, stride, dtype in layouts]
            return made[0] if len(made) == 1 else tuple(made)
        result = op(*args, **kwargs)
        made = list(result) if isinstance(result, tuple) else [result]
        if all(type(item) is torch.Tensor and not item.storage_offset() and not item._is_zerotensor() for item in made):
            self._layouts[key] = [(item.shape, item.stride(), item.dtype) for item in made]
        return result

    @staticmethod
    def _sized_by(op: Any, args: Any) -> Any:
        """The mask or the counts whose sum is the length of the op's result, for the few ops that have one."""
        if op is aten.masked_select.default:
            return args[1]
        if op is aten.repeat_interleave.Tensor:
            return args[0]
        if op is aten.index.Tensor and (index := args[1][0]) is not None and index.dtype == torch.bool:
            return index if index.shape == args[0].shape else None
        return None

    def _charge(self, tensor: Any) -> None:
        if tensor._is_zerotensor() or values.is_unbuilt(tensor):
            return
        storage = tensor.untyped_storage()
        allocation = getattr(storage, "allocation", None)
        if allocation is None or allocation.nbytes != storage.nbytes():
            storage.allocation = self.ledger.allocate(storage.nbytes())

    def _take_scratch(self, packet: Any, args: Any) -> None:
        if packet in _GEMMS:
            self.use_cublas()
        elif packet is aten.count_nonzero:
            # On CUDA this is `(x != 0).sum()`, and the sum first casts its input to int64.
            _mask, _counts = self.ledger.allocate(args[0].numel()), self.ledger.allocate(8 * args[0].numel())

    def use_cublas(self) -> None:
        """torch gives cuBLAS a workspace for each product, or keeps one per thread and stream."""
        key = ("cublas", self.backward_depth > 0, self.stream)
        numbers = [int(number) for number in os.environ.get("CUBLAS_WORKSPACE_CONFIG", "").split(":")[1:]]
        kibibytes = sum(size * count for size, count in zip(numbers[::2], numbers[1::2], strict=True))
        if not numbers:
            # torch's default was 32 MiB on Hopper alone until 2.12 brought it to Blackwell.
            major = self.gpu.capability[0]
            large = major == 9 or (major > 9 and self.torch_version >= (2, 12))
            kibibytes = 32 * 1024 if large else 2 * 4096 + 8 * 16
        if self.keeps_workspaces:
            self.ledger.workspace(key, kibibytes * 1024)
        else:
            self.ledger.allocate(kibibytes * 1024)

    def _follow_values(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any], outputs: list[Any]) -> None:
        traits, packet = _traits(op), op.overloadpacket
        named = [args[index] if index < len(args) else kwargs.get(name) for index, name in traits.written]
        written = [tensor for tensor in tensors_in(named) if is_meta(tensor)]
        if packet is aten.count_nonzero:
            return values.remember(outputs[0], torch.tensor(args[0].numel()))
        if packet is aten.linalg_vector_norm and not outputs[0].dim():
            # Megatron asks whether it is finite, which would otherwise be guessed as a flag that is not set.
            return values.remember(outputs[0], torch.tensor(1.0))
        followed = all(values.can_be_known(tensor, packet in _COUNT_TOKENS) for tensor in outputs + written)
        if followed and not traits.is_opaque:
            if packet in _CONSTANTS:
                return values.remember(outputs[0], torch.scalar_tensor(_CONSTANTS[packet]))
            if op is aten.fill_.Scalar:
                return values.remember(args[0], torch.scalar_tensor(args[1], dtype=args[0].dtype))
            if op is aten.copy_.default and (source := values.known(args[1])) is not None:
                return values.remember(args[0], source)
            if all(values.known(tensor) is not None for tensor in inputs):
                result = op(*_on_host(args), **{name: _on_host(value) for name, value in kwargs.items()})
                if not written:
                    for tensor, contents in zip(outputs, tensors_in((result,)), strict=True):
                        values.remember(tensor, contents)
                return None
        for tensor in written:
            values.forget(tensor)
        return None
