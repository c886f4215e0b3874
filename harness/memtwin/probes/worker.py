"""The process behind a `Prober`. It reads requests, and answers each from a fork of its own.

A trace imports once, before it forks. CUDA does not survive a fork, so that probe imports after it.
"""

import os
import sys
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from memtwin import __version__
from memtwin.probes.meter import Meter
from memtwin.probes.process import answer_in_fork, as_error
from memtwin.probes.request import Request
from memtwin.profile import Profile


def _measure(request: Request, trace_meter: Meter | None) -> Profile:
    import torch

    from memtwin.probes import cuda, launch, optimizers, peers

    job = request.job
    os.environ.update(RANK=str(request.rank), WORLD_SIZE=str(job.world_size))
    if trace_meter is None and request.rendezvous is None:
        peers.install()
    meter = trace_meter or cuda.start()
    if request.rendezvous is None:
        peers.join(request.rank, job.world_size)
    else:
        launch.join_real_ranks(request.rendezvous, "nccl")

    optimizers.find_muon()
    import megatron.core

    from memtwin.probes import step

    figures, warnings = step.run(job, request.rank, meter, request.capped)
    release = megatron.core.__version__
    if "site-packages" in Path(megatron.core.__file__).parts:
        # Megatron appends the commit of whichever repository holds its files: for a virtual environment, not its own.
        release = release.partition("+")[0]
    versions = {"memtwin": __version__, "torch": str(torch.__version__), "megatron": release}
    if engine := getattr(sys.modules.get("transformer_engine"), "__version__", None):
        versions["transformer_engine"] = engine
    evidence, gpu = ("trace", job.gpu) if trace_meter else ("cuda", cuda.gpu_name())
    return Profile(evidence, gpu, (figures,), versions, warnings=tuple(warnings))


def serve(probe: str, connection: Connection) -> None:
    trace_meter = None
    while True:
        try:
            request: Request = connection.recv()
        except EOFError:
            return
        if probe == "trace" and trace_meter is None:
            try:
                from memtwin.probes import trace

                trace_meter = trace.start(request.job)
            except Exception as problem:
                connection.send(as_error(problem))
                return
        answer_in_fork(connection, request.rank, request.time_limit, partial(_measure, request, trace_meter))


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
