"""The systems that a probe can measure. Importing this module does not import torch."""

import os
import sys
from importlib.metadata import version
from pathlib import Path

from memtwin.git import commit_of
from memtwin.megatron.job import Job
from memtwin.megatron.job.script import ScriptJob
from memtwin.probes.request import Outcome, Request, Run, Target

_JOB_VARIABLES = ("NVTE_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG", "TORCH_CUBLAS_")
"""These reach a probe through the job alone, so that it sees what the twin sees."""
_MACHINE_VARIABLES = ("NVTE_CUDA_INCLUDE_DIR", "NVTE_FRAMEWORK")
"""These only tell TE how it is installed."""


def _megatron_environment(shell: dict[str, str], job: Job | ScriptJob) -> dict[str, str]:
    environment = {
        name: value
        for name, value in shell.items()
        if name in _MACHINE_VARIABLES or not name.startswith(_JOB_VARIABLES)
    }
    if "--fine-grained-activation-offloading" in (job.argv if isinstance(job, ScriptJob) else job.flags):
        # Megatron refuses it unless TE is told to mark its weights in the earlier way.
        environment["NVTE_CPU_OFFLOAD_V1"] = "1"
    # Megatron insists on one connection for speed's sake; it moves no memory.
    return {**environment, **job.env, "CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def _transformers_environment(shell: dict[str, str], _job: object) -> dict[str, str]:
    return {**shell, "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def _load_megatron(request: Request) -> Run:
    # Megatron would import this for its tokenizers, which takes seconds. It copes without.
    sys.modules["transformers"] = None  # type: ignore[assignment]
    if request.probe == "trace":
        from memtwin.probes import trace

        return trace.load(request)
    from memtwin.probes.cuda import training

    return training.load(request)


def _load_script(request: Request) -> Run:
    if request.probe == "trace":
        from memtwin.probes import trace

        return trace.load_script(request)
    from memtwin.probes.cuda import training

    return training.load_script(request)


def _load_deepspeed(request: Request) -> Run:
    os.environ["DS_ACCELERATOR"] = request.probe
    from memtwin.probes.deepspeed import step
    from memtwin.probes.huggingface import model

    model.preload(request.job.hf_config)
    return lambda each: Outcome(*step.run(each.job, each.rank, each.probe))


def _load_fastertransformer(request: Request) -> Run:
    from memtwin.probes.fastertransformer import step
    from memtwin.probes.huggingface import model

    model.preload(request.job.hf_config)
    return lambda each: Outcome(*step.run(each.job, each.rank, each.probe))


def _megatron_versions(_packages: tuple[str, ...]) -> dict[str, str]:
    import megatron.core
    import torch

    # Megatron appends the commit of whichever repository holds its files: for a virtual environment, not its own.
    release, folder = megatron.core.__version__.partition("+")[0], Path(megatron.core.__file__).parent
    commit = None if "site-packages" in folder.parts else commit_of(folder)
    versions = {"torch": str(torch.__version__), "megatron": f"{release}+{commit}" if commit else release}
    if engine := getattr(sys.modules.get("transformer_engine"), "__version__", None):
        versions["transformer_engine"] = engine
    return versions


def _installed_versions(packages: tuple[str, ...]) -> dict[str, str]:
    return {name: version(name) for name in packages}


MEGATRON = Target(
    system="megatron",
    without_gpu="trace",
    packages=("torch", "megatron"),
    environment=_megatron_environment,
    load=_load_megatron,
    versions=_megatron_versions,
    extras=("trace", "cuda"),
    runs_ranks_together=True,
)
SCRIPT = MEGATRON._replace(packages=("torch", "psutil"), load=_load_script, runs_script=True)
DEEPSPEED = Target(
    system="deepspeed",
    without_gpu="cpu",
    packages=("torch", "transformers", "deepspeed"),
    environment=_transformers_environment,
    load=_load_deepspeed,
    versions=_installed_versions,
    extras=("deepspeed", "deepspeed"),
)
FASTERTRANSFORMER = DEEPSPEED._replace(
    system="fastertransformer",
    packages=("torch", "transformers"),
    load=_load_fastertransformer,
    extras=("fastertransformer", "fastertransformer"),
)
TARGETS = {target.system: target for target in (MEGATRON, DEEPSPEED, FASTERTRANSFORMER)} | {"script": SCRIPT}
