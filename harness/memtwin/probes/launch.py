"""Running under `torchrun`: who this process is, and how the processes share results."""

import itertools
import json
import os
from datetime import timedelta
from functools import cache
from typing import Any

from memtwin.errors import InputError, MemtwinError, ProbeError
from memtwin.profile import Profile

_rounds = itertools.count()


def size() -> int:
    """How many processes `torchrun` started; 1 without it."""
    return int(os.environ["WORLD_SIZE"]) if "TORCHELASTIC_RUN_ID" in os.environ else 1


def position() -> int:
    return int(os.environ["RANK"]) if size() > 1 else 0


def is_leader() -> bool:
    """Whether this process is the one that prints and writes."""
    return position() == 0


def next_round() -> str:
    """A key that every process draws for the same job, since all measure the same jobs in the same order."""
    return f"memtwin/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rounds)}"


@cache
def _store() -> Any:
    import torch.distributed as dist

    return next(dist.rendezvous("env://"))[0]


def join_real_ranks(key: str, backend: str) -> None:
    """Make the process group of one job, apart from those of the jobs before it."""
    import torch.distributed as dist

    # The launcher or the leading prober hosts the store; a worker is only ever its client.
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    dist.init_process_group(backend, store=dist.PrefixStore(key, store), rank=position(), world_size=size())


def connect() -> None:
    _store()


def share(key: str, outcome: list[Profile] | MemtwinError, patience: float) -> list[Profile]:
    """Every process's profiles. If any process failed, all raise the error of the first that did."""
    import torch.distributed as dist

    if isinstance(outcome, MemtwinError):
        message = {"error": str(outcome), "bad_input": isinstance(outcome, InputError)}
    else:
        message = {"profiles": [profile.to_dict() for profile in outcome]}
    names = [f"{key}/result/{process}" for process in range(size())]
    try:
        _store().set(names[position()], json.dumps(message))
        _store().wait(names, timedelta(seconds=patience))
        messages = [json.loads(text) for text in _store().multi_get(names)]
    except dist.DistError as problem:
        raise ProbeError(f"Another process of this launch did not report: {problem}") from problem
    for other in messages:
        if "error" in other:
            raise (InputError if other["bad_input"] else ProbeError)(other["error"])
    return [Profile.from_dict(stored) for other in messages for stored in other["profiles"]]
