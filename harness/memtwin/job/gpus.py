"""The GPUs that `--gpu` can name."""

from collections.abc import Mapping
from typing import NamedTuple

from memtwin.errors import InputError

MIB = 2**20


class Gpu(NamedTuple):
    name: str
    device_name: str
    """As `torch.cuda.get_device_name` has it."""
    capability: tuple[int, int]
    sm_count: int
    memory_bytes: int
    """The whole device. The driver, the CUDA context and NCCL take part of it before PyTorch does."""


GPUS: Mapping[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 81_920 * MIB),
        Gpu("h100", "NVIDIA H100 80GB HBM3", (9, 0), 132, 81_559 * MIB),
        Gpu("h200", "NVIDIA H200", (9, 0), 132, 143_771 * MIB),
        Gpu("gh200", "NVIDIA GH200 120GB", (9, 0), 132, 97_280 * MIB),
        Gpu("b200", "NVIDIA B200", (10, 0), 148, 183_359 * MIB),
        Gpu("gb200", "NVIDIA GB200", (10, 0), 152, 189_471 * MIB),
    )
}


def capacity(gpu: str, gibibytes: float | None) -> int:
    """In bytes, as `--gpu` and `--gpu-memory` give it."""
    if gpu not in GPUS:
        raise InputError(f"--gpu {gpu} is not known. Choose from {', '.join(GPUS)}; --gpu-memory sets the capacity.")
    if gibibytes is None:
        return GPUS[gpu].memory_bytes
    if not 0 < gibibytes < 2**20:
        raise InputError(f"--gpu-memory is one GPU's capacity in GiB, such as 80, not {gibibytes}.")
    return round(gibibytes * 2**30)
