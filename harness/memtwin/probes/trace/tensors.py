"""Makes meta tensors pass for CUDA tensors, and `cuda` mean `meta`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.utils._device
from torch.utils._python_dispatch import _disable_current_modes

from memtwin.probes.trace.dispatch import META, Tracer
from memtwin.probes.trace.values import allocation_of, is_meta, is_unbuilt

CUDA = torch.device("cuda", 0)
_Base = torch._C.TensorBase

_FACTORIES = (
    "_efficientzerotensor arange empty empty_like empty_strided eye full full_like linspace ones ones_like rand "
    "rand_like randint randn randn_like randperm zeros zeros_like"
)
_LEGACY_TYPES = {"BFloat16": torch.bfloat16, "Float": torch.float32, "Half": torch.float16}


def uncharged(shape: Any, dtype: Any) -> Any:
    """A tensor over memory that the allocator does not count."""
    with _disable_current_modes():
        return torch.empty(shape, dtype=dtype, device=META)


def _redirect(device: Any) -> Any:
    is_cuda = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
    return META if is_cuda else device


def _unbuilt(make: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A tensor that is on the meta device in the real run too."""
    with _disable_current_modes():
        tensor = make(*args, **kwargs)
    tensor.untyped_storage().is_unbuilt = True
    return tensor


def _factory(make: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(make)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        default = torch.utils._device.CURRENT_DEVICE
        device = kwargs.get("device") or default
        if device == "meta" or device == default == META:
            return _unbuilt(make, args, kwargs)
        if "device" in kwargs:
            kwargs["device"] = _redirect(kwargs["device"])
        return make(*args, **kwargs)

    return redirected


def _from_data(make: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.tensor` fills its result behind the dispatcher's back, so build it on the host and move it."""

    @wraps(make)
    def moved(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        if isinstance(data, list | tuple):
            data = [item.item() if isinstance(item, torch.Tensor) else item for item in data]
        if _redirect(device) is not META:
            return make(data, *args, device=device, **kwargs)
        wants_grad = kwargs.pop("requires_grad", False)
        tensor = _Base.to(make(data, *args, **kwargs), META)
        return tensor.requires_grad_() if wants_grad else tensor

    return moved


def _to(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if "device" in kwargs:
        kwargs["device"] = _redirect(kwargs["device"])
    return _Base.to(tensor, *map(_redirect, args[:1]), *args[1:], **kwargs)


def _data_ptr(tensor: Any) -> int:
    # TE tells the layout of Q, K and V from their addresses.
    if not is_meta(tensor):
        return _Base.data_ptr(tensor)
    allocation = allocation_of(tensor)
    return allocation.address + tensor.storage_offset() * tensor.element_size() if allocation else 0


def _set_data(tensor: Any, value: Any) -> None:
    """A host parameter can be given a GPU tensor's data, and not a meta tensor's."""
    if is_meta(value) and not is_meta(tensor):
        torch._C._swap_tensor_impl(tensor, value.detach().requires_grad_(tensor.requires_grad))
    else:
        _Base.data.__set__(tensor, value)


def _type(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    result = _Base.type(tensor, *args, **kwargs)
    return result.replace(".meta.", ".cuda.") if isinstance(result, str) else result


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its like, which Megatron uses in `isinstance`."""

    dtype: Any

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and is_meta(value) and value.dtype == cls.dtype


def install(tracer: Tracer) -> None:
    def on_gpu(tensor: Any) -> bool:
        return is_meta(tensor) and not tracer.inside and not is_unbuilt(tensor)

    def resize(storage: Any, nbytes: int) -> Any:
        torch._C.StorageBase.resize_(storage, nbytes)
        if hasattr(storage, "allocation"):
            storage.allocation = tracer.ledger.allocate(nbytes)
        return storage

    for name in _FACTORIES.split():
        setattr(torch, name, _factory(getattr(torch, name)))
    torch.tensor, torch.as_tensor = _from_data(torch.tensor), _from_data(torch.as_tensor)
    for name, dtype in _LEGACY_TYPES.items():
        setattr(torch.cuda, f"{name}Tensor", _LegacyType(f"{name}Tensor", (), {"dtype": dtype}))

    true_device = _Base.device.__get__
    members = {
        "device": property(lambda tensor: CUDA if on_gpu(tensor) else true_device(tensor)),
        "is_cuda": property(on_gpu),
        "is_meta": property(lambda tensor: is_meta(tensor) and not on_gpu(tensor)),
        "get_device": lambda tensor: 0 if is_meta(tensor) else -1,
        "data": property(_Base.data.__get__, _set_data),
        "to": _to,
        "cuda": lambda tensor, *_, **__: _Base.to(tensor, META),
        "pin_memory": lambda tensor, *_, **__: tensor,
        "record_stream": lambda tensor, stream: None,
        "data_ptr": _data_ptr,
        "tolist": lambda tensor: _Base.tolist(tensor.cpu()),
        "__repr__": lambda tensor, **_: f"tensor(shape={tuple(tensor.shape)}, dtype={tensor.dtype})",
        "__format__": lambda tensor, spec: repr(tensor) if tensor.dim() else format(tensor.item(), spec),
    }
    members |= {name: _factory(getattr(_Base, name)) for name in ("new_empty", "new_full", "new_ones", "new_zeros")}
    members["_make_wrapper_subclass"] = staticmethod(_factory(_Base._make_wrapper_subclass))
    for name, member in members.items():
        setattr(torch.Tensor, name, member)

    shares_type = torch._has_compatible_shallow_copy_type
    torch._has_compatible_shallow_copy_type = lambda a, b: is_unbuilt(a) == is_unbuilt(b) and shares_type(a, b)
    torch.UntypedStorage.resize_ = resize
    torch.UntypedStorage.data_ptr = lambda storage: (
        storage.allocation.address if hasattr(storage, "allocation") else torch._C.StorageBase.data_ptr(storage)
    )


def install_type_names() -> None:
    """Comes after TE's import, which evaluates `type[...]` annotations with Tensor's members in scope."""
    torch.Tensor.type = _type
