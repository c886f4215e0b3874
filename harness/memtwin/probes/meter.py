"""What the shared training step asks of a probe."""

from collections.abc import Sequence
from typing import Protocol

from memtwin.probes.attribution import Event


class Meter(Protocol):
    def allocated(self) -> int: ...

    def peak(self) -> int: ...

    def reserved_peak(self) -> int | None: ...

    def position(self) -> int:
        """How many allocations and releases there have been so far."""

    def events(self) -> Sequence[Event]:
        """Those allocations and releases, in order."""

    def warnings(self) -> Sequence[str]: ...
