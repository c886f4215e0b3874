"""The CUDA probe's reading of the allocator, on histories that real GPUs recorded."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from memtwin.errors import ProbeError
from memtwin.probes.attribution import History, charged
from memtwin.recorded.snapshot import _PlainUnpickler

SNAPSHOTS = Path(__file__).parents[3] / "shared" / "snapshots"
needs_snapshots = pytest.mark.skipif(not SNAPSHOTS.is_dir(), reason="needs the snapshots in ../shared/snapshots")
pytestmark = pytest.mark.probe


def read(traces, device, counted):
    """The meter's events, once the allocator's counters have risen by `counted`."""
    from memtwin.probes.cuda.allocator import AllocatorMeter

    counters = {"allocated": 7, "freed": 3}
    cuda = SimpleNamespace(
        init=lambda: None,
        current_device=lambda: device,
        memory_stats_as_nested_dict=lambda: {"allocation": {"all": counters}},
        memory=SimpleNamespace(_record_memory_history=lambda **_: None, _snapshot=lambda: {"device_traces": traces}),
    )
    meter = AllocatorMeter(cuda)
    counters["allocated"] += counted
    return meter.events()


def replay(name, device, counted):
    """The history, and by address the blocks that the allocator itself lists as in use at its end."""
    with (SNAPSHOTS / name).open("rb") as file:
        snapshot = _PlainUnpickler(file).load()
    blocks = [block for segment in snapshot["segments"] for block in segment["blocks"]]
    in_use = {
        each["address"]: charged(each["requested_size"]) for each in blocks if each["state"] == "active_allocated"
    }
    return History(read(snapshot["device_traces"], device, counted), ()), in_use


@needs_snapshots
def test_a_whole_history_of_the_fourth_gpu_ends_with_the_allocators_own_blocks():
    history, in_use = replay("qwen2.5-7b-tp4-no-step.pickle", device=3, counted=1527)
    assert history.levels[-1] == sum(in_use.values())
    assert min(history.levels) == 0
    parts = history.peak_parts(dict.fromkeys(in_use, "gradients"))
    assert sum(parts.values()) == max(history.levels)
    assert parts["workspace"] == 0 < parts["gradients"]


@needs_snapshots
def test_a_step_with_expandable_segments_has_the_peak_that_its_run_reported():
    history, in_use = replay("hybrid-lora-step-rank0.pickle", device=0, counted=10483)
    before = sum(in_use.values()) - history.levels[-1]
    assert round((before + max(history.levels)) / 2**30, 2) == 95.92


def test_a_history_that_lacks_counted_allocations_is_refused():
    with pytest.raises(ProbeError, match="native allocator"):
        read([[{"action": "alloc", "addr": 512, "size": 8}]], device=0, counted=2)
