"""The process behind a `Prober`. It imports once, then reads requests and answers each from a fork of its own."""

import gc
import os
import sys
from contextlib import suppress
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
        outcome = run(request)
    except Exception as problem:
        needs.blame_machine(problem)
        raise
    gpu = cuda.gpu_name() if request.probe == "cuda" else request.job.gpu
    versions = {"memtwin": __version__} | target.versions(target.packages)
    unmodelled, warnings = tuple(outcome.unmodelled), tuple(outcome.warnings)
    return Profile(
        request.probe, gpu, (outcome.figures,), versions, unmodelled, warnings, target.system, script=outcome.script
    )


def serve(connection: Connection) -> None:
    run: Run | MemtwinError | None = None
    while True:
        request: Request = connection.recv()
        if run is None:
            gc.disable()
            try:
                run = _load(request)
            except Exception as problem:
                run = as_error(problem)
            # Else every collection in every fork would walk through all that was imported.
            gc.freeze()
            gc.enable()
        if isinstance(run, MemtwinError):
            connection.send(run)
        else:
            answer_in_fork(connection, request, partial(_measure, run))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os._exit(0)  # Python would take a second to put torch away.
