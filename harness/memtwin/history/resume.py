"""Keeps each measurement as its case ends, so that the same command goes on where an interrupted one stopped."""

import fcntl
import json
import shutil
import subprocess
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import IO

from memtwin.errors import InputError
from memtwin.history.storage import MALFORMED
from memtwin.history.store import Shard, add_run, current_commit
from memtwin.probes import launch
from memtwin.profile import Profile
from memtwin.validation.cases import Case, digest
from memtwin.validation.run import CaseResult, Run

MAX_AGE_SECONDS = 20 * 3600
"""Less than a day, so that no nightly run passes off last night's measurements as its own."""


class Journal:
    """A line for each measured case. The process that holds a journal locks it, so concurrent runs share none."""

    def __init__(self, reports: Path, cases: Sequence[Case], probe: str) -> None:
        folder, key = reports / "unfinished", _key(cases, probe)
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.glob("*.jsonl"):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > MAX_AGE_SECONDS:
                    path.unlink()
        candidates = [*sorted(folder.glob(f"{key}-*.jsonl")), folder / f"{key}-{uuid.uuid4().hex[:12]}.jsonl"]
        self._file = next(filter(None, map(_claim, candidates)))
        self.measured: dict[str, Profile] = {}
        self._file.seek(0)
        for line in self._file:
            # The last line is torn where the run died in writing it. Its case is measured again.
            with suppress(InputError, *MALFORMED):
                stored = json.loads(line)
                if time.time() - stored["time"] < MAX_AGE_SECONDS:
                    self.measured[stored["name"]] = Profile.from_dict(stored["measured"])

    def keep(self, result: CaseResult) -> None:
        if result.measured and result.case.name not in self.measured:
            line = {"name": result.case.name, "time": time.time(), "measured": result.measured.to_dict()}
            self._file.write(b"\n" + json.dumps(line).encode())
            self._file.flush()

    def discard(self) -> None:
        Path(self._file.name).unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()


class Draft:
    """A run in the history while it goes on: a file for each case as it ends, and the other cases as not run.

    So a run that is killed at the end of its time has stored what it did. One that ends discards these files.
    """

    def __init__(self, reports: Path, probe: str, cases: Sequence[Case], shard: Shard | None, name: str | None) -> None:
        self._add = partial(add_run, reports, shard=shard, name=name or uuid.uuid4().hex)
        self._run = Run(probe, [CaseResult(case, not_run="The run was stopped before it.") for case in cases])
        self._files = [self._add(self._run)]

    def keep(self, result: CaseResult) -> None:
        if not result.not_run:
            self._files.append(self._add(replace(self._run, results=[result])))

    def discard(self) -> None:
        for path in self._files:
            path.unlink(missing_ok=True)


def _claim(path: Path) -> IO[bytes] | None:
    file = path.open("a+b")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError:  # Some cluster file systems have no locks.
        pass
    return file


def _key(cases: Sequence[Case], probe: str) -> str:
    """Differs wherever a measurement could: with the cases, the commit, any installed package, or the GPU."""
    packages = sorted({f"{package.name} {package.version}" for package in distributions()})
    gpus = ""
    if probe == "cuda" and shutil.which("nvidia-smi"):
        question = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv"]
        gpus = subprocess.run(question, capture_output=True, text=True, check=False).stdout
    jobs = [(case.name, case.definition) for case in cases]
    return digest([jobs, probe, launch.size(), current_commit(), packages, gpus])


def agreed(cases: Sequence[Case], measured: dict[str, Profile]) -> dict[str, Profile]:
    """The leader's finished cases. Under `torchrun` every process must skip the same, and only the leader has them."""
    if launch.size() == 1:
        return measured
    shared = {}
    for case in cases:
        own = [measured[case.name]] if case.name in measured else []
        if profiles := launch.share(launch.next_round(), own, patience=600):
            shared[case.name] = profiles[0]
    return shared
