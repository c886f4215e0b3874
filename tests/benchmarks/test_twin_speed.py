"""How long an estimate takes. docs/accuracy.md has today's figures."""

import pytest

from memtwin import estimate, load_job
from memtwin.validation.cases import find_cases

(LLAMA,) = find_cases(["llama3-70b-tp8-sp-pp4-vp5-dp16"])


@pytest.mark.benchmark(group="all stages of Llama 3 70B, interleaved")
@pytest.mark.parametrize(
    "flags",
    ["", "--num-layers 800", "--num-layers 800 --num-layers-per-virtual-pipeline-stage 40", "--global-batch-size 1280"],
)
def test_llama_70b(benchmark, flags):
    job = load_job(LLAMA.config, flags=flags.split(), world_size=512, environ={})
    assert len(benchmark(estimate, job).ranks) == 4


@pytest.mark.benchmark(group="all 16 stages of DeepSeek-V3 on 2,048 GPUs")
def test_deepseek_v3(benchmark, deepseek_v3):
    assert len(benchmark(estimate, deepseek_v3).ranks) == 16


@pytest.mark.benchmark(group="the largest hybrid, beside DeepSeek-V3")
@pytest.mark.parametrize("model", ["nemotron3-super-120b-a12b --num-layers 108", "deepseek-v3"])
def test_a_hybrid(benchmark, model):
    name, *flags = f"{model} --expert-model-parallel-size 64".split()
    assert benchmark(estimate, load_job(name, flags=flags, environ={})).ranks


FROM_JOB_TO_ANSWER = {
    "Llama 3 70B on 64 GPUs": ("llama3-70b", 64, "", 0.99),
    "DeepSeek-V3 on 16 stages": (
        "deepseek-v3",
        2048,
        "--mtp-num-layers 1 --global-batch-size 16384 --moe-token-dispatcher-type flex --expert-model-parallel-size 64 "
        "--pipeline-model-parallel-size 16 --pipeline-model-parallel-layout Et*3|(tt|)*29m|L",
        5.5,
    ),
}
"""Each with its milliseconds at commit 92099e6, on the machine of docs/accuracy.md."""


@pytest.mark.benchmark(group="from reading the job to the answer")
@pytest.mark.parametrize("name", FROM_JOB_TO_ANSWER)
def test_reading_and_estimating(benchmark, name):
    model, world_size, flags, benchmark.extra_info["ms_at_92099e6"] = FROM_JOB_TO_ANSWER[name]
    assert benchmark(lambda: estimate(load_job(model, flags=flags.split(), world_size=world_size, environ={}))).ranks


GROWTH = {
    "mixed layers": (
        "qwen3-30b-a3b",
        "--num-layers {} --moe-layer-freq 2 --recompute-granularity full --recompute-method uniform "
        "--recompute-num-layers 1",
        {100: 143, 400: 1442},
    ),
    "MTP depth": ("deepseek-v3", "--mtp-num-layers {}", {8: 114, 32: 378}),
    "parameters in a bucket": (
        "deepseek-v3",
        "--num-experts {} --num-layers 4 --moe-layer-freq 1 --ddp-bucket-size 200000000",
        {1024: 29, 4096: 121},
    ),
    "GPUs under Muon": (
        "llama3-70b",
        "--optimizer dist_muon --use-distributed-optimizer false",
        {1024: 127, 4096: 485},
    ),
}
"""A size and four times that, each with its milliseconds at commit 92099e6."""


@pytest.mark.parametrize(("name", "size"), [(name, size) for name, row in GROWTH.items() for size in row[2]])
def test_growth(benchmark, name, size):
    model, flags, before = GROWTH[name]
    benchmark.group, benchmark.extra_info["ms_at_92099e6"] = f"growth with {name}", before[size]
    flags = f"{flags.format(size)} --overlap-grad-reduce".split()
    job = load_job(model, flags=flags, world_size=8 if "{}" in GROWTH[name][1] else size, environ={})
    assert benchmark(estimate, job).ranks
