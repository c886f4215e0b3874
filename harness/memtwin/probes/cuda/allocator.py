"""Reads the CUDA caching allocator. Nothing here resets a counter or intercepts an op."""

from collections.abc import Sequence
from typing import Any

from memtwin.errors import ProbeError
from memtwin.probes.attribution import Event, charged

_SIGNS = {"alloc": 1, "free_requested": -1}
"""The allocated counter drops when a release is asked for, not when another stream lets it complete."""


class AllocatorMeter:
    """Implements `Meter` on `torch.cuda`."""

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        cuda.init()
        cuda.memory._record_memory_history(enabled="all", context=None, max_entries=20_000_000)
        self._unrecorded = self._count()

    def _count(self) -> int:
        blocks = self._cuda.memory_stats_as_nested_dict()["allocation"]["all"]
        return blocks["allocated"] + blocks["freed"]

    def allocated(self) -> int:
        return self._cuda.memory_allocated()

    def peak(self) -> int:
        return self._cuda.max_memory_allocated()

    def reserved_peak(self) -> int:
        return self._cuda.max_memory_reserved()

    def position(self) -> int:
        return self._count() - self._unrecorded

    def events(self) -> Sequence[Event]:
        # NCCL's watchdog thread may release a tensor at any moment, so the count is bracketed.
        before = self.position()
        entries = self._cuda.memory._snapshot()["device_traces"][self._cuda.current_device()]
        events = [
            Event(entry["addr"], _SIGNS[entry["action"]] * charged(entry["size"]))
            for entry in entries
            if entry["action"] in _SIGNS
        ]
        if not before <= len(events) <= self.position():
            raise ProbeError(
                f"The allocator counted {before} allocations and releases but recorded {len(events)}. "
                "The probe needs PyTorch's native allocator: check PYTORCH_CUDA_ALLOC_CONF."
            )
        return events

    def warnings(self) -> Sequence[str]:
        return ()
