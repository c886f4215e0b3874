"""The compiled parts of the packages behind Mamba and sparse attention. Their Python runs as it is."""

import importlib.metadata
import importlib.util
import sys
from typing import Any

import torch

from memtwin.probes.trace.runtime import nothing


class _Hadamard(torch.autograd.Function):
    """The transform is its own inverse, so it saves nothing."""

    @staticmethod
    def forward(_context: Any, x: Any) -> Any:
        return x.new_empty(x.shape)

    @staticmethod
    def backward(_context: Any, grad: Any) -> Any:
        return grad.new_empty(grad.shape)


def modules() -> dict[str, dict[str, Any]]:
    return {
        # Each of these writes to tensors that its caller has allocated.
        "causal_conv1d_cuda": dict.fromkeys(("causal_conv1d_fwd", "causal_conv1d_bwd"), nothing),
        "fast_hadamard_transform": {"hadamard_transform": lambda x, scale=1.0: _Hadamard.apply(x)},
    }


def open_mamba() -> None:
    """Make `mamba_ssm.ops` importable without the package's `__init__`, which wants compiled code and transformers."""
    if spec := importlib.util.find_spec("mamba_ssm"):
        package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        vars(package)["__version__"] = importlib.metadata.version("mamba-ssm")
