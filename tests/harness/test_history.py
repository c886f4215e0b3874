import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from zipfile import ZipFile

import pytest

import memtwin
from memtwin import probes
from memtwin.errors import InputError
from memtwin.history import resume
from memtwin.history.store import History, Shard, add_run
from memtwin.profile import Profile, RankProfile
from memtwin.validation.cases import Case, find_cases, read_cases
from memtwin.validation.run import CaseResult, Run, compare_stored

GIB = 2**30


def names(tmp_path):
    return [sorted(case.name for case in run.cases) for run in History(tmp_path / "reports")]


def rewrite(path, member, change):
    with ZipFile(path) as archive:
        members = {name: json.loads(archive.read(name)) for name in archive.namelist()}
    members[member] = change(members[member])
    with ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, json.dumps(content))


def test_a_run_keeps_both_sides_and_where_they_came_from(run_cli, sides, profile, case_file, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q"], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", "First"], check=True)
    path = case_file()
    assert run_cli("validate", path).exit_code == 0

    stored = History(tmp_path / "reports")
    (run,) = stored
    (case,) = run.cases
    assert run.commit == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:12]
    assert abs(run.started.timestamp() - time.time()) < 600
    assert (case.setup, case.versions) == (("megatron", "trace", "h100"), profile("trace").versions)
    assert case.figures[0, "MLP", "activation_bytes"] == (300 * 2**20,) * 2
    details = stored.details(case)
    assert details.measured.to_dict() == profile("trace").to_dict()
    assert details.estimate.to_dict() == profile("twin").to_dict()
    assert details.case.hash == case.hash == read_cases(path)[0].hash
    assert details.case.job().settings == read_cases(path)[0].job().settings


def test_the_hash_follows_the_job_and_not_the_file(case_file):
    def hashed(name, flags, **keys):
        return read_cases(case_file(name, flags, **keys))[0].hash

    usual = hashed("a.yaml", {"--swiglu": True, "--seed": 1})
    assert hashed("b.yaml", {"--seed": 1, "--swiglu": True}, TEST_TYPE="regular") == usual
    assert hashed("a.yaml", {"--swiglu": False, "--seed": 1}) != usual
    assert hashed("a.yaml", {"--swiglu": True, "--seed": 1}, WORLD_SIZE=2) != usual


def test_concurrent_runs_lose_nothing(night, result, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: night(result(name), hour=0), "abcdefgh"))
    assert sorted(names(tmp_path)) == [[name] for name in "abcdefgh"]


def test_a_failed_write_adds_no_file(night, result, tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(InputError, match="No space"):
        night(result())
    assert list((tmp_path / "reports/history").iterdir()) == []


def test_shards_merge_into_one_run_even_where_one_is_empty(run_cli, sides, case_file, tmp_path):
    path = case_file(VARIANTS={name: {} for name in "ab"})
    for index in (3, 1, 2, 1):
        assert run_cli("validate", path, "--shard", f"{index}/3").exit_code == 0
    assert names(tmp_path) == [["tiny-a", "tiny-b"], ["tiny-a"]]
    assert [run.absent_shards for run in History(tmp_path / "reports")] == [[], ["2/3", "3/3"]]


def test_a_shard_joins_neither_last_nights_run_nor_another_suite(night, result, tmp_path):
    night(result("a"), hour=0, shard=Shard(1, 2, "suite"))
    night(result("b"), hour=24, shard=Shard(2, 2, "suite"))
    night(result("c"), hour=25, shard=Shard(1, 2, "other"))
    night(result("a"), hour=26, shard=Shard(1, 2, "suite"))
    assert names(tmp_path) == [["a"], ["a", "b"], ["c"]]


def test_under_one_name_a_retry_replaces_its_cases(night, result, tmp_path):
    night(result("a", real={"peak_bytes": GIB}), shard=Shard(1, 2, "suite"), name="17")
    night(result("b"), shard=Shard(2, 2, "suite"), name="17")
    night(result("a"), shard=Shard(1, 2, "suite"), name="17")
    (run,) = History(tmp_path / "reports")
    assert [(case.name, case.status) for case in run.cases] == [("a", "pass"), ("b", "pass")]


def flip_a_bit(path):
    with ZipFile(path) as archive:
        place = archive.getinfo("cases.json").header_offset + 100
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-30]),
    "flipped bit": flip_a_bit,
    "no header": lambda path: rewrite(path, "run.json", lambda header: []),
    "no figures": lambda path: rewrite(path, "cases.json", lambda cases: [cases[0] | {"measured": ["many"]}]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("command", ["gate", "calibrate", "dashboard"])
def test_a_damaged_file_is_named_skipped_and_left_alone(run_cli, night, result, tmp_path, damage, command):
    _, path, _ = (night(result()) for _ in range(3))
    DAMAGE[damage](path)
    before = path.read_bytes()
    outcome = run_cli(command)
    assert outcome.exit_code == 0
    assert f"{path.name} is damaged and was skipped" in outcome.stderr
    assert len(names(tmp_path)) == 2
    assert path.read_bytes() == before


@pytest.mark.parametrize("command", ["gate", "calibrate", "dashboard", "recompare"])
def test_no_history_or_a_newer_format_is_refused(run_cli, night, result, command):
    outcome = run_cli(command)
    assert (outcome.exit_code, "holds no readable run" in outcome.stderr) == (2, True)
    night(result())
    rewrite(path := night(result()), "run.json", lambda header: {"schema": 3})
    outcome = run_cli(command)
    assert outcome.exit_code == 2
    assert f"{path.name} has format 3, and this memtwin reads 2. Upgrade" in outcome.stderr


@pytest.fixture
def interrupted(run_cli, sides, profile, case_file, monkeypatch):
    """Interrupts a run of three cases in its third, and gives a function that runs it again: the layers measured."""
    monkeypatch.setattr(probes, "slots", lambda probe, target: 1)
    path = case_file(VARIANTS={f"l{layers}": {"MODEL_ARGS": {"--num-layers": layers}} for layers in (1, 2, 3)})
    keep = resume.Journal.keep

    def keep_two(journal, result):
        if result.case.name == "tiny-l3":
            raise KeyboardInterrupt
        keep(journal, result)

    with monkeypatch.context() as patch:
        patch.setattr(resume.Journal, "keep", keep_two)
        assert run_cli("validate", path).exit_code == 130

    def again():
        measured = []
        sides.measure = lambda job: measured.append(job.settings.num_layers) or profile("trace")
        assert run_cli("validate", path).exit_code == 0
        return sorted(measured)

    return again


def test_an_interrupted_run_resumes_once(interrupted, tmp_path):
    assert names(tmp_path) == []
    (journal,) = tmp_path.glob("reports/unfinished/*")
    journal.write_bytes(journal.read_bytes() + b'\n{"name": "tiny-l3", "ti')
    assert interrupted() == [3]
    assert names(tmp_path) == [["tiny-l1", "tiny-l2", "tiny-l3"]]
    assert interrupted() == [1, 2, 3]


@pytest.mark.parametrize(
    ("name", "value"), [("MAX_AGE_SECONDS", 0), ("current_commit", lambda: "other"), ("distributions", list)]
)
def test_measurements_of_another_night_commit_or_stack_are_not_resumed(interrupted, monkeypatch, name, value):
    monkeypatch.setattr(resume, name, value)
    assert interrupted() == [1, 2, 3]


def test_a_run_that_is_still_going_is_not_resumed(interrupted, tmp_path):
    running = resume.Journal(tmp_path / "reports", find_cases(["cases"]), "trace")
    assert len(running.measured) == 2
    assert interrupted() == [1, 2, 3]
    running.close()
    assert len(list(tmp_path.glob("reports/unfinished/*"))) == 1


def test_stored_measurements_meet_todays_twin_without_torch(case_file, tmp_path):
    (case,) = read_cases(case_file())
    today = memtwin.estimate(case.job())
    stale = compare_stored(case, replace(today, evidence="cuda"))
    stale.estimate = replace(today, ranks=[replace(today.ranks[0], peak_bytes=GIB)])
    add_run(tmp_path / "reports", Run("cuda", [stale]))
    (tmp_path / "cases/tiny.yaml").unlink()

    without_torch = "import sys; sys.modules.update(torch=None, megatron=None); from memtwin.cli import main; main()"
    subprocess.run([sys.executable, "-c", without_torch, "recompare"], cwd=tmp_path, check=True, capture_output=True)
    first, second = History(tmp_path / "reports")
    peak = today.ranks[0].peak_bytes
    assert [run.cases[0].figures[0, "", "peak_bytes"] for run in (first, second)] == [(GIB, peak), (peak, peak)]
    assert (second.evidence, second.measured_at) == ("cuda", first.started)


def test_recompare_takes_the_files_of_one_run(run_cli, sides, night, result, tmp_path):
    first, second = night(result("a")), night(result("b"))
    assert "several runs" in run_cli("recompare", first, second).stderr
    assert run_cli("recompare", first).exit_code == 0
    assert names(tmp_path) == [["a"], ["b"], ["a"]]


@pytest.mark.parametrize(("share", "passes"), [(1.02, True), (1.03, False)])
def test_a_record_of_step_1_alone_is_judged_by_that_peak(case_file, tmp_path, share, passes):
    job = read_cases(case_file())[0].job()
    peak = round(memtwin.estimate(job).ranks[0].first_step_peak_bytes * share)
    outcome = compare_stored(
        Case.of("log", job), Profile("recorded", "h100", [RankProfile(0, first_step_peak_bytes=peak)])
    )
    add_run(tmp_path, Run("recorded", [outcome]))
    (case,) = History(tmp_path).newest().cases
    assert list(case.figures) == [(0, "", "first_step_peak_bytes")]
    assert (case.status == "pass") == passes


def test_a_case_of_format_1_gets_the_status_that_it_had(night, result, tmp_path):
    path = night(result("good"), result("low", real={"peak_bytes": GIB}), CaseResult(result().case, error="Too slow."))
    rewrite(path, "run.json", lambda header: header | {"schema": 1})
    rewrite(path, "cases.json", lambda cases: [{key: case[key] for key in case.keys() - {"status"}} for case in cases])
    assert [case.status for case in History(tmp_path / "reports").newest().cases] == ["pass", "fail", "error"]
