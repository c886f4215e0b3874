"""Jobs that several benchmarks time."""

import pytest

from memtwin import load_job
from memtwin.validation.cases import find_cases


@pytest.fixture
def deepseek_v3():
    """16 stages of two chunks, with a stage for MTP."""
    flags = "--tensor-model-parallel-size 1 --expert-model-parallel-size 64 --pipeline-model-parallel-size 16"
    flags += " --decoder-last-pipeline-num-layers false --pipeline-model-parallel-layout Et*3|(tt|)*29m|L"
    flags += " --global-batch-size 16384 --moe-token-dispatcher-type flex"
    return load_job(find_cases(["deepseek-v3"])[0].config, flags=flags.split(), world_size=2048, environ={})
