"""Running under `torchrun`: who this process is, and how the processes share results."""

import itertools
import json
import os
from dataclasses import replace
from datetime import timedelta
from functools import cache
from typing import Any

from memtwin.errors import CannotRunHere, InputError, MemtwinError, ProbeError
from memtwin.profile import Profile

_ERRORS: dict[str, type[MemtwinError]] = {kind.__name__: kind for kind in (InputError, CannotRunHere)}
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


def ran_out(profile: Profile) -> bool:
    return profile.ranks[0].out_of_memory_in_step is not None


def has_broken(key: str) -> bool:
    """Whether one of the job's real ranks has stopped early, so that the others would wait for it for ever."""
    return _store().check([f"{key}/first"])


def share(key: str, outcome: list[Profile] | MemtwinError, patience: float, real_ranks: bool = False) -> list[Profile]:
    """Every process's profiles. If any process failed, all raise the error of the first that did.

    Real ranks fail once a peer is gone. Where that peer ran out of memory, this is the result and those are no errors.
    """
    import torch.distributed as dist

    if isinstance(outcome, MemtwinError):
        message: dict[str, Any] = {"error": str(outcome), "kind": type(outcome).__name__}
    else:
        message = {"profiles": [profile.to_dict() for profile in outcome]}
    names = [f"{key}/result/{process}" for process in range(size())]
    try:
        if real_ranks and (isinstance(outcome, MemtwinError) or ran_out(outcome[0])):
            _store().compare_set(f"{key}/first", "", str(position()))
        _store().set(names[position()], json.dumps(message))
        _store().wait(names, timedelta(seconds=patience))
        messages = [json.loads(text) for text in _store().multi_get(names)]
        first = int(_store().get(f"{key}/first")) if has_broken(key) else None
    except dist.DistError as problem:
        raise ProbeError(f"Another process of this launch did not report: {problem}") from problem
    profiles = [Profile.from_dict(stored) for other in messages for stored in other.get("profiles", ())]
    failed = [process for process, other in enumerate(messages) if "error" in other]
    if not failed:
        return profiles
    if real_ranks and any(map(ran_out, profiles)):
        warning = f"{len(failed)} of {size()} ranks have no figures: they stopped when another ran out of memory."
        return [replace(profile, warnings=(*profile.warnings, warning)) for profile in profiles]
    cause = messages[failed[0] if first is None else first]
    raise _ERRORS.get(cause["kind"], ProbeError)(cause["error"])
