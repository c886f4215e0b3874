"""The CUDA probe: real kernels on a real GPU, read from the allocator's own counters and records.

CUDA does not survive a fork, and imports take longer than most ranks do. So the worker imports without starting CUDA,
and each rank starts it in a fork of its own.
"""

import importlib
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch

import torch

from memtwin.errors import CannotRunHere
from memtwin.gpus import find_gpu
from memtwin.probes.request import Outcome, Request, Run

_IMPORTS_STARTED_CUDA = 75
"""An exit status."""


def load(request: Request) -> Run:
    loaded = _load_without_cuda(request, _in_fork(_properties))

    def run(request: Request) -> Outcome:
        _select_gpu()
        if loaded:
            return loaded(request)
        warning = "A package starts CUDA as it is imported, so every rank imports anew. This costs only time."
        return request.target.load(request)(request).warned(warning)

    return run


def _load_without_cuda(request: Request, properties: SimpleNamespace) -> Run | None:
    """A fork imports, and goes on as the worker. If that started CUDA after all, this process goes on without."""
    if child := os.fork():
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != _IMPORTS_STARTED_CUDA:
            os._exit(0)
        return None
    # This binds the two functions below as it is imported, and must get the real ones.
    importlib.import_module("torch._dynamo")
    # TE and Megatron ask which GPU this is as they are imported.
    with patch.multiple(torch.cuda, current_device=_device, get_device_properties=lambda device=None: properties):
        loaded = request.target.load(request)
    try:
        _in_fork(_use_gpu)
    except RuntimeError:
        os._exit(_IMPORTS_STARTED_CUDA)
    return loaded


def _in_fork[T](function: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(function).result()


def _device() -> int:
    return int(os.environ["LOCAL_RANK"])


def _select_gpu() -> None:
    if _device() >= (count := torch.cuda.device_count()):
        raise CannotRunHere(f"Process {_device()} on this node has no GPU: torch sees {count}. Start one per GPU.")
    torch.cuda.set_device(_device())


def _use_gpu() -> None:
    _select_gpu()
    torch.empty(1, device="cuda")


def _properties() -> SimpleNamespace:
    _select_gpu()
    found = torch.cuda.get_device_properties(_device())
    members = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
    return SimpleNamespace(**{name: value for name, value in members.items() if isinstance(value, int | str)})


def gpu_name() -> str:
    """memtwin's name for this GPU, or the driver's where memtwin has none."""
    device = torch.cuda.get_device_name()
    gpu = find_gpu(device)
    return gpu.name if gpu else device
