"""A team's own cases: bases, grids and tolerances, and the same job from every command."""

import csv
import json
from pathlib import Path

import pytest

import memtwin
from memtwin import load_cases
from memtwin.errors import InputError
from memtwin.history.store import History

GIB = 2**30
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (path := tmp_path / "mine" / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write


def test_a_case_on_a_model_is_the_job_that_estimate_assumes(write):
    (case,) = load_cases(write("a.yaml", f"BASE: llama3-8b\nWORLD_SIZE: 8\nMODEL_ARGS: {{{TP}: 2, {PP}: 2}}"))
    direct = memtwin.load_job("llama3-8b", world_size=8, flags=[TP, "2", PP, "2"], environ={})
    assert (case.job().flags, case.job().parallel) == (direct.flags, direct.parallel)
    assert case.definition["MODEL_ARGS"]["--hidden-size"] == ("4096",)


@pytest.mark.parametrize("base", ["a.yaml:wide", "a-wide", "wide.json"])
def test_a_case_starts_from_another_case_or_a_config_beside_it(write, base):
    write("a.yaml", "BASE: gpt2-124m\nVARIANTS:\n  plain:\n  wide: {MODEL_ARGS: {--hidden-size: 1536}}")
    write("wide.json", '{"model_type": "gpt2", "n_layer": 12, "n_embd": 1536, "n_head": 12, "vocab_size": 50257}')
    (case,) = load_cases(write("b.yaml", f"BASE: {base}\nGPU: a100\nMODEL_ARGS: {{--num-layers: 2}}"))
    job = case.job()
    assert (job.settings.hidden_size, job.settings.num_layers, job.gpu) == (1536, 2, "a100")


def test_a_case_that_only_names_a_built_in_one_is_that_job(write):
    own, built_in = load_cases(write("a.yaml", "BASE: llama3-8b-pp4-dp2"), "llama3-8b-pp4-dp2")
    assert own.hash == built_in.hash


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("BASE: a.yaml", "leads back to"),
        ("BASE: llama9", "is no model, config or case"),
        (f"BASE: gpt2-124m\nGRID: {{{TP}: 2}}", "must have a list"),
        ("BASE: gpt2-124m\nGRID: {WORLDSIZE: [2]}", "Did you mean WORLD_SIZE"),
        ("BASE: gpt2-124m\nGRID: {" + ", ".join(f"--a{n}: [1, 2]" for n in range(40)) + "}", "beyond the limit"),
        ("BASE: gpt2-124m\nTOLERANCES: {peak: 2}", "as in `2%`"),
        ("BASE: gpt2-124m\nTOLERANCES: {peek: 2%}", "unknown key peek"),
        ("BASE: gpt2-124m\nSYSTEM: jax", "must be one of"),
        ("SCHEMA: 1\nBASE: gpt2-124m", "BASE needs `SCHEMA: 2`"),
    ],
)
def test_a_bad_case_explains_itself(write, text, message):
    (case,) = load_cases(write("a.yaml", text))
    with pytest.raises(InputError, match=message):
        case.job()


def test_a_grid_runs_what_megatron_takes_and_lists_the_rest(run_cli, sides, write, tmp_path):
    path = write("g.yaml", f"BASE: gpt2-124m\nWORLD_SIZE: 8\nGRID:\n  {TP}: [2, 8]\n  --swiglu: [true, false]")
    listed = run_cli("validate", path, "--list")
    assert listed.stdout.split() == ["g-tp2-swiglu", "g-tp2-no-swiglu"]
    assert "Refused: g-tp8-swiglu: " in listed.stderr
    outcome = run_cli("validate", path)
    assert (outcome.exit_code, "on 2 of 4 cases; 2 refused" in " ".join(outcome.stdout.split())) == (0, True)
    assert sorted(job.settings.swiglu for job, _ in sides.estimated) == [False, True]
    assert [run_cli(command).exit_code for command in ("recompare", "gate")] == [0, 0]
    assert [case.status for case in History(tmp_path / "reports").newest().cases] == ["pass"] * 2 + ["refused"] * 2


def test_a_grid_with_no_sound_combination_is_an_error(run_cli, sides, write, case_file):
    path = write("g.yaml", f"BASE: gpt2-124m\nGRID: {{{TP}: [7, 8]}}")
    assert run_cli("validate", path, case_file()).exit_code == 1


def test_a_case_is_judged_by_its_own_tolerance_now_and_later(run_cli, sides, profile, case_file):
    sides.estimate = lambda job: profile("twin", peak_bytes=round(10.2 * GIB))
    path = case_file(VARIANTS={"usual": {}, "loose": {"TOLERANCES": {"peak": "3%", "first_step_peak": 0.1}}})
    assert len({case.hash for case in load_cases(path)}) == 1
    assert run_cli("validate", f"{path}:usual").exit_code == 1
    assert [run_cli("validate", f"{path}:loose").exit_code, run_cli("recompare").exit_code] == [0, 0]
    assert run_cli("dashboard").exit_code == 0


@pytest.mark.parametrize("name", ["llama3-8b-pp4-dp2", "deepspeed-llama-zero1", "mine/a.yaml", "mine/b.yaml:b-big"])
def test_a_case_means_the_same_to_every_command(run_cli, write, monkeypatch, name):
    write("a.yaml", "BASE: gpt2-124m\nWORLD_SIZE: 4\nGPU: a100")
    write("b.yaml", "BASE: a.yaml\nVARIANTS: {big: {WORLD_SIZE: 16}}")
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    (case,) = load_cases(name)
    assert case.job().world_size > 1
    expected = memtwin.estimate(case.job()).to_dict()
    printed = json.loads(run_cli("estimate", name, "--json").stdout)
    for found in (printed, memtwin.estimate(memtwin.load_job(name)).to_dict()):
        assert (found["gpu"], found["ranks"]) == (expected["gpu"], expected["ranks"])


def test_fit_takes_a_case_and_options_override_it(run_cli, write):
    path = write("a.yaml", "BASE: gpt2-124m\nWORLD_SIZE: 2\nGPU: a100")
    assert json.loads(run_cli("fit", path, "--json").stdout)["gpu"] == "a100"
    assert json.loads(run_cli("estimate", path, "--gpu", "h100", "--json").stdout)["gpu"] == "h100"
    job = memtwin.load_job(path, world_size=4, gpu="b200")
    assert (job.world_size, job.gpu) == (4, "b200")


@pytest.mark.parametrize("command", [["estimate"], ["validate", "--list"]])
def test_an_unknown_key_draws_a_warning_and_megatrons_own_do_not(run_cli, case_file, command):
    outcome = run_cli(*command, case_file(NODES=2, TEST_TYPE="regular"))
    assert (outcome.exit_code, "unknown key NODES" in outcome.stderr, "TEST_TYPE" in outcome.stderr) == (0, True, False)


def test_python_validates_cases_and_says_why_one_fails(sides, profile, case_file, tmp_path):
    sides.estimate = lambda job: profile("twin", peak_bytes=(6 + job.settings.num_layers) * GIB)
    good, bad = load_cases(path := case_file(VARIANTS={"good": {}, "bad": {"MODEL_ARGS": {"--num-layers": 5}}}))
    assert [memtwin.validate(cases).passed for cases in (good, [good, bad], path)] == [True, False, False]
    assert str(memtwin.validate(bad).results[0]) == "tiny-bad: fail\nrank 0, peak: error +10.0%, past 0.25%"
    with pytest.raises(InputError, match="at least one case"):
        memtwin.validate([])


def test_the_manuals_example_makes_a_test_of_each_case(sides, profile, write, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/validation.md").read_text("utf-8")
    (tmp_path / "test_example.py").write_text(page.split("```python\n")[1].split("```")[0])
    write("g.yaml", f"BASE: gpt2-124m\nGRID: {{{TP}: [1, 2, 8]}}").parent.rename(tmp_path / "my-cases")
    sides.estimate = lambda job: profile("twin", peak_bytes=10 * job.parallel.tensor * GIB)
    monkeypatch.chdir(tmp_path)
    pytest.main(["-q", "--import-mode=importlib", "--disable-plugin-autoload", "test_example.py"])
    assert "1 failed, 1 passed, 1 skipped" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["peak", "first_step_peak", "resident", "activations", "forward_peak"])
def test_each_own_tolerance_holds_for_its_figure_alone(sides, case_file, key):
    (result,) = memtwin.validate(case_file(TOLERANCES={key: "37%"})).results
    quantities = {check.quantity for check in result.comparison.checks if check.tolerance == 0.37}
    assert quantities == {f"{key.removesuffix('s')}_bytes"}


@pytest.mark.parametrize(
    ("grid", "status"),
    [
        ("GPU: [a100, h1000]", "error"),
        (f"{TP}: [1, two]", "error"),
        ("--attention-backend: [flash, flsh]", "error"),
        ("--hidden-size: [256, false]", "error"),
        ("--fp16: [false, true]", "refused"),
        ("WORLD_SIZE: [2, 3]", "refused"),
    ],
)
def test_bad_input_in_a_grid_is_no_refusal(run_cli, sides, write, case_file, tmp_path, grid, status):
    path = write("g.yaml", f"BASE: {case_file(flags={TP: 2 if 'WORLD' in grid else 1})}\nGRID:\n  {grid}")
    assert run_cli("validate", path).exit_code == (status == "error")
    assert [case.status for case in History(tmp_path / "reports").newest().cases] == ["pass", status]


@pytest.mark.parametrize("text", ["BASE: absent.yaml", "BASE: a.yaml", "BASE: gpt2-124m\nWORLDSIZE: 2", "MODEL_ARGS:"])
def test_the_list_sets_apart_what_cannot_run(run_cli, write, case_file, text):
    listed = run_cli("validate", write("a.yaml", text), case_file(), "--list")
    assert (listed.stdout, listed.stderr.startswith("Cannot run: a: ")) == ("tiny\n", True)


def test_the_reports_have_the_micro_batches_in_flight(run_cli, tmp_path):
    run_cli("validate", "--probe", "recorded", "b200-llama370b-l12-pp2")
    latest = tmp_path / "reports/latest"
    (case,) = json.loads((latest / "results.json").read_text())["cases"]
    held = {rank["rank"]: rank["micro_batches_in_flight"] for rank in case["estimate"]["ranks"]}
    rows = csv.DictReader((latest / "ranks.csv").read_text().splitlines())
    assert {int(row["rank"]): float(row["micro_batches_in_flight"]) for row in rows} == held
    assert "| In flight |" in (latest / "report.md").read_text()
