"""The diagnosis of a log that ends with an out-of-memory error, and the limits of input."""

import json

import pytest
from sample_logs import HEAD, LOG, prefixed

from memtwin import load_job
from memtwin.errors import InputError

GIB = 2**30


def died(function, capacity=79.11, free=0.5, process=78.6, allocated=70.0, cached=0.2):
    error = (
        f'Traceback (most recent call last):\n  File "training.py", line 9, in train_step\n'
        f'  File "schedules.py", line 7, in {function}\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate '
        f"2.00 GiB. GPU 1 has a total capacity of {capacity} GiB of which {free * 1024} MiB is free. Including "
        f"non-PyTorch memory, this process has {process} GiB memory in use. Of the allocated memory {allocated} GiB is "
        f"allocated by PyTorch, and {cached} GiB is reserved by PyTorch but unallocated.\n"
    )
    return prefixed(error, "0: [default1]:[rank9]: ")


@pytest.fixture(params=["estimate", "import"])
def diagnosed(request, run_cli, write):
    return lambda text: json.loads(run_cli(request.param, write(text), "--json").stdout)["out_of_memory"]


def test_what_ran_out_where_and_when(diagnosed):
    found = diagnosed(LOG + died("backward_step", capacity=9.0, process=8.5, allocated=7.0))
    assert (found["kind"], found["ranks"], found["phase"], found["step"]) == ("allocator", [9], "the backward pass", 4)
    assert (found["expected"], found["fragmentation"], found["other_processes_bytes"]) == (True, False, 0)
    saved = [change["saving_bytes"] for change in found["changes"]]
    assert saved and min(saved) > 1.5 * GIB


@pytest.mark.parametrize(
    ("figures", "fragmentation", "others"),
    [({"cached": 7.5}, True, 0), ({"process": 48.61, "allocated": 45}, False, 30)],
)
def test_what_the_errors_figures_point_to(diagnosed, figures, fragmentation, others):
    found = diagnosed(HEAD + died("load_checkpoint", **figures))
    assert (found["phase"], found["expected"], found["fragmentation"]) == (
        "loading the checkpoint",
        False,
        fragmentation,
    )
    assert round(found["other_processes_bytes"] / GIB) == others


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("[rank1]: Cuda failure 2 'out of memory'", "nccl"),
        ("n1:7:7 [3] include/alloc.h:114 NCCL WARN Failed to CUDA calloc async 608 bytes", "nccl"),
        ("[rank1]: RuntimeError: CUDA error: out of memory", "cuda"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.", "host"),
        ("srun: error: n1: task 0: Out Of Memory", "host"),
        ("    traceback : Signal 9 (SIGKILL) received by PID 77", "host"),
        ("RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 39.59 GiB total capacity; 30.00 GiB "
         "already allocated; 2.00 MiB free; 38.00 GiB reserved in total by PyTorch)", "allocator"),
    ],
    ids=range(7),
)  # fmt: skip
def test_kinds_of_error(diagnosed, error, kind):
    found = diagnosed(f"{HEAD}{error}\n")
    assert (found["kind"], found["fragmentation"]) == (kind, kind == "allocator")


def test_the_diagnosis_comes_first_and_a_job_that_died_does_not_fit_for_certain(run_cli, write):
    path = write(HEAD + died("forward_step"))
    said = " ".join(run_cli("estimate", path).stdout.split())
    assert said.startswith("PyTorch's allocator ran out of GPU memory on rank 9, in the forward pass")
    assert "The twin did not expect it" in said and "GiB): unsure" in said
    assert "GiB): fits" in run_cli("estimate", path, "--gpu", "h200").stdout
    assert "GiB): fits" in run_cli("estimate", path, "--", "--micro-batch-size", "8").stdout


def test_an_error_without_a_dump_is_still_explained(run_cli, write):
    assert run_cli("import", write(died("step"))).stdout.startswith("PyTorch's allocator ran out")


@pytest.mark.parametrize(
    "flags",
    [
        "--mtp-num-layers 10000",
        "--num-layers 20000 --moe-layer-freq [0,1]*10000",
        f"--hybrid-layer-pattern {'M*' * 10000}",
    ],
    ids=range(3),
)
def test_a_job_that_would_take_too_long_is_refused(flags):
    with pytest.raises(InputError, match="beyond the limit"):
        load_job("mixtral-8x7b", flags=flags.split())
