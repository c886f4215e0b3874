"""`memtwin fit`."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

import pytest
from sample_logs import FLAGS, VOCABULARY, dump

import memtwin
from memtwin import estimate, find_largest, find_layouts, judge, load_job
from memtwin.errors import InputError
from memtwin.fit.search import MOST_COST, cheapest
from memtwin.fit.trials import Trials
from memtwin.gpus import cluster_of
from memtwin.megatron.job.argv import collect, join_argv
from memtwin.megatron.readers.source import read_source

HYBRID = "--hybrid-layer-pattern M-M-M*-M-M-M*- --hidden-size 4096 --num-attention-heads 32 --vocab-size 32000 --bf16"
CLUSTERS = [
    ("llama3-8b", 16, "--seq-length 65536"),
    ("qwen2.5-7b", 6, ""),
    ("gpt2-1.5b", 5, ""),
    ("deepseek-v3", 1024, "--mtp-num-layers 1 --tensor-model-parallel-size 2"),
    ("qwen3-30b-a3b", 4, ""),
]


@cache
def searched(model, gpus, flags="", **options):
    return find_layouts(model, world_size=gpus, flags=flags.split(), **options)


@pytest.fixture
def layouts(run_cli):
    def run(*arguments):
        result = run_cli("fit", "--json", *arguments)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["layouts"]

    return run


def value(layout, name):
    return layout["flags"][layout["flags"].index(name) + 1]


@pytest.mark.parametrize(("model", "gpus", "flags"), CLUSTERS)
def test_the_flags_give_the_same_peak_after_the_models_own(model, gpus, flags):
    """Written out as flags, a model has nothing assumed for it."""
    own = join_argv(collect(read_source(model).flags, []))
    found = searched(model, gpus, flags).layouts
    assert found
    for layout in found:
        for pasted in (
            load_job(flags=[*own, *layout.flags], world_size=gpus),
            load_job(model, flags=layout.flags, world_size=gpus),
        ):
            verdict = judge(pasted)
            assert (verdict.answer, verdict.highest.allocated) == ("fits", layout.verdict.highest.allocated)
    assert [layout.cost.total for layout in found] == sorted(layout.cost.total for layout in found)


def test_the_printed_flags_are_quoted_for_a_shell_and_each_has_its_reason(run_cli):
    lines = run_cli("fit", "qwen2.5-7b", "--world-size", 6).stdout.splitlines()
    found = searched("qwen2.5-7b", 6).layouts
    assert any("|" in word for layout in found for word in layout.flags)
    for number, layout in enumerate(found, 1):
        assert tuple(shlex.split(lines[lines.index(f"# {number}: {layout.why}") + 1])) == layout.flags


@pytest.mark.probe
def test_megatron_takes_every_layout(tmp_path, installed):
    outcomes = (searched(*cluster, megatron_version=installed) for cluster in CLUSTERS)
    jobs = [found.job for outcome in outcomes for found in outcome.layouts]
    # Without TE, Megatron has no fused RoPE for latent attention, and no fused permutation.
    argvs = [[word for word in join_argv(job.flags) if word != "--moe-permute-fusion"] for job in jobs]
    questions = [[[*argv, "--no-rope-fusion"], job.world_size] for argv, job in zip(argvs, jobs, strict=True)]
    (tmp_path / "questions").write_text(json.dumps(questions))
    oracle = Path(__file__).parents[1] / "job" / "megatron_oracle.py"
    subprocess.run([sys.executable, oracle, "questions", "answers"], cwd=tmp_path, check=True, capture_output=True)
    answers = json.loads((tmp_path / "answers").read_text())["answers"]
    assert len(answers) > 30
    assert [answer.get("refusal") or answer["layers"] for answer in answers] == [
        list(map(list, job.layers)) for job in jobs
    ]


@pytest.mark.parametrize(("model", "capacity"), [("llama3-8b", 24), ("deepseek-v2-lite", 27)])
def test_the_shortcuts_find_what_trying_everything_finds(model, capacity):
    flags = ["--seq-length", "4096", "--num-layers", "4", "--global-batch-size", "8", "--use-megatron-fsdp", "false"]
    trials = Trials(read_source(model), flags, 4, cluster_of("h100"), {"gpu_memory": capacity})
    schedules = [each for group in trials.space.groups() for each in trials.space.schedules(group)]
    everything = [each._replace(recompute=modules) for each in schedules for modules in trials.recomputes]
    best = {}
    for candidate in sorted(everything, key=lambda each: trials.cost(each).total):
        if candidate[:4] not in best and (job := trials.job(candidate)) and judge(job).answer == "fits":
            best[candidate[:4]] = candidate
    limit = MOST_COST * trials.cost(next(iter(best.values()))).total
    expected = [candidate for candidate in best.values() if trials.cost(candidate).total <= limit]
    assert len(expected) > 3
    assert any(candidate.recompute for candidate in expected)
    assert list(islice(cheapest(trials, ["fits"]), 10)) == expected[:10]


def test_experts_stay_within_a_rack():
    found = searched("deepseek-v3", 256, gpu="gb200").layouts
    assert max(layout.sizes["ep"] for layout in found) == 64
    apart = searched("deepseek-v3", 256, "--tensor-model-parallel-size 1", gpu="gb200", nvlink_domain=8)
    assert apart.layouts[0].sizes["ep"] < found[0].sizes["ep"]


def test_small_experts_get_little_tensor_and_expert_parallelism():
    found = searched("qwen3-30b-a3b", 32).layouts[:3]
    assert [layout.sizes["tp"] <= 2 and layout.sizes["ep"] <= 16 for layout in found] == [True] * 3


def test_the_size_of_a_node_sets_the_domain_unless_the_rack_does(run_cli):
    assert cluster_of("h100", 4)[-2:] == (4, 4)
    assert cluster_of("gb300", 2)[-2:] == (2, 72)
    result = run_cli("fit", "gpt2-124m", "--world-size", 2, "--node-size", 2, "--nvlink-domain", 36, "--json")
    assert json.loads(result.stdout).items() >= {"node_size": 2, "nvlink_domain": 36}.items()


def test_fsdp_and_selective_recompute_are_searched():
    settings = [layout.job.settings for layout in searched("llama3-8b", 16, "--seq-length 65536").layouts]
    assert any(each.use_megatron_fsdp for each in settings)
    assert any(each.recompute_granularity == "selective" for each in settings)
    without = searched("llama3-8b", 16, "--seq-length 65536 --use-megatron-fsdp false").layouts
    assert not any(layout.job.settings.use_megatron_fsdp for layout in without)


def test_a_hybrid_is_split_in_its_pattern():
    flags = f"{HYBRID} --seq-length 4096 --max-position-embeddings 4096 --pipeline-model-parallel-size 4"
    job = searched(None, 4, flags).layouts[0].job
    assert job.settings.hybrid_layer_pattern.count("|") == 4 * job.parallel.virtual - 1


def test_the_imbalance_that_a_layout_survives_is_the_last_that_fits():
    found = searched("deepseek-v3", 256, gpu="gb200").layouts
    layout = min(found, key=lambda layout: layout.survives_imbalance)

    def answer(imbalance):
        flags = [*layout.flags, "--expert-imbalance", str(imbalance)]
        return judge(load_job("deepseek-v3", flags=flags, world_size=256, gpu="gb200")).answer

    assert answer(layout.survives_imbalance) != "does not fit" == answer(layout.survives_imbalance + 0.1)


def test_what_the_user_fixed_is_kept(layouts, write):
    fixed = ["--tensor-model-parallel-size", 4, "--micro-batch-size", 2, "--global-batch-size", 512]
    found = layouts("llama3-70b", "--world-size", 128, "--", *fixed, "--recompute-activations")
    assert {(value(layout, fixed[0]), value(layout, fixed[2]), value(layout, fixed[4])) for layout in found} == {
        ("4", "2", "512")
    }
    assert not any("--recompute-granularity" in layout["flags"] for layout in found)
    command = write(FLAGS)
    assert {layout["sizes"]["tp"] for layout in layouts(command, "--world-size", 16)} == {2}
    assert len({layout["sizes"]["tp"] for layout in layouts(command, "--world-size", 16, "--", fixed[0], "null")}) > 1


def test_an_unknown_flag_leaves_every_layout_unsure(layouts):
    assert {layout["verdict"] for layout in layouts("gpt2-124m", "--world-size", 2, "--", "--my-own")} == {"unsure"}


def test_a_logs_layout_is_searched_and_its_leftovers_are_named(layouts, write):
    full = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
    log = write(dump(**full) + VOCABULARY)
    best = layouts(log, "--world-size", 16)[0]
    assert value(best, "--tensor-model-parallel-size") == "1"
    assert {"--recompute-granularity", "--recompute-method", "--recompute-num-layers"} <= set(best["remove"])
    job = load_job(log, flags=[*(f"{name}=null" for name in best["remove"]), *best["flags"]])
    assert estimate(job).ranks[0].peak_bytes == best["peak_bytes"]


def test_lower_precision_and_then_offload_are_tried_only_where_nothing_fits():
    def flags(capacity):
        best = searched("llama3.2-3b", 1, gpu_memory=capacity).layouts[0]
        assert best.verdict.answer == "fits"
        return {"--exp-avg-dtype", "--grad-reduce-in-bf16", "--optimizer-cpu-offload"} & set(best.flags)

    assert flags(80) == set()
    assert flags(60) == {"--exp-avg-dtype"}
    assert flags(36) == {"--optimizer-cpu-offload"}
    assert "--optimizer-cpu-offload" in searched("qwen3-30b-a3b", 4).layouts[0].flags


def test_the_report_names_the_remedy_and_the_host_memory_that_it_takes(run_cli):
    report = " ".join(run_cli("fit", "llama3.2-3b", "--world-size", 1, "--gpu-memory", 36).stdout.split())
    host = searched("llama3.2-3b", 1, gpu_memory=36).nearest.verdict.host.bytes_per_node
    assert f"offloaded to the host. The first needs {host / 2**30:.2f} GiB of host memory" in report


def test_a_remedy_builds_on_the_users_flags_and_never_overrules_them():
    def remedies(flags):
        return searched("llama3.2-3b", 1, flags, gpu_memory=36).remedies

    assert remedies("--use-precision-aware-optimizer") == ("the optimizer offloaded to the host",)
    assert "the optimizer offloaded to the host" not in remedies("--optimizer-cpu-offload false")


def test_a_small_host_leaves_offload_out_of_the_fewest_gpus():
    fewest = searched("llama3-8b", 1, "--host-memory 16").fewest_gpus
    assert fewest == 2
    assert "--optimizer-cpu-offload" not in searched("llama3-8b", fewest, "--host-memory 16").layouts[0].flags


def test_where_nothing_fits_the_fewest_gpus_are_given(run_cli):
    fewest = searched("llama3-70b", 2).fewest_gpus
    assert searched("llama3-70b", fewest).layouts[0].verdict.answer == "fits"
    assert not searched("llama3-70b", fewest - 1).nearest.verdict.has_room
    result = run_cli("fit", "llama3-70b", "--world-size", 2)
    assert result.exit_code == 0
    assert f"saving, are {fewest}." in " ".join(result.stdout.split())


def test_tight_layouts_come_before_none():
    verdict = searched("llama3.2-1b", 1, gpu_memory=6).nearest.verdict
    found = searched("llama3.2-1b", 1, gpu_memory=verdict.fullest.total.low / 2**30 + 0.01)
    assert {layout.verdict.answer for layout in found.layouts} == {"tight"}


@pytest.mark.parametrize(("setting", "step"), [("seq-length", 128), ("micro-batch-size", 1)])
def test_the_largest_setting_fits_and_the_next_does_not(run_cli, setting, step):
    layout = ["--tensor-model-parallel-size", "4", "--pipeline-model-parallel-size", "2"]
    found = json.loads(run_cli("fit", "llama3-8b", "--largest", setting, "--json", "--", *layout).stdout)

    def verdict(*flags):
        return judge(load_job("llama3-8b", flags=[*layout, *map(str, flags)]))

    assert verdict(*found["flags"]).highest.allocated == found["peak_bytes"]
    sizes = found["largest"], found["largest"] + step, found["largest_tight"] + step
    answers = [verdict(f"--{setting}", size).answer for size in sizes]
    assert (answers[0], answers[1] != "fits", answers[2]) == ("fits", True, "does not fit")
    assert find_largest(load_job("llama3-8b", flags=layout), setting).value == found["largest"]


def test_learned_positions_bound_the_sequence_and_nothing_may_fit(run_cli):
    assert find_largest(load_job("gpt2-124m"), "seq_length").value == 1024
    assert "No micro-batch size fits." in run_cli("fit", "llama3-70b", "--largest", "micro-batch-size").stdout


def test_results_are_typed_and_make_tables():
    job = load_job("llama3-8b", flags=["--pipeline-model-parallel-size", "2"])
    assert isinstance(judge(job), memtwin.Verdict)
    assert {type(saving) for saving in memtwin.find_savings(job)} == {memtwin.Saving}
    search = searched("qwen2.5-7b", 6)
    assert (type(search), type(search.layouts[0])) == (memtwin.Search, memtwin.Layout)
    assert list(search.to_dataframe().peak_bytes) == [layout.to_dict()["peak_bytes"] for layout in search.layouts]
    assert search._repr_html_().count("<tr") == 1 + len(search.layouts)
    with pytest.raises(memtwin.MemtwinError, match="Megatron job"):
        judge("llama3-8b")


def test_a_profile_makes_tables_in_which_text_stays_text():
    profile = estimate(load_job("llama3-8b", flags=["--pipeline-model-parallel-size", "2"]))
    profile = replace(profile, unmodelled=["--<b>"])
    table = profile.to_dataframe()
    assert list(table.peak_bytes) == [rank.peak_bytes for rank in profile.ranks]
    assert table.loc[1, "at_peak.weights"] == profile.ranks[1].at_peak["weights"]
    parameters = profile.to_dataframe(modules=True).groupby("rank").parameters.sum()
    assert list(parameters) == list(table.parameters)
    page = profile._repr_html_()
    assert f"<td>{profile.ranks[0].peak_bytes / 2**30:.2f}</td>" in page
    assert ("--&lt;b&gt;" in page, "<b>" in page) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama3-8b"], "--world-size"),
        (["llama3-8b", "--world-size", 6, "--", "--tensor-model-parallel-size", 4], "do not divide --world-size 6"),
        (["llama3-8b", "--world-size", 3, "--", "--tensor-model-parallel-size", 3], "--num-attention-heads 32"),
        (["--world-size", 8, "--", "--num-layers", 2], "lacks --hidden-size"),
        (["llama3-8b", "--world-size", 10**12], "--world-size"),
        (["llama3-8b", "--world-size", 8, "--nvlink-domain", 0], "--nvlink-domain"),
    ],
)
def test_bad_input_exits_with_2(run_cli, arguments, message):
    result = run_cli("fit", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_world_size_comes_from_a_job_that_has_one(run_cli, write):
    assert json.loads(run_cli("fit", write(dump() + VOCABULARY), "--json").stdout)["world_size"] == 16
    assert "Add --world-size" in run_cli("fit", "llama3-8b").stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--eval-iters 4 --eval-micro-batch-size 32", "--eval-micro-batch-size 1"),
        ("--load x --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", "--no-load-optim"),
    ],
)
def test_savings_are_of_the_phase_that_the_verdict_rests_on(flags, expected):
    def peak(*more):
        return judge(load_job("llama3-8b", flags=[*words, *more], world_size=4)).highest.allocated

    words = ["--seq-length", "1024", *flags.split()]
    found = memtwin.find_savings(load_job("llama3-8b", flags=words, world_size=4))
    assert all(saving.bytes == peak() - peak(*saving.change.overrides) for saving in found)
    costs = {" ".join(saving.change.flags): saving.cost for saving in found}
    assert bool(costs[expected]) == ("load" in expected)


def test_the_host_and_the_size_of_its_node_count_in_every_command(run_cli, layouts):
    def offloads(*options):
        first = layouts("llama3-8b", "--world-size", 2, "--gpu-memory", 28, *options)[:1]
        assert "--host-memory" not in str(first)
        return "--optimizer-cpu-offload" in str(first)

    assert offloads() and not offloads("--host-memory", 100) and offloads("--host-memory", 100, "--node-size", 1)
    job = ["llama3-8b", "--world-size", 8, "--json", "--", "--use-precision-aware-optimizer", "--optimizer-cpu-offload"]
    whole, half = (json.loads(run_cli("estimate", "--node-size", size, *job).stdout)["fit"]["host"] for size in (8, 4))
    assert whole["bytes_per_node"] == 2 * half["bytes_per_node"]
    assert "--host-memory" in run_cli("explore", "--help").stdout


def test_the_size_of_experts_needs_experts():
    with pytest.raises(InputError, match="needs --num-experts"):
        load_job("llama3-8b", flags=["--moe-ffn-hidden-size", "128"])
