"""Files that the first release wrote open whole, and the commands can use them.

The history ends with two traces of cases/small.yaml: the accepted one on Megatron 0.21, and one in two shards on 0.19,
in which small-pp2-fp16 takes more memory.
"""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile

import pytest
from released_surface import lost

import memtwin

HISTORY = sorted(Path(__file__).with_name("stored").glob("reports/history/*.zip"))
*_, ACCEPTED, FIRST_SHARD, SECOND_SHARD = HISTORY


def read(path):
    return json.loads(Path(path).read_bytes())


def stored_cases(*files):
    """By name, each case's record in the history together with its job and profiles."""
    cases = {}
    for file in files:
        with ZipFile(file) as archive:
            for number, record in enumerate(json.loads(archive.read("cases.json"))):
                cases[record["name"]] = record | json.loads(archive.read(f"profiles/{number}.json"))
    return cases


def results(reports):
    return {case["name"]: case for case in read(f"{reports}/latest/results.json")["cases"]}


def gated(reports):
    """Whether each case passed the last gate."""
    tests = ElementTree.parse(f"{reports}/gate.xml").iter("testcase")
    return {test.get("name"): test.find("failure") is None for test in tests}


def assert_opens_whole(profile):
    assert lost(profile, json.loads(json.dumps(memtwin.Profile.from_dict(profile).to_dict()))) == []


def test_printed_profiles_open_whole_and_compare():
    estimate, measured = read("estimate.json"), read("measure.json")
    del estimate["fit"]  # The command adds it; it is no part of a profile.
    assert_opens_whole(estimate)
    assert_opens_whole(measured)
    assert memtwin.compare(memtwin.Profile.from_dict(estimate), memtwin.Profile.from_dict(measured)).passed


def test_the_profiles_and_jobs_of_results_json_open():
    compared = [case for case in results("reports").values() if case["status"] == "pass"]
    assert len(compared) == 4
    for case in compared:
        assert_opens_whole(case["estimate"])
        assert_opens_whole(case["measured"])
        job = memtwin.load_job(case["job"], world_size=int(case["job"]["WORLD_SIZE"]))
        assert [rank.rank for rank in memtwin.estimate(job).ranks] == [
            rank["rank"] for rank in case["measured"]["ranks"]
        ]


@pytest.mark.parametrize(
    "files", [*([file] for file in HISTORY[:-2]), [FIRST_SHARD, SECOND_SHARD]], ids=lambda files: files[0].name
)
def test_recompare_takes_a_stored_run_whole(run, files):
    # A corrected estimate may pass or fail where the release's did not.
    run(f"recompare --reports new {' '.join(f'reports/history/{file.name}' for file in files)}", [0, 1])
    stored, today = stored_cases(*files), results("new")
    assert today.keys() == stored.keys()
    for name, case in stored.items():
        if "error" in case:
            assert lost({"job": case["job"], "status": "error"}, today[name]) == []
        else:
            assert lost({"job": case["job"], "measured": case["measured"]}, today[name]) == []
            assert today[name]["status"] in ("pass", "fail"), today[name]["error"]


@pytest.mark.parametrize("absent", ["reports/baseline.json", f"reports/history/{ACCEPTED.name}"])
def test_the_gate_finds_the_growth_since_the_run_before_or_the_baseline(run, absent):
    Path(absent).unlink()
    run("gate small-plain")
    run("gate small-pp2-fp16", [1])


def test_the_gate_reads_the_shards_as_one_run(run):
    run("gate", [1])
    assert lost({name: name != "small-pp2-fp16" for name in stored_cases(ACCEPTED)}, gated("reports")) == []


def test_accepting_a_run_keeps_the_other_baselines_whole(run):
    stored = {each["evidence"]: each for each in read("reports/baseline.json")["runs"]}
    del stored["trace"]
    run("gate --accept")
    assert lost(stored, {each["evidence"]: each for each in read("reports/baseline.json")["runs"]}) == []
    run("gate")


def test_calibrate_fits_the_same_figures_from_the_stored_history(run):
    def samples(path):
        return {
            (each["system"], each["evidence"], each["gpu"], factor["module_type"], factor["quantity"], factor["cases"])
            for each in read(path)["calibrations"]
            for factor in each["factors"]
        }

    assert ".zip" not in run("calibrate --out today.json").stderr
    assert samples("reports/calibration.json") - samples("today.json") == set()


def test_estimate_applies_the_stored_factors(run):
    printed = json.loads(run("estimate golden/model_config.yaml --calibration reports/calibration.json --json").stdout)
    calibrations = read("reports/calibration.json")["calibrations"]
    (stored,) = (each for each in calibrations if (each["evidence"], each["gpu"]) == ("recorded", "h100"))
    assert lost(stored, printed["calibration"]) == []
    for figure in ("peak_bytes", "first_step_peak_bytes", "resident_bytes"):
        assert printed["ranks"][0][figure] / printed["raw_ranks"][0][figure] == pytest.approx(1.02)


def test_the_dashboard_shows_every_stored_case(run):
    assert ".zip" not in run("dashboard").stderr
    page = Path("reports/dashboard.html").read_text("utf-8")
    assert [name for name in stored_cases(*HISTORY) if name not in page] == []


def assert_same_jobs(names):
    """A baseline knows a job by its hash alone, so that too must stay."""
    stored = stored_cases(*HISTORY)
    jobs = {name: {key: stored[name][key] for key in ("job", "hash", "model", "parallel")} for name in names}
    assert lost(jobs, stored_cases(*Path("new/history").iterdir())) == []


def test_case_files_of_the_other_systems_give_the_same_jobs(run):
    run("validate cases/deepspeed.yaml cases/fastertransformer.yaml --probe cpu --out new", [3])
    assert_same_jobs(["deepspeed", "fastertransformer"])


def interrupt(command, stack):
    """Runs the command, presses Ctrl-C once its probe has begun to import torch, and gives the exit status."""
    torch = stack / "torch.py"
    broken = torch.read_text()
    torch.write_text("import pathlib, time\npathlib.Path('importing').touch()\ntime.sleep(60)\n")
    with subprocess.Popen(
        [sys.executable, "-m", "memtwin", *command.split()],
        # A shell starts a background job, and so its children, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not Path("importing").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    torch.write_text(broken)
    return process.returncode


def test_validate_reads_the_same_jobs_from_a_case_file_and_resumes_from_the_stored_journal(run, stack):
    (stored,) = Path("reports/unfinished").iterdir()
    lines = [json.loads(line) for line in stored.read_text().splitlines() if line]
    command = "validate cases/small.yaml --probe trace --out new"

    # A journal is named after the installed packages and lasts 20 hours, so the stored one needs today's name and time.
    assert interrupt(command, stack) == 130
    (journal,) = Path("new/unfinished").iterdir()
    journal.write_text("".join("\n" + json.dumps(line | {"time": time.time()}) for line in lines))
    run(command, [1])

    resumed = {line["name"]: {"measured": line["measured"]} for line in lines}
    assert len(resumed) == 2
    assert lost(resumed, results("new")) == []
    assert_same_jobs(stored_cases(ACCEPTED))
