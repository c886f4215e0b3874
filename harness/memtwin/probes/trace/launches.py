"""Triton without a GPU. A kernel writes to tensors that its Python caller has allocated, so a launch does nothing."""

from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
import triton.runtime
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from memtwin.probes import autotuner
from memtwin.probes.trace import unknown
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.runtime import always, nothing, shared_memory_bytes

_PACKAGES = ("causal_conv1d", "emerging_optimizers", "fla", "mamba_ssm", "torch", "transformer_engine")
"""Their callers are known to read nothing back from a kernel that decides a size."""


def _launch(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
    while not isinstance(kernel, FunctionType):
        kernel = kernel.fn
    if not _is_known(kernel):
        unknown.call(kernel.__name__, nothing, *args, **kwargs)


@cache
def _is_known(kernel: FunctionType) -> bool:
    """Of a checkout's kernels, those that the wheel has too."""
    if not kernel.__module__.startswith("megatron."):
        return kernel.__module__.partition(".")[0] in _PACKAGES
    name = kernel.__code__.co_filename.rpartition("/megatron/")[2]
    released = [Path(str(wheel.locate_file(f"megatron/{name}"))) for wheel in distributions(name="megatron-core")]
    return any(file.exists() and f"def {kernel.__name__}(".encode() in file.read_bytes() for file in released)


def install(tracer: Tracer) -> None:
    major, minor = tracer.gpu.capability
    properties = {"multiprocessor_count": tracer.gpu.sm_count, "max_shared_mem": shared_memory_bytes(tracer.gpu)}
    # Callers size their workspaces by what the driver says of the GPU.
    driver = SimpleNamespace(
        get_current_target=always(GPUTarget("cuda", 10 * major + minor, 32)),
        get_current_device=always(0),
        utils=SimpleNamespace(get_device_properties=always(properties)),
    )
    triton.runtime.driver.set_active(driver)
    # A launch breaks a compiled function's graph, as FLA's do on a GPU. Dynamo would else take its outputs for empty.
    launch = torch.compiler.disable(_launch)
    KernelInterface.__getitem__ = lambda kernel, _grid: lambda *args, **kwargs: launch(kernel, *args, **kwargs)
    autotuner.ignore_stray_keys()
    # Mamba reads the tuned block size back, to slice a buffer that it made for the smallest.
    Autotuner.best_config = property(lambda tuner: tuner.configs[0])
