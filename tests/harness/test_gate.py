from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from memtwin.history.baseline import read_baseline
from memtwin.history.gate import run_gate
from memtwin.history.store import History, Shard
from memtwin.profile import Profile, RankProfile
from memtwin.validation.cases import Case, find_cases
from memtwin.validation.run import CaseResult, compare_stored

MIB, GIB = 2**20, 2**30


@pytest.fixture
def found(tmp_path):
    """Gives the findings, with `!` after the kind of those that fail the gate."""
    return lambda: {
        (each.kind + "!" * each.fails, each.case, each.module_type, each.move and each.move.side)
        for each in run_gate(History(tmp_path / "reports"))[0].findings
    }


def test_a_first_run_passes_and_says_that_it_had_no_baseline(run_cli, night, result):
    night(result())
    outcome = run_cli("gate")
    assert (outcome.exit_code, "no comparable baseline" in outcome.stdout) == (0, True)
    night(result())
    assert "nothing moved in the 1 compared" in run_cli("gate").stdout


@pytest.mark.parametrize(
    ("real", "twin", "kinds", "side"),
    [
        (301, 300, "", None),
        (303, 300, "growth! drift!", "real model"),
        (297, 300, "moved drift!", "real model"),
        (300, 303, "moved drift!", "twin"),
        (330, 330, "growth!", "both"),
        (270, 270, "moved", "both"),
        (300, 330, "tolerance! moved drift!", "twin"),
    ],
)
def test_it_names_the_module_type_and_the_side(run_cli, night, result, mlp, found, real, twin, kinds, side):
    night(result())
    night(result(real=mlp(real), twin=mlp(twin)))
    assert found() == {(kind, "tiny", "MLP", side) for kind in kinds.split()}
    assert run_cli("gate").exit_code == ("!" in kinds)


def test_every_report_names_case_module_type_side_and_versions(run_cli, night, result, mlp, tmp_path):
    night(result("steady"), result("grows"))
    newer = {"megatron": "0.21.0"}
    night(result("steady", versions=newer), result("grows", real=mlp(305), versions=newer))
    output = run_cli("gate").stdout
    suite = ElementTree.parse(tmp_path / "reports/gate.xml").find("testsuite")
    failures = {test.get("name"): test.findtext("failure") for test in suite.iter("testcase")}
    assert (suite.get("tests"), suite.get("failures"), failures["steady"]) == ("3", "2", None)
    assert "factor 1.0000 → 1.0083" in failures["calibration factors"]
    for report in (output, (tmp_path / "reports/gate.md").read_text(), failures["grows"]):
        for words in ("grows", "MLP activations", "real model", "300.0 MiB → 305.0 MiB", "megatron 0.19.2 → 0.21.0."):
            assert words in report


def test_a_name_stays_text_in_xml_and_markdown(run_cli, night, result, tmp_path):
    night(result('<script>"&|\x01'), result())
    night(result())
    assert run_cli("gate").exit_code == 1
    tests = ElementTree.parse(tmp_path / "reports/gate.xml").iterfind(".//testcase[failure]")
    assert [test.get("name") for test in tests] == ['<script>"&|\ufffd']
    page = MarkdownIt().enable("table").render((tmp_path / "reports/gate.md").read_text())
    assert "&lt;script&gt;&quot;&amp;|" in page


def test_a_module_type_that_appears_is_growth(night, result, found):
    night(result())
    night(result(both={"modules": {"decoder.layers": {"activation_bytes": MIB}}}))
    assert found() == {("growth!", "tiny", "ModuleList", "both")}


def test_growth_on_one_rank_shows_although_another_shrank(night, result, found):
    night(result(ranks=(0, 1)))
    now = result(ranks=(0, 1))
    first, second = now.measured.ranks
    ranks = [replace(first, resident_bytes=4 * GIB), replace(second, resident_bytes=7 * GIB)]
    night(replace(now, measured=replace(now.measured, ranks=ranks)))
    assert ("growth!", "tiny", "", "real model") in found()


def test_cases_that_go_come_change_or_break(night, result, mlp, found):
    night(*map(result, ["gone", "renamed", "redefined", "breaks", "elsewhere"]))
    night(
        result("new", real=mlp(305)),
        result("other name", job="renamed"),
        result("redefined", both=mlp(600), job="larger"),
        CaseResult(result("breaks").case, error="It ran past the time limit."),
        result("elsewhere", both=mlp(600), system="another"),
    )
    kinds = {
        "gone": "missing!",
        "new": "new",
        "redefined": "redefined",
        "breaks": "error!",
        "elsewhere": "not comparable",
    }
    assert found() == {(kind, case, "", None) for case, kind in kinds.items()}


@pytest.mark.parametrize("accepted", [False, True])
def test_a_changed_job_is_told_with_its_flags_and_its_peak(run_cli, night, result, accepted):
    night(result(job="a"))
    if accepted:
        run_cli("gate", "--accept")
    now = result(job="b", both={"peak_bytes": 12 * GIB})
    del now.case.config["MODEL_ARGS"]["--bf16"]
    now.case.config["ENV_VARS"] = {"NVTE_FLASH_ATTN": "0"}
    night(now)
    outcome = run_cli("gate")
    assert outcome.exit_code == 0
    assert "from 10.00 to 12.00 GiB (+2.00 GiB)" in outcome.stdout
    assert "changed: --bf16 removed, --seed 97 → 98, NVTE_FLASH_ATTN 0 added" in outcome.stdout


def test_the_run_before_is_the_last_of_its_evidence_and_gpu(night, result, mlp, found):
    night(result(both=mlp(600)))
    night(result(both=mlp(600), evidence="trace"), result("only traced", evidence="trace"))
    night(result(both=mlp(250), gpu="b200"))
    night(CaseResult(result().case, error="No GPU."))
    night(result())
    assert found() == {("moved", "tiny", "MLP", "both")}


def test_a_record_is_held_against_the_last_of_its_own_job(night, result, found):
    for name, peak in (("a", 10), ("b", 20), ("a", 11)):
        night(result(name, both={"peak_bytes": peak * GIB, "modules": {}}, evidence="recorded"))
    assert found() == {("growth!", "a", "", "both")}


def test_an_absent_shard_fails_and_cannot_be_accepted(run_cli, night, result, found):
    night(result(), shard=Shard(1, 2, "suite"))
    assert found() == {("missing!", "shard 2/2", "", None)}
    assert "lacks shard 2/2" in run_cli("gate", "--accept").stderr


def test_an_accepted_baseline_catches_slow_growth_until_a_new_one_is_accepted(run_cli, night, result, mlp, tmp_path):
    night(result(evidence="trace"))
    run_cli("gate", "--accept")
    night(result())
    run_cli("gate", "--accept")
    statuses = []
    for kept in (301, 302, 302):
        night(result(both=mlp(kept)))
        statuses.append(run_cli("gate").exit_code)
    assert statuses == [0, 1, 1]
    assert [run_cli("gate", "--accept").exit_code, run_cli("gate").exit_code] == [0, 0]
    assert [run.evidence for run in read_baseline(tmp_path / "reports/baseline.json")] == ["cuda", "trace"]


def test_a_failure_fails_every_night_until_accepted_and_again_when_it_grows(run_cli, night, result, mlp, found):
    for _ in range(2):
        night(result(twin=mlp(330)))
    assert found() == {("tolerance!", "tiny", "MLP", None)}
    assert "tiny does not pass" in run_cli("gate", "--accept").stderr
    night(result(twin=mlp(330)))
    assert found() == {("tolerance", "tiny", "MLP", None)}
    night(result(twin=mlp(340)))
    assert ("tolerance!", "tiny", "MLP", "twin") in found()


def test_patterns_limit_both_runs(run_cli, night, result):
    night(result("a1"), result("a2"), result("b"))
    night(result("a1"))
    assert [run_cli("gate", pattern).exit_code for pattern in ("a1", "a*", "c")] == [0, 1, 2]


def test_a_named_baseline_with_nothing_like_the_run_is_no_pass(run_cli, night, result):
    night(result(evidence="trace"))
    run_cli("gate", "--accept", "--baseline", "kept.json")
    night(result())
    outcome = run_cli("gate", "--baseline", "kept.json")
    assert (outcome.exit_code, "has no case to compare" in outcome.stderr) == (2, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [("<<<<<<< HEAD", "is damaged"), ('{"schema": 1, "runs": [{}]}', "is damaged"), ('{"schema": 3}', "has format 3")],
)
@pytest.mark.parametrize("options", [[], ["--accept"]])
def test_an_unreadable_baseline_is_refused_and_kept(run_cli, night, result, tmp_path, content, message, options):
    night(result())
    (path := tmp_path / "reports/baseline.json").write_text(content)
    outcome = run_cli("gate", *options)
    assert (outcome.exit_code, message in outcome.stderr, path.read_text()) == (2, True, content)


def test_the_twin_still_meets_every_peak_of_the_committed_baseline():
    """CI traces only a sample of these cases. This holds the twin against all, and notices a case that is gone."""
    path = Path(__file__).parents[2] / "reports/baseline.json"
    assert path.stat().st_size < 2**20
    (run,) = read_baseline(path)
    cases = {case.name: case for case in find_cases()}
    assert {stored.name for stored in run.cases} <= cases.keys(), "`nox -s baseline` makes the baseline anew"
    like = [
        stored for stored in run.cases if stored.hash == cases[stored.name].hash and stored.setup.evidence == "trace"
    ]
    assert len(like) > 0.8 * sum(stored.setup.evidence == "trace" for stored in run.cases)
    for stored in like:
        peaks = {key[0]: sides[1] for key, sides in stored.figures.items() if key[1:] == ("", "peak_bytes")}
        ranks = [RankProfile(rank, peak_bytes=peak) for rank, peak in peaks.items()]
        outcome = compare_stored(cases[stored.name], Profile("trace", stored.setup.gpu, ranks, stored.versions))
        checks = [check for check in outcome.comparison.checks if check.quantity == "peak_bytes"]
        assert [check.passed for check in checks] == [True] * len(peaks), stored.name


def test_an_import_does_not_take_the_place_of_the_nightly_run(run_cli, night, result, mlp, tmp_path):
    night(result())
    night(result(both=mlp(330)))
    night(result("imported", evidence="recorded"))
    assert (run_cli("gate").exit_code, run_cli("gate", "--evidence", "recorded").exit_code) == (1, 0)
    assert "no readable trace run" in run_cli("gate", "--evidence", "trace").stderr
    assert not (tmp_path / "reports/gate.xml").exists()
    run_cli("dashboard")
    assert "<title>memtwin: gate failed" in (tmp_path / "reports/dashboard.html").read_text()


@pytest.mark.parametrize(("damaged", "status"), [(0, 0), (1, 0), (2, 1)])
def test_an_older_run_does_not_pass_in_the_place_of_a_damaged_one(run_cli, night, result, tmp_path, damaged, status):
    path = [night(result()) for _ in range(3)][damaged]
    path.write_bytes(path.read_bytes()[:100])
    assert run_cli("gate").exit_code == status
    assert (path.name in (tmp_path / "reports/gate.xml").read_text()) == status


def test_the_headline_gives_what_a_changed_job_did_to_the_peak(run_cli, night, result):
    night(result(both={"peak_bytes": 10 * GIB}))
    night(result(job="other", both={"peak_bytes": 15 * GIB}))
    assert "the measured peak of tiny rose by 5.0 GiB" in run_cli("gate").stdout.splitlines()[-1]


def verdicts(run_cli, tmp_path):
    """Whether the gate fails, and whether the dashboard says so."""
    run_cli("dashboard")
    return run_cli("gate").exit_code, "<title>memtwin: gate failed" in (tmp_path / "reports/dashboard.html").read_text()


@pytest.mark.parametrize(("accept", "hour"), [(True, 25), (True, 500), (False, 25)])
@pytest.mark.parametrize(("first", "second"), [("recorded", "recorded"), ("cuda", "trace"), ("recorded", "trace")])
def test_a_later_series_hides_no_regression(run_cli, night, result, tmp_path, first, second, accept, hour):
    night(result("A", evidence=first))
    if accept:
        run_cli("gate", "--accept")
    night(result("A", both={"peak_bytes": 11 * GIB}, evidence=first))
    night(result("B", evidence=second), hour=hour)
    assert verdicts(run_cli, tmp_path) == (1, True)
    assert [run_cli("gate", name).exit_code for name in "AB"] == [1, 0]
    run_cli("gate", "--accept")
    advice = f"gate --accept --evidence {first} A"
    assert f"`memtwin {advice}`" in run_cli("gate").stdout
    assert [run_cli(*advice.split()).exit_code, run_cli("gate", "--accept", "absent").exit_code] == [0, 2]
    assert verdicts(run_cli, tmp_path) == (0, False)


def test_an_old_series_without_a_baseline_is_named_and_can_be_asked_for(run_cli, night, result, tmp_path):
    night(result("A", real={"peak_bytes": 11 * GIB}, evidence="recorded"))
    night(result("B", evidence="recorded"))
    assert verdicts(run_cli, tmp_path) == (0, False)
    assert "no accepted baseline: import A of 2001-01-01" in run_cli("gate").stderr
    assert run_cli("gate", "A").exit_code == 1


def test_an_imported_name_keeps_its_baseline_in_other_company(run_cli, night, result, tmp_path):
    night(*(result(name, evidence="recorded") for name in "AB"))
    run_cli("gate", "--accept")
    night(result("A", both={"peak_bytes": 11 * GIB}, evidence="recorded"), result("C", evidence="recorded"))
    assert verdicts(run_cli, tmp_path) == (1, True)


def test_a_crashed_gpu_run_fails_the_night_until_it_is_repeated(run_cli, night, result, tmp_path):
    night(CaseResult(result().case, error="It crashed."), hour=0)
    night(result(evidence="trace"), hour=1)
    assert run_cli("gate", "--accept").exit_code == 0
    assert verdicts(run_cli, tmp_path) == (1, True)
    night(result(), hour=2)
    assert verdicts(run_cli, tmp_path) == (0, False)


def test_accepting_names_the_cases_that_the_baseline_loses(run_cli, night, result):
    night(*map(result, "abcd"))
    assert run_cli("gate", "--accept").stderr == ""
    night(result("a"), result("renamed", job="b"))
    assert "that this run lacks: c, d." in run_cli("gate", "--accept").stderr


def test_a_mended_case_is_no_changed_job(night, result, found):
    night(result(), CaseResult(Case("mended"), error="Its BASE is missing."))
    night(result(), result("mended"))
    assert found() == {("not comparable", "mended", "", None)}


def test_a_changed_job_lists_every_flag(run_cli, night, result):
    night(result())
    now = result()
    now.case.config["ENV_VARS"] = {f"NVTE_{number}": "1" for number in range(20)}
    night(now)
    assert run_cli("gate").stdout.count(" added") == 20
