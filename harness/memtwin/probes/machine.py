"""Which probe this machine can run, and how many at once."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

from memtwin.errors import InputError, ProbeError
from memtwin.probes import launch


@cache
def gpu_count() -> int:
    """Asked in another process, so that this one neither imports torch nor holds a CUDA context."""
    question = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    answer = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, text=True, check=False)
    return 0 if answer.returncode else int(answer.stdout.split()[-1])


def choose(probe: str) -> str:
    """The probe that `probe` comes to here. Only `auto` ever comes to another."""
    if probe not in ("auto", "cuda", "trace"):
        raise InputError(f"For Megatron, --probe must be auto, cuda or trace, not {probe!r}.")
    extra = "cuda" if probe == "cuda" else "trace"
    require(extra, "torch", "megatron")
    if probe != "trace" and gpu_count():
        return "cuda"
    if probe == "cuda":
        raise ProbeError("--probe cuda needs a GPU, and torch sees none. --probe trace runs without one.")
    require(extra, "transformer_engine", "triton")
    return "trace"


def require(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ProbeError(
            f"The probe needs {' and '.join(missing)}. Install memtwin with its `{extra}` extra: "
            f'in a checkout, pip install ".[{extra}]".'
        )


def slots(probe: str) -> int:
    """How many probers may run at once: one per core for the trace, one per GPU for CUDA."""
    if launch.size() > 1:
        return 1
    return gpu_count() if choose(probe) == "cuda" else len(os.sched_getaffinity(0))
