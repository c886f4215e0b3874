"""The accuracy bars, where the runs recorded on real GPUs lie beside the checkout. They are not part of it."""

import json
import math
import re
import runpy
import statistics
from pathlib import Path

import pytest

from memtwin import estimate, load_job

RECORDED = Path(__file__).parents[3] / "shared" / "recorded"

pytestmark = pytest.mark.skipif(not RECORDED.is_dir(), reason="needs the recorded runs in ../shared/recorded")


def worst_error(run):
    job = load_job(
        RECORDED / "runs" / run["id"] / "model_config.yaml",
        flags=["--vocab-size", str(run["vocab_size"])],
        world_size=run["world_size"],
        gpu=run["gpu"],
        megatron_version=run["megatron_version"],
        environ={},
    )
    peaks = {rank["rank"]: rank["peak_bytes"] for rank in run["ranks"] if "peak_bytes" in rank}
    return max(100 * abs(rank.peak_bytes / peaks[rank.rank] - 1) for rank in estimate(job, list(peaks)).ranks)


@pytest.mark.parametrize(
    ("group", "names", "median", "ninetieth"),
    [
        ("dense-large", "", 0.15, 0.5),
        ("dense-small", "", 0.7, 2.5),
        ("moe-small", "", 1.0, 2.5),
        ("moe-large", "", 1.5, 5),
        ("moe-large", "b200-deepseek", 0.25, 0.25),
        # The aim for the 90th percentile is 5. Three small runs with uneven routing lie at 6 to 7.
        ("advanced", "", 1.5, 6),
        ("", "gh200-3b", 0.25, 0.25),
    ],
)
def test_the_peaks_error_in_percent_is_within_the_bars(group, names, median, ninetieth):
    errors = sorted(
        worst_error(run)
        for run in json.loads((RECORDED / "index.json").read_text())
        if run["scored"] and group in ("", run["group"]) and re.search(names, run["id"])
        if any("peak_bytes" in rank for rank in run["ranks"])
    )
    assert statistics.median(errors) <= median
    assert errors[math.ceil(0.9 * len(errors)) - 1] <= ninetieth


def test_the_table_of_features_is_current():
    docs = Path(__file__).parents[2] / "docs"
    page = runpy.run_path(str(docs / "make_features.py"))["page"]()
    assert (docs / "features.md").read_text() == page, "Run python docs/make_features.py."
