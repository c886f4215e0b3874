"""A probe's worker process, from both sides. It reads requests, and answers each from a fork of its own."""

import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from memtwin.errors import MemtwinError, ProbeError
from memtwin.profile import Profile

START_UP_SECONDS = 300.0
GRACE_SECONDS = 3.0
"""Ranks that are alike run out of memory at about the same time, and each should be heard."""


class Worker:
    """Starts worker.py, and talks to it over a pipe."""

    def __init__(self, probe: str, environment: Mapping[str, str]) -> None:
        self._probe = probe
        self._connection, theirs = Pipe()
        output = sys.__stderr__ if os.environ.get("MEMTWIN_DEBUG") else subprocess.DEVNULL
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "memtwin.probes.worker", str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def ask(self, request: object, time_limit: float, is_hopeless: Callable[[], bool] | None = None) -> Profile:
        """Once `is_hopeless`, as when the rank waits for a peer that is gone, the worker is soon ended."""
        deadline = time.monotonic() + START_UP_SECONDS + time_limit
        try:
            self._connection.send(request)
            while not self._connection.poll(0.5):
                if is_hopeless and is_hopeless():
                    deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                if time.monotonic() > deadline:
                    raise TimeoutError
            reply: Profile | MemtwinError = self._connection.recv()
        except (EOFError, OSError) as problem:
            self.close()
            raise ProbeError(f"The {self._probe} probe gave no answer. Set MEMTWIN_DEBUG=1 to see why.") from problem
        if isinstance(reply, MemtwinError):
            raise reply
        return reply


def as_error(problem: BaseException) -> MemtwinError:
    if isinstance(problem, MemtwinError):
        return problem
    traceback.print_exception(problem)
    frame = traceback.extract_tb(problem.__traceback__)[-1]
    place = f"{frame.filename.rpartition('site-packages/')[2]}:{frame.lineno}"
    return ProbeError(f"The probe stopped at {place} with {type(problem).__name__}: {problem}")


def answer_in_fork(connection: Connection, rank: int, time_limit: float, work: Callable[[], Profile]) -> None:
    child = os.fork()
    if not child:
        signal.setitimer(signal.ITIMER_REAL, time_limit)
        reply: Profile | MemtwinError
        try:
            reply = work()
        except BaseException as problem:
            reply = as_error(problem)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send(reply)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == -signal.SIGALRM:
        connection.send(ProbeError(f"Rank {rank} ran past {time_limit:g} s. Raise --time-limit."))
    elif status:
        ending = f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        connection.send(ProbeError(f"The process of rank {rank} died with {ending}."))
