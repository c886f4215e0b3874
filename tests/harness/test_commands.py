import json
import subprocess
import sys
from dataclasses import replace

import pytest

import memtwin
from memtwin import probes
from memtwin.errors import ProbeError
from memtwin.probes.targets import TARGETS
from memtwin.profile import RankProfile, SourceLine
from memtwin.systems import SYSTEMS

GIB = 2**30


def words(output):
    return " ".join(output.split())


def refuse(*arguments):
    raise ProbeError("No GPU here.")


def test_the_public_names():
    functions = "load_job load_cases assess estimate measure compare validate judge"
    functions += " find_largest find_layouts find_savings"
    public = {*functions.split(), "Job", "Profile", "MemtwinError", "Largest", "Layout", "Saving", "Search", "Verdict"}
    assert set(memtwin.__all__) == public
    assert {getattr(memtwin, name).__name__ for name in public} == public
    assert not hasattr(memtwin, "Case")


@pytest.mark.parametrize("options", [["--json"], []])
def test_estimate_imports_only_what_it_runs(options):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from memtwin.cli import main; main()"
    command = [sys.executable, "-c", code, "estimate", "llama3-70b", "--world-size", "64", *options]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[-1].split()
    assert "memtwin.megatron.twin" in imported
    others = [f"memtwin.{name}" for name in ("probes", "history", "validation", "deepspeed", "fastertransformer")]
    assert set(imported) & {"rich", "pandas", "numpy", "torch", *others} == set()


@pytest.mark.parametrize("model", ["llama3-70b", "mixtral-8x7b"])
def test_python_gets_the_answer_that_the_command_prints(run_cli, model):
    flags = ["--global-batch-size", "256"]
    printed = json.loads(run_cli("estimate", model, "--world-size", 64, "--json", "--", *flags).stdout)
    assessment = memtwin.assess(memtwin.load_job(model, world_size=64, flags=flags))
    assert assessment.verdict.answer == "does not fit"
    assert assessment.savings
    assert json.loads(json.dumps(assessment.to_dict())) == printed


def test_every_system_has_a_probe():
    assert list(TARGETS) == [*SYSTEMS, "script"]


def test_the_help_lists_every_command_and_a_misspelt_one_is_refused(run_cli):
    listed = {line.split()[0] for line in run_cli("--help").stdout.partition("Commands:\n")[2].splitlines()}
    assert listed == {
        "diff",
        "flags",
        "estimate",
        "explore",
        "measure",
        "fit",
        "import",
        "validate",
        "recompare",
        "gate",
        "calibrate",
        "dashboard",
    }
    assert run_cli("estimat").exit_code == 2


def test_flags_after_the_dashes_override_the_file(run_cli, sides, case_file):
    options = ["--json", "--world-size", 4, "--gpu", "a100", "--megatron-version", "0.19", "--rank", 3, "--rank", 1]
    result = run_cli("estimate", case_file(), *options, "--", "--vocab-size", 2000, "--num-layers", 6)
    assert json.loads(result.stdout)["evidence"] == "twin"
    ((job, ranks),) = sides.estimated
    assert (job.world_size, job.gpu, job.megatron_version, ranks) == (4, "a100", "0.19", (3, 1))
    assert (job.settings.num_layers, job.settings.padded_vocab_size) == (6, 2048)


def test_flags_alone_describe_a_job(run_cli, sides):
    flags = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32"
    result = run_cli("estimate", "--world-size", 2, "--vocab-size", 500, "--", *flags.split(), "--micro-batch-size", 1)
    assert result.exit_code == 0, result.stderr
    assert sides.estimated[0][0].settings.padded_vocab_size == 512


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["estimate"], "a model_config.yaml"),
        (["estimate", "absent.yaml"], "absent.yaml"),
        (["estimate", "--swiglu"], "go after a lone '--'"),
        (["estimate", "cases/tiny.yaml", "--gpu", "v100"], "h100"),
        (["estimate", "cases/tiny.yaml", "--world-size", 1, "--", "--tensor-model-parallel-size", 2], "--world-size"),
        (["validate", "absent"], "'absent' is no case"),
        (["validate", "--shard", "0/2"], "I from 1 to N"),
        (["validate", "cases", "--out", "cases/tiny.yaml/below"], "Name another folder with --out"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(run_cli, sides, case_file, arguments, message):
    case_file()
    result = run_cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in words(result.stderr)


def test_estimate_prints_stages_and_parts_within_80_columns(run_cli, sides, case_file):
    result = run_cli("estimate", case_file(), "--gpu-memory", 40, "--modules")
    assert max(map(len, result.stdout.splitlines())) <= 80
    for expected in (
        "0 0 3.0K 6.00 8.00 10.00 25% backward",
        "0 0 1.00 2.00 3.00 4.00 0.00",
        "0 0 decoder.layers.2.mlp",
        "Allocated at the peak 10.00 10.00",
        "h100 (40.00 GiB): fits.",
        "layers.0-2 (x3)",
    ):
        assert expected in words(result.stdout)


@pytest.mark.parametrize(("capacity", "verdict"), [(9, "does not fit."), (5, "the resident state alone")])
def test_not_fitting_is_an_answer(run_cli, sides, case_file, capacity, verdict):
    result = run_cli("estimate", case_file(), "--gpu-memory", capacity)
    assert result.exit_code == 0
    assert verdict in words(result.stdout)


def test_warnings_go_to_standard_error(run_cli, sides, profile, case_file):
    sides.estimate = lambda job: replace(profile("twin"), unmodelled=["--cpu-offloading"], warnings=["Look [out]."])
    result = run_cli("estimate", case_file(), "--json")
    assert json.loads(result.stdout)["unmodelled"] == ["--cpu-offloading"]
    assert "Look [out]." in result.stderr
    assert "MAY BE WRONG" in result.stderr
    assert "--cpu-offloading" in result.stderr


def test_measure_says_what_it_rests_on(run_cli, sides, profile, case_file):
    sides.measure = lambda job: profile("trace", micro_batches=4, peak_lines=[SourceLine("[bold]mlp.py:7", GIB)])
    result = run_cli("measure", case_file())
    assert "auto took trace" in result.stderr
    for expected in ("not a GPU measurement", "capped at 4 of the 8 micro-batches", "1,024.0 [bold]mlp.py:7"):
        assert expected in words(result.stdout)


def test_running_out_of_memory_on_an_unknown_gpu_is_an_answer(run_cli, sides, profile, case_file):
    sides.measure = lambda job: replace(profile("cuda"), gpu="L40S", ranks=[RankProfile(0, out_of_memory_in_step=2)])
    result = run_cli("measure", case_file(), "--probe", "cuda")
    assert result.exit_code == 0
    assert "Rank 0 ran out of memory in step 2" in result.stdout


@pytest.mark.parametrize("command", ["measure", "validate"])
def test_a_probe_that_cannot_start_exits_with_3(run_cli, sides, case_file, monkeypatch, command):
    monkeypatch.setattr(probes, "choose", refuse)
    result = run_cli(command, case_file(), "--probe", "cuda")
    assert (result.exit_code, result.stdout, result.stderr) == (3, "", "Error: No GPU here.\n")


def test_a_probe_that_measures_no_case_exits_with_3(run_cli, sides, case_file):
    sides.measure = refuse
    result = run_cli("validate", case_file())
    assert result.exit_code == 3
    assert "measured no case. No GPU here." in result.stderr


@pytest.mark.parametrize("command", ["measure", "validate"])
def test_only_the_leader_prints_and_writes(run_cli, sides, case_file, monkeypatch, tmp_path, command):
    monkeypatch.setattr(probes, "is_leader", lambda: False)
    result = run_cli(command, case_file())
    assert (result.exit_code, result.output) == (0, "")
    assert list(tmp_path.glob("reports/latest/*")) == []


def test_validate_passes_with_a_summary_and_reports(run_cli, sides, case_file, tmp_path):
    result = run_cli("validate", case_file("[red]tiny.yaml"))
    assert result.exit_code == 0
    assert "1/1 pass [red]tiny" in words(result.stderr)
    for expected in ("not a GPU measurement", "[red]tiny 0 10.00 GiB 0 0 pass", "MLP 1 300.0 MiB 0 0 pass", "PASSED"):
        assert expected in words(result.stdout)
    assert "PASSED" in (tmp_path / "reports/latest/report.md").read_text()


def test_validate_exits_with_1_past_a_tolerance(run_cli, sides, profile, case_file):
    sides.estimate = lambda job: profile("twin", peak_bytes=11 * GIB)
    result = run_cli("validate", case_file())
    assert result.exit_code == 1
    assert "1 rank: median size 10.0%, worst +10.0%; 0 equal" in words(result.stdout)
    assert "peak_bytes +10.0%, 11.00 GiB against 10.00 GiB" in words(result.stdout)


def test_shards_split_the_cases_and_keep_their_reports_apart(run_cli, sides, case_file, tmp_path):
    path = case_file(VARIANTS={name: {} for name in "abc"})
    assert [run_cli("validate", path, "--shard", f"{index}/2", "--out", "out").exit_code for index in (1, 2)] == [0, 0]
    stored = [json.loads((tmp_path / f"out/latest/shard-{index}-of-2/results.json").read_text()) for index in (1, 2)]
    assert [[case["name"] for case in run["cases"]] for run in stored] == [["tiny-a", "tiny-c"], ["tiny-b"]]
    assert run_cli("validate", path, "--shard", "4/4").exit_code == 0
    assert run_cli("validate", path, "--list").stdout.split() == ["tiny-a", "tiny-b", "tiny-c"]


@pytest.mark.probe
def test_validate_holds_the_real_twin_against_the_real_trace(run_cli, case_file):
    path = case_file(flags={"--pipeline-model-parallel-size": 2}, WORLD_SIZE=2)
    result = run_cli("validate", path, "--probe", "trace")
    assert result.exit_code == 0, result.output
    assert "TELayerNormColumnParallelLinear" in result.stdout


@pytest.mark.parametrize(
    ("capacity", "unmodelled", "status"), [(40, [], 0), (13.2, [], 1), (9, [], 1), (40, ["--spec"], 1)]
)
def test_check_passes_only_a_job_that_fits(run_cli, sides, profile, case_file, capacity, unmodelled, status):
    sides.estimate = lambda job: replace(profile("twin"), unmodelled=unmodelled)
    outcome = run_cli("estimate", case_file(), "--gpu-memory", capacity, "--check", "--json")
    assert (outcome.exit_code, json.loads(outcome.stdout)["fit"]["verdict"] == "fits") == (status, not status)
