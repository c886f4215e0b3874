import json
import random

import pytest

from memtwin.history.calibrate import fit_calibrations
from memtwin.history.calibration import apply_calibration
from memtwin.history.factors import fit
from memtwin.history.store import History
from memtwin.validation.run import CaseResult

MIB, GIB = 2**20, 2**30


@pytest.fixture
def planted(night, result):
    """Adds a run with a case for each ratio of the measured peak to the estimated one."""

    def add(ratios, models=(), **stack):
        models = models or [f"model{index % 4}" for index in range(len(ratios))]
        night(
            *(
                result(
                    f"case{index}", {"peak_bytes": round(10 * GIB * ratio)}, job="x" * (index + 1), model=model, **stack
                )
                for index, (ratio, model) in enumerate(zip(ratios, models, strict=True))
            )
        )

    return add


@pytest.fixture
def peak_factors(tmp_path):
    return lambda: [
        next(factor for factor in calibration.factors if factor.name == "peak")
        for calibration in fit_calibrations(reversed(History(tmp_path / "reports")))
    ]


def test_planted_factors_are_recovered_through_noise_and_outliers(run_cli, night, result, mlp, tmp_path):
    noise = random.Random(1)

    def measured(wild):
        peak, kept = (factor * noise.gauss(1, 0.002) * (1.5 if wild else 1) for factor in (1.03, 1.2))
        return {"peak_bytes": round(10 * GIB * peak)} | mlp(300 * kept)

    night(*(result(f"case{n}", measured(n < 3), job="x" * (n + 1), model=f"model{n % 5}") for n in range(30)))
    outcome = run_cli("calibrate")
    (stored,) = json.loads((tmp_path / "reports/calibration.json").read_text())["calibrations"]
    proposed = {(f["module_type"], f["quantity"]): f for f in stored["factors"] if f["verdict"] == "proposed"}
    truth = {(None, "peak_bytes"): 1.03, ("MLP", "activation_bytes"): 1.2}
    assert proposed.keys() == truth.keys()
    for figure, factor in proposed.items():
        assert factor["factor"] == pytest.approx(truth[figure], abs=0.002)
        assert factor["low"] < factor["factor"] < factor["high"] < factor["low"] + 0.01
        assert (factor["cases"], factor["probable_defect"]) == (30, truth[figure] == 1.2)
        assert factor["error_after"] < 0.6 * factor["error_before"]
    assert "PROBABLE DEFECT, since a sound twin is not this far off: MLP activations 1.2" in " ".join(
        outcome.stdout.split()
    )


@pytest.mark.parametrize("count", [6, 20, 101])
def test_the_interval_holds_the_true_median_95_times_in_100(count):
    noise = random.Random(count)
    fits = [fit(noise.lognormvariate(0, 1) for _ in range(count)) for _ in range(1000)]
    assert 0.935 < sum(each.low <= 1 <= each.high for each in fits) / len(fits) < 0.985


@pytest.mark.parametrize(
    ("ratios", "models", "decision"),
    [
        ([1.02] * 3, "aaa", "proposed"),
        ([1.02] * 2, "ab", "too few"),
        ([1.0] * 8, "abcdabcd", "unneeded"),
        ([0.98, 1.02, 0.99, 1.01, 1.03, 0.985, 1.005], "abcdefg", "no help"),
        # One model's quirk fits its many variants, and nothing that is left out.
        ([1.04] * 12 + [1.0] * 2, "a" * 12 + "bc", "no help"),
    ],
)
def test_only_a_factor_that_helps_cases_left_out_is_proposed(planted, peak_factors, ratios, models, decision):
    planted(ratios, models)
    assert [factor.decision for factor in peak_factors()] == [decision]


def test_evidence_gpus_and_stacks_are_fitted_apart_and_a_job_counts_once(planted, peak_factors):
    planted([1.5] * 4)
    planted([1.01] * 4)
    planted([1.02] * 4, evidence="trace")
    planted([1.03] * 4, gpu="b200")
    planted([1.04] * 4, versions={"torch": "2.12.0"})
    assert [(round(each.factor, 4), each.cases) for each in peak_factors()] == [
        (1.04, 4),
        (1.03, 4),
        (1.02, 4),
        (1.01, 4),
    ]


def test_a_history_without_comparisons_has_nothing_to_fit(run_cli, night, result):
    night(CaseResult(result().case, error="No GPU."))
    outcome = run_cli("calibrate")
    assert (outcome.exit_code, "nothing to fit" in outcome.stderr) == (2, True)


def test_module_factors_scale_their_rows_alone(run_cli, night, result, mlp, profile, tmp_path):
    night(*(result(name, mlp(306), model=name) for name in "abc"))
    run_cli("calibrate")
    (rank,) = apply_calibration(tmp_path / "reports/calibration.json", profile("twin")).profile.ranks
    assert {(row.type, row.activation_bytes) for row in rank.modules if row.activation_bytes} == {
        ("MLP", 102 * MIB),
        ("Norm", 1024),
    }
    assert rank.peak_bytes == 10 * GIB


@pytest.fixture
def estimate(run_cli, sides, case_file):
    return lambda *options: run_cli("estimate", case_file(), "--calibration", "reports/calibration.json", *options)


def test_estimate_applies_the_likest_factors_and_shows_the_raw_figure(run_cli, planted, estimate):
    planted([1.03] * 4)
    planted([1.01] * 4, gpu="b200")
    planted([1.02] * 4, versions={"megatron": "0.21.0"})
    planted([1.04] * 4, evidence="trace")
    planted([1.05], versions={"torch": "2.11.1"})
    run_cli("calibrate")
    outcome = estimate("--json")
    printed = json.loads(outcome.stdout)
    (rank,), (raw,) = printed["ranks"], printed["raw_ranks"]
    assert (raw["peak_bytes"], rank["peak_bytes"]) == (10 * GIB, round(10.3 * GIB))
    assert sum(rank["at_peak"].values()) == rank["peak_bytes"]
    assert (printed["calibration"]["evidence"], rank["resident_bytes"]) == ("cuda", raw["resident_bytes"])
    assert "calibration is from another" not in outcome.stderr
    assert [factor["change_bytes"] for factor in printed["calibration"]["factors"]] == [round(0.3 * GIB)]
    shown = " ".join(estimate().stdout.split())
    assert "0 peak 10.00 GiB 1.0300 10.30 GiB" in shown
    assert "peak 1.0300 +307.2 MiB +322,122,547" in shown


@pytest.mark.parametrize(
    ("ratio", "models", "doubt"),
    [(1.3, "abcd", "probable defect"), (1.02, "aaaa", "one model"), (1.02, [None] * 4, "one model")],
    ids=["a defect", "one file", "one shape under four names"],
)
def test_a_doubtful_factor_applies_only_on_request(run_cli, planted, estimate, ratio, models, doubt):
    planted([ratio] * 4, models)
    assert "0 proposed and 1 withheld" in run_cli("calibrate").stdout
    usual, asked = (json.loads(estimate("--json", *options).stdout) for options in ([], ["--all-factors"]))
    assert [each["ranks"][0]["peak_bytes"] for each in (usual, asked)] == [10 * GIB, round(10 * GIB * ratio)]
    assert doubt in usual["calibration"]["withheld"][0]["reason"]
    assert (usual["calibration"]["factors"], asked["calibration"]["withheld"]) == ([], [])


def test_a_factor_of_a_module_that_the_job_lacks_is_not_said_to_apply(run_cli, night, result, mlp, profile, tmp_path):
    night(*(result(name, mlp(306), model=name) for name in "abc"))
    run_cli("calibrate")
    without = profile("twin", modules={f"decoder.layers.{number}.mlp": None for number in range(3)})
    assert apply_calibration(tmp_path / "reports/calibration.json", without).calibration.factors == []


def test_estimate_warns_of_another_gpu_or_stack_and_of_a_defect(run_cli, planted, estimate):
    planted([1.3] * 4, gpu="a100", versions={"megatron": "0.21.0"})
    run_cli("calibrate")
    warnings = estimate().stderr
    for words in (
        "another GPU: a100, not h100",
        "another stack: megatron 0.21.0, not 0.19.2",
        "it is a probable defect",
    ):
        assert words in warnings


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"schema": 2', '"schema": 3', "has format 3"),
        ('"calibrations"', '"runs"', "is not a calibration file"),
        ('"factor": 1.25', '"factor": -1', "must be positive"),
        ('"factor": 1.25', '"factor": NaN', "must be positive"),
        ('"factor": 1.25', '"factor": "1,25"', "must be positive"),
        ('"proposed"', '"Proposed"', "not one of proposed"),
        ('"system": "megatron"', '"system": "another"', "no factors for megatron"),
    ],
)
def test_a_bad_calibration_file_is_refused(run_cli, planted, estimate, tmp_path, old, new, message):
    planted([1.25] * 4)
    run_cli("calibrate")
    path = tmp_path / "reports/calibration.json"
    path.write_text(path.read_text().replace(old, new))
    outcome = estimate()
    assert (outcome.exit_code, outcome.stdout, message in outcome.stderr) == (2, "", True)


@pytest.mark.parametrize("options", [[], ["--largest", "micro-batch-size"]])
def test_fit_rests_on_calibrated_figures(run_cli, planted, options):
    planted([1.3] * 4)
    run_cli("calibrate")
    job = ["gpt2-124m", "--world-size", 1, "--gpu-memory", 13, "--calibration", "reports/calibration.json", "--json"]
    fixed = [] if options else ["--", "--global-batch-size", 64]

    def best(*more):
        printed = json.loads(run_cli("fit", *job, *options, *more, *fixed).stdout)
        first = printed.get("layouts", [printed])[0]
        estimated = json.loads(run_cli("estimate", *job, *more, "--", *first["flags"], *fixed[1:]).stdout)
        assert (estimated["ranks"][0]["peak_bytes"], estimated["fit"]["verdict"]) == (first["peak_bytes"], "fits")
        return estimated["raw_ranks"][0]["peak_bytes"], [each["factor"] for each in printed["calibration"]["factors"]]

    (usual, withheld), (leaner, applied) = best(), best("--all-factors")
    assert (withheld, applied) == ([], [pytest.approx(1.3)])
    assert leaner < usual


def test_a_defect_stands_under_its_table_and_needs_enough_cases(run_cli, night, result):
    off = {"peak_bytes": 13 * GIB}
    night(result("alone", off, gpu="a100"))
    night(*(result(name, off) for name in "abc"))
    own, other = " ".join(run_cli("calibrate").stdout.split()).split("for megatron on a100")
    assert "this far off: peak 1.300. GPU: h100; " in own
    assert ("PROBABLE DEFECT" in other, "0 proposed and 1 withheld" in other) == (False, True)
