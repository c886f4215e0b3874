"""A user's own training script under the trace."""

import json
import pickle
import shutil
import socket
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from memtwin import MemtwinError, Profile, load_job
from memtwin.cli import main
from memtwin.history.store import add_run
from memtwin.measurement import judged
from memtwin.megatron.script import load_script
from memtwin.report.measurement import measurement_report
from memtwin.report.outcomes import conclusion
from memtwin.validation.cases import read_cases
from memtwin.validation.run import Run, compare_stored

pytestmark = pytest.mark.probe

KEPT_BY_A_GATE = 256 * 2 * 4096 * 2
DESCRIBED = """
import runpy, torch
from memtwin.probes import describe_op

@describe_op("fork_cuda.shuffle")
def shuffle(hidden):
    scratch = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    return torch.empty_like(hidden)

runpy.run_path({fork!r}, run_name="__main__")
"""


@pytest.fixture(scope="module")
def gated(runner, fork, small, tmp_path_factory):
    """The second tensor rank of a fork, whose job names data, checkpoints and a tracker."""
    theirs, snapshots = tmp_path_factory.mktemp("theirs"), tmp_path_factory.mktemp("snapshots")
    files = [word for flag in ("data-path", "save", "load", "tensorboard-dir") for word in (f"--{flag}", theirs / flag)]
    own = "--tensor-model-parallel-size 2 --gate-width 4096 --save-interval 1 --tokenizer-type HuggingFaceTokenizer"
    job = load_script(fork, arguments=[*small, *own.split(), *map(str, files)])
    return SimpleNamespace(job=job, profile=runner.measure(job, [1], snapshots=snapshots), folders=(theirs, snapshots))


def test_a_forks_extra_memory_appears_under_its_modules_name(gated):
    measurement = judged(gated.job, gated.profile)
    assert measurement.gaps[0] == (
        "decoder.layers.*.self_attention.gate",
        "SideGate",
        (8192, 0),
        (2 * KEPT_BY_A_GATE, 0),
    )
    assert any(line.line.startswith("fork.py:") for line in measurement.fullest.peak_lines)
    assert (measurement.fullest.rank, measurement.verdict.answer) == (1, "fits")
    assert "SideGate" in str(list(measurement_report(measurement, modules=True)))
    assert Profile.from_dict(json.loads(json.dumps(measurement.to_dict()))).script == gated.profile.script


def test_the_users_files_are_left_alone_and_the_report_says_so(gated):
    assert list(gated.folders[0].iterdir()) == []
    said = " ".join(gated.profile.script.replaced)
    assert all(word in said for word in ("--data-path", "--tensorboard-dir", "NullTokenizer", "No checkpoint", "mock"))


def test_the_timeline_replays_to_the_peak(gated):
    level = peak = 0
    (entries,) = pickle.loads((gated.folders[1] / "1").read_bytes())["device_traces"]
    for entry in entries:
        level += {"alloc": 1, "free_completed": -1}.get(entry["action"], 0) * entry["size"]
        peak = max(peak, level)
    assert peak == gated.profile.highest_peak_bytes
    assert "decoder.layers.1.self_attention.gate" in {frame["name"] for entry in entries for frame in entry["frames"]}


def test_the_gate_names_a_module_of_the_fork_that_grew(gated, tmp_path):
    file = tmp_path / "ours.yaml"
    file.write_text(json.dumps({"SCRIPT": ["gone.py", *gated.job.arguments]}))
    (case,), (rank,) = read_cases(file), gated.profile.ranks
    grown = [
        replace(row, activation_bytes=row.activation_bytes * (1 + (row.type == "SideGate"))) for row in rank.modules
    ]

    def night(profile):
        result = compare_stored(case, profile)
        assert "on 0 of 1 case; 1 training script ran" in conclusion(Run("trace", [result]))
        add_run(tmp_path, Run("trace", [result]))
        return CliRunner().invoke(main, ["gate", "--reports", str(tmp_path)])

    assert [night(gated.profile).exit_code for _ in range(2)] == [0, 0]
    failed = night(replace(gated.profile, ranks=[replace(rank, modules=grown)]))
    assert (failed.exit_code, "SideGate" in failed.output) == (1, True)
    assert CliRunner().invoke(main, ["dashboard", "--reports", str(tmp_path)]).exit_code == 0


def test_a_cases_guessed_ops_are_named_by_the_validation_and_the_gate(gated, tmp_path):
    (tmp_path / "ours.yaml").write_text(json.dumps({"SCRIPT": ["gone.py", *gated.job.arguments]}))
    (case,) = read_cases(tmp_path / "ours.yaml")
    run = Run("trace", [compare_stored(case, replace(gated.profile, unmodelled=("our_kernel",)))])
    assert "unsure" in conclusion(run)
    add_run(tmp_path, run)
    for command in ("gate", "recompare"):
        done = CliRunner().invoke(main, [command, "--reports", str(tmp_path)])
        assert (done.exit_code, "our_kernel" in done.output) == (0, True)
    assert "our_kernel" in (tmp_path / "latest" / "report.md").read_text()


def test_unknown_ops_are_named_and_a_described_one_counts(runner, written, fork, small, tmp_path):
    (tmp_path / "corpus").write_text("private")
    flags = [*small, "--gate-width", "8", "--native-ops", "--corpus", str(tmp_path / "corpus")]
    job = written(DESCRIBED.format(fork=str(fork)), arguments=flags)
    measurement = judged(job, runner.measure(job))
    assert [name.partition(":4")[0].partition(".py")[0] for name in measurement.profile.unmodelled] == [
        "smooth_kernel (called at fork",
        "fork::whiten (called at fork",
    ]
    assert measurement.verdict.answer == "unsure"
    assert measurement.fullest.peak_bytes > 2**30
    assert "does not open" in " ".join(measurement.profile.script.replaced)


def test_a_script_that_fails_shows_its_own_last_lines(runner, written):
    with pytest.raises(MemtwinError) as failure:
        runner.measure(written("print('almost there')\nimport our_missing_package"))
    assert failure.value.exit_status == 3
    assert all(words in str(failure.value) for words in ("almost there", 'train.py", line 2', "our_missing_package"))


def test_a_script_gets_lists_and_a_folder_to_save_to_and_its_failure_says_so(runner, fork, small, tmp_path):
    flags = {"--spec": "our spec", "--adapter-dims": "64 128", "--run-title": "a b", "--data-path": "corpus"}
    with pytest.raises(MemtwinError, match=r"None: --data-path\. A temporary folder stood in for --save") as failure:
        runner.measure(load_script(fork, {"MODEL_ARGS": flags | {"--save": str(tmp_path)}}, arguments=small))
    said, _, folder = str(failure.value).rpartition(" ")
    assert said.endswith("['our', 'spec'] [64, 128] 'a b' None")
    assert (Path(folder).exists(), list(tmp_path.iterdir())) == (False, [])


@pytest.mark.parametrize("text", ["pass", "raise SystemExit", "import os; os._exit(0)"])
def test_a_run_without_a_step_is_an_error(runner, written, text):
    with pytest.raises(MemtwinError, match=r"after 0 of 2 optimizer steps|died with exit status 0"):
        runner.measure(written(text))


def test_a_script_that_hangs_meets_the_limit_and_leaves_no_process(runner, written, monkeypatch):
    text = """
import signal, subprocess, time
for number in (signal.SIGALRM, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
time.sleep(600)
"""
    monkeypatch.setattr(runner, "time_limit", 3)
    with pytest.raises(MemtwinError, match="Raise --time-limit") as failure:
        runner.measure(written(text))
    assert not Path("/proc", str(int(str(failure.value).split()[-1]))).exists()


def test_a_script_does_not_reach_the_network(runner, written):
    with socket.create_server(("127.0.0.1", 0)) as server:
        with pytest.raises(MemtwinError, match="keeps a script off the network"):
            runner.measure(written(f"import socket; socket.socket().connect({server.getsockname()})"))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.long_script
def test_a_checkout_beside_the_script_runs_and_its_commit_is_recorded(runner, fork, small, tmp_path):
    (wheel,) = {Path(find_spec("megatron.core").origin).parents[1]}
    shutil.copytree(wheel, tmp_path / "megatron", ignore=shutil.ignore_patterns("*.so"))
    script = Path(shutil.copy(fork, tmp_path))
    commit = "git init -q; git add fork.py; git -c user.name=a -c user.email=a@b commit -qm a; git rev-parse HEAD"
    head = subprocess.check_output(commit, shell=True, cwd=tmp_path, text=True)
    profile = runner.measure(load_script(script, arguments=small))
    assert profile.versions["megatron"].endswith(f"+{head[:12]}")
    assert "own datasets were built" in " ".join(profile.script.replaced)


@pytest.mark.long_script
def test_every_stage_of_a_plain_script_has_the_figures_of_the_ordinary_probe(runner, tracer, fork, small):
    flags = [*small, "--pipeline-model-parallel-size", "2", "--no-create-attention-mask-in-dataloader"]
    ours, ordinary = runner.measure(load_script(fork, arguments=flags)), tracer.measure(load_job(flags=flags))
    assert [rank.stage for rank in ours.ranks] == [0, 1]
    expected = [rank.peak_bytes for rank in ordinary.ranks]
    assert [rank.peak_bytes for rank in ours.ranks] == pytest.approx(expected, abs=64 * 1024)


@pytest.mark.long_script
def test_the_command_runs_a_cases_script_stores_it_and_writes_a_snapshot(fork, small, tmp_path):
    shutil.copy(fork, tmp_path)
    case = tmp_path / "ours.yaml"
    case.write_text(f"SCRIPT: [fork.py, {', '.join(small)}]\nMODEL_ARGS:\n  --gate-width: 64\n  --native-ops: false\n")
    outputs = ["--out", tmp_path / "reports", "--snapshot", tmp_path / "memory.pickle"]
    done = CliRunner().invoke(main, list(map(str, ["measure", case, "--probe", "trace", "--json", *outputs])))
    assert done.exit_code == 0, done.output
    answer = json.loads(done.stdout)
    assert (answer["fit"]["verdict"], answer["differences"][0]["type"]) == ("fits", "SideGate")
    assert "Rank 0: step 2 of 2." in done.stderr
    assert pickle.loads((tmp_path / "memory.pickle").read_bytes())["segments"]
    validated = CliRunner().invoke(main, list(map(str, ["validate", case, "--probe", "trace", *outputs[:2]])))
    assert validated.exit_code == 0, validated.output
    assert len(list((tmp_path / "reports" / "history").iterdir())) == 2
