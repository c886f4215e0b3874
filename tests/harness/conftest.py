"""Small hand-made profiles, and a probe and a twin that return them."""

import itertools
import json
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from memtwin import probes
from memtwin.cli import main
from memtwin.history.store import add_run
from memtwin.megatron import twin
from memtwin.probes import machine
from memtwin.profile import ModuleRow, Place, Profile, RankProfile
from memtwin.validation.cases import Case
from memtwin.validation.compare import compare
from memtwin.validation.run import CaseResult, Run

MIB, GIB = 2**20, 2**30
TINY = {
    "--num-layers": 4,
    "--hidden-size": 256,
    "--num-attention-heads": 4,
    "--seq-length": 128,
    "--max-position-embeddings": 128,
    "--micro-batch-size": 1,
    "--global-batch-size": 8,
    "--tokenizer-type": "NullTokenizer",
    "--vocab-size": 1000,
    "--bf16": True,
}
VERSIONS = {"memtwin": "0.1.0", "torch": "2.11.0", "megatron": "0.19.2", "transformer_engine": "2.16.1"}


def build_profile(evidence, ranks=(0,), modules=None, **figures):
    """`modules` maps a path to the changes to its row, or to None to leave the row out."""
    rows = [ModuleRow(0, "", "GPTModel", 0, 0, 500 * MIB), ModuleRow(0, "decoder.layers", "ModuleList", 0, 0, 0)]
    for index in range(3):
        layer = f"decoder.layers.{index}"
        rows += [
            ModuleRow(0, layer, "TransformerLayer", 0, 0, 200 * MIB),
            ModuleRow(0, f"{layer}.mlp", "MLP", 1000, 100 * MIB, 150 * MIB),
            ModuleRow(0, f"{layer}.norm", "Norm", 10, 1024, 1024),
        ]
    changes = modules or {}
    rows = [replace(row, **changes.get(row.path, {})) for row in rows if changes.get(row.path, {}) is not None]
    usual = {
        "parameters": 3030,
        "resident_bytes": 6 * GIB,
        "first_step_peak_bytes": 8 * GIB,
        "peak_bytes": 10 * GIB,
        "peak_at": Place("backward", "decoder.layers.2.mlp"),
        "at_peak": {"weights": GIB, "gradients": 2 * GIB, "optimizer": 3 * GIB, "activations": 4 * GIB, "workspace": 0},
        "modules": rows,
    }
    profiles = [RankProfile(rank, stage, **usual | figures) for stage, rank in enumerate(ranks)]
    return Profile(evidence, "h100", profiles, VERSIONS)


@pytest.fixture
def profile():
    return build_profile


@pytest.fixture
def sides(monkeypatch):
    """Replaces probe and twin. They agree until a test sets `measure` or `estimate`, each a function of a job."""
    sides = SimpleNamespace(
        measure=lambda job: build_profile("trace", job.parallel.select(None)),
        estimate=lambda job: build_profile("twin", job.parallel.select(None)),
        estimated=[],
        open_slots=set(),
    )

    class Prober:
        def __init__(self, probe, slot, time_limit, target):
            self.slot, self.busy = slot, threading.Lock()

        def __enter__(self):
            sides.open_slots.add(self.slot)
            return self

        def __exit__(self, *problem):
            sides.open_slots.remove(self.slot)

        def measure(self, job):
            assert self.busy.acquire(blocking=False), "two threads share a prober"
            try:
                return sides.measure(job)
            finally:
                self.busy.release()

    def estimate(job, ranks=None, quick=False):
        sides.estimated.append((job, ranks))
        return sides.estimate(job)

    monkeypatch.setattr(probes, "Prober", Prober)
    monkeypatch.setattr(probes, "measure", lambda job, *options, **more: sides.measure(job))
    monkeypatch.setattr(probes, "choose", lambda probe, target: "trace" if probe == "auto" else probe)
    monkeypatch.setattr(probes, "slots", lambda probe, target: 2)
    monkeypatch.setattr(machine, "missing", lambda probe: [])
    monkeypatch.setattr(twin, "estimate", estimate)
    return sides


@pytest.fixture
def case_file(tmp_path):
    """Writes a tiny model with further flags and top-level keys, and returns the file's path."""

    def write(name="tiny.yaml", flags=None, **keys):
        path = tmp_path / "cases" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        config = {"WORLD_SIZE": 1, "ENV_VARS": {"CUDA_DEVICE_MAX_CONNECTIONS": 1}, "MODEL_ARGS": TINY | (flags or {})}
        path.write_text(json.dumps(config | keys))
        return path

    return write


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args, columns=80):
        runner = CliRunner(env={"COLUMNS": str(columns)}, catch_exceptions=False)
        return runner.invoke(main, [str(arg) for arg in args], prog_name="memtwin")

    return run


@pytest.fixture
def result():
    """Makes a compared case. `real` and `twin` are that side's changes to the usual profile, `both` those of each."""

    def make(name="tiny", real=(), twin=(), both=(), *, evidence="cuda", job=None, model=None, ranks=(0,), **stack):
        flags = TINY | {"--seed": sum(map(ord, job or name))}
        flags |= {"--ffn-hidden-size": 8 * sum(map(ord, model))} if model else {}
        case = Case(name, {"MODEL_ARGS": flags, "WORLD_SIZE": len(ranks)}, family=model)
        stack["versions"] = VERSIONS | stack.get("versions", {})
        measured = replace(build_profile(evidence, ranks, **dict(both) | dict(real)), **stack)
        estimate = replace(build_profile("twin", ranks, **dict(both) | dict(twin)), versions=stack["versions"])
        return CaseResult(case, case.job(), measured, estimate, compare(estimate, measured))

    return make


@pytest.fixture
def night(tmp_path):
    """Adds results to the history in ./reports, a day after the run before unless `hour` says when."""
    hours = itertools.count(0, 24)

    def add(*results, hour=None, **options):
        started = datetime(2001, 1, 1, tzinfo=UTC) + timedelta(hours=next(hours) if hour is None else hour)
        evidence = next((each.measured.evidence for each in results if each.measured), "cuda")
        return add_run(tmp_path / "reports", Run(evidence, results, started), **options)

    return add


@pytest.fixture
def mlp():
    """The changes that make a profile's MLPs keep this many MiB in all, in place of 300."""
    return lambda kept: {"modules": {"decoder.layers.1.mlp": {"activation_bytes": round((kept - 200) * MIB)}}}
