"""Which probe this machine can run, what it lacks, and how many can run at once."""

import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

from memtwin.errors import InputError, ProbeError
from memtwin.probes import launch, needs
from memtwin.probes.request import Target
from memtwin.probes.targets import MEGATRON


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
    if not needs.COMPILER.is_installed():
        return needs.COMPILER.lack
    if needs.ENGINE.is_installed() and (answer := _ask_python("import torch, transformer_engine.pytorch")).returncode:
        cause = answer.stderr.strip().rpartition("\n")[2].rstrip(".")
        return f"Transformer Engine does not load ({cause}), so the CUDA probe cannot run: {needs.ENGINE.remedy}."
    return None


def choose(probe: str, target: Target = MEGATRON) -> str:
    """The probe that `probe` comes to here. Only `auto` ever comes to another."""
    other = target.without_gpu
    if probe not in ("auto", "cuda", other):
        raise InputError(f"The {probe} probe does not run {target.system}. Use --probe {other}, or cuda on a GPU.")
    require(target.extras[probe == "cuda"], *target.packages)
    if probe != other and gpu_count():
        obstacle = _cuda_obstacle() if other == "trace" else None
        if not obstacle:
            return "cuda"
        if probe == "cuda":
            raise ProbeError(f"{obstacle} --probe {other} runs without it.")
    if probe == "cuda":
        raise ProbeError(f"--probe cuda needs a GPU, and torch sees none. --probe {other} runs without one.")
    if other == "trace":
        require("trace", "transformer_engine", "triton")
    return other


def missing(probe: str) -> list[str]:
    """What this machine lacks for Megatron's `probe`, and how to get it. `choose` raises what would stop every job.

    For `auto` this includes why a GPU that is there goes unused.
    """
    if probe != "auto":
        tools = {"cuda": needs.OF_CUDA, "trace": needs.OF_TRACE}.get(probe, ())
        return [tool.lack for tool in tools if not tool.is_installed()]
    obstacle = _cuda_obstacle() if gpu_count() else None
    return [obstacle, *missing("trace")] if obstacle else missing("cuda" if gpu_count() else "trace")


def require(extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise ProbeError(
            f"The probe needs {' and '.join(missing)}. Install memtwin with its `{extra}` extra: "
            f'in a checkout, pip install ".[{extra}]".'
        )


def slots(probe: str, target: Target = MEGATRON) -> int:
    """How many probers may run at once: one per GPU for CUDA, and else one per core."""
    if launch.size() > 1:
        return 1
    return gpu_count() if choose(probe, target) == "cuda" else len(os.sched_getaffinity(0))
