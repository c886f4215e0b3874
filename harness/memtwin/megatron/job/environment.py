"""The environment variables that belong to a job."""

import re
from collections.abc import Mapping

from memtwin.errors import InputError

# Probes put these into their own environment, so a job file must not be able to add others, such as LD_PRELOAD.
_FROM_SHELL = re.compile(
    r"NVTE_\w+|PYTORCH_(CUDA_)?ALLOC_CONF|CUBLAS_WORKSPACE_CONFIG|TORCH_CUBLAS_WORKSPACE_CACHE", re.ASCII
)
_FROM_FILE_ONLY = ("CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_ALGO")


def bears_on_memory(name: str) -> bool:
    return bool(_FROM_SHELL.fullmatch(name))


def job_environment(shell: Mapping[str, str], env_vars: Mapping[str, str]) -> dict[str, str]:
    """The shell's variables that bear on memory, overridden by the job file's."""
    env = {name: shell[name] for name in filter(_FROM_SHELL.fullmatch, shell)}
    for name, value in env_vars.items():
        if not (_FROM_SHELL.fullmatch(name) or name in _FROM_FILE_ONLY):
            continue
        if "$" in value or not value.isprintable():
            if name in _FROM_FILE_ONLY:
                continue
            raise InputError(f"{name} in ENV_VARS is {value!r}. memtwin expands no variables: write the value itself.")
        if value in ("", "None", "null", "~"):
            env.pop(name, None)
        else:
            env[name] = value
    env = {name: value for name, value in sorted(env.items()) if value}
    workspace = env.get("CUBLAS_WORKSPACE_CONFIG")
    if workspace and not re.fullmatch(r"(:[0-9]{1,9}:[0-9]{1,9})+", workspace):
        raise InputError(f"CUBLAS_WORKSPACE_CONFIG is {workspace!r}, but must be :KIB:COUNT pairs, such as :4096:8.")
    return env
