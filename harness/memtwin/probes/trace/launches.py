"""Triton without a GPU. A kernel writes to tensors that its Python caller has allocated, so a launch does nothing."""

from types import SimpleNamespace
from typing import Any

import torch
import triton.runtime
from triton.backends.compiler import GPUTarget
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import KernelInterface

from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.runtime import always, nothing, shared_memory_bytes

_make_tuner = Autotuner.__init__


def _untuned(tuner: Any, kernel: Any, arg_names: Any, configs: Any, *_: Any, **__: Any) -> None:
    """Nothing is tuned, so the keys need no check. Triton 3.9 refuses those of the FLA that Megatron asks for."""
    _make_tuner(tuner, kernel, arg_names, configs, key=[], reset_to_zero=None, restore_value=None)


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
    KernelInterface.__getitem__ = always(torch.compiler.disable(nothing))
    Autotuner.__init__ = _untuned
    # Mamba reads the tuned block size back, to slice a buffer that it made for the smallest.
    Autotuner.best_config = property(lambda tuner: tuner.configs[0])
