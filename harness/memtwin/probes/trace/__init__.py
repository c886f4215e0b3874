"""The trace probe: real Megatron and TE code on meta tensors, with shape rules for their native calls."""

import gc
import importlib
import sys
from importlib.metadata import version

import torch

from memtwin.job import GPUS, Job
from memtwin.job.versions import parse_version
from memtwin.probes import optimizers, peers
from memtwin.probes.meter import Meter
from memtwin.probes.trace import graphs, kernels, native, runtime, tensors
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.ledger import Ledger


def start(job: Job) -> Meter:
    """Turn this process into a host with the job's GPU, and import Megatron and TE. There is no way back."""
    # Megatron would import this for its tokenizers, which takes seconds. It copes without.
    sys.modules["transformers"] = None  # type: ignore[assignment]
    # These look at the real machine as they are imported.
    for module in ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"):
        importlib.import_module(module)
    torch.set_num_threads(1)
    tracer = Tracer(Ledger(), GPUS[job.gpu], parse_version(job.megatron_version or version("megatron-core")))
    tensors.install(tracer)
    runtime.install(tracer)
    kernels.install(tracer)
    graphs.install(tracer)
    peers.install()
    tracer.__enter__()
    native.install(tracer)
    optimizers.find_muon()
    importlib.import_module("memtwin.probes.step")
    tensors.install_type_names()
    kernels.install_in_megatron()
    graphs.install_in_libraries()
    gc.freeze()
    return tracer.ledger
