"""Runs a user's own training script, unchanged, as one rank under either probe.

Nothing here imports Megatron. The script does, and gets whichever its own path leads to.
"""

import gc
import os
import re
import runpy
import sys
import traceback
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist

from memtwin.errors import InputError, MemtwinError, ProbeError
from memtwin.megatron.job.script import ScriptJob
from memtwin.probes import hooks
from memtwin.probes.loop import Loop
from memtwin.probes.meter import Meter
from memtwin.probes.request import Outcome, Request
from memtwin.probes.script import alone, bridge, megatron_lm, offline
from memtwin.probes.script.layout import Layout
from memtwin.profile import ScriptRun


def run(request: Request, meter: Meter) -> Outcome:
    """The process group is there already. A process can do this once."""
    with TemporaryDirectory(prefix="memtwin-", ignore_cleanup_errors=True) as scratch:
        layout = Layout(scratch)
        try:
            return _run(request, meter, layout)
        except ProbeError as problem:
            if not layout.replaced:
                raise
            raise type(problem)(f"{problem} It ran with these changes: {' '.join(layout.replaced)}") from None


def _run(request: Request, meter: Meter, layout: Layout) -> Outcome:
    job: ScriptJob = request.job
    if not job.script.is_file() or job.script.suffix.lower() != ".py":
        raise InputError(f"{job.script} is no Python file. Name the script that your launcher starts.")
    loop = Loop(request, meter, job.expert_imbalance)
    megatron_lm.install(request, loop, layout)
    bridge.install(request, loop, layout)
    alone.install(loop, layout)
    offline.install(loop.warnings)
    dist.init_process_group = dist.destroy_process_group = _nothing
    # It would run make in the user's checkout.
    hooks.replace("megatron.core.datasets.utils", compile_helpers=_nothing)

    # A launcher would have set these.
    os.environ.update({"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "LOCAL_WORLD_SIZE": "1"} | dict(os.environ))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.argv = [str(job.script), *job.argv]
    sys.path.insert(0, str(job.script.resolve().parent))
    request.tell(f"starting {job.script.name}")
    gc.disable()  # Until the imports are over, which it would slow by a fifth.
    try:
        outcome = loop.follow(partial(_execute, str(job.script)))
    except MemtwinError:
        raise
    except BaseException as problem:
        _print(problem)
        raise ProbeError(f"{job.script.name} failed as rank {request.rank}.{_on_megatron(problem)}") from None
    record = ScriptRun(str(job.script), layout.replaced, layout.parallel, layout.settings, layout.flags)
    return outcome._replace(script=record)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _execute(script: str) -> None:
    process = os.getpid()
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        if os.getpid() != process:
            os._exit(0)  # A fork of the script's own must not answer for it.


def _print(problem: BaseException) -> None:
    """Print what Python would, without the probe's own frames."""
    if isinstance(problem, SystemExit):
        print(f"SystemExit: {problem.code}", file=sys.stderr)
    else:
        account = traceback.TracebackException.from_exception(problem)
        account.stack[:] = [
            frame for frame in account.stack if not re.search("^<frozen|/memtwin/probes/", frame.filename)
        ]
        account.print()


def _on_megatron(problem: BaseException) -> str:
    core = sys.modules.get("megatron.core")
    found = f" It found Megatron {core.__version__} in {core.__path__[0]}." if core else ""
    if isinstance(problem, ImportError) and (problem.name or "").startswith("megatron"):
        return f"{found} Put the checkout that it was written for beside it or on PYTHONPATH."
    return found
