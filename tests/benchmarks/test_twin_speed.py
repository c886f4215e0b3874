"""How long an estimate takes. Nothing is kept from one call to the next. docs/accuracy.md has today's figures."""

import subprocess
import sys

import pytest
import yaml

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


@pytest.mark.benchmark(group="a new process")
def test_cold_estimate(benchmark, tmp_path):
    path = tmp_path / "model_config.yaml"
    path.write_text(yaml.safe_dump({"MODEL_ARGS": LLAMA.config["MODEL_ARGS"]}))
    command = [sys.executable, "-m", "memtwin", "estimate", path, "--world-size", "512"]
    assert b"highest peak" in benchmark(subprocess.check_output, command)
