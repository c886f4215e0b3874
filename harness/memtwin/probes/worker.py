"""The process behind a `Prober`. It imports once, then reads requests and answers each from a fork of its own."""

import gc
import os
import sys
from functools import partial
from multiprocessing.connection import Connection

from memtwin.errors import MemtwinError
from memtwin.probes import needs
from memtwin.probes.process import answer_in_fork, as_error
from memtwin.probes.request import Request, Run
from memtwin.profile import Profile
from memtwin.version import __version__


def _load(request: Request) -> Run:
    if request.probe != "cuda":
        return request.target.load(request)
    from memtwin.probes import cuda

    return cuda.load(request)


def _measure(run: Run, request: Request) -> Profile:
    from memtwin.probes import cuda

    target = request.target
    os.environ.update(RANK=str(request.rank), WORLD_SIZE=str(request.job.world_size))
    try:
        figures, warnings = run(request)
    except Exception as problem:
        needs.blame_machine(problem)
        raise
    gpu = cuda.gpu_name() if request.probe == "cuda" else request.job.gpu
    versions = {"memtwin": __version__} | target.versions(target.packages)
    return Profile(request.probe, gpu, (figures,), versions, warnings=tuple(warnings), system=target.system)


def serve(connection: Connection) -> None:
    run: Run | MemtwinError | None = None
    while True:
        try:
            request: Request = connection.recv()
        except EOFError:
            return
        if run is None:
            try:
                run = _load(request)
            except Exception as problem:
                run = as_error(problem)
            # Else every collection in every fork would walk through all that was imported.
            gc.freeze()
        if isinstance(run, MemtwinError):
            connection.send(run)
        else:
            answer_in_fork(connection, request.rank, request.time_limit, partial(_measure, run, request))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
