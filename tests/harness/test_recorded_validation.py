"""`validate --probe recorded` and `--with-recorded`, on a set of three made-up runs."""

import csv
import json
from xml.etree import ElementTree

import pytest

from memtwin.history.store import History
from memtwin.megatron import twin
from memtwin.recorded import builtin
from memtwin.validation.cases import read_cases, recorded_cases
from memtwin.validation.kinds import kind_of
from memtwin.validation.run import compare_stored

GIB = 2**30
SET = """
schema = 1
credit = "A made-up table"
[[model]]
name = "tiny"
flags = "--num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 128 --max-position-embeddings 128"
[[model.job]]
group = "dense-small"
flags = "--micro-batch-size 1 --vocab-size 1000 --bf16"
"""
RUN = """
[[model.job.run]]
name = "{}"
setup = {{gpu = "h100", world_size = 1, versions = {{megatron = "0.19"}}}}
ranks = [{{rank = 0, peak_bytes = {}}}]
"""
FAILURES = 'schema = 1\n[[failure]]\ncause = "Cause unknown."\npercent = [-12, -8]\nruns = ["off*"]\n'


@pytest.fixture
def record(sides, tmp_path, monkeypatch):
    """Sets the runs' peaks in GiB. The twin says 10."""
    monkeypatch.setattr(builtin, "RUNS", tmp_path / "runs")
    monkeypatch.setattr(builtin, "EXPECTED_FAILURES", tmp_path / "failures.toml")
    builtin.RUNS.mkdir()
    builtin.EXPECTED_FAILURES.write_text(FAILURES)

    def record(**peaks):
        runs = [RUN.format(name, round(peak * GIB)) for name, peak in peaks.items()]
        (builtin.RUNS / "set.toml").write_text(SET + "".join(runs))

    record(exact=10, near=10.15, off=11)
    return record


def rows(tmp_path, table):
    return list(csv.DictReader((tmp_path / f"reports/latest/{table}.csv").read_text().splitlines()))


def test_an_expected_failure_is_reported_with_its_cause_and_is_no_pass(run_cli, record, tmp_path):
    outcome = run_cli("validate", "--probe", "recorded")
    assert outcome.exit_code == 0
    assert "on 2 of 3 cases; 1 failed as expected." in " ".join(outcome.stdout.split())
    first = rows(tmp_path, "checks")[0]
    assert [first[name] for name in ("evidence", "case", "passed", "status", "reason", "tolerance")] == [
        *("recorded", "off", "False", "expected failure", "Cause unknown.", "0.02")
    ]
    assert {row["source"] for row in rows(tmp_path, "cases")} == {"A made-up table"}
    assert "FAIL" not in (tmp_path / "reports/latest/report.md").read_text()
    gate = run_cli("gate")
    assert (gate.exit_code, "2 of 3 cases within tolerance; 1 failed as expected" in gate.stdout) == (0, True)
    skipped = ElementTree.parse(tmp_path / "reports/gate.xml").find(".//testcase[@name='off']/skipped")
    assert (skipped.get("type"), "Cause unknown." in skipped.get("message")) == ("expected failure", True)
    assert run_cli("recompare").exit_code == 0
    assert [case.status for case in History(tmp_path / "reports").newest().cases] == ["pass"] * 2 + ["expected failure"]


@pytest.mark.parametrize(
    ("peaks", "status", "words"),
    [
        ({"off": 10.1}, "unexpected pass", "Take it out of"),
        ({"off": 12}, "fail", "expected to fail only by -12% to -8%"),
        ({"near": 10.25}, "fail", "-2.439%"),
    ],
)
def test_expected_failures_are_strict(run_cli, record, tmp_path, peaks, status, words):
    record(exact=10, **peaks)
    for command in (["validate", "--probe", "recorded"], ["gate"]):
        outcome = run_cli(*command)
        assert (outcome.exit_code, words in " ".join(outcome.stdout.split())) == (1, True)
    assert [row["status"] for row in rows(tmp_path, "cases")] == [status, "pass"]


def test_runs_are_chosen_by_name_glob_or_model(run_cli, record):
    for pattern, names in (("near", ["near"]), ("[eo]*", ["exact", "off"]), ("tiny", ["exact", "near", "off"])):
        assert run_cli("validate", "--probe", "recorded", "--list", pattern).stdout.split() == names
    outcome = run_cli("validate", "--probe", "recorded", "absent")
    assert (outcome.exit_code, "is no recorded run" in outcome.stderr) == (2, True)


def test_a_recorded_run_that_goes_missing_fails_the_gate(run_cli, record):
    run_cli("validate", "--probe", "recorded")
    record(exact=10, off=11)
    run_cli("validate", "--probe", "recorded")
    assert "FAILED: 1 case missing" in run_cli("gate").stdout


def test_a_probes_run_and_the_recorded_runs_share_the_reports(run_cli, record, case_file, tmp_path):
    outcome = run_cli("validate", case_file(), "--with-recorded")
    opening = [
        "On a GPU: 3 cases (3 recorded elsewhere, 0 by the CUDA probe).",
        "On the trace, which is not a GPU measurement: 1 case.",
    ]
    assert (outcome.exit_code, outcome.stderr.splitlines()[:2], outcome.stdout.splitlines()[:2]) == (0, *[opening] * 2)
    assert (tmp_path / "reports/latest/report.md").read_text().split("\n\n")[1:3] == opening
    assert {(row["evidence"], row["case"]) for row in rows(tmp_path, "checks")} == {
        *[("trace", "tiny"), ("recorded", "exact"), ("recorded", "near"), ("recorded", "off")]
    }
    stored = json.loads((tmp_path / "reports/latest/results.json").read_text())
    assert (stored["evidence"], len(stored["recorded"]["cases"])) == ("trace", 3)
    assert run_cli("gate", "--accept").stdout.count("Accepted") == 2
    assert run_cli("gate", "tiny*").exit_code == run_cli("gate", "near").exit_code == 0
    run_cli("calibrate")
    calibrations = json.loads((tmp_path / "reports/calibration.json").read_text())["calibrations"]
    assert {each["evidence"] for each in calibrations} == {"trace", "recorded"}


@pytest.mark.parametrize("failing", ["trace", "recorded"])
def test_either_of_the_two_fails_command_gate_and_dashboard(
    run_cli, record, sides, profile, case_file, tmp_path, failing
):
    if failing == "trace":
        sides.measure = lambda job: profile("trace", peak_bytes=11 * GIB)
    else:
        record(exact=11)
    assert run_cli("validate", case_file(), "--with-recorded").exit_code == 1
    assert not json.loads((tmp_path / "reports/latest/results.json").read_text())["passed"]
    gate = run_cli("gate")
    assert (gate.exit_code, gate.stdout.count("PASSED"), f"FAILED ({failing})" in gate.stdout) == (1, 1, True)
    assert ElementTree.parse(tmp_path / "reports/gate.xml").getroot().get("failures") == "1"
    run_cli("dashboard")
    assert "<title>memtwin: gate failed" in (tmp_path / "reports/dashboard.html").read_text()


def test_the_recorded_runs_do_not_take_the_place_of_a_users_import(run_cli, record, night, result):
    night(result("mine", real={"peak_bytes": 11 * GIB}, evidence="recorded"))
    assert run_cli("validate", "--probe", "recorded").exit_code == 0
    for options in ([], ["--evidence", "recorded"]):
        gate = run_cli("gate", *options)
        assert (gate.exit_code, "peak in mine" in gate.stdout, "2 of 3 cases" in gate.stdout) == (1, True, True)


def test_shards_divide_the_recorded_runs_too(run_cli, record, case_file, tmp_path):
    for index in (1, 2):
        assert run_cli("validate", case_file(), "--with-recorded", "--shard", f"{index}/2").exit_code == 0
    runs = History(tmp_path / "reports").current()
    assert [(len(run.cases), run.absent_shards) for run in runs] == [(1, []), (3, [])]


@pytest.mark.parametrize(
    ("flags", "env", "kind"),
    [
        ({}, {}, "small tensors"),
        ({"--hidden-size": 4096}, {}, "fixed sizes"),
        ({}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}, "fixed sizes"),
        ({"--num-experts": 4, "--disable-bias-linear": True}, {}, "free routing"),
    ],
)
def test_the_kind_follows_from_the_job(case_file, flags, env, kind):
    assert kind_of(read_cases(case_file(flags=flags, ENV_VARS=env))[0].job()).name == kind


@pytest.mark.parametrize(("peak", "problem"), [(120, None), (80, "the twin's verdict is 'fits'")])
def test_the_twin_must_not_promise_that_a_run_fits_which_ran_out_of_memory(monkeypatch, profile, peak, problem):
    (case,) = recorded_cases(["gh200-22b-tp4-oom"])
    (real,) = case.recorded.measured.ranks
    first_step = {"first_step_peak_bytes": real.first_step_peak_bytes, "resident_bytes": real.resident_bytes}
    figures = profile("twin", peak_bytes=peak * GIB, **first_step)
    monkeypatch.setattr(twin, "estimate", lambda job, ranks: figures)
    failures = compare_stored(case, case.recorded.measured).comparison.failures
    assert [problem in check.problem for check in failures] == ([True] if problem else [])
