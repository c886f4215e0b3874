"""The CUDA probe's own path, as far as a CPU allows. rehearsal/cpu_as_gpu.py says what stands in for the GPU."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import pytest

from memtwin import Profile, estimate, load_job
from memtwin.errors import CannotRunHere, ProbeError
from memtwin.megatron.job.probe_flags import flags_for_probe
from memtwin.megatron.script import load_script
from memtwin.probes import Prober, machine
from memtwin.probes.targets import SCRIPT
from memtwin.validation.cases import find_cases

pytestmark = pytest.mark.probe
long = pytest.mark.rehearsal

TINY = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 "
    "--micro-batch-size 2 --vocab-size 512 --bf16 --transformer-impl local"
)
# The two fusions are kernels of TE and Triton, which a CPU cannot run.
LLAMA = (
    "--normalization RMSNorm --swiglu --disable-bias-linear --position-embedding-type rope "
    "--untie-embeddings-and-output-weights --no-rope-fusion --no-bias-swiglu-fusion"
)
# Narrower layers would shrink the gradient of a row of zeros by more than their norms grow it.
WIDE = f"{LLAMA} --hidden-size 512 --ffn-hidden-size 64 --seq-length 8 --tensor-model-parallel-size 2"
DEPTHS = ["--num-layers 12 --bf16 false --fp16", pytest.param("--num-layers 80", marks=long)]
PIPELINE = "--pipeline-model-parallel-size 2 --global-batch-size 8"
EXPERTS = "--num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall"
CASES = {case.name: case for case in find_cases() if case.system == "megatron"}
SKIPPED = {
    "deepseek-v3-4layers-ep64-deepep-recompute": "torchrun on all 64 GPUs",
    "deepseek-v3-4layers-tp2-sp-ep64-hybridep-unfused-rope": "torchrun on all 64 GPUs",
    "mistral-7b-4layers-tp2-overlap": "torchrun on all 8 GPUs",
    "gpt2-124m-flash-a100": "flash-attn is not installed",
    "llama3-8b-4layers-flash": "flash-attn is not installed",
}
"""The cases that a lone GPU with only the `cuda` extra cannot run."""
FOR_BLACKWELL = {"mistral-7b-4layers-mxfp8": "10.0 or higher", "mistral-7b-4layers-nvfp4": "10.0 or higher"}


def tiny_job(flags="", **options):
    return load_job(flags=f"{TINY} {flags}".split(), environ={}, **options)


def environment(**gpu):
    path = [str(Path(__file__).parent / "rehearsal"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), "MEMTWIN_REHEARSAL": json.dumps(gpu), "GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def rehearsal(slot=0, **gpu):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment(**gpu).items():
            patch.setenv(name, value)
        patch.setattr(machine, "choose", lambda probe, target: probe)
        prober = Prober("cuda", slot)
    with prober:
        yield prober


@pytest.fixture(scope="module")
def builder():
    """Gives the prober on a GPU of that name."""
    with ExitStack() as probers:
        yield cache(lambda gpu: probers.enter_context(rehearsal(gpu=gpu, only_build=True)))


@pytest.fixture(scope="module")
def trainer():
    with rehearsal() as prober:
        yield prober


def parameters(profile):
    return {rank.rank: rank.parameters for rank in profile.ranks}


@long
@pytest.mark.parametrize("name", [name for name in CASES if name not in SKIPPED])
def test_every_stage_of_a_case_builds_without_apex(builder, name):
    job = CASES[name].job()
    built = builder(job.gpu).measure(job)
    assert {rank.out_of_memory_in_step for rank in built.ranks} == {1}
    assert parameters(built) == parameters(estimate(CASES[name].job(versions=built.versions)))


@long
@pytest.mark.parametrize(("name", "reason"), (SKIPPED | FOR_BLACKWELL).items())
def test_a_case_that_one_h100_cannot_run_says_why(builder, name, reason):
    with pytest.raises(CannotRunHere, match=reason):
        builder("h100").measure(CASES[name].job())


def test_a_graph_of_the_whole_iteration_gets_the_flag_that_megatron_0_19_insists_on():
    job = CASES["mistral-7b-4layers-iteration-graph"].job()
    assert "--no-check-for-nan-in-loss-and-grad" in flags_for_probe(job, "0.19")


def test_a_step_runs_with_only_torch_and_megatron(trainer):
    job = tiny_job()
    profile = trainer.measure(job)
    (rank,) = profile.ranks
    assert (profile.evidence, profile.gpu) == ("cuda", "h100")
    assert "transformer_engine" not in profile.versions
    assert parameters(profile) == parameters(estimate(job))
    assert sum(rank.at_peak.values()) == rank.peak_bytes > rank.resident_bytes > 0
    apex, engine = profile.warnings[-2:]
    assert "fused LayerNorm and gradient accumulation and softmax" in apex
    assert engine.startswith("Transformer Engine is not installed")
    assert not any("imports anew" in warning for warning in profile.warnings)


@pytest.mark.parametrize("depth", DEPTHS)
def test_a_lone_tensor_rank_of_a_deep_model_has_finite_gradients(trainer, depth):
    (rank,) = trainer.measure(tiny_job(f"{WIDE} {depth}"), [1]).ranks
    assert rank.peak_bytes


@long
@pytest.mark.parametrize("depth", DEPTHS)
def test_with_tokens_of_other_tensor_ranks_it_would_not(depth):
    with rehearsal(whole_vocabulary=True) as prober, pytest.raises(ProbeError, match=r"NaN|not finite|gradient norm"):
        prober.measure(tiny_job(f"{WIDE} {depth}"), [1])


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer muon",
        *(
            pytest.param(flags, marks=long)
            for flags in (
                f"{WIDE} {PIPELINE} --num-layers 16",
                f"{WIDE} {EXPERTS} --num-layers 16 --normalization LayerNorm --sequence-parallel",
                "--num-layers 48 --tensor-model-parallel-size 2 --untie-embeddings-and-output-weights",
                "--bf16 false",
                "--bf16 false --fp16",
                f"{PIPELINE} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1",
                "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
                "--use-megatron-fsdp --grad-reduce-in-bf16 --no-gradient-accumulation-fusion",
                "--optimizer dist_muon",
                "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
                f"{EXPERTS} --expert-model-parallel-size 2",
                f"{EXPERTS} --expert-model-parallel-size 2 --moe-token-dispatcher-type allgather",
                f"{LLAMA} --qk-layernorm",
                "--cross-entropy-loss-fusion --tensor-model-parallel-size 2",
            )
        ),
    ],
)
def test_real_steps_end_with_finite_gradients(trainer, flags):
    job = tiny_job(flags, world_size=4)
    profile = trainer.measure(job)
    assert all(rank.peak_bytes for rank in profile.ranks)
    assert parameters(profile) == parameters(estimate(job))


@pytest.mark.parametrize("flags", ["--transformer-impl transformer_engine", f"{LLAMA} --mtp-num-layers 1"])
def test_a_job_that_needs_transformer_engine_says_so(trainer, flags):
    with pytest.raises(CannotRunHere, match="Transformer Engine is not installed"):
        trainer.measure(tiny_job(flags))


@long
def test_an_import_that_starts_cuda_costs_only_time(trainer):
    with rehearsal(import_starts_cuda=True) as prober:
        profile = prober.measure(tiny_job(PIPELINE))
    assert profile.ranks == trainer.measure(tiny_job(PIPELINE)).ranks
    assert any("imports anew" in warning for warning in profile.warnings)


@long
def test_a_process_without_a_gpu_says_so_for_every_job():
    with rehearsal(slot=1) as prober:
        for flags in ("", PIPELINE):
            with pytest.raises(CannotRunHere, match="Process 1 on this node has no GPU: torch sees 1"):
                prober.measure(tiny_job(flags))


def under_torchrun(flags, **gpu):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "--", "memtwin", "measure"]
    command += ["--probe", "cuda", "--json", "--", *TINY.split(), *flags.split()]
    variables = os.environ | environment(gpus=2, **gpu)
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    assert done.stdout, done.stderr[-3000:]
    return Profile.from_dict(json.loads(done.stdout))


@long
def test_real_ranks_hold_what_lone_ones_do(trainer):
    flags = "--tensor-model-parallel-size 2"
    real, lone = under_torchrun(flags), trainer.measure(tiny_job(flags), [0, 1])
    assert [rank.peak_bytes for rank in real.ranks] == [rank.peak_bytes for rank in lone.ranks]


@long
def test_a_rank_that_runs_out_of_memory_under_torchrun_is_the_result(trainer):
    (second,) = trainer.measure(tiny_job(PIPELINE), [1]).ranks
    profile = under_torchrun(PIPELINE, capacities=[2**40, second.first_step_peak_bytes * 9 // 10])
    assert [(rank.rank, rank.out_of_memory_in_step) for rank in profile.ranks] == [(1, 1)]
    assert "1 of 2 ranks have no figures" in profile.warnings[-1]


@long
def test_a_training_script_takes_real_steps_as_its_second_tensor_rank(monkeypatch):
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(machine, "choose", lambda probe, target: probe)
    flags = f"{TINY} --tensor-model-parallel-size 2 --no-persist-layer-norm"
    job = load_script(Path(__file__).parent / "script" / "fork.py", arguments=flags.split())
    with Prober("cuda", target=SCRIPT) as prober:
        profile = prober.measure(job, [1])
    assert (profile.evidence, profile.script.parallel["tensor"]) == ("cuda", 2)
    assert parameters(profile) == parameters(estimate(tiny_job("--tensor-model-parallel-size 2"), [1]))
