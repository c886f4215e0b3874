"""A whole `memtwin measure --script` for one rank of Llama 3 70B, imports included."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.probe

SECONDS, BYTES = 15, 2 * 10**9
SCRIPT = Path(__file__).parents[1] / "probes" / "script" / "fork.py"
JOB = (
    "llama3-70b --probe trace --world-size 512 --rank 0 -- --tensor-model-parallel-size 8 --sequence-parallel "
    "--pipeline-model-parallel-size 4 --seq-length 8192 --global-batch-size 1024"
)


@pytest.mark.benchmark(group="a training script")
def test_one_rank_of_llama_3_70b(benchmark):
    usages = []

    def measure():
        command = [sys.executable, "-m", "memtwin", "measure", "--script", SCRIPT, *JOB.split()]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            progress = process.stderr.read()
            _, status, usage = os.wait4(process.pid, 0)
        assert (status, "Rank 0: step 1 of 2." in progress) == (0, True), progress
        usages.append(usage)

    benchmark.pedantic(measure, rounds=2)
    seconds = min(usage.ru_utime + usage.ru_stime for usage in usages)
    largest = max(usage.ru_maxrss for usage in usages) * 1024
    benchmark.extra_info.update(cpu_seconds=seconds, largest_process_bytes=largest)
    print(f"{seconds:.1f} s of CPU time; the largest process has {largest / 1e9:.2f} GB")
    assert (seconds < SECONDS, largest < BYTES) == (True, True)
