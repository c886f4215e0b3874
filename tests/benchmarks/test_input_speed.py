"""How long the layout search and a long log take. docs/accuracy.md has today's figures."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = runpy.run_path(str(Path(__file__).parents[1] / "inputs" / "sample_logs.py"))
LOG_BYTES = int(os.environ.get("MEMTWIN_BENCHMARK_LOG_BYTES", 10**8))
# A new process's own high-water mark; the one that getrusage gives is inherited from pytest.
WITH_MEMORY = """
import atexit, pathlib, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]))
from memtwin.cli import main
main()
"""


@pytest.mark.benchmark(group="fit, in a new process")
@pytest.mark.parametrize(("gpus", "flags", "seconds"), [(2048, [], 2), (16384, ["--optimizer=muon"], 10), (8, [], 10)])
def test_the_layouts_of_deepseek_v3(benchmark, gpus, flags, seconds):
    command = [sys.executable, "-m", "memtwin", "fit", "deepseek-v3", "--world-size", str(gpus), "--json", "--", *flags]
    before = os.times()
    answer = json.loads(benchmark.pedantic(subprocess.check_output, [command]))
    after = os.times()
    assert len(answer["layouts"]) == 10 or answer["fewest_gpus"] > gpus
    # The search has one thread, so its CPU time is what it takes on a machine that has nothing else to do.
    spent = after.children_user + after.children_system - before.children_user - before.children_system
    benchmark.extra_info["cpu_seconds"] = spent
    assert spent < seconds


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.benchmark(group="import of a long log, in a new process")
@pytest.mark.parametrize("filler", ["steps and reports", "noise"])
def test_a_long_log(benchmark, tmp_path, filler):
    lines = SAMPLES["step"](7) + SAMPLES["report"](0, 7, 725.25, 11364.5, 12100)
    block = (
        SAMPLES["prefixed"](lines if filler != "noise" else "node7:1:2 [0] NCCL INFO \N{CHECK MARK}\n", "0: ") * 5000
    )
    path = tmp_path / "train.log"
    with path.open("w", encoding="utf-8") as file:
        file.write(SAMPLES["prefixed"](SAMPLES["LOG"], "0: "))
        file.writelines(block for _ in range(LOG_BYTES // len(block.encode())))
    command = [sys.executable, "-c", WITH_MEMORY, "import", path, "--json"]
    answer, kibibytes = benchmark.pedantic(subprocess.check_output, [command]).splitlines()
    path.unlink()
    benchmark.extra_info["peak_megabytes"] = int(kibibytes) * 1024 / 10**6
    assert [rank["rank"] for rank in json.loads(answer)["ranks"]] == [0, 8]
    assert benchmark.extra_info["peak_megabytes"] < 200
