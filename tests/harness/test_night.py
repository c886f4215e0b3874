"""A night on a machine that cannot run every case, or has no time for all."""

import csv
import json
from dataclasses import replace
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from memtwin import probes
from memtwin.errors import CannotRunHere, ProbeError
from memtwin.history import resume
from memtwin.history.baseline import read_baseline
from memtwin.history.store import History
from memtwin.probes import launch, machine
from memtwin.profile import RankProfile
from memtwin.validation import budget
from memtwin.validation import run as validate
from memtwin.validation.cases import find_cases
from memtwin.validation.run import CaseResult

GIB = 2**30
WHY = "This job needs a Blackwell GPU."


def statuses(tmp_path):
    return {case.name: case.status for case in History(tmp_path / "reports").newest().cases}


@pytest.fixture
def three(sides, case_file, monkeypatch):
    """Cases of one, two and three layers, run one at a time."""
    monkeypatch.setattr(probes, "slots", lambda probe, target: 1)
    return case_file(VARIANTS={f"l{layers}": {"MODEL_ARGS": {"--num-layers": layers}} for layers in (1, 2, 3)})


@pytest.fixture
def unable(sides, profile):
    """The numbers of layers that the machine cannot run."""
    layers = set()

    def measure(job):
        if job.settings.num_layers in layers:
            raise CannotRunHere(WHY)
        return profile("trace")

    sides.measure = measure
    return layers


def test_a_skipped_case_is_no_pass_and_no_failure_in_any_report(run_cli, three, unable, tmp_path):
    unable.add(2)
    outcome, latest = run_cli("validate", three), tmp_path / "reports/latest"
    assert outcome.exit_code == 0
    for report in (outcome.stdout, (latest / "report.md").read_text()):
        assert "on 2 of 3 cases; 1 skipped." in " ".join(report.split())
        assert "On the trace, which is not a GPU measurement: 2 cases." in report
        assert WHY in report
    for table in ("checks", "cases"):
        rows = csv.DictReader((latest / f"{table}.csv").read_text().splitlines())
        (row,) = (row for row in rows if row["case"] == "tiny-l2")
        assert (row["status"], row["reason"], row.get("passed", "")) == ("skipped", WHY, "")
    stored = json.loads((latest / "results.json").read_text())
    assert (stored["schema"], stored["cases"][1]["status"], stored["cases"][1]["reason"]) == (2, "skipped", WHY)

    gate = run_cli("gate")
    assert (gate.exit_code, "2 of 3 cases within tolerance; 1 skipped" in gate.stdout) == (0, True)
    assert WHY in (tmp_path / "reports/gate.md").read_text()
    suite = ElementTree.parse(tmp_path / "reports/gate.xml").find("testsuite")
    assert (suite.get("skipped"), suite.get("failures")) == ("1", "0")
    assert WHY in suite.find("testcase[@name='tiny-l2']/skipped").get("message")

    assert run_cli("recompare").exit_code == 0
    assert statuses(tmp_path) == {"tiny-l1": "pass", "tiny-l2": "skipped", "tiny-l3": "pass"}


def test_a_run_in_which_everything_was_skipped_fails(run_cli, three, unable):
    assert run_cli("validate", three).exit_code == 0
    unable.update({1, 2, 3})
    outcome = run_cli("validate", three)
    assert (outcome.exit_code, "FAILED" in outcome.stdout, WHY in outcome.stderr) == (3, True, True)
    gate = run_cli("gate")
    assert (gate.exit_code, "FAILED: no case was judged; 3 skipped." in gate.stdout) == (1, True)
    assert run_cli("gate", "--accept").exit_code == 2
    assert run_cli("dashboard").exit_code == 0


def test_a_skipped_case_keeps_its_accepted_figures(run_cli, night, result, mlp, tmp_path):
    night(result("a"), result("b"))
    run_cli("gate", "--accept")
    night(result("a"), CaseResult(result("b").case, skipped=WHY))
    assert [run_cli("gate").exit_code, run_cli("gate", "--accept").exit_code] == [0, 0]
    assert [case.status for case in read_baseline(tmp_path / "reports/baseline.json")[0].cases] == ["pass", "pass"]
    night(result("a"), result("b", both=mlp(330)))
    assert "memory grew: MLP activations in b" in run_cli("gate").stdout


def test_the_machine_is_checked_once_and_before_the_first_case(run_cli, three, monkeypatch):
    asked = []
    monkeypatch.setattr(machine, "missing", lambda probe: asked.append(probe) or ["ninja is not installed."])
    assert run_cli("validate", three).stderr.splitlines()[:3] == [
        "On a GPU: 0 cases (0 recorded elsewhere, 0 by the CUDA probe).",
        "On the trace, which is not a GPU measurement: 3 cases.",
        "ninja is not installed.",
    ]
    assert asked == ["auto"]


def test_a_system_whose_packages_are_absent_is_skipped(run_cli, three, monkeypatch, tmp_path):
    def choose(probe, target):
        if target.system == "deepspeed":
            raise ProbeError("The probe needs deepspeed.")
        return probe

    monkeypatch.setattr(probes, "choose", choose)
    assert run_cli("validate", "deepspeed-bloom", three, "--probe", "cuda").exit_code == 0
    assert statuses(tmp_path)["deepspeed-bloom"] == "skipped"


def test_a_job_that_the_real_gpu_cannot_run_is_skipped(sides, profile, case_file):
    sides.measure = lambda job: replace(profile("cuda"), gpu="a100")
    path = case_file(VARIANTS={"bf16": {}, "fp8": {"MODEL_ARGS": {"--fp8-format": "hybrid"}}})
    plain, fp8 = validate.validate(find_cases([str(path)]), "cuda").results
    assert (plain.status, plain.job.gpu) == ("pass", "a100")
    assert (fp8.status, "a100 cannot run --fp8-format" in fp8.reason) == ("skipped", True)


def test_an_estimate_for_another_gpu_than_the_real_one_says_so(sides, profile, case_file):
    sides.measure = lambda job: replace(profile("cuda"), gpu="NVIDIA Quadro")
    (result,) = validate.validate(find_cases([str(case_file())]), "cuda").results
    assert "memtwin does not know the GPU NVIDIA Quadro, so the estimate is for h100." in result.warnings


@pytest.mark.parametrize(("peak", "status"), [(10, "fail"), (100, "skipped")])
def test_running_out_of_memory_fails_only_a_job_that_should_fit(sides, profile, case_file, peak, status):
    sides.measure = lambda job: replace(profile("cuda"), ranks=[RankProfile(0, 0, out_of_memory_in_step=2)])
    sides.estimate = lambda job: profile("twin", peak_bytes=peak * GIB)
    assert validate.validate(find_cases([str(case_file())]), "cuda").results[0].status == status


@pytest.fixture
def clock(sides, profile, monkeypatch):
    """Each measurement takes 100 s."""
    clock = SimpleNamespace(now=0, layers=[])

    def measure(job):
        clock.now += 100
        clock.layers.append(job.settings.num_layers)
        return profile("trace")

    sides.measure = measure
    for module in (budget, validate):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("seconds", "passes"), [(1, 1), (299, 2), (300, 3)])
def test_no_case_starts_that_would_end_past_the_budget(run_cli, three, clock, tmp_path, seconds, passes):
    outcome = run_cli("validate", three, "--budget", seconds)
    assert outcome.exit_code == 0
    assert list(statuses(tmp_path).values()) == ["pass"] * passes + ["not run"] * (3 - passes)
    assert (tmp_path / "reports/latest/report.md").read_text().count("left no time") == 3 - passes
    assert len(list(tmp_path.glob("reports/history/*"))) == 1
    assert run_cli("gate").exit_code == 0


def test_the_budget_goes_to_the_cases_that_add_the_most(run_cli, three, case_file, clock):
    extras = [{}, {"--swiglu": True, "--qk-layernorm": True}, {"--swiglu": True}, {"--no-rope-fusion": True}]
    variants = {f"l{n}": {"MODEL_ARGS": {"--num-layers": n} | flags} for n, flags in enumerate(extras, start=1)}
    run_cli("validate", case_file(VARIANTS=variants), "--budget", 300)
    assert clock.layers == [2, 4, 3]


def test_module_types_count_towards_a_cases_width():
    cases = find_cases(["gpt2-124m-bf16", "gpt2-124m-pp2", "gpt2-124m-local"])
    assert "gpt2-124m-local" in [case.name for case in budget.widest_first(cases)[:2]]
    assert {"FusedLayerNorm", "--transformer-impl local"} <= budget._features(cases[2]) - budget._features(cases[0])


def test_under_torchrun_one_late_process_stops_all(monkeypatch, profile):
    monkeypatch.setattr(launch, "size", lambda: 2)
    others = []
    monkeypatch.setattr(launch, "share", lambda key, own, patience: [*own, *others])
    plenty = budget.Budget(1000)
    assert plenty.allows_another()
    others.append(profile("trace"))
    assert not plenty.allows_another()


def test_a_run_with_a_budget_has_stored_each_case_if_it_is_stopped(run_cli, three, clock, monkeypatch, tmp_path):
    keep = resume.Journal.keep

    def keep_two(journal, result):
        if result.case.name == "tiny-l3":
            raise KeyboardInterrupt
        keep(journal, result)

    monkeypatch.setattr(resume.Journal, "keep", keep_two)
    assert run_cli("validate", three, "--budget", 1000).exit_code == 130
    assert statuses(tmp_path) == {"tiny-l1": "pass", "tiny-l2": "pass", "tiny-l3": "not run"}
    assert run_cli("recompare").exit_code == 0
