"""A year of nightly runs of 200 cases and of the recorded runs through the gate and the dashboard.

docs/accuracy.md has today's figures. The history is synthetic: the built-in cases at several batch sizes, with the
twin's figures standing in for measured ones. Every measured figure jitters every night, so that no run can be passed
over as equal to the one before.
"""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zipfile import ZIP_DEFLATED, ZipFile

import pytest

from memtwin import estimate
from memtwin.history.store import add_run
from memtwin.validation.cases import find_cases, recorded_cases
from memtwin.validation.run import Run, compare_stored, validate_recorded

NIGHTS, CASES = 365, 200


def one_night():
    megatron = [case for case in find_cases() if "SYSTEM" not in case.config]
    for repeat, case in itertools.islice(itertools.product(range(1, CASES), megatron), CASES):
        flags = {"--global-batch-size": str(repeat * case.job().settings.global_batch_size)}
        config = {**case.config, "MODEL_ARGS": case.config["MODEL_ARGS"] | flags}
        case = replace(case, name=f"{case.name}-x{repeat}", config=config)
        yield compare_stored(case, replace(estimate(case.job(gpu="b200")), evidence="cuda"))


def remeasured(case, night, jitter):
    """MLPs grow by 1% every 100 nights, and torch has a release every 30."""

    measured = [
        round(size * (1 + jitter.uniform(0, 0.002) + 0.01 * (night // 100) * name.endswith(" MLP")))
        for name, size in zip(case["figures"], case["estimated"], strict=True)
    ]
    return case | {"measured": measured, "versions": case["versions"] | {"torch": f"2.{night // 30}.0"}}


def every_night(scratch, run, changed):
    """Stores the run for each night of a year, with `changed(case, night)` in the place of each case."""
    template = add_run(scratch, run)
    with ZipFile(template) as source, ZipFile(scratch / "profiles.zip", "w", ZIP_DEFLATED) as profiles:
        header, cases = (json.loads(source.read(name)) for name in ("run.json", "cases.json"))
        for name in (name for name in source.namelist() if name.startswith("profiles/")):
            profiles.writestr(name, source.read(name))
    template.unlink()
    for night in range(NIGHTS):
        started = datetime(2001, 1, 1, tzinfo=UTC) + timedelta(days=night)
        path = shutil.copy(scratch / "profiles.zip", scratch / "history" / f"{night}-{run.evidence}.zip")
        with ZipFile(path, "a", ZIP_DEFLATED) as archive:
            archive.writestr("run.json", json.dumps(header | dict.fromkeys(("started", "order"), started.isoformat())))
            archive.writestr("cases.json", json.dumps([changed(case, night) for case in cases]))


@pytest.fixture(scope="module")
def year(tmp_path_factory):
    scratch, jitter = tmp_path_factory.mktemp("year"), random.Random(0)
    every_night(scratch, Run("cuda", list(one_night())), lambda case, night: remeasured(case, night, jitter))
    every_night(scratch, validate_recorded(recorded_cases()), lambda case, night: case)
    yield scratch
    shutil.rmtree(scratch / "history")


def memtwin(*arguments, fails=False):
    """Runs a command in a new process, and gives what that process used."""
    process = subprocess.Popen([sys.executable, "-m", "memtwin", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    assert os.waitstatus_to_exitcode(status) == fails
    return usage


@pytest.mark.parametrize("failing", [False, True], ids=["passing", "failing for months"])
def test_a_year_is_gated_and_rendered(benchmark, year, tmp_path, failing):
    """Against the first night the MLPs' growth fails the gate, and the dashboard looks for the night it began."""
    options = ["--reports", year]
    if failing:
        (tmp_path / "history").mkdir()
        shutil.copy(year / "history/0-cuda.zip", tmp_path / "history")
        memtwin("gate", "--accept", "--reports", tmp_path)
        options += ["--baseline", tmp_path / "baseline.json"]

    def nightly():
        return [memtwin("gate", *options, fails=failing), memtwin("dashboard", *options)]

    usages = benchmark.pedantic(nightly, rounds=1)
    used = benchmark.extra_info
    used["cpu_seconds"] = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    used["memory_bytes"] = 1024 * max(usage.ru_maxrss for usage in usages)
    used["page_bytes"] = (year / "dashboard.html").stat().st_size
    print(used)
    assert used["cpu_seconds"] < 20
    assert used["memory_bytes"] < 1.5e9
    assert used["page_bytes"] < 15e6
