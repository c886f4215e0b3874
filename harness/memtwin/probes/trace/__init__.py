"""The trace probe: real Megatron and TE code on meta tensors, with shape rules for their native calls."""

import importlib

import torch

from memtwin.errors import ProbeError
from memtwin.gpus import GPUS
from memtwin.probes import needs, optimizers, peers
from memtwin.probes.request import Outcome, Request, Run
from memtwin.probes.trace import graphs, kernels, native, runtime, tensors, unknown
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.ledger import Ledger


def load(request: Request) -> Run:
    meter = start(request.job.gpu)
    from memtwin.probes import step

    def run(request: Request) -> Outcome:
        needs.require(needs.OF_TRACE, request.job)
        peers.join(request.rank, request.job.world_size)
        try:
            return step.run(request, meter)
        finally:
            if unknown.MET:
                raise ProbeError(f"The trace has no shape rule for {', '.join(unknown.named())}.")

    return run


def load_script(request: Request) -> Run:
    meter = start(request.job.gpu)
    from memtwin.probes import script

    def run(request: Request) -> Outcome:
        unknown.watch_extensions()
        peers.join(request.rank, request.job.world_size)
        try:
            outcome = script.run(request, meter)
        except ProbeError as failure:
            guessed = f" The trace had to guess the result of {', '.join(unknown.named())}." if unknown.MET else ""
            raise ProbeError(f"{failure}{guessed}") from None
        sizes = [f"a size that only a GPU would know (read at {line})" for line in meter.guessed]
        return outcome._replace(unmodelled=[*unknown.named(), *sizes])

    return run


def start(gpu: str) -> Ledger:
    """Turn this process into a host with that GPU, and import TE. There is no way back."""
    # These look at the real machine as they are imported.
    for module in ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"):
        importlib.import_module(module)
    torch.set_num_threads(1)
    tracer = Tracer(Ledger(), GPUS[gpu])
    tensors.install(tracer)
    runtime.install(tracer)
    kernels.install(tracer)
    graphs.install(tracer)
    peers.install()
    tracer.__enter__()
    native.install(tracer)
    optimizers.find_muon()
    tensors.install_type_names()
    kernels.install_in_megatron()
    graphs.install_in_libraries()
    return tracer.ledger
