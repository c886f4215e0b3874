"""A job read back from the installed Megatron's own argument dump and run config is the job that was given."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from memtwin import estimate, load_job

pytestmark = pytest.mark.probe

BASE = (
    "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 512 --max-position-embeddings 512 "
    "--micro-batch-size 2 --global-batch-size 32 --vocab-size 1000 "
)
LLAMA = "--bf16 --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope "
JOBS = [
    "",
    "--fp16 --tensor-model-parallel-size 2 --apply-layernorm-1p --attention-backend unfused --hidden-dropout 0",
    "--bf16 --recompute-granularity full --recompute-method block --recompute-num-layers 0 --no-bias-gelu-fusion",
    "--bf16 --squared-relu --disable-bias-linear --position-embedding-type none --transformer-impl local",
    LLAMA + "--group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights --add-qkv-bias "
    "--tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2 --cp-comm-type all_gather",
    LLAMA + "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 --use-distributed-optimizer "
    "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 100000 --no-bias-swiglu-fusion",
    LLAMA + "--use-distributed-optimizer --use-precision-aware-optimizer --exp-avg-dtype bf16 --grad-reduce-in-bf16 "
    "--recompute-activations --recompute-modules mlp layernorm --cross-entropy-loss-fusion",
    LLAMA
    + "--pipeline-model-parallel-size 4 --decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 1",
    LLAMA + "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et|ttt|tt|ttL",
    LLAMA + "--num-experts 4 --expert-model-parallel-size 2 --moe-layer-freq [0]*2+[1]*6 --moe-ffn-hidden-size 256 "
    "--multi-latent-attention --q-lora-rank 64 --kv-lora-rank 64 --moe-router-dtype fp32 --no-rope-fusion",
    LLAMA + "--fp8-format hybrid --window-size 128,0",
    LLAMA + "--optimizer muon --use-distributed-optimizer",
    LLAMA + "--use-megatron-fsdp --ckpt-format fsdp_dtensor --grad-reduce-in-bf16",
]


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("printed")
    (folder / "jobs.json").write_text(json.dumps([[(BASE + flags).split(), 8] for flags in JOBS]))
    script = Path(__file__).with_name("printed_by_megatron.py")
    done = subprocess.run([sys.executable, script, folder / "jobs.json", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return folder


def essence(job):
    """A run config holds no mask setting without a dataset, and drops fusions that the model has no use for."""
    settings = asdict(job.settings)
    # The oracle adds these to every job.
    for name in ("eval_iters", "eval_interval", "eval_micro_batch_size", "ckpt_format"):
        del settings[name]
    del settings["bias_gelu_fusion" if job.settings.swiglu else "bias_swiglu_fusion"]
    settings["num_query_groups"] = job.settings.group_query_attention and job.settings.num_query_groups
    settings["rope_type"] = job.settings.rope_type == "rope"
    return settings, job.parallel, job.layers, estimate(job).ranks[0].peak_bytes, bool(job.unmodelled)


@pytest.mark.parametrize("number", range(len(JOBS)))
def test_the_argument_dump(printed, installed, number):
    given = load_job(flags=(BASE + JOBS[number]).split(), world_size=8, megatron_version=installed, environ={})
    read = load_job(printed / f"{number}.log", environ={})
    assert (read.megatron_version, read.world_size, read.warnings) == (installed, 8, given.warnings)
    assert essence(read) == essence(given)


@pytest.mark.parametrize("number", range(len(JOBS)))
def test_the_run_config(printed, number):
    if not (printed / f"{number}.yaml").exists():
        pytest.skip("Megatron saves a run config since 0.21")
    flags = (BASE + JOBS[number]).split()
    given = load_job(flags=flags, world_size=8, environ={})
    layout = flags[-2:] if "--pipeline-model-parallel-layout" in flags else []
    assert essence(load_job(printed / f"{number}.yaml", flags=layout, world_size=8, environ={})) == essence(given)
