"""Writes a timeline of allocations as a snapshot that PyTorch's memory_viz (pytorch.org/memory_viz) opens."""

import pickle
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from memtwin.errors import InputError


class Frame(NamedTuple):
    filename: str
    line: int
    name: str


class Allocation(NamedTuple):
    key: Hashable
    """Any name that no other living allocation has."""
    bytes: int
    frames: Sequence[Frame] = ()
    """Innermost first."""


class Release(NamedTuple):
    key: Hashable


def write_snapshot(path: Path, events: Iterable[Allocation | Release]) -> None:
    """Each allocation gets a segment of its own, so the file shows allocated memory and no cache."""
    alive: dict[Hashable, dict[str, Any]] = {}
    stacks: dict[tuple[Frame, ...], list[dict[str, Any]]] = {}
    trace: list[dict[str, Any]] = []
    address = 2**32
    for time, event in enumerate(events):
        actions: Sequence[str]
        if isinstance(event, Allocation):
            if (stack := tuple(event.frames)) not in stacks:
                stacks[stack] = [Frame(*frame)._asdict() for frame in stack]
            entry = alive[event.key] = {"addr": address, "size": event.bytes, "stream": 0, "frames": stacks[stack]}
            actions, address = ("segment_alloc", "alloc"), address + max(event.bytes, 1)
        else:
            entry, actions = alive.pop(event.key), ("free_requested", "free_completed", "segment_free")
        trace += [{"action": action, "time_us": time, **entry} for action in actions]
    snapshot = {"segments": [_segment(entry) for entry in alive.values()], "device_traces": [trace]}
    try:
        path.write_bytes(pickle.dumps(snapshot, protocol=4))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _segment(entry: dict[str, Any]) -> dict[str, Any]:
    common = {"address": entry["addr"], "requested_size": entry["size"], "frames": entry["frames"]}
    sizes = dict.fromkeys(("total_size", "allocated_size", "active_size"), entry["size"])
    block = {**common, "size": entry["size"], "state": "active_allocated"}
    place = {"device": 0, "stream": 0, "segment_type": "large", "segment_pool_id": (0, 0)}
    return {**common, **sizes, **place, "blocks": [block]}
