"""How many GPUs a command uses, from the launcher in front of its program and the variables around it."""

import math
import re
from collections.abc import Mapping, Sequence

from memtwin.inputs.argv import FLAG, respell
from memtwin.inputs.shell.script import slurm_variables
from memtwin.inputs.shell.unknowns import MARK

LAUNCHER_MODULE = re.compile(r"torch\.distributed\.(?:run|launch)|(?:deepspeed|accelerate)\.[\w.]+")
_TORCHRUN = re.compile(r"(?:.*/)?(?:torchrun|ft_launcher|torch\.distributed\.(?:run|launch))")


def world_size(launcher: Sequence[str], env: Mapping[str, str]) -> int | str | None:
    """The number, or else why it is not known. None for a program that is started by itself."""
    factors = _factors([word.lower() for word in launcher], {**env, **_of_srun(launcher)})
    if factors is None or isinstance(factors, str):
        return factors
    if all(re.fullmatch("[1-9][0-9]{0,8}", factor) for factor in factors):
        return math.prod(map(int, factors))
    return f"the launcher starts {' x '.join(factors)} processes"


def _of_srun(launcher: Sequence[str]) -> dict[str, str]:
    if "srun" not in launcher:
        return {}
    options = launcher[launcher.index("srun") :]
    ends = (index for index, word in enumerate(options) if _TORCHRUN.fullmatch(word) or word == "deepspeed")
    return {f"SRUN_{name}": value for name, value in slurm_variables(options[: next(ends, None)]).items()}


def _factors(words: list[str], env: Mapping[str, str]) -> list[str] | str | None:
    options: dict[str, str] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if flag := FLAG.match(word):
            options[respell(flag[1])] = flag[2] or following
    names = [MARK.sub("", word).rpartition("/")[2] for word in words]

    def slurm(name: str, default: str) -> str:
        return env.get(f"SRUN_SLURM_{name}") or env.get(f"SLURM_{name}") or default

    def option(pattern: str) -> str | None:
        return next((value for name, value in reversed(options.items()) if re.fullmatch(pattern, name)), None)

    devices = env.get("CUDA_VISIBLE_DEVICES", "")
    every_gpu = str(devices.count(",") + 1) if re.fullmatch("[0-9,]+", devices) else slurm("GPUS_PER_NODE", "all GPUs")
    # A variable that is nobody's value may hold the launcher's options, or the launcher.
    hidden = [
        word for before, word in zip(["", *words], words, strict=False) if MARK.fullmatch(word) and before[:1] != "-"
    ]
    if any(map(_TORCHRUN.fullmatch, names)):
        nodes, each = option("--nn(?:odes?)?"), option("--npr[a-z-]*")
        if hidden and not (nodes and each):
            return f"the launcher's options are in {hidden[-1]}"
        if not nodes and "srun" in names and slurm("NNODES", "1") != "1":
            return "srun takes several nodes, but the launcher has no --nnodes"
        return [nodes or "1", every_gpu if each in ("gpu", "auto") else each or "1"]
    if "deepspeed" in names:
        if included := option("--include|--i"):
            counts = [host.partition(":")[2].count(",") + 1 if ":" in host else 0 for host in included.split("@")]
            return [str(sum(counts)) if all(counts) and not MARK.search(included) else included]
        nodes = option("--num-nodes") or ("its host file's nodes" if option("--hostfile|--h") else "1")
        return [nodes, option("--num-gpus|--num-accelerators") or every_gpu]
    if "accelerate" in names:
        return [option("--num-processes") or "its config's number of"]
    if "srun" in names:
        per_node = [slurm("NNODES", "1"), slurm("NTASKS_PER_NODE", "an unstated number of")]
        is_overridden = env.keys() & {"SRUN_SLURM_NNODES", "SRUN_SLURM_NTASKS_PER_NODE"}
        tasks = env.get("SRUN_SLURM_NTASKS") if is_overridden else slurm("NTASKS", "")
        return [tasks] if tasks else per_node
    if {"mpirun", "mpiexec"}.intersection(names):
        return [option("--np?") or slurm("NTASKS", "an unstated number of")]
    return f"the launcher may be in {hidden[0]}" if hidden else None
