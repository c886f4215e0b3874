"""Makers of small DeepSpeed and FasterTransformer jobs, from files as a user has them."""

import json
from importlib.util import find_spec

import pytest
from click.testing import CliRunner

from memtwin import load_job
from memtwin.cli import main

TINY = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 256, "pad_token_id": 0}


def pytest_runtest_setup(item):
    if item.get_closest_marker("deepspeed") and not (find_spec("deepspeed") and find_spec("transformers")):
        pytest.skip("needs DeepSpeed and transformers: install memtwin[deepspeed]")


@pytest.fixture
def deepspeed_files(tmp_path):
    """Writes a tiny model and a DeepSpeed config for two tensor ranks. Further keywords are top-level keys."""

    def write(family="llama", model=None, tensor=None, zero=None, **keys):
        shape = TINY | {"model_type": family}
        if family not in ("bloom", "mpt", "codegen", "gpt_bigcode", "gpt2", "falcon"):
            shape |= {"intermediate_size": 160} | ({} if family == "gpt_neox" else {"num_key_value_heads": 4})
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "tensor_parallel": {"autotp_size": 2, **(tensor or {})},
            "zero_optimization": {"reduce_bucket_size": 20_000, **(zero or {})},
            **keys,
        }
        paths = tmp_path / "config.json", tmp_path / "ds_config.json"
        for path, content in zip(paths, (shape | (model or {}), config), strict=True):
            path.write_text(json.dumps(content))
        return paths

    return write


@pytest.fixture
def deepspeed_job(deepspeed_files):
    def make(*args, flags="", world_size=None, host_memory=None, **keys):
        model, config = deepspeed_files(*args, **keys)
        words = ["--deepspeed", str(config), "--seq-length", "16", *flags.split()]
        return load_job(model, system="deepspeed", flags=words, world_size=world_size, host_memory=host_memory)

    return make


@pytest.fixture
def bloom_job():
    def make(flags="", environ=(), gpu="h100", **model):
        shape = {"model_type": "bloom", "hidden_size": 64, "n_head": 8, "n_layer": 4, "vocab_size": 250}
        return load_job(shape | model, system="fastertransformer", flags=flags.split(), environ=dict(environ), gpu=gpu)

    return make


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = CliRunner(env={"COLUMNS": "200"}, catch_exceptions=False)
    return lambda *args: runner.invoke(main, [str(arg) for arg in args], prog_name="memtwin")
