import json

import pytest

MIB, GIB = 2**20, 2**30


@pytest.fixture
def diff(run_cli):
    def run(*arguments):
        outcome = run_cli("diff", "--json", *arguments)
        assert outcome.exit_code == 0, outcome.stderr
        printed = json.loads(outcome.stdout)
        for parts in ("kinds", "modules"):
            assert sum(each["change_bytes"] for each in printed[parts]) == printed["change_bytes"]
        return printed

    return run


def test_a_wider_mlp_is_blamed_on_the_mlp(run_cli, diff):
    printed = diff("gpt2-124m", "--", "--ffn-hidden-size", 6144)
    assert [(each["name"], each["b"]) for each in printed["flags"]] == [("--ffn-hidden-size", "6144")]
    in_mlp = sum(each["change_bytes"] for each in printed["modules"] if ".mlp" in each["path"])
    assert in_mlp == pytest.approx(printed["change_bytes"], rel=0.01)
    added = 12 * (2 * 768 + 1) * 3072
    assert {each["kind"]: each["change_bytes"] for each in printed["kinds"]}["weights"] == 2 * added
    assert "decoder.layers.*.mlp.linear_fc1" in run_cli("diff", "gpt2-124m", "--", "--ffn-hidden-size", 6144).stdout


def test_a_larger_vocabulary_is_blamed_on_the_embedding_and_the_loss(diff):
    modules = diff("gpt2-124m", "--", "--vocab-size", 200_000)["modules"]
    assert [each["type"] for each in modules[:2]] == ["VocabParallelEmbedding", "loss"]


def test_cases_and_profiles_give_the_peaks_that_estimate_prints(run_cli, diff, tmp_path):
    names = "llama3-8b-pp4-dp2", "llama3-8b-dp64-recompute"
    peaks = []
    for name in names:
        (tmp_path / f"{name}.json").write_text(text := run_cli("estimate", name, "--json").stdout)
        peaks.append(max(rank["peak_bytes"] for rank in json.loads(text)["ranks"]))
    cases, profiles = diff(*names), diff(*(f"{name}.json" for name in names))
    assert cases["change_bytes"] == profiles["change_bytes"] == peaks[1] - peaks[0]
    assert {"name": "WORLD_SIZE", "a": "8", "b": "64"} in cases["flags"]
    assert ("flags" in profiles, profiles["modules"]) == (False, cases["modules"])


def test_stored_runs_pair_their_cases_and_lead_with_the_largest_change(run_cli, diff, night, result, mlp):
    usual = result().measured.ranks[0].at_peak
    grown = mlp(400) | {"peak_bytes": 11 * GIB, "at_peak": usual | {"activations": 5 * GIB}}
    newer = {"versions": {"megatron": "0.21.0"}}
    first = night(result("same"), result("grows"), result("gone"))
    night(result("renamed", job="same", **newer), result("grows", real=grown, **newer), result("new", **newer))
    printed = diff(first, "reports")
    assert [(each["b"]["name"], each["change_bytes"]) for each in printed["cases"]] == [("grows", GIB), ("renamed", 0)]
    assert (printed["only_in_a"], printed["only_in_b"], printed["flags"]) == (["gone"], ["new"], [])
    assert printed["versions"] == [{"name": "megatron", "a": "0.19.2", "b": "0.21.0"}]
    assert printed["modules"][0]["type"] == "MLP"
    assert "changed in 1 of the 2 cases" in run_cli("diff", first, "reports").stdout
    assert diff(f"{first}:gone", "reports:grows")["change_bytes"] == GIB
    assert diff("gpt2-124m", "reports:grows", "--megatron-version", "0.21")["versions"][0]["name"] == "torch"
    assert "no case in common" in run_cli("diff", "gpt2-124m", "reports").stderr
    assert "cannot change what is stored" in run_cli("diff", first, "reports", "--gpu", "a100").stderr


@pytest.mark.parametrize("name", ["gh200-gdn-1b", "fastertransformer-gpt-350m-1x128"])
def test_a_recorded_case_is_set_beside_its_estimate(run_cli, night, result, tmp_path, name):
    run_cli("validate", "--probe", "recorded", name)
    (case,) = json.loads((tmp_path / "reports/latest/results.json").read_text())["cases"]
    twin, real = (max(rank["peak_bytes"] for rank in case[side]["ranks"]) for side in ("estimate", "measured"))
    night(result())
    for pair, change in (((name, f"reports:{name}"), real - twin), ((f"reports:{name}", name), twin - real)):
        printed = json.loads(run_cli("diff", *pair, "--json").stdout)
        assert (printed["change_bytes"], printed["flags"]) == (change, [])
    shown = run_cli("diff", name, f"reports:{name}").stdout
    assert ("The peak goes from" in shown, "another pipeline stage" in shown) == (True, False)
