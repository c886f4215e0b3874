"""How long reading a job takes, warm."""

import pytest

from memtwin import load_job

DEEPSEEK = "--pipeline-model-parallel-size 16 --expert-model-parallel-size 64 --mtp-num-layers 1"
DEEPSEEK += " --pipeline-model-parallel-layout Et*3|(tt|)*29,m|L"


@pytest.mark.benchmark(group="reading a job")
@pytest.mark.parametrize(("model", "flags", "gpus"), [("llama3-70b", "", 64), ("deepseek-v3", DEEPSEEK, 2048)])
def test_a_built_in_model(benchmark, model, flags, gpus):
    assert benchmark(load_job, model, flags=flags.split(), world_size=gpus).world_size == gpus


@pytest.mark.benchmark(group="reading a job, by layers of mixed kinds")
@pytest.mark.parametrize("layers", [10, 100, 1000])
def test_many_layers(benchmark, layers):
    flags = f"--num-layers {layers} --moe-layer-freq [0,1]*{layers // 2} --mtp-num-layers 32"
    flags += f" --pipeline-model-parallel-layout Et*{layers}m*32L"
    assert benchmark(load_job, "deepseek-v3", flags=flags.split()).layers == ((layers,),)
