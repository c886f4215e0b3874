"""The CUDA probe: real kernels on a real GPU, read from the allocator's own counters and records."""

import importlib
import os

import torch

from memtwin.errors import ProbeError
from memtwin.job import GPUS
from memtwin.probes.cuda.allocator import AllocatorMeter
from memtwin.probes.meter import Meter


def start() -> Meter:
    """Begin recording before anything is allocated, and import Megatron and TE."""
    if not torch.cuda.is_available():
        raise ProbeError("torch sees no CUDA GPU. Use --probe trace on this machine.")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    meter = AllocatorMeter(torch.cuda)
    importlib.import_module("memtwin.probes.step")
    return meter


def gpu_name() -> str:
    """memtwin's name for this GPU, or the driver's where memtwin has none."""
    device = torch.cuda.get_device_name()
    words = device.lower().replace("-", " ").split()
    return next((name for name in GPUS if name in words), device)
