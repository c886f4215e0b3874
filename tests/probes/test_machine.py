"""What a machine is told that it lacks."""

import subprocess

import pytest

from memtwin.errors import CannotRunHere, ProbeError
from memtwin.probes import machine, needs


@pytest.fixture
def packages(monkeypatch):
    """The packages of a machine with one GPU, whose Transformer Engine loads unless `broken` is among them."""
    present = {
        "torch",
        "megatron",
        "transformer_engine",
        "triton",
        "emerging_optimizers",
        "flash_attn",
        "deep_ep",
        "megatron.bridge",
    }
    present |= {"fused_weight_gradient_mlp_cuda", "mamba_ssm", "causal_conv1d", "fla"}

    def import_engine(code):
        said = "Traceback:\nRuntimeError: curand shared object not found.\n"
        return subprocess.CompletedProcess(code, int("broken" in present), "", said)

    monkeypatch.setattr(machine, "find_spec", lambda name: name in present or None)
    monkeypatch.setattr(needs, "find_spec", lambda name: name in present or None)
    monkeypatch.setattr(needs.shutil, "which", lambda name, path: name)
    monkeypatch.setattr(machine, "gpu_count", lambda: 1)
    monkeypatch.setattr(machine, "_ask_python", import_engine)
    machine._cuda_obstacle.cache_clear()
    yield present
    machine._cuda_obstacle.cache_clear()


def test_each_lack_is_named_with_its_remedy_for_the_probe_that_it_bears_on(packages):
    assert machine.missing("cuda") == []
    packages.remove("flash_attn")
    (sentence,) = machine.missing("cuda")
    assert "flash-attn is not installed" in sentence and "pip install" in sentence
    assert machine.missing("auto") == [sentence]
    assert machine.missing("trace") == machine.missing("cpu") == []
    assert machine.choose("auto") == "cuda"


def test_an_engine_that_does_not_load_stops_cuda_and_auto_says_why_it_traces(packages):
    packages.add("broken")
    with pytest.raises(ProbeError, match=r"curand shared object not found.*container"):
        machine.choose("cuda")
    assert machine.choose("auto") == "trace"
    assert "curand" in machine.missing("auto")[0]


@pytest.mark.parametrize(
    "problem",
    [ModuleNotFoundError("No module named 'deep_ep'"), AssertionError("The op fuser requires TE >= 2.17")],
)
def test_a_package_that_is_absent_or_too_old_is_the_machines_fault(problem):
    with pytest.raises(type(problem)) as raised:
        raise problem
    with pytest.raises(CannotRunHere, match="The installed packages cannot run this job"):
        needs.blame_machine(raised.value)


def test_any_other_error_is_not():
    with pytest.raises(RuntimeError) as raised:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    assert needs.blame_machine(raised.value) is None
