"""What must not be lost or misjudged when clocks, disks, pipes, terminals and other runs interfere."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zipfile import ZipFile

import pytest

from memtwin import load_job
from memtwin.history.storage import replacing_folder
from memtwin.history.store import History, Shard
from memtwin.megatron import twin

GIB = 2**30


def test_the_gate_judges_the_run_made_last_after_the_clock_steps_back(run_cli, night, result, mlp, tmp_path):
    night(result(), hour=100)
    last = night(result(both=mlp(330)), hour=50)
    assert (run_cli("gate").exit_code, "Run: 2001-01-03 02:00" in run_cli("gate").stdout) == (1, True)
    last.write_bytes(b"")
    assert (run_cli("gate").exit_code, last.name in (tmp_path / "reports/gate.xml").read_text()) == (1, True)


@pytest.mark.parametrize("evidence", ["cuda", "trace"])
def test_no_command_gets_round_a_damaged_newest_file(run_cli, sides, night, result, evidence):
    sides.estimate = lambda job: result().estimate
    sound = night(result())
    night(result(evidence=evidence)).write_bytes(b"")
    for command in (["recompare"], ["gate", "--accept"]):
        outcome = run_cli(*command)
        assert (outcome.exit_code, "holds a later run, and is damaged" in outcome.stderr) == (2, True)
    assert [run_cli("recompare", sound).exit_code, run_cli("gate").exit_code] == [0, 1]


def test_recompare_keeps_a_shard_missing_and_a_damaged_case_failing(run_cli, sides, night, result, tmp_path):
    path = night(result("a"), result("b"), shard=Shard(1, 2, "suite"))
    with ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | {"profiles/1.json": b"{"}
    with ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert run_cli("recompare").exit_code == 1
    again = History(tmp_path / "reports").newest()
    assert ([case.status for case in again.cases], again.absent_shards) == (["pass", "error"], ["2/2"])


def test_writers_at_once_leave_the_files_of_one(tmp_path):
    def write(writer):
        with replacing_folder(tmp_path / "latest") as folder:
            for name in "abcdef":
                (folder / name).write_text(str(writer))

    for _ in range(20):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(4)))
        contents = [path.read_text() for path in (tmp_path / "latest").iterdir()]
        assert (len(contents), len(set(contents)), len(list(tmp_path.iterdir()))) == (6, 1, 1)


@pytest.fixture
def golden(case_file, tmp_path):
    """Writes a Megatron-LM test case whose recorded peak is `share` of the estimate."""

    def write(folder, layers=4, share=1.0, gpu="h100"):
        config = case_file(f"{folder}/model_config.yaml", {"--num-layers": layers})
        config.write_text(json.dumps({"MODEL_ARGS": json.loads(config.read_text())["MODEL_ARGS"]}))
        peak = round(twin.estimate(load_job(config, gpu=gpu)).highest_peak_bytes * share)
        values = {"mem-max-allocated-bytes": {"values": {"2": peak}}}
        config.with_name(f"golden_values_dev_dgx_{gpu}.json").write_text(json.dumps(values))
        return config.parent

    return write


@pytest.fixture
def store(run_cli):
    return lambda path, *options: run_cli("import", path, "--world-size", 1, "--out", "reports", *options)


def stored(tmp_path):
    return [[case.name for case in run.cases] for run in History(tmp_path / "reports")]


def test_namesakes_in_a_tree_are_all_kept_and_judged_and_other_folders_are_named(run_cli, golden, store, tmp_path):
    golden("gpt/small", share=1.5)
    golden("moe/small", layers=2)
    golden("other", gpu="a100")
    (tmp_path / "cases/logs").mkdir()
    (tmp_path / "cases/logs/train.log").write_text("")
    assert "were found in them: logs." in store("cases").stderr
    assert sorted(stored(tmp_path)) == [["gpt/small", "moe/small"], ["other"]]
    judged = json.loads(run_cli("gate", "--json").stdout)
    assert sorted(run["passed"] for run in judged["runs"]) == [False, True]


def test_another_job_of_the_same_name_is_kept_apart_unless_the_user_names_it(golden, store, tmp_path):
    store(golden("one/run"))
    assert "Another job is called run" in store(golden("two/run", layers=2)).stderr
    assert "continues its series" in store(golden("three/run", layers=3), "--name", "run").stderr
    first, second, third = stored(tmp_path)
    assert first == third == ["run"] != second


def test_a_run_is_stored_once_unless_it_is_given_another_date(golden, store, tmp_path):
    store(folder := golden("run"))
    assert "run is not stored again" in store(folder).stderr
    for _ in range(2):
        assert store(folder, "--date", "2020-01-01").exit_code == 0
    store(golden("run", share=1.01))
    assert stored(tmp_path) == [["run"]] * 3


def test_an_import_dated_in_the_future_is_refused(golden, store, tmp_path):
    outcome = store(golden("run"), "--date", f"{datetime.now(UTC) + timedelta(days=1):%Y-%m-%d}")
    assert (outcome.exit_code, "in the future" in outcome.stderr, stored(tmp_path)) == (2, True, [])


def gate(tmp_path, **options):
    command = [sys.executable, "-m", "memtwin", "gate"]
    return subprocess.run(command, cwd=tmp_path, stderr=subprocess.PIPE, check=False, **options)


def test_a_gate_that_passes_never_exits_with_1(night, result, tmp_path):
    night(result())
    night(result(versions={"megatron": "0.21.0"}))
    latin = gate(tmp_path, stdout=subprocess.PIPE, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert (latin.returncode, b"0.19.2 -> 0.21.0" in latin.stdout) == (0, True)
    reader, writer = os.pipe()
    os.close(reader)
    closed = gate(tmp_path, stdout=writer)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, b"")
    shut = gate(tmp_path, preexec_fn=lambda: os.close(1))
    assert (shut.returncode, b"Traceback" in shut.stderr) == (2, False)
    assert gate(tmp_path, stdout=subprocess.PIPE, preexec_fn=lambda: os.close(2)).returncode == 0
    if Path("/dev/full").exists():
        with Path("/dev/full").open("w") as full:
            done = gate(tmp_path, stdout=full)
        assert (done.returncode, b"No space left" in done.stderr, b"Traceback" in done.stderr) == (2, True, False)


@pytest.mark.parametrize(("kept", "status"), [(300, 2), (330, 1)])
def test_a_gate_that_cannot_write_still_gives_its_result(run_cli, night, result, mlp, tmp_path, kept, status):
    night(result())
    night(result(both=mlp(kept)))
    (tmp_path / "reports/gate.md").mkdir()
    outcome = run_cli("gate")
    assert (outcome.exit_code, "Cannot write" in outcome.stderr) == (status, True)
    assert ("FAILED" if status == 1 else "PASSED") in outcome.stdout


def test_a_defect_is_no_regression(run_cli, sides, case_file):
    sides.estimate = lambda job: 1 / 0
    outcome = run_cli("estimate", case_file(), "--check")
    assert (outcome.exit_code, "a defect in memtwin. ZeroDivisionError" in outcome.stderr) == (4, True)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("estimate absent.yaml", "absent.yaml"),
        ("estimate --no-such-option", "--no-such-option"),
        ("fit", "Name a"),
        ("import absent.log", "absent.log"),
        ("diff absent.json gpt2-124m", "absent.json"),
        ("gate", "no readable run"),
        ("no-such-command", "no-such-command"),
    ],
)
def test_under_json_an_error_is_json(run_cli, command, words):
    outcome = run_cli(*command.split(), "--json")
    printed = json.loads(outcome.stdout)
    assert (outcome.exit_code, printed["exit_status"], words in printed["error"]) == (2, 2, True)


def test_at_40_columns_every_line_fits_and_no_number_is_split(sides, profile, case_file, night, result, mlp, run_cli):
    night(result(evidence="trace"))
    night(result(real=mlp(1234.5), evidence="trace"))
    sides.estimate = lambda job: profile("twin", peak_bytes=1234 * GIB)
    number = r"[+-]?\d[\d,]*\.\d+%?"
    path = case_file()
    for command in (["gate"], ["estimate", path, "--modules"], ["validate", path], ["calibrate"]):
        wide, narrow = (run_cli(*command, columns=columns).stdout for columns in (200, 40))
        assert max(map(len, narrow.splitlines())) <= 40
        assert set(re.findall(number, narrow)) == set(re.findall(number, wide)) != set()


def test_a_case_too_large_for_its_gpu_is_flagged_and_fails_the_strict_gate(
    run_cli, sides, profile, case_file, tmp_path
):
    sides.measure = lambda job: profile("trace", peak_bytes=126 * GIB)
    sides.estimate = lambda job: profile("twin", peak_bytes=126 * GIB)
    outcome = run_cli("validate", case_file())
    assert (outcome.exit_code, "DOES NOT FIT" in outcome.stdout) == (0, True)
    assert json.loads((tmp_path / "reports/latest/results.json").read_text())["cases"][0]["lacking_bytes"] > 46 * GIB
    usual, strict = run_cli("gate"), run_cli("gate", "--strict")
    assert (usual.exit_code, "too large for the GPU: tiny" in usual.stdout) == (0, True)
    assert (strict.exit_code, "FAILED: 1 case too large for the GPU" in strict.stdout) == (1, True)
    assert "--accept" not in strict.stdout


@pytest.mark.parametrize(("peak", "status"), [(12, 1), (10.001, 0), (8, 0)])
def test_the_strict_gate_fails_on_a_job_that_changed_and_grew(run_cli, night, result, peak, status):
    night(result(job="a"))
    night(result(job="b", both={"peak_bytes": round(peak * GIB)}))
    outcome = run_cli("gate", "--strict", "--json")
    (finding,) = json.loads(outcome.stdout)["runs"][0]["findings"]
    assert (run_cli("gate").exit_code, outcome.exit_code, finding["fails"]) == (0, status, status)
    assert (finding["kind"], finding["peak_change_bytes"]) == ("job changed", round((peak - 10) * GIB))
