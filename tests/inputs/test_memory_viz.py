"""Timelines for PyTorch's memory_viz."""

import json
import pickle

import pytest

from memtwin.memory_viz import Allocation, Frame, Release, write_snapshot

EVENTS = [
    Allocation("weight", 2048, [Frame("model.py", 3, "build")]),
    Allocation("x", 1024, [Frame("model.py", 9, "forward")]),
    Release("x"),
    Allocation("x", 512, [Frame("model.py", 11, "forward")]),
]


def test_a_timeline_reads_back_with_its_peak(run_cli, tmp_path):
    write_snapshot(tmp_path / "t.pickle", EVENTS)
    (rank,) = json.loads(run_cli("import", "t.pickle", "--json").stdout)["ranks"]
    assert rank["peak_bytes"] == 3072
    assert [line["line"] for line in rank["peak_lines"]] == ["model.py:3", "model.py:9"]


@pytest.mark.probe
def test_pytorch_opens_it(tmp_path):
    viz = pytest.importorskip("torch.cuda._memory_viz")
    write_snapshot(tmp_path / "t.pickle", EVENTS)
    snapshot = pickle.loads((tmp_path / "t.pickle").read_bytes())
    assert "total_allocated: 2.5KiB" in viz.segsum(snapshot)
    assert "del " in viz.trace(snapshot)
