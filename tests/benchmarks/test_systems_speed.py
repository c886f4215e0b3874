"""A warm estimate of DeepSpeed or FasterTransformer, reading of the files included. The target is 10 ms."""

import json

import pytest

from memtwin import estimate, load_job

BLOOM = {"model_type": "bloom", "hidden_size": 14336, "n_head": 112, "n_layer": 70, "vocab_size": 250_880}
SPECS = [{"patterns": [r".*\.layers\.0\.mlp\."], "partition_type": "skip"}]
DEEPSPEED = {
    "llama-plan": ("llama3-70b", {}, []),
    "llama-custom": ("llama3-70b", {"preset_model": "llama", "partition_config": {"layer_specs": SPECS}}, []),
    "llama-uneven": ("llama3-70b", {"autotp_size": 6}, ["--gradient-checkpointing"]),
    "mixtral": ("mixtral-8x7b", {"preset_model": "mixtral"}, []),
    "mixtral-looped": ("mixtral-8x7b", {"preset_model": "mixtral"}, ["--transformers-version", "4.57"]),
    "bloom": (BLOOM, {"preset_model": "bloom"}, []),
}


@pytest.mark.parametrize("name", DEEPSPEED)
def test_deepspeed(benchmark, tmp_path, name):
    model, tensor, flags = DEEPSPEED[name]
    config = {"tensor_parallel": {"autotp_size": 8} | tensor, "zero_optimization": {"stage": 3}}
    (path := tmp_path / "ds_config.json").write_text(json.dumps(config))
    flags = ["--deepspeed", str(path), "--seq-length", "4096", "--bf16", *flags]
    profile = benchmark(lambda: estimate(load_job(model, system="deepspeed", world_size=192, flags=flags)))
    assert len(profile.ranks) == config["tensor_parallel"]["autotp_size"]


@pytest.mark.parametrize("stages", [1, 7])
def test_fastertransformer(benchmark, stages):
    flags = f"--tensor-para-size 8 --pipeline-para-size {stages} --input-len 128 --output-len 512".split()
    assert benchmark(lambda: estimate(load_job(BLOOM, system="fastertransformer", flags=flags))).largest_batch
