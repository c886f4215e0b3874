"""The twin against the runs on real GPUs that ship with memtwin."""

import json
import math
import re
import statistics
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from memtwin import estimate, load_job
from memtwin.recorded.builtin import expected_failures
from memtwin.report.outcomes import peak_error
from memtwin.validation.cases import recorded_cases
from memtwin.validation.kinds import FIXED_SIZES, FREE_ROUTING, kind_of
from memtwin.validation.run import validate_recorded
from memtwin.validation.status import FAILING

ORIGINALS = Path(__file__).parents[3] / "shared" / "recorded"
THREE_OF_24 = "two Muon runs with uneven routing and one of Megatron-FSDP lie at 6 to 7%: see expected_failures.toml"


@pytest.fixture(scope="module")
def results():
    return {result.case.name: result for result in validate_recorded(recorded_cases()).results}


def ninetieth_percentile(values):
    return sorted(values)[math.ceil(0.9 * len(values)) - 1]


def test_each_run_passes_or_fails_as_expected(results):
    assert len(results) == len(recorded_cases()) >= 370
    assert [
        (name, result.status, peak_error(result), result.error or result.reason)
        for name, result in results.items()
        if result.status in FAILING
    ] == []


def test_each_expected_failure_names_runs_of_its_own(results):
    for failure in expected_failures():
        for pattern in failure.runs:
            named = [result for name, result in results.items() if fnmatchcase(name, pattern)]
            assert {result.case.recorded.expected_failure.cause for result in named} == {failure.cause}, pattern


def test_the_allowance_for_routing_is_how_far_the_runs_own_peaks_drift(results):
    drifts = [
        result.case.recorded.highest_peak_bytes[rank.rank] / rank.peak_bytes - 1
        for result in results.values()
        for rank in result.measured.ranks
        if kind_of(result.job) == FREE_ROUTING and rank.rank in result.case.recorded.highest_peak_bytes
        # The allowance comes from GPT-style models. Hybrids drift further, and get no more.
        if result.case.recorded.group != "architectures"
    ]
    allowance = FREE_ROUTING.tolerance.peak - FIXED_SIZES.tolerance.peak
    assert allowance == pytest.approx(ninetieth_percentile(drifts), abs=0.0025)


@pytest.mark.skipif(not ORIGINALS.is_dir(), reason="needs the runs as they were collected, beside the checkout")
def test_the_runs_have_their_originals_figures_and_jobs(results):
    for run in json.loads((ORIGINALS / "index.json").read_text()):
        result = results[run["id"]]
        shipped = result.case.recorded
        assert (shipped.scored, shipped.group, result.job.world_size) == (
            run["scored"],
            run["group"],
            run["world_size"],
        )
        assert (shipped.measured.gpu, shipped.measured.versions["megatron"]) == (run["gpu"], run["megatron_version"])
        for ours, theirs in zip(shipped.measured.ranks, run["ranks"], strict=True):
            figures = ours.to_dict() | {"highest_peak_bytes": shipped.highest_peak_bytes.get(ours.rank)}
            assert theirs.items() <= figures.items()
        job = load_job(
            ORIGINALS / "runs" / run["id"] / "model_config.yaml",
            flags=["--vocab-size", str(run["vocab_size"])],
            world_size=run["world_size"],
            gpu=run["gpu"],
            megatron_version=run["megatron_version"],
            environ={},
        )
        peaks = [rank.peak_bytes for rank in estimate(job, [rank["rank"] for rank in run["ranks"]]).ranks]
        assert peaks == [rank.peak_bytes for rank in result.estimate.ranks], run["id"]
        # What ships leaves out evaluation and checkpoints, which come after the two steps that were recorded.
        differing = {name for name, value in vars(job.settings).items() if value != getattr(result.job.settings, name)}
        assert [name for name in differing if not re.search("eval|ckpt|save|load|finetune", name)] == [], run["id"]


@pytest.mark.parametrize(
    ("group", "names", "median", "ninetieth"),
    [
        ("dense-large", "", 0.15, 0.5),
        ("dense-small", "", 0.7, 2.5),
        ("moe-small", "", 1.0, 2.5),
        ("moe-large", "", 1.5, 5),
        ("moe-large", "b200-deepseek", 0.25, 0.25),
        pytest.param("advanced", "", 1.5, 5, marks=pytest.mark.xfail(strict=True, reason=THREE_OF_24)),
        ("architectures", "^(?!gh200-gdn)", 0.5, 2),
        ("", "gh200-3b", 0.25, 0.25),
    ],
)
def test_the_peaks_error_in_percent_is_within_the_bars(results, group, names, median, ninetieth):
    errors = [
        100 * abs(peak_error(result))
        for name, result in results.items()
        if result.case.recorded.scored and group in ("", result.case.recorded.group) and re.search(names, name)
        if any(rank.peak_bytes for rank in result.measured.ranks)
    ]
    assert statistics.median(errors) <= median
    assert ninetieth_percentile(errors) <= ninetieth


@pytest.mark.parametrize("page", ["README.md", "docs/accuracy.md"])
@pytest.mark.parametrize(
    ("group", "title"),
    [
        ("dense-large", "Dense, large"),
        ("dense-small", "Dense, small"),
        ("moe-large", "Experts, large"),
        ("moe-small", "Experts, small"),
        ("advanced", "FP8, FSDP, Muon, offload, overlap, graphs"),
        ("architectures", "Hybrids, Gated DeltaNet, gates and sinks"),
    ],
)
def test_the_manuals_table_of_accuracy_is_current(results, group, title, page):
    errors = [
        abs(peak_error(result))
        for result in results.values()
        if result.case.recorded.scored and result.case.recorded.group == group
        if any(rank.peak_bytes for rank in result.measured.ranks)
    ]
    figures = " | ".join(f"{figure(errors):.2%}" for figure in (statistics.median, ninetieth_percentile, max))
    assert f"| {title} | {len(errors)} | {figures} |" in (Path(__file__).parents[2] / page).read_text("utf-8")
