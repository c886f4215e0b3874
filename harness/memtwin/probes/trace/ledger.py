"""The trace's allocator: it charges each storage while it lives, and keeps the history."""

import itertools
import math
import os
import sys
import sysconfig
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

import memtwin.probes
from memtwin.probes.attribution import Event, charged
from memtwin.probes.trace.allocator import CachingAllocator, read_options

_LIBRARIES = ("/megatron/", "/transformer_engine/", "/mamba_ssm/", "/fla/")
_NOT_THE_USERS = (
    sysconfig.get_path("stdlib"),
    *(str(Path(each.__file__ or "").parent) for each in (torch, memtwin.probes)),
)


@cache
def _shown_as(filename: str) -> str | None:
    """None for a file that only passes a call on, such as torch's."""
    for name in _LIBRARIES:
        if name in filename:
            return filename[filename.rindex(name) + 1 :]
    if filename.startswith(("<", *_NOT_THE_USERS)) or "-packages/" in filename:
        return None
    path = Path(filename).resolve()
    return next((str(path.relative_to(root)) for root in sys.path if root and path.is_relative_to(root)), path.name)


def source_line() -> str | None:
    """The innermost running line of Megatron, TE, a package of kernels or the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if name := _shown_as(frame.f_code.co_filename):
            return f"{name}:{frame.f_lineno} ({frame.f_code.co_name})"
        frame = frame.f_back
    return None


@dataclass(eq=False)
class _Accumulation:
    """Autograd adding a gradient to the one at `address`."""

    address: int


class Allocation:
    """Lives exactly as long as the storage that it is attached to."""

    __slots__ = ("address", "ledger", "nbytes", "values")

    def __init__(self, ledger: "Ledger", address: int, nbytes: int) -> None:
        self.ledger, self.address, self.nbytes = ledger, address, nbytes
        self.values: Any = None
        """A CPU storage with the real contents, where they are known."""

    def __del__(self) -> None:
        if self.nbytes:
            self.ledger.record(Event(self.address, -charged(self.nbytes)))


class Ledger:
    """Implements `Meter`.

    Several eager ops can be one kernel on a GPU. While such a kernel is open its events wait, and what it both
    allocates and releases never counts.
    """

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.guessed: dict[str | None, None] = {}
        """The lines that read a size which only a GPU would know."""
        self.node: int | None = None
        self.stream = 0
        self.capacity: float = math.inf
        self._options = read_options(os.environ)
        self._side_streams: dict[int, int] = {}
        self._emptied_at: set[int] = set()
        self._events: list[Event] = []
        self._level = self._peak = 0
        self._addresses = itertools.count(1 << 40, 1 << 40)
        self._kernel: Hashable = None
        self._made: dict[int, Event] = {}
        self._released: list[Event] = []
        self._compiled_depth = 0
        self._workspaces: dict[Hashable, Allocation] = {}

    def allocate(self, nbytes: int) -> Allocation:
        allocation = Allocation(self, next(self._addresses), nbytes)
        if self.stream:
            self._side_streams[allocation.address] = self.stream
        if nbytes:
            self.record(Event(allocation.address, charged(nbytes), source_line(), self.node))
        return allocation

    def workspace(self, key: Hashable, nbytes: int) -> None:
        """Allocate once per key, for good."""
        if key not in self._workspaces:
            self._workspaces[key] = self.allocate(nbytes)

    def record(self, event: Event) -> None:
        if self._kernel is None:
            self._events.append(event)
            self._level += event.bytes
            self._peak = max(self._peak, self._level)
        elif event.bytes > 0:
            self._made[event.address] = event
        elif not self._made.pop(event.address, None):
            self._released.append(event)

    def _open(self, kernel: Hashable) -> None:
        if self._compiled_depth or kernel == self._kernel:
            return
        reused = self._kernel.address if isinstance(self._kernel, _Accumulation) else None
        waiting = sorted([*self._made.values(), *self._released], key=lambda event: event.address != reused)
        self._kernel, self._made, self._released = None, {}, []
        for event in waiting:
            self.record(event)
        self._kernel = kernel

    @contextmanager
    def one_kernel(self) -> Iterator[None]:
        """Count the ops inside as one kernel."""
        self._open(object())
        self._compiled_depth += 1
        try:
            yield
        finally:
            self._compiled_depth -= 1
            self._open(None)

    def begin_op(self, accumulates_into: Allocation | None) -> None:
        """Called before each op.

        On a GPU autograd adds to a gradient in place if nothing else holds it, but never under a dispatch mode.
        Releasing that gradient before charging the sum comes to the same.
        """
        node = torch._C._current_autograd_node()
        self.node = None if node is None else node._sequence_nr()
        self._open(_Accumulation(accumulates_into.address) if accumulates_into else None)

    def allocated(self) -> int:
        self._open(None)
        return self._level

    def peak(self) -> int:
        self._open(None)
        return self._peak

    def empty_cache(self) -> None:
        self._emptied_at.add(self.position())

    def reserved_peak(self) -> int | None:
        """The history, replayed through a model of the caching allocator."""
        if not self._options.native:
            self.notes.append("Reserved memory is modelled for PyTorch's native allocator only, and is left out.")
            return None
        allocator = CachingAllocator(self._options, self.capacity)
        for position, event in enumerate(self.events()):
            if position in self._emptied_at:
                allocator.empty_cache()
            if event.bytes > 0:
                allocator.allocate(event.address, event.bytes, self._side_streams.get(event.address, 0))
            else:
                allocator.release(event.address)
        return allocator.reserved_peak

    def position(self) -> int:
        return len(self.events())

    def events(self) -> Sequence[Event]:
        self._open(None)
        return self._events

    def warnings(self) -> Sequence[str]:
        guesses = (f"The trace guessed an integer that only a GPU would know, at {line}." for line in self.guessed)
        return [*guesses, *self.notes]
