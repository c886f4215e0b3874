"""The process behind a `ModelProber`. On the CPU it imports once, before it forks; CUDA does not survive a fork."""

import gc
import sys
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import Any

from memtwin import __version__
from memtwin.probes.process import answer_in_fork, as_error
from memtwin.profile import Profile


def _measure(probe: str, job: Any, rank: int) -> Profile:
    home = f"memtwin.probes.{job.system}"
    figures, warnings = import_module(f"{home}.step").run(job, rank, probe)
    versions = {"memtwin": __version__} | {name: version(name) for name in import_module(home).Prober.packages}
    gpu = import_module("memtwin.probes.cuda").gpu_name() if probe == "cuda" else job.gpu
    return Profile(probe, gpu, (figures,), versions, warnings=tuple(warnings), system=job.system)


def serve(probe: str, connection: Connection) -> None:
    while True:
        try:
            job, rank, time_limit = connection.recv()
        except EOFError:
            return
        if probe == "cpu":
            try:
                import_module(f"memtwin.probes.{job.system}.step")
            except Exception as problem:
                connection.send(as_error(problem))
                continue
            # The fork reports a model that `transformers` lacks.
            with suppress(Exception):
                import_module("memtwin.probes.huggingface.model").model_class(job.hf_config)
        # DeepSpeed collects garbage often, and would walk through everything imported each time.
        gc.freeze()
        answer_in_fork(connection, rank, time_limit, partial(_measure, probe, job, rank))


if __name__ == "__main__":
    serve(sys.argv[1], Connection(int(sys.argv[2])))
