"""The first release's commands, options, exit statuses, JSON keys and CSV columns."""

import csv
import json
import pickle
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import h5py
import pytest
from released_surface import SURFACE, lacking


@pytest.mark.parametrize("command", SURFACE["commands"], ids=lambda command: command["run"][:70])
def test_a_command_line_still_works(run, command):
    done = run(command["run"], [command.get("status", 0)])
    if "json" in command:
        assert lacking(command["json"], [json.loads(done.stdout)]) == []
    if "prints" in command:
        assert command["prints"] in done.stdout
    for pattern in command.get("writes", []):
        assert list(Path().glob(pattern)), pattern


@pytest.mark.parametrize("probe", ["auto", "cuda"])
def test_a_probe_that_looks_for_a_gpu_is_still_offered(probe):
    """In a process of its own, so that no later test remembers that there was none."""
    command = [sys.executable, "-m", "memtwin", "measure", "llama.json", "--probe", probe]
    assert subprocess.run(command, check=False).returncode == 3


@pytest.mark.parametrize("gpu", SURFACE["gpus"])
def test_a_gpu_is_still_known(run, gpu):
    for command in ("estimate llama.json", "fit llama.json --world-size 1", "import train.log"):
        assert json.loads(run(f"{command} --gpu {gpu} --json").stdout)["gpu"] == gpu


def test_the_built_in_cases_keep_their_names(run):
    assert set(SURFACE["cases"]) - set(run("validate --list --probe auto").stdout.split()) == set()


def test_a_job_that_may_just_fit_is_still_called_tight(run):
    fit = json.loads(run("estimate llama.json --gpu-memory 80 --json").stdout)["fit"]
    needed = fit["capacity_bytes"] - sum(fit["headroom_bytes"]) / 2
    fit = json.loads(run(f"estimate llama.json --gpu-memory {needed / 2**30} --json").stdout)["fit"]
    assert fit["verdict"] == "tight"


def test_an_imported_snapshot_keeps_its_keys(run):
    frames = [{"filename": "megatron/core/transformer/mlp.py", "line": 7, "name": "forward"}]
    block = {"size": 2**20, "requested_size": 2**20, "state": "active_allocated", "frames": frames}
    segment = {"device": 0, "address": 0, "total_size": 2**21, "blocks": [block]}
    event = {"action": "alloc", "addr": 0, "size": 2**20, "stream": 0, "frames": frames}
    Path("snapshot.pickle").write_bytes(pickle.dumps({"segments": [segment], "device_traces": [[event]]}))
    printed = run("import snapshot.pickle --rank 0 --json").stdout
    assert lacking(SURFACE["snapshot"], [json.loads(printed)]) == []


def test_an_imported_checkpoint_keeps_its_keys(run):
    with h5py.File("belle.h5", "w") as file:
        for name in ("model.wte", "model.layers.0.mlp.dense_h_to_4h.weight.0"):
            file.create_dataset(f"{name}/weights", (8, 8), "float16")
    printed = run("import belle.h5 --json -- --tensor-para-size 1 --pipeline-para-size 1 --data-type fp32").stdout
    assert lacking(SURFACE["checkpoint"], [json.loads(printed)]) == []


def test_an_imported_run_that_ran_out_of_memory_keeps_its_key(run):
    with Path("train.log").open("a") as log:
        log.write("[rank0]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n")
    assert lacking(SURFACE["out of memory"], [json.loads(run("import train.log --json").stdout)]) == []


def test_the_gate_still_takes_the_evidence_cuda(run):
    """No stored run is from a GPU, so this gives a copy of a traced one that name."""
    traced = min(Path("reports/history").glob("*-trace-*.zip"))
    with ZipFile(traced) as source, ZipFile(str(traced).replace("trace", "cuda"), "w") as copy:
        for member in source.namelist():
            copy.writestr(member, source.read(member).replace(b'"trace"', b'"cuda"'))
    run("gate small-plain --evidence cuda")


def test_the_tables_keep_their_names_and_columns(run):
    run("recompare", [1])
    assert Path("reports/latest/report.md").exists()
    for name, columns in SURFACE["csv"].items():
        header, *rows = csv.reader(Path("reports/latest", name).read_text().splitlines())
        assert [column for column in header if column in columns] == columns, name
        assert rows, name


def test_the_files_that_commands_write_keep_their_keys(run):
    # A run names its commit only inside a repository.
    for git in ("init -q", "-c user.name=test -c user.email=test@example.com commit -q --allow-empty -m Start"):
        subprocess.run(["git", *git.split()], check=True)
    written = {name: [] for name in SURFACE["written"]}
    for evidence in ("recorded", "cpu", "trace"):
        file = min(Path("reports/history").glob(f"*-{evidence}-*.zip"))
        run(f"recompare {file} --reports new", [0, 1])
        written["results.json"].append(json.loads(Path("new/latest/results.json").read_bytes()))
    run("validate cases/small.yaml --probe trace --time-limit 30 --shard 1/5 --run mine --out new", [3])
    assert Path("new/latest/shard-1-of-5/results.json").exists()
    for file in Path("new/history").iterdir():
        with ZipFile(file) as archive:
            for member in ("run.json", "cases.json", "profiles/0.json"):
                written[member].append(json.loads(archive.read(member)))
    for command, name in (("gate --accept", "baseline.json"), ("calibrate", "calibration.json")):
        Path("reports", name).unlink()
        run(command)
        written[name].append(json.loads(Path("reports", name).read_bytes()))

    for name, shape in SURFACE["written"].items():
        assert lacking(shape, written[name], place=name) == []
