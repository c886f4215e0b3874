"""The page says only what is so, and agrees with the CSV reports and with `calibrate`."""

import csv
import json
import re
from dataclasses import replace
from statistics import median

import pytest

from memtwin import text
from memtwin.report.dashboard import data
from memtwin.validation.run import CaseResult, compare_stored

MIB, GIB = 2**20, 2**30
SCRIPT = "</script><script>alert(1)</script><img src=x onerror=alert(2)>"


def peak(share):
    return {"peak_bytes": round(10 * GIB * share)}


def test_the_first_screen_puts_real_gpus_first_and_says_what_was_not_checked(show, night, result):
    skipped = CaseResult(result("mxfp8").case, skipped="It needs a Blackwell GPU.")
    night(*(result(name, twin=peak(1 + error)) for name, error in zip("abc", (0.001, 0.002, -0.008), strict=True)))
    night(result("traced", evidence="trace"), skipped, hour=1)
    screen = show()
    assert screen.words("h1") == "The estimator is within tolerance in all 4 cases"
    real, trace, unchecked = screen.all(".answers dd")
    assert real == "The peak is typically 0.200% off and at worst -0.800%, over 3 cases. The tolerance is 1%."
    assert "The tolerance is 0.25%. The trace runs real Megatron without a GPU." in trace
    assert unchecked.startswith("1 case skipped.")
    assert "below zero, the job needs more than estimated" in screen.words("#verdict")
    assert screen.all(".source h2") == ["Your GPUs (h100) passed", "The trace passed"]
    assert screen.in_view(".source .tiles")
    assert "It needs a Blackwell GPU." in screen.click("#unchecked a").words(".cases")


def test_a_first_run_without_a_gpu_claims_no_gpu_no_interval_and_no_regression(show, night, result, mlp):
    night(result(real=mlp(330), evidence="trace"))
    screen = show()
    assert screen.all(".answers dd")[0] == "Never checked. Nothing on this page was measured on a GPU."
    assert "First seen 2001-01-01 00:00, with no earlier run to compare it with." in screen.words(".failure")
    assert "No run differs" in screen.visit("view=changes").words("#view")
    screen.visit("view=factors&type=MLP&quantity=activation_bytes")
    assert "1 case: too few cases for an interval" in screen.words("#trend")
    assert not re.search("95%|drift", screen.words("#view"))


def test_a_later_trace_does_not_hide_a_failed_gpu_run(show, night, result):
    night(result(real=peak(1.07)), hour=0)
    night(result(evidence="trace"), hour=1)
    screen = show()
    assert screen.words("#verdict.bad h1") == "The estimator is past its tolerance in 1 of 2 cases"
    assert "passed" not in screen.words("#verdict") + screen.page.title()
    assert screen.all(".source h2") == ["Your GPUs (h100) failed", "The trace passed"]
    night(result(evidence="trace"), hour=100)
    assert show().words("#verdict.good") == ""


@pytest.mark.parametrize(
    ("side", "accept", "words"),
    [
        ("real", False, "The real model changed, and the estimate did not."),
        ("twin", False, "The estimate changed, and the real model did not."),
        ("both", True, "The real model and the estimate both changed."),
    ],
)
def test_a_failure_names_the_night_side_and_versions_that_it_began_with(
    show, run_cli, night, result, mlp, side, accept, words
):
    broken = {side: mlp(330)}
    night(result(), result("other"))
    if accept:
        run_cli("gate", "--accept")
    night(result(), result("other"))
    night(result(**broken, versions={"megatron": "0.21.0"}), result("other", versions={"megatron": "0.21.0"}))
    later = {"megatron": "0.21.0", "torch": "2.16.0"}
    night(CaseResult(result().case, skipped="No room."), result("other", versions=later))
    night(result(**broken, versions=later), result("other", versions=later))
    assert show().all(".failure p")[0] == (
        f"Since 2001-01-03 00:00 (2 runs in a row); last passed 2001-01-02 00:00. {words} "
        "Versions that changed then: megatron 0.19.2 → 0.21.0"
    )


def test_a_renamed_case_keeps_its_onset_and_a_new_one_has_never_passed(show, run_cli, night, result, mlp):
    night(result("old", job="same"))
    run_cli("gate", "--accept")
    night(result("old", mlp(330), job="same"))
    night(result("renamed", mlp(330), job="same"), result("new", mlp(320)))
    renamed, new = show().all(".failure:has(h3:has-text('past tolerance'))")
    assert "Since 2001-01-02 00:00 (2 runs in a row); last passed 2001-01-01 00:00." in renamed
    assert "First seen 2001-01-03 00:00, with no earlier run" in new


def test_a_case_that_does_not_fit_is_flagged_although_it_passes(show, night, result):
    night(result("small", evidence="trace"), result("huge", both=peak(12.6), evidence="trace"))
    screen = show().click(".source .note a")
    assert (screen.all(".name"), screen.all(".cases .tag")) == (["huge"], ["within tolerance", "does not fit"])


def test_cases_that_a_run_lacks_are_missing_and_break_the_trend(show, night, result):
    for names in ("abcd", "abcd", "ab"):
        night(*(result(name, peak(1.004 if name in "ab" else 0.996)) for name in names))
    screen = show()
    assert screen.words("#verdict.warn h1").endswith("within tolerance in all 2 cases, but results are missing")
    assert screen.words(".source h2") == "Your GPUs (h100) incomplete"
    assert screen.click(".answers a:has-text('2 cases missing')").all(".cases .name") == ["c", "d"]
    assert screen.visit("view=changes").all(".change .tag.warn") == ["missing"]
    assert screen.all(".change .tag.bad") == []
    screen.visit("view=factors")
    assert [trace["x"] for trace in screen.traces("factor")] == [[0, 1], [2]]
    assert "not comparable" in screen.words(".readout")
    assert screen.words("#trend h3") == "Peak on h100: 1.0000"


def test_the_map_has_the_figures_of_the_csv_file(show, run_cli, sides, profile, case_file, tmp_path):
    """The highest forward peak is the same on both sides, and another layer's is 7% off."""

    def side(evidence, job, second_layer, kept=100 * MIB):
        changes = {
            "decoder.layers.0.mlp": {"forward_peak_bytes": 900 * MIB},
            "decoder.layers.1.mlp": {"forward_peak_bytes": second_layer, "activation_bytes": kept},
        }
        return profile(evidence, job.parallel.select(None), changes)

    sides.estimate = lambda job: side("twin", job, 107 * MIB)
    sides.measure = lambda job: side(
        "trace", job, 100 * MIB, 100 * MIB + (job.world_size - 1) * job.settings.micro_batch_size * 100_000
    )
    case_file("one.yaml")
    case_file("wide.yaml", WORLD_SIZE=4)
    case_file("wider.yaml", {"--micro-batch-size": 2}, WORLD_SIZE=4)
    case_file("own.yaml", WORLD_SIZE=8, TOLERANCES={"activations": "5%"})
    run_cli("validate", "cases")
    screen = show()
    screen.assert_map_is_the_csv(tmp_path / "reports/latest")
    assert "+7.000%" in screen.cells()["1 GPU", "MLP"][1]
    with (tmp_path / "reports/latest/checks.csv").open() as file:
        failed = {(row["parallel"], row["quantity"]) for row in csv.DictReader(file) if row["passed"] == "False"}
    painted = {
        (row, quantity)
        for quantity in ("forward_peak_bytes", "activation_bytes")
        for (row, _), (paint, _) in screen.visit(f"view=map&quantity={quantity}").cells().items()
        if paint == "fails" and row != "All settings"
    }
    assert painted == failed
    assert ("DP4", "activation_bytes") in failed
    assert "within tolerance (5%)" in screen.cells()["DP8", "MLP"][1]
    assert "does not show: activations" in screen.visit("view=map&quantity=forward_peak_bytes").words(".note")


def test_a_figure_that_its_run_did_not_judge_is_neither_red_nor_green(show, night, result):
    old = result(real={"resident_bytes": 7 * GIB})
    checks = [replace(each, tolerance=None) if not each.passed else each for each in old.comparison.checks]
    night(replace(old, comparison=replace(old.comparison, checks=checks)))
    screen = show("view=map")
    assert screen.cells()["1 GPU", "Resident"][0] == "unjudged"
    assert "without a tolerance" in screen.visit("").words("#unchecked")


def test_recorded_runs_have_the_figures_of_the_reports_and_of_calibrate(show, run_cli, tmp_path):
    run_cli("validate", "--probe", "recorded", "gpt3_mcore_te_tp1_pp4*")
    run_cli("calibrate")
    with (tmp_path / "reports/latest/ranks.csv").open() as file:
        errors = [float(row["peak_error"] or row["first_step_peak_error"]) for row in csv.DictReader(file)]
    screen = show()
    typical, worst = text.percent(median(map(abs, errors)))[1:], text.percent(max(errors, key=abs))
    assert f"typically {typical} off and at worst {worst}, over {len(errors)} cases" in screen.words(".answers")
    assert "a recorded run has only each rank's totals" in screen.visit("view=map").words(".note")

    calibrations = json.loads((tmp_path / "reports/calibration.json").read_text())["calibrations"]
    screen.visit("view=factors")
    assert screen.page.locator("#calibration option").count() == len(calibrations) > 3
    for each in calibrations:
        name = f"megatron, recorded, {each['gpu']}; megatron {each['versions']['megatron']}"
        screen.page.select_option("#calibration", name)
        rows = dict(row.lower().split(" ", 1) for row in screen.all(".factors tr"))
        (factor,) = (factor for factor in each["factors"] if factor["quantity"] == "first_step_peak_bytes")
        assert rows["step-1"].endswith(f"{factor['factor']:.4f}")
        assert (f"{factor['low']:.4f} to {factor['high']:.4f}" in rows["step-1"]) == (factor["cases"] >= 3)
        assert ("95%" in rows["step-1"]) == (factor["cases"] >= 6)


def test_imports_that_share_no_case_are_not_joined(show, night, result):
    night(*(result(name, peak(1.004), evidence="recorded") for name in "abc"))
    night(result("moe", peak(0.98) | {"resident_bytes": None}, evidence="recorded"))
    screen = show("view=factors")
    assert screen.words("#trend h3") == "Peak on h100: 1.0040"
    assert [trace["x"] for trace in screen.traces("factor")] == [[0], [1]]
    assert screen.traces("drift")[0]["x"] == []
    assert screen.words(".factors tr:has(.tag.warn)").startswith("Resident as of 2001-01-01 00:00")


def test_a_drift_on_two_gpus_names_both(show, night, result, mlp):
    for kept, megatron in ((300, "0.19.2"), (300, "0.19.2"), (330, "0.21.0")):
        stack = {"evidence": "trace", "versions": {"megatron": megatron}}
        night(*(result(f"{gpu}-{n}", mlp(kept + n), gpu=gpu, **stack) for gpu in ("h100", "b200") for n in range(3)))
    screen = show()
    links = ".failure:has-text('factor drifted') > p a"
    assert sorted(screen.all(links)) == ["MLP activations on b200", "MLP activations on h100"]
    assert screen.click(f"{links}:has-text('b200')").words("#trend h3") == "MLP activations on b200: 1.1033"
    (line,) = screen.traces("factor")
    assert line["y"] == pytest.approx([301 / 300, 301 / 300, 331 / 300], abs=1e-6)
    assert screen.traces("drift")[0]["x"] == [2]
    assert "megatron 0.19.2 → 0.21.0. Drifted" in screen.words(".readout")


def test_changes_are_those_of_the_chosen_model_or_gpu_and_all_are_listed(show, night, result, mlp, monkeypatch):
    def cases(kept):
        stack = {"evidence": "trace", "both": mlp(kept) | peak(kept / 300)}
        return [result("qwen", gpu="b200", **stack), *(result(f"l{n}", model="llama", **stack) for n in range(8))]

    for kept in (300, 330, 360):
        night(*cases(kept))
    monkeypatch.setattr(data, "FULL_CHANGES", 10)
    screen = show("view=changes&model=qwen")
    assert screen.all(".findings a") == screen.visit("view=changes&gpu=b200").all(".findings a") == ["qwen"] * 2
    assert len(screen.visit("view=changes").click("text=Show 18 findings").all(".findings a")) == 18
    assert "each case's gravest finding" in screen.click("text=Show 9 findings").words("#view")
    assert len(screen.visit("").click("summary").all(".findings a")) == 18


def test_a_case_shows_its_warnings_and_unmodelled_flags(show, night, result):
    record = result("rl", peak(1.86), evidence="recorded")
    measured = replace(record.measured, unmodelled=["--perform-rl-step"], warnings=["The log names no GPU."])
    night(compare_stored(record.case, measured))
    screen = show().click("#unchecked a").click(".name")
    assert "--perform-rl-step" in screen.words(".note")
    assert "The log names no GPU." in screen.words(".note")


def test_the_scatter_names_every_colour_and_its_unit(show, night, result, mlp):
    night(result("good", ranks=(0, 1)), result("bad", mlp(330) | peak(1.07)))
    screen = show("view=scatter")
    assert screen.all(".legend span") == ["past tolerance, on a GPU", "within tolerance, on a GPU"]
    assert [len(screen.traces(name)[0]["x"]) for name in screen.all(".legend span")] == [1, 2]
    assert "A point for each rank" in screen.words("#view")
    assert "A point for each module type" in screen.click(".switch >> text=activations").words("#view")
    assert "-9.091%" in screen.words(".readout")


def test_names_stay_text(show, night, result, mlp):
    rows = {"modules": {"decoder.layers.0.mlp": {"type": SCRIPT}}}
    night(result("<script>", both=rows, model=SCRIPT), result(SCRIPT))
    versions = {"torch": SCRIPT}
    night(result("<script>", both=rows, model=SCRIPT, versions=versions), result(SCRIPT, mlp(400), versions=versions))
    screen = show()
    for tab in ("Overview", "Map", "Scatter", "Factors", "Changes", "Cases"):
        screen.click(f"#tabs >> text={tab}")
        assert SCRIPT in screen.page.locator("main").text_content()
    assert screen.click(".name").words("h2").startswith(SCRIPT)
    assert screen.page.locator("main script, img").count() == 0


def test_a_run_that_measured_nothing_and_a_damaged_file_are_shown(show, night, result):
    damaged = night(result())
    damaged.write_bytes(b"")
    night(CaseResult(result().case, error="It ran past the time limit."))
    screen = show()
    assert screen.words("#verdict.bad h1") == "The estimator was not checked, and 1 case could not be compared"
    assert damaged.name in screen.words("#verdict .note")
    for view in ("map", "scatter", "factors"):
        assert screen.visit(f"view={view}").words(".empty")
    assert "It ran past the time limit." in screen.visit("view=cases").click(".name").words(".findings")
    night(result())
    assert show().words("#verdict.good .tag").startswith("Gate passed")


def test_only_a_case_that_passed_has_last_passed(show, night, result):
    night(result("a"), result("b"), CaseResult(result("c").case, error="It crashed."))
    night(result("a"))
    lines = [line for line in show().all(".failure p") if line.startswith("Since")]
    assert [line.split("; ")[1].split(".")[0] for line in lines] == [
        "last passed 2001-01-01 00:00",
        "last seen 2001-01-01 00:00 (error)",
    ]


def test_the_factors_open_on_megatron(show, night, result):
    night(result(), *(result(name, system="fastertransformer") for name in "abc"))
    assert show("view=factors").page.locator("#calibration").input_value().startswith("megatron")
