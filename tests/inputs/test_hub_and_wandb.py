"""Models by their names on the Hub, with no network, and the files of a Weights & Biases run."""

import json

import pytest
import yaml
from sample_logs import ARGUMENTS, FLAGS

from memtwin import load_job
from memtwin.errors import InputError
from memtwin.inputs.models import MODELS


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def test_a_model_in_the_local_cache(offline, write):
    write("a" * 40, "models--lab--small/refs/main")
    write(json.dumps(MODELS["qwen3-0.6b"]), f"models--lab--small/snapshots/{'a' * 40}/config.json")
    assert load_job("lab/small").settings == load_job("qwen3-0.6b").settings


@pytest.mark.parametrize("name", ["lab/small", "someone/Qwen3-8B"])
def test_a_model_that_is_not_there_while_offline(offline, name):
    with pytest.raises(InputError, match="not in the local cache, and the Hub cannot be reached"):
        load_job(name)


@pytest.mark.parametrize(
    ("name", "known"),
    [("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama3-8b"), ("mistralai/Mixtral-8x7B-v0.1", "mixtral-8x7b")],
)
def test_a_built_in_model_needs_no_network(offline, name, known):
    assert load_job(name).settings == load_job(known).settings


def test_a_mistyped_path_is_not_looked_up(offline):
    with pytest.raises(InputError, match="No such file"):
        load_job("configs/job.yaml")


EXPECTED = load_job(flags=FLAGS.split(), world_size=16, environ={})
RUN = {"program": "/src/pretrain_gpt.py", "args": FLAGS.split(), "gpu_count": 8, "slurm": {"nnodes": "2"}}


@pytest.mark.parametrize(
    "text",
    [
        yaml.dump({name: {"value": value} for name, value in (ARGUMENTS | {"padded_vocab_size": 50432}).items()}),
        yaml.dump({"_wandb": {"value": {"e": {"x": RUN}}}, "num_layers": {"value": 12}}),
        json.dumps(RUN),
    ],
    ids=["arguments", "command", "metadata"],
)
def test_a_runs_files(read, text):
    job = read(text)
    assert (job.settings, job.world_size, job.unmodelled) == (EXPECTED.settings, 16, ())
