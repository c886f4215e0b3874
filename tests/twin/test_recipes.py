"""NVIDIA's published recipes, and the features that they bring."""

import re
from pathlib import Path

import pytest

from memtwin import MemtwinError, assess, compare, estimate, load_job
from memtwin.megatron.twin.outside import outside_bytes

RECIPES = Path(__file__).parents[3] / "shared" / "recipes" / "known-to-run"
FLEX = "--expert-model-parallel-size 16 --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend"


def job_of(flags, **options):
    return load_job("qwen3-30b-a3b", flags=flags.split(), environ={}, **{"world_size": 16} | options)


@pytest.mark.skipif(not RECIPES.is_dir(), reason="NVIDIA's recipes are not beside this checkout")
def test_a_recipe_that_is_known_to_run_may_fit():
    answers = {}
    for path in RECIPES.iterdir():
        gpu, count = re.search(r"-(\w+)-.*?(\d+)GPU", path.name).groups()
        if path.name.startswith("deepseek_v4"):
            with pytest.raises(MemtwinError, match=r"DeepSeek-V4.*--script"):
                load_job(path, world_size=int(count), gpu=gpu, environ={})
        else:
            answers[path.name] = assess(load_job(path, world_size=int(count), gpu=gpu, environ={})).verdict.answer
    assert len(answers) == 11
    assert set(answers.values()) <= {"fits", "tight"}, answers


def test_hybrideps_buffer_grows_with_the_tokens_and_deepeps_does_not():
    sizes = {
        (backend, length): outside_bytes(job_of(f"{FLEX} {backend} --seq-length {length}", gpu="gb200"))
        for backend in ("deepep", "hybridep")
        for length in (4096, 8192)
    }
    assert sizes["deepep", 4096] == sizes["deepep", 8192] > 0
    assert sizes["hybridep", 8192] == 2 * sizes["hybridep", 4096] > 2 * 16 * 4096 * 2048 * 2
    assert outside_bytes(job_of("--expert-model-parallel-size 16")) == 0


def test_the_paged_stash_keeps_less_than_the_ranks_capacity():
    flags = f"{FLEX} hybridep --use-transformer-engine-op-fuser"
    capacity = "--moe-expert-rank-capacity-factor 2"
    dropless, stashed, fixed = (
        estimate(job_of(f"{flags} {more}")).highest_peak_bytes
        for more in ("", f"{capacity} --moe-paged-stash", capacity)
    )
    assert dropless < stashed < fixed


@pytest.mark.probe
def test_a_partial_graph_agrees_with_the_trace(tracer, installed):
    flags = "--num-layers 2 --vocab-size 4096 --num-experts 8 --moe-router-topk 2 --expert-model-parallel-size 4"
    flags += " --cuda-graph-impl transformer_engine --cuda-graph-warmup-steps 0 --te-rng-tracker"
    job = job_of(f"{flags} --cuda-graph-scope moe_router", world_size=4, megatron_version=installed)
    assert estimate(job).highest_peak_bytes == pytest.approx(tracer.measure(job).highest_peak_bytes, rel=0.0025)


@pytest.mark.probe
def test_router_padding_agrees_with_the_trace(tracer, installed):
    flags = "--num-layers 1 --vocab-size 4096 --num-experts 32 --expert-model-parallel-size 4"
    flags += " --fp8-format hybrid --fp8-recipe blockwise --moe-router-padding-for-quantization --seq-length 1152"
    job = job_of(
        f"{flags} --moe-router-topk 3 --moe-token-dispatcher-type alltoall", world_size=4, megatron_version=installed
    )
    assert compare(estimate(job), tracer.measure(job)).failures == []
