"""`memtwin fit`."""

import json
import shlex
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from sample_logs import FLAGS, VOCABULARY, dump

from memtwin import estimate, load_job
from memtwin.errors import InputError
from memtwin.fit.layouts import Layout, Space
from memtwin.fit.search import search
from memtwin.fit.verdict import judge
from memtwin.megatron.job.argv import join_argv
from memtwin.megatron.readers.source import read_source

CLUSTERS = [("llama3-70b", 64, []), ("qwen2.5-7b", 6, []), ("gpt2-1.5b", 5, []), ("mixtral-8x22b", 128, [])]
CLUSTERS += [("deepseek-v3", 1024, ["--mtp-num-layers", "1"]), ("llama3-8b", 16, ["--seq-length", "131072"])]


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
def test_each_layout_fits_when_its_flags_are_pasted(run_cli, model, gpus, flags):
    job = [model, "--world-size", gpus, "--", *flags]
    lines = [line for line in run_cli("fit", *job).stdout.splitlines() if line.startswith("--tensor")]
    assert lines
    for line in lines:
        pasted = load_job(model, flags=[*flags, *shlex.split(line)], world_size=gpus)
        assert judge(pasted, estimate(pasted)).answer == "fits"


@pytest.mark.probe
def test_megatron_takes_every_layout(tmp_path, installed):
    outcomes = (search(read_source(name), flags, gpus, megatron_version=installed) for name, gpus, flags in CLUSTERS)
    jobs = [found.job for outcome in outcomes for found in outcome.layouts]
    # Without TE, Megatron has no fused RoPE for latent attention.
    questions = [[[*join_argv(job.flags), "--no-rope-fusion"], job.world_size] for job in jobs]
    (tmp_path / "questions").write_text(json.dumps(questions))
    oracle = Path(__file__).parents[1] / "job" / "megatron_oracle.py"
    subprocess.run([sys.executable, oracle, "questions", "answers"], cwd=tmp_path, check=True, capture_output=True)
    answers = json.loads((tmp_path / "answers").read_text())["answers"]
    assert len(answers) > 30
    assert [answer.get("refusal") or answer["layers"] for answer in answers] == [
        list(map(list, job.layers)) for job in jobs
    ]


@pytest.mark.parametrize(("model", "capacity"), [("llama3-8b", 36), ("deepseek-v2-lite", 50)])
def test_the_shortcuts_find_what_trying_everything_finds(model, capacity):
    flags, options = ["--seq-length", "2048"], {"world_size": 8, "gpu_memory": capacity}
    given = dict(load_job(model, flags=flags).flags)
    space, best = Space(given, (), 8), {}
    for shape in space.shapes():
        choices = space.chunk_counts(shape[2]), space.expert_sizes(shape[2])
        tried = (
            Layout(level, *shape, *rest, 1) for level in range(len(space.recomputes)) for rest in product(*choices)
        )
        for layout in sorted(tried, key=space.order):
            try:
                job = load_job(model, flags=[*flags, *space.flags(layout)], **options)
            except InputError:
                continue
            if judge(job, estimate(job)).answer == "fits":
                best[shape] = space.order(layout)
                break
    found = [found.job.parallel for found in search(read_source(model), flags, **options).layouts]
    assert len(best) > 2
    assert [best[parallel.tensor, parallel.context, parallel.pipeline] for parallel in found] == sorted(best.values())


def test_the_order_is_the_stated_one(layouts):
    def place(layout):
        sizes = [
            int(value(layout, f"--{name}-parallel-size")) for name in ("tensor-model", "context", "pipeline-model")
        ]
        recompute = (
            ("--recompute-granularity" in layout["flags"])
            + ("mlp" in layout["flags"])
            + 2 * ("full" in layout["flags"])
        )
        return recompute, int(layout["bubble"] / 0.05), sizes[0] * sizes[1] * sizes[2]

    places = [place(layout) for layout in layouts("llama3-70b", "--world-size", 32, "--", "--seq-length", 8192)]
    assert places == sorted(places)
    assert len({recompute for recompute, _, _ in places}) > 1


def test_what_the_user_fixed_is_kept(layouts, write):
    fixed = ["--tensor-model-parallel-size", 4, "--micro-batch-size", 2, "--global-batch-size", 512]
    found = layouts("llama3-70b", "--world-size", 128, "--", *fixed, "--recompute-activations")
    assert {(value(layout, fixed[0]), value(layout, fixed[2])) for layout in found} == {("4", "2")}
    assert not any({"--global-batch-size", "--recompute-granularity"} & set(layout["flags"]) for layout in found)
    command = write(FLAGS)
    assert {value(layout, fixed[0]) for layout in layouts(command, "--world-size", 16)} == {"2"}
    assert len({value(layout, fixed[0]) for layout in layouts(command, "--world-size", 16, "--", fixed[0], "null")}) > 1


def test_a_logs_layout_is_searched_and_its_leftovers_are_named(layouts, write):
    full = {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
    log = write(dump(**full) + VOCABULARY)
    best = layouts(log, "--world-size", 16)[0]
    assert value(best, "--tensor-model-parallel-size") == "1"
    assert best["remove"] == ["--recompute-granularity", "--recompute-method", "--recompute-num-layers"]
    job = load_job(log, flags=[*(f"{name}=null" for name in best["remove"]), *best["flags"]])
    assert estimate(job).ranks[0].peak_bytes == best["peak_bytes"]


def test_no_layout_is_an_answer_and_tight_ones_come_before_none(run_cli, layouts):
    result = run_cli("fit", "llama3-70b", "--world-size", 2)
    assert (result.exit_code, "No layout fits" in result.stdout) == (0, True)
    assert {layout["verdict"] for layout in layouts("llama3.2-1b", "--world-size", 1, "--gpu-memory", 29)} == {"tight"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama3-8b"], "--world-size"),
        (["llama3-8b", "--world-size", 6, "--", "--tensor-model-parallel-size", 4], "do not divide --world-size 6"),
        (["llama3-8b", "--world-size", 3, "--", "--tensor-model-parallel-size", 3], "--num-attention-heads 32"),
        (["--world-size", 8, "--", "--num-layers", 2], "lacks --hidden-size"),
        (["llama3-8b", "--world-size", 10**12], "--world-size"),
    ],
)
def test_bad_input_exits_with_2(run_cli, arguments, message):
    result = run_cli("fit", *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_the_world_size_comes_from_a_job_that_has_one(run_cli, write):
    assert json.loads(run_cli("fit", write(dump() + VOCABULARY), "--json").stdout)["world_size"] == 16
    assert "Add --world-size" in run_cli("fit", "llama3-8b").stderr
