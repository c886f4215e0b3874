"""The trace probe: real Megatron and TE code on meta tensors, with shape rules for their native calls."""

import importlib

import torch

from memtwin.gpus import GPUS
from memtwin.megatron.job import Job
from memtwin.probes import needs, optimizers, peers
from memtwin.probes.meter import Meter
from memtwin.probes.request import Request, Run
from memtwin.probes.trace import graphs, kernels, native, runtime, tensors
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.ledger import Ledger
from memtwin.profile import RankProfile


def load(request: Request) -> Run:
    meter = start(request.job)
    from memtwin.probes import step

    def run(request: Request) -> tuple[RankProfile, list[str]]:
        needs.require(needs.OF_TRACE, request.job)
        peers.join(request.rank, request.job.world_size)
        return step.run(request.job, request.rank, meter, request.capped)

    return run


def start(job: Job) -> Meter:
    """Turn this process into a host with the job's GPU, and import Megatron and TE. There is no way back."""
    # These look at the real machine as they are imported.
    for module in ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"):
        importlib.import_module(module)
    torch.set_num_threads(1)
    tracer = Tracer(Ledger(), GPUS[job.gpu])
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
    return tracer.ledger
