"""The GPUs that `--gpu` can name. The figures are model-transcribed from public device queries and error messages."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from memtwin.errors import InputError

MIB = 2**20


class Gpu(NamedTuple):
    name: str
    device_name: str
    """As `nvidia-smi` and `torch.cuda.get_device_name` print it."""
    capability: tuple[int, int]
    sm_count: int
    memory_bytes: int
    """What CUDA offers, which is 470 to 930 MiB less than `nvidia-smi` shows."""


GPUS: Mapping[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 81_051 * MIB),
        Gpu("a100-40gb", "NVIDIA A100-SXM4-40GB", (8, 0), 108, 40_339 * MIB),
        # Only nvidia-smi's figure is published for the A800. It is the A100's, whose chip it has.
        Gpu("a800", "NVIDIA A800-SXM4-80GB", (8, 0), 108, 81_051 * MIB),
        Gpu("l40s", "NVIDIA L40S", (8, 9), 142, 45_589 * MIB),
        Gpu("rtx-4090", "NVIDIA GeForce RTX 4090", (8, 9), 128, 24_563 * MIB),
        Gpu("h100", "NVIDIA H100 80GB HBM3", (9, 0), 132, 81_079 * MIB),
        Gpu("h100-pcie", "NVIDIA H100 PCIe", (9, 0), 114, 81_008 * MIB),
        Gpu("h100-nvl", "NVIDIA H100 NVL", (9, 0), 132, 95_324 * MIB),
        Gpu("h800", "NVIDIA H800", (9, 0), 132, 81_008 * MIB),
        Gpu("h20", "NVIDIA H20", (9, 0), 78, 97_285 * MIB),
        Gpu("h20-3e", "NVIDIA H20-3e", (9, 0), 78, 143_156 * MIB),
        Gpu("h200", "NVIDIA H200", (9, 0), 132, 143_156 * MIB),
        Gpu("gh200", "NVIDIA GH200 120GB", (9, 0), 132, 97_280 * MIB),
        Gpu("b200", "NVIDIA B200", (10, 0), 148, 182_631 * MIB),
        Gpu("gb200", "NVIDIA GB200", (10, 0), 152, 188_733 * MIB),
        Gpu("b300", "NVIDIA B300 SXM6 AC", (10, 3), 148, 274_113 * MIB),
        Gpu("gb300", "NVIDIA GB300", (10, 3), 152, 283_136 * MIB),
        Gpu("rtx-5090", "NVIDIA GeForce RTX 5090", (12, 0), 170, 32_199 * MIB),
        Gpu("rtx-pro-6000", "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", (12, 0), 188, 97_886 * MIB),
    )
}

# Words for the board or the host, which leave the GPU's memory as it is. A GH200's 480GB are its CPU's.
_BOARD = re.compile(r"nvidia|pcie|sxm\d?|hbm\de?|server|480gb")


def find_gpu(text: str) -> Gpu | None:
    """The GPU that memtwin or the driver calls so. A word that may mean other memory, as in a MIG slice, gives None."""
    words = _words(text)
    for gpu in sorted(GPUS.values(), key=lambda gpu: -len(gpu.name)):
        size = f"{round(gpu.memory_bytes / 2**30 / 4) * 4}gb"
        others = words - _words(gpu.device_name) - {size}
        if _words(gpu.name) <= words and all(map(_BOARD.fullmatch, others)):
            return gpu
    return None


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z]{3,}(?=\d{4})|[^\s_-]+", re.sub(r"\s+gb\b", "gb", text.lower())))


def gpu_named(text: str) -> Gpu:
    if gpu := GPUS.get(text) or find_gpu(text):
        return gpu
    raise InputError(
        f"--gpu {text:.80} is not known. Choose from {', '.join(GPUS)}. For another GPU, name one of its generation "
        "and give the capacity with --gpu-memory."
    )


def capacity(gpu: str, gibibytes: float | None) -> int:
    """In bytes, as `--gpu` and `--gpu-memory` give it."""
    usual = gpu_named(gpu).memory_bytes
    if gibibytes is None:
        return usual
    if not 0 < gibibytes < 2**20:
        raise InputError(f"--gpu-memory is one GPU's capacity in GiB, such as 80, not {gibibytes}.")
    return round(gibibytes * 2**30)
