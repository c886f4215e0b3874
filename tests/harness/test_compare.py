import math
from dataclasses import replace

import pytest

from memtwin import MemtwinError, compare
from memtwin.profile import RankProfile

KIB, MIB, GIB = 2**10, 2**20, 2**30
MLP, NORM = "decoder.layers.1.mlp", "decoder.layers.1.norm"


def failed(comparison):
    return {(check.module_type, check.quantity) for check in comparison.failures}


def test_equal_profiles_pass_with_no_error(profile):
    comparison = compare(profile("twin"), profile("trace"))
    assert comparison.passed
    assert comparison.evidence == "trace"
    assert {check.error for check in comparison.checks} == {0}


@pytest.mark.parametrize(
    ("evidence", "error", "passes"),
    [
        ("trace", 0.0024, True),
        ("trace", 0.0026, False),
        ("trace", -0.0026, False),
        ("cuda", -0.009, True),
        ("cuda", 0.011, False),
    ],
)
def test_peak_tolerance_depends_on_the_evidence(profile, evidence, error, passes):
    comparison = compare(profile("twin", peak_bytes=round(10 * GIB * (1 + error))), profile(evidence))
    (peak,) = (check for check in comparison.checks if check.quantity == "peak_bytes")
    assert peak.error == pytest.approx(error)
    assert comparison.passed == passes


@pytest.mark.parametrize(
    ("evidence", "error", "passes"),
    [("trace", 0.0009, True), ("trace", 0.0011, False), ("cuda", 0.019, True), ("cuda", -0.021, False)],
)
def test_activations_are_judged_per_module_type(profile, evidence, error, passes):
    changed = {MLP: {"activation_bytes": 100 * MIB + round(300 * MIB * error)}}
    comparison = compare(profile("twin", modules=changed), profile(evidence))
    assert [(check.module_type, check.module) for check in comparison.failures] == ([] if passes else [("MLP", MLP)])


@pytest.mark.parametrize(("extra", "passes"), [(64 * KIB, True), (64 * KIB + 1, False)])
def test_a_small_difference_passes_whatever_its_percentage(profile, extra, passes):
    estimate = profile("twin", modules={NORM: {"activation_bytes": KIB + extra}})
    assert compare(estimate, profile("trace")).passed == passes


def test_bytes_that_only_the_twin_keeps_are_an_infinite_error(profile):
    (failure,) = compare(profile("twin", modules={"": {"activation_bytes": MIB}}), profile("trace")).failures
    assert (failure.module_type, failure.error) == ("GPTModel", math.inf)


def test_parameters_are_exact_per_module_even_where_the_type_adds_up(profile):
    moved = {"decoder.layers.0.mlp": {"parameters": 999}, MLP: {"parameters": 1001}}
    (failure,) = compare(profile("twin", modules=moved), profile("trace")).failures
    assert "decoder.layers.0.mlp has 999 parameters in the twin and 1,000" in failure.problem
    assert "2 modules differ" in failure.problem


def test_a_ranks_parameters_get_no_slack(profile):
    assert failed(compare(profile("twin", parameters=3031), profile("trace"))) == {(None, "parameters")}


@pytest.mark.parametrize(
    ("ours", "theirs", "problem"),
    [
        (None, {}, "is only in the real model"),
        ({}, None, "is only in the twin"),
        ({"type": "Other"}, {}, "is a Other in the twin and a TransformerLayer in the real model"),
        ({"chunk": 1}, {}, "of chunk 1 is only in the twin"),
    ],
)
def test_rows_that_do_not_join_fail_by_name(profile, ours, theirs, problem):
    layer = "decoder.layers.1"
    comparison = compare(profile("twin", modules={layer: ours}), profile("trace", modules={layer: theirs}))
    assert f"{layer} {problem}" in comparison.failures[0].problem


def test_every_figure_is_judged(profile):
    modules = {MLP: {"forward_peak_bytes": 300 * MIB}}
    estimate = profile("twin", modules=modules, resident_bytes=3 * GIB, first_step_peak_bytes=10 * GIB)
    comparison = compare(estimate, profile("trace"))
    assert None not in {check.tolerance for check in comparison.checks}
    errors = {check.quantity: check.error for check in comparison.failures}
    assert errors == {"resident_bytes": -0.5, "first_step_peak_bytes": 0.25, "forward_peak_bytes": 1.0}


@pytest.mark.parametrize(("error", "passes"), [(0.019, True), (0.021, False)])
def test_the_other_figures_get_two_percent_against_the_trace(profile, error, passes):
    (real,) = profile("trace").ranks
    (mlp,) = (row for row in real.modules if row.path == MLP)
    for changes in (
        {"resident_bytes": round(real.resident_bytes * (1 + error))},
        {"first_step_peak_bytes": round(real.first_step_peak_bytes * (1 + error))},
        {"modules": {MLP: {"forward_peak_bytes": round(mlp.forward_peak_bytes * (1 + error))}}},
    ):
        assert compare(profile("twin", **changes), profile("trace")).passed == passes


def test_a_module_inside_a_replayed_graph_has_no_forward_peak_to_judge(profile):
    assert compare(profile("twin", modules={MLP: {"forward_peak_bytes": None}}), profile("trace")).passed


def test_a_rank_without_figures_fails_and_says_why(profile):
    measured = replace(profile("cuda"), ranks=[RankProfile(0, out_of_memory_in_step=2), RankProfile(8, peak_bytes=1)])
    problems = {check.rank: check.problem for check in compare(profile("twin", (0, 4)), measured).failures}
    assert problems == {
        0: "the probe ran out of memory in step 2",
        4: "the probe has no figures for this rank",
        8: "the twin has no figures for this rank",
    }


def test_swapped_arguments_are_refused(profile):
    with pytest.raises(MemtwinError, match="the estimate, then a measurement"):
        compare(profile("trace"), profile("twin"))


def test_profiles_of_different_stacks_say_so_wherever_a_failure_is_read(profile):
    versions = {"megatron": "0.21", "torch": "2.11", "transformer_engine": "2.21"}
    estimate = replace(profile("twin", peak_bytes=11 * GIB), versions=versions)
    with pytest.warns(UserWarning, match="different stacks") as caught:
        comparison = compare(estimate, profile("trace"))
    assert comparison.hint == str(caught[0].message)
    assert "for megatron 0.21, transformer_engine 2.21, and the measurement is of megatron 0.19," in comparison.hint
    assert 'load_job(..., megatron_version="0.19", torch_version="2.11", te_version="2.16")' in str(comparison.failures)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("versions", [{}, {"megatron": "0.19", "memtwin": "9.9"}, {"torch": "2.11.1+cu130"}])
def test_only_the_release_series_that_both_name_count(profile, versions):
    assert compare(replace(profile("twin"), versions=versions), profile("trace")).hint is None


def test_every_place_of_the_modules_that_differ_is_named(profile):
    twin = profile("twin", modules={f"decoder.layers.{index}.mlp": None for index in range(3)})
    (problem,) = (check.problem for check in compare(twin, profile("trace")).failures if check.quantity == "modules")
    assert problem.endswith("(3 modules differ, at decoder.layers.*.mlp)")
