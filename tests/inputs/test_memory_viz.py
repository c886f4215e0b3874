"""Timelines for PyTorch's memory_viz."""

import json
import pickle
from pathlib import Path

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


@pytest.mark.parametrize(
    "flags",
    ["", "--pipeline-model-parallel-size 2 --micro-batch-size 8", "--seq-length 16 --use-precision-aware-optimizer"],
)
def test_the_twins_timeline_has_the_twins_peak(run_cli, flags):
    estimated = run_cli("estimate", "gpt2-124m", "--snapshot", "t.pickle", "--json", "--", *flags.split())
    (rank,) = json.loads(run_cli("import", "t.pickle", "--json").stdout)["ranks"]
    peak = max(each["peak_bytes"] for each in json.loads(estimated.stdout)["ranks"])
    # The importer rounds each of the five parts up to the allocator's 512 bytes.
    assert 0 <= rank["peak_bytes"] - peak < 5 * 512


def test_a_snapshot_without_a_step_says_so_beside_the_twins_build(run_cli, tmp_path):
    write_snapshot(tmp_path / "t.pickle", EVENTS[:1])
    result = run_cli("import", "t.pickle", "--job", "gpt2-124m", "--json")
    answer = json.loads(result.stdout)
    assert answer["ranks"][0]["phase_peak_bytes"] == {"build": 2048}
    assert answer["estimate"]["ranks"][0]["phase_peak_bytes"]["build"] > 2048
    assert "peak_bytes" not in answer["ranks"][0] and "no training step" in result.stderr


@pytest.mark.parametrize(
    ("name", "gib", "has_step"), [("hybrid-lora-step-rank0", 95.92, True), ("qwen2.5-7b-tp4-no-step", 33.69, False)]
)
def test_real_snapshots(run_cli, name, gib, has_step):
    if not (path := Path(__file__).parents[3] / "shared" / "snapshots" / f"{name}.pickle").exists():
        pytest.skip("the real snapshots are not at hand")
    result = run_cli("import", path, "--json")
    assert round(sum(json.loads(result.stdout)["peak_by_module"].values()) / 2**30, 2) == gib
    assert ("no training step" not in result.stderr) == has_step
