"""The trace probe, and through it the training step and the process handling that both probes share."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from memtwin import MemtwinError, Profile
from memtwin.probes import machine

pytestmark = pytest.mark.probe

PIPELINE = "--pipeline-model-parallel-size 2 --global-batch-size 24"
INTERLEAVED = f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"


def test_the_figures_add_up_and_name_the_lines_that_hold_the_most(tracer, small_job):
    profile = tracer.measure(small_job())
    (rank,) = profile.ranks
    assert profile.evidence == "trace"
    assert sum(rank.at_peak.values()) == rank.peak_bytes > rank.first_step_peak_bytes > 0
    assert rank.at_peak["weights"] == pytest.approx(2 * rank.parameters, rel=0.001)
    assert sum(row.parameters for row in rank.modules) == rank.parameters
    sizes = [line.bytes for line in rank.peak_lines]
    assert sizes == sorted(sizes, reverse=True)
    assert all(line.line.startswith(("megatron/", "transformer_engine/")) for line in rank.peak_lines)


@pytest.mark.parametrize("flags", [PIPELINE, INTERLEAVED])
def test_capped_micro_batches_reach_the_peak_of_all(tracer, small_job, flags):
    capped, full = (tracer.measure(small_job(flags), capped=each).ranks for each in (True, False))
    assert [rank.micro_batches for rank in (*capped, *full)] == [4, 4, 12, 12]
    # Megatron keeps a few scalars for each micro-batch's loss.
    assert [rank.peak_bytes for rank in capped] == pytest.approx([rank.peak_bytes for rank in full], abs=64 * 1024)


def test_every_tensor_rank_trains_in_fp16(tracer, small_job):
    first, second = tracer.measure(small_job("--bf16 false --fp16 --tensor-model-parallel-size 2"), [0, 1]).ranks
    assert second.at_peak["optimizer"] == pytest.approx(12 * second.parameters, rel=0.001)
    assert second.peak_bytes == pytest.approx(first.peak_bytes, rel=0.001)


def test_a_native_call_without_a_shape_rule_is_named():
    code = "from memtwin.probes.trace.native import extension as e; e.Extension().novelty(); print(e.unknown.named())"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "transformer_engine_torch.novelty (called at" in done.stdout


def test_a_rank_past_the_time_limit_is_an_error_and_the_next_job_runs(tracer, small_job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tracer, "time_limit", 0.05)
        with pytest.raises(MemtwinError, match="Raise --time-limit"):
            tracer.measure(small_job())
    assert tracer.measure(small_job()).ranks[0].peak_bytes


def test_megatrons_own_refusal_is_bad_input(tracer, small_job):
    job = small_job()
    unchecked = replace(job, flags={**job.flags, "--fp16": ()})
    with pytest.raises(MemtwinError, match="refuses this job") as caught:
        tracer.measure(unchecked)
    assert caught.value.exit_status == 2


def test_cuda_never_falls_back(monkeypatch):
    monkeypatch.setattr(machine, "gpu_count", lambda: 0)
    assert machine.choose("auto") == "trace"
    with pytest.raises(MemtwinError, match="needs a GPU") as caught:
        machine.choose("cuda")
    assert caught.value.exit_status == 3


def test_under_torchrun_each_process_measures_its_rank_and_one_prints_all(tracer, small_job):
    job = small_job(PIPELINE)
    flags = [word for name, values in job.flags.items() for word in (name, *values)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, "-m", "--", "memtwin", "measure", "--probe", "trace", "--json", "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    assert Profile.from_dict(json.loads(done.stdout)).ranks == tracer.measure(job).ranks
