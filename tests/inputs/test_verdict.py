"""Fits, tight or does not fit, and the changes that would help."""

import json
from pathlib import Path

import pytest

from memtwin import estimate, load_job
from memtwin.fit.verdict import judge, reserved_band

RECORDED = Path(__file__).parents[3] / "shared" / "recorded"
needs_recorded = pytest.mark.skipif(not RECORDED.is_dir(), reason="needs the recorded runs in ../shared/recorded")

GIB = 2**30
LLAMA = ["llama3-8b", "--world-size", 8]
MIXTRAL = ["mixtral-8x7b", "--world-size", 32]
EXPERTS = ["--", "--expert-model-parallel-size", 8, "--pipeline-model-parallel-size", 4]


@pytest.fixture
def answer(run_cli):
    return lambda *arguments: json.loads(run_cli("estimate", "--json", *arguments).stdout)


def highest(answer):
    return max(rank["peak_bytes"] for rank in answer["ranks"])


def test_the_verdict_turns_at_the_ends_of_the_band(answer):
    (need,) = answer(*LLAMA, "--gpu-memory", 80)["fit"]["ranks"]
    low, high = (sum(ends) for ends in zip(need["reserved_bytes"], need["outside_bytes"], strict=True))
    assert need["allocated_bytes"] < need["reserved_bytes"][0] < need["reserved_bytes"][1]
    for capacity, verdict in ((high, "fits"), (high - 1, "tight"), (low, "tight"), (low - 1, "does not fit")):
        fit = answer(*LLAMA, "--gpu-memory", capacity / GIB)["fit"]
        assert (fit["verdict"], fit["headroom_bytes"]) == (verdict, [capacity - high, capacity - low])
        assert bool(fit["savings"]) == (verdict != "fits")


def test_the_report_ends_with_the_verdict(run_cli):
    for gpu, ending in (("h200", "fits."), ("h100", "does not fit.")):
        lines = run_cli("estimate", *LLAMA, "--gpu", gpu, "--modules").stdout.splitlines()
        assert ending in " ".join(lines[-3:]).partition("Verdict for")[2]
        assert max(map(len, lines)) <= 80


def test_what_is_too_large_is_named(answer):
    (rank,) = answer(*LLAMA)["ranks"]
    for figure, moment in (
        ("resident_bytes", "resident state"),
        ("first_step_peak_bytes", "step 1"),
        ("peak_bytes", "step 2"),
    ):
        assert answer(*LLAMA, "--gpu-memory", rank[figure] / GIB)["fit"]["fails_in"] == moment


@pytest.mark.parametrize("capacity", [20, 200])
def test_a_job_with_unmodelled_flags_is_unsure(run_cli, answer, capacity):
    arguments = [*LLAMA, "--gpu-memory", capacity, "--", "--use-kitchen-attention"]
    assert answer(*arguments)["fit"]["verdict"] == "unsure"
    assert "unsure" in run_cli("estimate", *arguments).stdout.partition("Verdict for")[2]


@pytest.mark.parametrize(
    "job",
    [
        [*LLAMA, "--", "--micro-batch-size", 2, "--global-batch-size", 64, "--recompute-activations"],
        [*LLAMA, "--", "--pipeline-model-parallel-size", 2, "--num-virtual-stages-per-pipeline-rank", 2],
        [*MIXTRAL, *EXPERTS],
    ],
)
def test_each_saving_is_what_the_change_gives(answer, job):
    before = answer("--gpu-memory", 40, *job)
    savings = before["fit"]["savings"]
    assert 3 <= len(savings) <= 5
    assert savings == sorted(savings, key=lambda saving: -saving["saving_bytes"])
    for saving in savings:
        after = answer("--gpu-memory", 40, *job, *(f"{name}=null" for name in saving["remove"]), *saving["flags"])
        assert (highest(before) - highest(after), after["fit"]["verdict"]) == (
            saving["saving_bytes"],
            saving["verdict"],
        )


def test_routing_imbalance_has_a_price_and_a_limit(run_cli, answer):
    job = [*MIXTRAL, "--gpu-memory", 80]
    balanced = answer(*job, *EXPERTS)
    routing = balanced["routing"]
    assert (
        highest(answer(*job, "--expert-imbalance", 1.1, *EXPERTS)) - highest(balanced) == routing["bytes_per_tenth"] > 0
    )
    limit = routing["does_not_fit_at"]
    verdicts = [answer(*job, "--expert-imbalance", at, *EXPERTS)["fit"]["verdict"] for at in (limit - 0.1, limit)]
    assert verdicts == ["tight", "does not fit"]
    words = " ".join(run_cli("estimate", *job, *EXPERTS).stdout.split())
    assert "with balanced routing" in words
    assert f"stops fitting at an imbalance of {limit:g}" in words
    assert answer(*MIXTRAL)["routing"]["bytes_per_tenth"] == 0


@pytest.mark.probe
def test_the_traces_reserved_memory_lies_in_the_band(tracer, installed):
    flags = ["--num-layers", "2", "--micro-batch-size", "4", "--global-batch-size", "8"]
    job = load_job("gpt2-124m", flags=flags, megatron_version=installed, environ={})
    low, high = reserved_band(job, 0, estimate(job).ranks[0].peak_bytes)
    assert low <= tracer.measure(job).ranks[0].reserved_peak_bytes <= high


@pytest.fixture(scope="module")
def recorded():
    """Each run with its job and its verdict."""
    runs = {}
    for run in json.loads((RECORDED / "index.json").read_text()):
        options = {name: run[name] for name in ("world_size", "gpu", "megatron_version")}
        flags = ["--vocab-size", str(run["vocab_size"])]
        job = load_job(RECORDED / "runs" / run["id"], flags=flags, environ={}, **options)
        runs[run["id"]] = run, job, judge(job, estimate(job))
    return runs


@needs_recorded
def test_only_the_run_that_ran_out_of_memory_does_not_fit(recorded):
    failing = {name: verdict.fails_in for name, (_, _, verdict) in recorded.items() if verdict.answer == "does not fit"}
    assert failing == {"gh200-22b-tp4-oom": "step 2"}


@needs_recorded
def test_the_band_holds_nine_in_ten_recorded_figures(recorded):
    inside = [
        need.reserved.low <= rank["reserved_peak_bytes"] <= need.reserved.high
        for run, job, verdict in recorded.values()
        for rank in run["ranks"]
        if "reserved_peak_bytes" in rank
        for need in [verdict.needs[job.parallel.stage_of(rank["rank"])]]
    ]
    assert len(inside) >= 24
    assert sum(inside) >= 0.9 * len(inside)


def test_cuda_graphs_need_the_same_whenever_they_are_captured():
    def need(flags):
        job = load_job("llama3-8b", world_size=4, flags=f"--use-distributed-optimizer {flags}".split(), environ={})
        return judge(job, estimate(job)).fullest.total.low

    impls = ["local", *(f"transformer_engine --cuda-graph-warmup-steps {steps}" for steps in (0, 1, 3))]
    needs = [need(f"--cuda-graph-impl {impl}") for impl in impls]
    assert need("") < min(needs) > 0.99 * max(needs)


@pytest.mark.parametrize("words", [["--gpu", "h200"], ["--world-size=8"], ["--modules"]])
def test_an_option_among_the_flags_is_refused(run_cli, words):
    result = run_cli("estimate", "llama3-8b", "--", *words)
    assert (result.exit_code, "memtwin's own option" in result.stderr) == (2, True)
