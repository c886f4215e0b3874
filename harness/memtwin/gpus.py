"""The GPUs that `--gpu` can name. The figures are model-transcribed from public device queries and error messages,
and the speeds from data sheets.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from memtwin.errors import InputError

MIB = 2**20


class Cluster(NamedTuple):
    """The machines that a GPU usually comes in. Only the order of `memtwin fit` depends on the speeds."""

    teraflops: int
    """Of one GPU, on dense 16-bit matrices."""
    inside: int
    outside: int
    """GB/s that a GPU can send within its NVLink domain, and over the network. Without NVLink, `inside` is PCIe's."""
    node_size: int = 8
    nvlink_domain: int = 8


class Gpu(NamedTuple):
    name: str
    device_name: str
    """As `nvidia-smi` and `torch.cuda.get_device_name` print it."""
    capability: tuple[int, int]
    sm_count: int
    memory_bytes: int
    """What CUDA offers, which is 470 to 930 MiB less than `nvidia-smi` shows."""
    cluster: Cluster


_RTX_PRO_6000 = "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"
GPUS: Mapping[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", "NVIDIA A100-SXM4-80GB", (8, 0), 108, 81_051 * MIB, Cluster(312, 300, 25)),
        Gpu("a100-40gb", "NVIDIA A100-SXM4-40GB", (8, 0), 108, 40_339 * MIB, Cluster(312, 300, 25)),
        # Only nvidia-smi's figure is published for the A800. It is the A100's, whose chip it has.
        Gpu("a800", "NVIDIA A800-SXM4-80GB", (8, 0), 108, 81_051 * MIB, Cluster(312, 200, 25)),
        Gpu("l40s", "NVIDIA L40S", (8, 9), 142, 45_589 * MIB, Cluster(362, 32, 12)),
        Gpu("rtx-4090", "NVIDIA GeForce RTX 4090", (8, 9), 128, 24_563 * MIB, Cluster(165, 32, 12)),
        Gpu("h100", "NVIDIA H100 80GB HBM3", (9, 0), 132, 81_079 * MIB, Cluster(989, 450, 50)),
        Gpu("h100-pcie", "NVIDIA H100 PCIe", (9, 0), 114, 81_008 * MIB, Cluster(756, 64, 25)),
        Gpu("h100-nvl", "NVIDIA H100 NVL", (9, 0), 132, 95_324 * MIB, Cluster(835, 64, 25)),
        Gpu("h800", "NVIDIA H800", (9, 0), 132, 81_008 * MIB, Cluster(989, 200, 50)),
        Gpu("h20", "NVIDIA H20", (9, 0), 78, 97_285 * MIB, Cluster(148, 450, 25)),
        Gpu("h20-3e", "NVIDIA H20-3e", (9, 0), 78, 143_156 * MIB, Cluster(148, 450, 25)),
        Gpu("h200", "NVIDIA H200", (9, 0), 132, 143_156 * MIB, Cluster(989, 450, 50)),
        Gpu("gh200", "NVIDIA GH200 120GB", (9, 0), 132, 97_280 * MIB, Cluster(989, 450, 25, 4, 4)),
        Gpu("b200", "NVIDIA B200", (10, 0), 148, 182_631 * MIB, Cluster(2250, 900, 50)),
        Gpu("gb200", "NVIDIA GB200", (10, 0), 152, 188_733 * MIB, Cluster(2500, 900, 50, 4, 72)),
        Gpu("b300", "NVIDIA B300 SXM6 AC", (10, 3), 148, 274_113 * MIB, Cluster(2250, 900, 100)),
        Gpu("gb300", "NVIDIA GB300", (10, 3), 152, 283_136 * MIB, Cluster(2500, 900, 100, 4, 72)),
        Gpu("rtx-5090", "NVIDIA GeForce RTX 5090", (12, 0), 170, 32_199 * MIB, Cluster(210, 64, 12)),
        Gpu("rtx-pro-6000", _RTX_PRO_6000, (12, 0), 188, 97_886 * MIB, Cluster(440, 64, 25)),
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


def cluster_of(gpu: str, node_size: int | None = None, nvlink_domain: int | None = None) -> Cluster:
    """As `--gpu`, `--node-size` and `--nvlink-domain` give it. A domain that is one node follows the node's size."""
    usual = gpu_named(gpu).cluster
    for option, count in (("--node-size", node_size), ("--nvlink-domain", nvlink_domain)):
        if count is not None and (type(count) is not int or count < 1):
            raise InputError(f"{option} is a number of GPUs, such as 8, not {count!r}.")
    node_size = node_size or usual.node_size
    usual_domain = node_size if usual.nvlink_domain == usual.node_size else usual.nvlink_domain
    return usual._replace(node_size=node_size, nvlink_domain=nvlink_domain or usual_domain)
