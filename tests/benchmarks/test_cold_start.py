"""A whole `memtwin estimate` in a new process, as a multiple of a bare `python -c pass`."""

import resource
import subprocess
import venv
from pathlib import Path
from statistics import median

import click
import pytest

import memtwin

LIMIT = 9
AT_FIRST_RELEASE = 15.8
"""This benchmark's figure for commit 92099e6."""
SCRIPT = "from memtwin.cli import main; main()"


@pytest.mark.xfail(
    strict=True,
    raises=AssertionError,
    reason="10 to 12 times: Python and click take over 4, as do our imports and flag table; the rest is estimates.",
)
@pytest.mark.benchmark(group="a new process")
def test_cold_estimate_against_a_bare_python(benchmark, tmp_path):
    # An empty environment, since the .pth files of a full one can triple a bare start and so flatter the ratio.
    venv.create(tmp_path, symlinks=True)
    (site_packages,) = tmp_path.glob("lib/*/site-packages")
    for package in (memtwin, click):
        (site_packages / package.__name__).symlink_to(Path(package.__file__).parent)
    environment = {"PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode")}

    def cpu_seconds(*arguments):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([tmp_path / "bin/python", "-c", *arguments], env=environment, capture_output=True, check=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    bare, cold = [], []
    benchmark.pedantic(
        lambda: cold.append(cpu_seconds(SCRIPT, "estimate", "llama3-70b", "--world-size", "64")),
        setup=lambda: bare.append(cpu_seconds("pass")),
        rounds=15,
        warmup_rounds=1,
    )
    ratio = median(cold) / median(bare)
    benchmark.extra_info.update(times_a_bare_start=ratio, at_92099e6=AT_FIRST_RELEASE)
    print(f"{median(cold) * 1000:.0f} ms, {ratio:.1f} times a bare start; {AT_FIRST_RELEASE} times at 92099e6")
    assert ratio <= LIMIT
