"""One rank of a Megatron job on this machine's GPU, with the packages that this machine has."""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import torch

from memtwin.errors import CannotRunHere
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import join_argv
from memtwin.probes import autotuner, hooks, launch, needs, optimizers, peers
from memtwin.probes.cuda import apex
from memtwin.probes.cuda.allocator import AllocatorMeter
from memtwin.probes.meter import Meter
from memtwin.probes.request import Outcome, Request, Run

_WITH_PEERS_ONLY = ("--tp-comm-overlap", "--use-nccl-ub", "--symmetric-ar-type", "--moe-token-dispatcher-type flex")
"""These map the memory of other GPUs, for which nothing can stand in."""
_ATTENTION = "transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention"


def load(request: Request) -> Run:
    _prepare(request)
    importlib.import_module("memtwin.probes.step")
    return _run


def load_script(request: Request) -> Run:
    _prepare(request)
    return _run_script


def _prepare(request: Request) -> None:
    """Megatron looks for all of this as it is imported, so it comes first."""
    _load_compiler()
    autotuner.ignore_stray_keys()
    if request.rendezvous is None:
        peers.install()
    apex.install()
    optimizers.find_muon()
    if not find_spec("pynvml"):
        # Fine-grained offload asks it which CPUs are near the GPU, which moves no memory.
        hooks.replace("megatron.core.pipeline_parallel.utils", set_ideal_affinity_for_current_gpu=lambda: None)


def _load_compiler() -> None:
    """What the first `torch.compile` of every rank would do: import the compiler, and hash it for its caches' keys."""
    from torch._inductor import codecache, compile_fx  # noqa: F401
    from triton.runtime.cache import triton_key

    codecache.torch_key()
    triton_key()


def _run(request: Request) -> Outcome:
    from megatron.core.models.backends import WrappedTorchNorm
    from megatron.core.transformer import transformer_block

    from memtwin.probes import step

    job = request.job
    if job.settings.normalization == "RMSNorm" and not needs.ENGINE.is_installed():
        # Megatron would take Apex's for the last norm, and that is a LayerNorm only.
        transformer_block.LayerNormImpl = WrappedTorchNorm
    if request.rendezvous is None:
        _require_no_peers(join_argv(job.flags), job.world_size)
    needs.require(needs.OF_CUDA, job)
    _require_precision(job)
    return _as_rank(request, step.run).warned(*_engine_warnings(job))


def _run_script(request: Request) -> Outcome:
    from memtwin.probes import script

    if request.rendezvous is None:
        _require_no_peers(request.job.argv, request.job.world_size)
    return _as_rank(request, script.run)


def _as_rank(request: Request, train: Callable[[Request, Meter], Outcome]) -> Outcome:
    meter = AllocatorMeter(torch.cuda)
    if request.rendezvous is None:
        peers.join(request.rank, request.job.world_size)
    else:
        launch.join_real_ranks(request.rendezvous, "nccl")
    outcome = train(request, meter)
    if request.rendezvous and outcome.figures.out_of_memory_in_step is None:
        # NCCL ends a process whose peer leaves while they still communicate.
        torch.cuda.synchronize()
        torch.distributed.barrier()
    return outcome.warned(*apex.warnings())


def _require_no_peers(argv: Sequence[str], world_size: int) -> None:
    line = f"{' '.join(argv)} ".replace("=", " ")
    for flag in _WITH_PEERS_ONLY:
        if f"{flag} " in line:
            raise CannotRunHere(
                f"With {flag}, one GPU cannot stand in for a rank. Run under torchrun on all {world_size} GPUs."
            )


def _require_precision(job: Job) -> None:
    settings = job.settings
    if not needs.uses_engine(settings):
        return
    import transformer_engine.pytorch as te

    fp8_tests = {"mxfp8": te.is_mxfp8_available, "blockwise": te.is_fp8_block_scaling_available}
    for is_used, test in (
        (settings.params_dtype == "bf16", te.is_bf16_available),
        (settings.fp8, fp8_tests.get(settings.fp8_recipe, te.is_fp8_available)),
        (settings.fp4, te.is_nvfp4_available),
    ):
        is_available, reason = test(return_reason=True) if is_used else (True, "")
        if not is_available:
            raise CannotRunHere(
                f"Transformer Engine cannot run this job on an {torch.cuda.get_device_name()}: {reason}"
            )


def _engine_warnings(job: Job) -> list[str]:
    """Where Megatron or TE quietly took other code for a package that is absent. The twin assumes that none is."""
    settings = job.settings
    if not needs.ENGINE.is_installed():
        return ["Transformer Engine is not installed, so Megatron took torch's optimizer. The twin assumes TE's."]
    could_take_flash = needs.uses_engine(settings) and settings.attention_backend == "auto"
    if not could_take_flash or settings.params_dtype == "fp32" or needs.FLASH_ATTN.is_installed():
        return []
    if sys.modules[_ATTENTION]._attention_backends["use_unfused_attention"]:
        raise CannotRunHere(f"cuDNN does not take this job's attention. {needs.FLASH_ATTN.lack}")
    if torch.cuda.get_device_capability() >= (9, 0):
        return []
    return ["flash-attn is not installed, so cuDNN ran attention. It keeps the same tensors, but has other scratch."]
