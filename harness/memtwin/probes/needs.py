"""What a Megatron job needs of the machine besides torch and Megatron. Importing this module does not import torch."""

import os
import re
import shutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from memtwin.errors import CannotRunHere, MemtwinError
from memtwin.megatron.job import Job, Settings


class Tool(NamedTuple):
    name: str
    consequence: str
    remedy: str
    is_installed: Callable[[], object]
    is_needed: Callable[[Settings], object]

    @property
    def lack(self) -> str:
        return f"{self.name} is not installed, so {self.consequence}: {self.remedy}."


def search_path() -> str:
    """Where a probe looks for programs. An environment that was not activated has its own too."""
    return os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])


def _has_program(*names: str) -> bool:
    return any(shutil.which(name, path=search_path()) for name in names)


def _can_compile_c() -> bool:
    headers = Path(sysconfig.get_config_var("INCLUDEPY"))
    return (headers / "Python.h").exists() and ("CC" in os.environ or _has_program("gcc", "clang"))


def _has_bridge() -> object:
    with suppress(ImportError):
        return find_spec("megatron.bridge")
    return None


def uses_engine(settings: Settings) -> bool:
    return settings.transformer_impl != "local"


def uses_flex(settings: Settings) -> bool:
    return bool(settings.num_experts) and settings.moe_token_dispatcher_type == "flex"


def _discards_outputs(settings: Settings) -> bool:
    modules = settings.recompute_modules if settings.recompute_granularity == "selective" else None
    return not {"layernorm", "mla_up_proj", "moe_act"}.isdisjoint(modules or ())


COMPILER = Tool(
    "A C compiler with Python's headers",
    "Triton cannot start the CUDA probe's kernels",
    "install gcc and python3-dev",
    _can_compile_c,
    lambda _: True,
)
ENGINE = Tool(
    "Transformer Engine",
    "only jobs with --transformer-impl local and without MTP can run",
    "use NVIDIA's PyTorch container, or build it as docs/measuring.md says",
    lambda: find_spec("transformer_engine"),
    lambda settings: uses_engine(settings) or settings.mtp_num_layers,
)
APEX = Tool(
    "Apex",
    "the probe runs PyTorch code that allocates as its kernels do",
    "NVIDIA's PyTorch container has the real ones",
    lambda: find_spec("fused_weight_gradient_mlp_cuda"),
    lambda _: False,
)
FLASH_ATTN = Tool(
    "flash-attn",
    "jobs that need its attention kernel cannot run",
    "with a CUDA toolkit, pip install --no-build-isolation flash-attn",
    lambda: find_spec("flash_attn") or find_spec("flash_attn_3"),
    lambda settings: uses_engine(settings) and settings.attention_backend == "flash",
)
_DEEP_EP = Tool(
    "DeepEP",
    "jobs with --moe-token-dispatcher-type flex cannot run",
    "build it from github.com/deepseek-ai/DeepEP",
    lambda: find_spec("deep_ep"),
    uses_flex,
)
_MUON = Tool(
    "emerging-optimizers",
    "jobs with Muon cannot run",
    "pip install 'emerging-optimizers<1'",
    lambda: find_spec("emerging_optimizers"),
    lambda settings: "muon" in settings.optimizer,
)
_NINJA = Tool(
    "ninja or a C++ compiler",
    "jobs that recompute layernorm, mla_up_proj or moe_act cannot run",
    "pip install ninja, and install g++",
    lambda: _has_program("ninja") and _has_program(os.environ.get("CXX", "c++")),
    _discards_outputs,
)
_BRIDGE = Tool(
    "Megatron-Bridge",
    "jobs with --lora-rank cannot run",
    "pip install --no-deps megatron-bridge",
    _has_bridge,
    lambda settings: settings.lora_rank,
)
_MAMBA = Tool(
    "mamba-ssm or causal-conv1d",
    "jobs with Mamba layers cannot run",
    "docs/measuring.md has the command, which compiles nothing for the trace",
    lambda: find_spec("mamba_ssm") and find_spec("causal_conv1d"),
    lambda settings: "M" in (settings.hybrid_layer_pattern or ""),
)
_FLA = Tool(
    "fla-core",
    "jobs with Gated DeltaNet cannot run",
    "pip install fla-core==0.5.1",
    lambda: find_spec("fla"),
    lambda settings: (
        "G" in (settings.hybrid_layer_pattern or "")
        or settings.experimental_attention_variant in ("gdn", "gated_delta_net")
    ),
)
OF_TRACE = (_MUON, _BRIDGE, _MAMBA, _FLA)
OF_CUDA = (ENGINE, APEX, FLASH_ATTN, _DEEP_EP, _MUON, _NINJA, _BRIDGE, _MAMBA, _FLA)

_NAMES_A_LACK = re.compile(
    r"\b(TE|transformer.?engine|(py)?torch|emerging.optimizers|flash-attn)[ >][\w <>=.]{0,25}?\d\.\d"
    r"|No dot product attention backend is available",
    re.IGNORECASE,
)
"""How Megatron and TE say that a package is too old for a feature, or that no installed kernel takes the job."""


def require(tools: Iterable[Tool], job: Job) -> None:
    for tool in tools:
        if tool.is_needed(job.settings) and not tool.is_installed():
            raise CannotRunHere(tool.lack)


def blame_machine(problem: Exception) -> None:
    """Raise `CannotRunHere` if Megatron or TE stopped for want of a package or a newer version of one."""
    place = Path(traceback.extract_tb(problem.__traceback__)[-1].filename)
    if isinstance(problem, MemtwinError) or place.is_relative_to(Path(__file__).parent):
        return
    if isinstance(problem, ImportError) or _NAMES_A_LACK.search(str(problem)):
        raise CannotRunHere(f"The installed packages cannot run this job: {problem}") from problem
