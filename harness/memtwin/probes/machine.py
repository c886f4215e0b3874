"""Which probe this machine can run, what it lacks, and how many can run at once."""

import os
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from memtwin.errors import InputError, ProbeError
from memtwin.probes import launch


class Tool(NamedTuple):
    """Something that only some jobs need."""

    name: str
    jobs: str
    remedy: str
    module: str | None = None
    """What it is imported as. A program has none."""

    @property
    def installed(self) -> bool:
        return bool(find_spec(self.module) if self.module else shutil.which(self.name, path=search_path()))

    @property
    def lack(self) -> str:
        return f"{self.name} is not installed, so {self.jobs} cannot run: {self.remedy}."


_GET_ENGINE = (
    "use NVIDIA's PyTorch container or, with a CUDA toolkit, "
    "pip install --no-build-isolation 'transformer-engine[pytorch,core-cu13]'"
)
ENGINE = Tool("Transformer Engine", "jobs without --transformer-impl local", _GET_ENGINE, "transformer_engine")
MUON = Tool("emerging-optimizers", "Muon", "pip install 'emerging-optimizers<1'", "emerging_optimizers")
FLASH_ATTN = Tool("flash-attn", "its attention backend", "pip install --no-build-isolation flash-attn", "flash_attn")
DEEP_EP = Tool("DeepEP", "the flex dispatcher", "build it from github.com/deepseek-ai/DeepEP", "deep_ep")
NINJA = Tool("ninja", "selective recompute that discards outputs", "pip install ninja")
_TOOLS = {"trace": (MUON,), "cuda": (ENGINE, MUON, FLASH_ATTN, DEEP_EP, NINJA)}


def search_path() -> str:
    """Where a probe looks for programs. An environment that was not activated has its own too."""
    return os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])


def _ask_python(code: str) -> subprocess.CompletedProcess[str]:
    """In another process, so that this one neither imports torch nor holds a CUDA context."""
    return subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=False)


@cache
def gpu_count() -> int:
    answer = _ask_python("import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)")
    return 0 if answer.returncode else int(answer.stdout.split()[-1])


@cache
def _cuda_obstacle() -> str | None:
    """What keeps the CUDA probe from running any Megatron job on this machine's GPU."""
    if ENGINE.installed and (answer := _ask_python("import torch, transformer_engine.pytorch")).returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        return f"The CUDA probe needs Transformer Engine's compiled libraries: {_GET_ENGINE}. Its import says: {cause}"
    return None


def choose(probe: str) -> str:
    """The probe that `probe` comes to here. Only `auto` ever comes to another."""
    if probe not in ("auto", "cuda", "trace"):
        raise InputError(f"For Megatron, --probe must be auto, cuda or trace, not {probe!r}.")
    extra = "cuda" if probe == "cuda" else "trace"
    require(extra, "torch", "megatron")
    if probe != "trace" and gpu_count() and not _cuda_obstacle():
        return "cuda"
    if probe == "cuda":
        obstacle = _cuda_obstacle() if gpu_count() else "--probe cuda needs a GPU, and torch sees none."
        raise ProbeError(f"{obstacle} --probe trace runs without a GPU.")
    require(extra, "transformer_engine", "triton")
    return "trace"


def missing(probe: str) -> list[str]:
    """What this machine lacks for `probe`, and how to get it. `choose` raises what would stop every job.

    For `auto` this includes why a GPU that is there goes unused.
    """
    if probe != "auto":
        return [tool.lack for tool in _TOOLS.get(probe, ()) if not tool.installed]
    obstacle = _cuda_obstacle() if gpu_count() else None
    return [obstacle, *missing("trace")] if obstacle else missing("cuda" if gpu_count() else "trace")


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
