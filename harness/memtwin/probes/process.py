"""A probe's worker process, from both sides. It reads requests, and answers each from a fork of its own."""

import ctypes
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryFile
from typing import IO, NoReturn

from memtwin.errors import MemtwinError, ProbeError
from memtwin.probes.request import Request
from memtwin.profile import Profile

START_UP_SECONDS = 300.0
GRACE_SECONDS = 3.0
"""Ranks that are alike run out of memory at about the same time, and each should be heard."""
LAST_LINES = 20
_ADOPT_ORPHANS = 36
"""Linux's PR_SET_CHILD_SUBREAPER. With it, not even a daemon that a script starts gets away."""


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
            # It now ends what it has started, even outside its process group.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def ask(
        self, request: Request, on_progress: Callable[[str], None], is_hopeless: Callable[[], bool] | None = None
    ) -> Profile:
        """Once `is_hopeless`, as when the rank waits for a peer that is gone, the worker is soon ended."""
        deadline = time.monotonic() + START_UP_SECONDS + request.time_limit
        reply: str | Profile | MemtwinError = "starting the probe"
        try:
            self._connection.send(request)
            while isinstance(reply, str):
                on_progress(f"Rank {request.rank}: {reply}")
                while not self._connection.poll(0.5):
                    if is_hopeless and is_hopeless():
                        deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                    if time.monotonic() > deadline:
                        raise TimeoutError
                reply = self._connection.recv()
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


def answer_in_fork(connection: Connection, request: Request, work: Callable[[Request], Profile]) -> None:
    """The fork may hang, crash or ignore signals. This process keeps the time, and ends it before it answers."""
    is_script = request.target.runs_script
    if is_script:
        ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    ours, theirs = Pipe(duplex=False)
    with ours, theirs, TemporaryFile() as output:
        child = os.fork()
        if not child:
            connection.close()
            for stream in (1, 2) if is_script and not os.environ.get("MEMTWIN_DEBUG") else ():
                os.dup2(output.fileno(), stream)
            _answer(theirs, partial(work, replace(request, tell=theirs.send)))
        try:
            reply = _await(child, ours, connection, request)
        finally:
            _end(child, with_descendants=is_script)
        if isinstance(reply, ProbeError) and (lines := _last_lines(output)):
            reply = ProbeError(f"{reply} Its last lines were:\n{lines}")
    connection.send(reply)


def _answer(pipe: Connection, work: Callable[[], Profile]) -> NoReturn:
    try:
        pipe.send(work())
    except BaseException as problem:
        pipe.send(as_error(problem))
    finally:
        os._exit(0)


def _await(child: int, pipe: Connection, prober: Connection, request: Request) -> Profile | MemtwinError:
    """Passes on what the fork says of its progress. Raises EOFError once the prober is gone."""
    deadline = time.monotonic() + request.time_limit
    while (left := deadline - time.monotonic()) > 0:
        ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ready = wait([pipe, prober], min(left, 0.2))
        if prober in ready:
            raise EOFError
        if ready:
            message: str | Profile | MemtwinError = pipe.recv()
            if not isinstance(message, str):
                return message
            prober.send(message)
        elif ended:
            status = ended.si_status
            how = f"exit status {status}" if ended.si_code == os.CLD_EXITED else f"signal {signal.Signals(status).name}"
            return ProbeError(f"The process of rank {request.rank} died with {how}.")
    return ProbeError(f"Rank {request.rank} ran past {request.time_limit:g} s. Raise --time-limit.")


def _end(child: int, *, with_descendants: bool) -> None:
    doomed = [child]
    while doomed:
        for process in doomed:
            os.kill(process, signal.SIGKILL)
            os.waitpid(process, 0)
        # Their children are now this process's own.
        doomed = [each.pid for each in import_module("psutil").Process().children()] if with_descendants else []


def _last_lines(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - 16 * 1024))
    lines = output.read().decode(errors="replace").splitlines()
    return "\n".join(f"  {line[:400]}" for line in lines[-LAST_LINES:] if line.strip())
