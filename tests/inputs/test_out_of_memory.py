"""The diagnosis of a log that ends with an out-of-memory error, and the limits of input."""

import json

import pytest
from sample_logs import HEAD, LOG, prefixed

from memtwin import assess, find_largest, find_layouts, judge, load_job
from memtwin.errors import InputError
from memtwin.explore.answers import Explorer
from memtwin.megatron.readers.source import read_source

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


@pytest.mark.parametrize("flags", ["", "--lr 1e-4", "--micro-batch-size 16", "--micro-batch-size 32"])
def test_a_job_that_died_is_unsure_everywhere_until_it_saves_memory(run_cli, write, flags):
    path = write(log := HEAD + died("forward_step"))
    assert run_cli("estimate", path, "--check", "--", *flags.split()).exit_code == 1
    assert judge(load_job(path, flags=flags.split())).answer == "unsure"
    page = Explorer("run.log", read_source(path), [])
    for source in ({"model": "given"}, {"model": "pasted", "text": log}):
        assert page.answer("verdict", source | {"flags": flags})["verdict"] == "unsure"


def test_no_search_offers_the_job_that_died(write):
    job = load_job(path := write(HEAD + died("forward_step")))
    assert find_largest(job, "micro-batch-size").value < 16
    peaks = [layout.verdict.highest.allocated for layout in find_layouts(path).layouts]
    assert peaks and max(peaks) < judge(job).highest.allocated - 1.5 * GIB


def test_changes_are_judged_beside_another_process(read):
    found = assess(read(HEAD + died("forward_step", process=15.5, allocated=6))).diagnosis
    assert found.suffice and found.changes
    assert all(judge(read(HEAD, " ".join(each.change.flags), gpu_memory=16)).answer == "fits" for each in found.changes)


def test_changes_are_for_the_phase_that_failed(read, run_cli, write):
    log = HEAD + died("load_checkpoint", allocated=76)
    assert judge(read(log, "--micro-batch-size 1")).answer == "unsure"
    changes = assess(read(log)).diagnosis.changes
    assert changes and not any(word in str(changes) for word in ("recompute", "loss", "micro-batch"))
    assert "No single change is sure to be enough" in run_cli("estimate", write(log)).stdout


def test_estimate_points_to_import_for_what_holds_no_job(read):
    for content in (died("step"), b"\x80\x04\x95" + bytes(2**21)):
        with pytest.raises(InputError, match="`memtwin import "):
            read(content)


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
