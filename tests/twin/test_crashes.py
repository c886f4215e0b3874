"""Jobs that pass Megatron's checks and then stop it or TE, each with the change that lets it run."""

import pytest
import random_jobs

SHAPE = "--num-layers 2 --hidden-size 512 --num-attention-heads 8 --vocab-size 999 --seq-length 512"
SHAPE += " --micro-batch-size 1 --replicas 2"
GATHER = "--use-distributed-optimizer --fp8-format hybrid --fp8-param-gather --fp8-recipe"
FSDP = "--use-megatron-fsdp --grad-reduce-in-bf16"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SPARSE = (
    "--bf16 --disable-bias-linear --multi-latent-attention --experimental-attention-variant dsa --no-rope-fusion "
    "--dsa-indexer-n-heads 16 --dsa-indexer-head-dim 128 --dsa-indexer-topk 256 --dsa-indexer-loss-coeff 0.01"
)
PADDED = (
    "--bf16 --disable-bias-linear --num-experts 4 --moe-token-dispatcher-type alltoall --fp8-format hybrid "
    "--moe-router-padding-for-quantization"
)
FUSED_EXPERTS = (
    "--bf16 --swiglu --num-experts 4 --no-bias-swiglu-fusion --no-bias-dropout-fusion --deterministic-mode "
    "--use-transformer-engine-op-fuser"
)


@pytest.mark.parametrize(
    ("flags", "version", "cause", "way_out"),
    [
        ("--use-distributed-optimizer --optimizer muon", "0.21", "muon with --use-distributed", "--bf16"),
        (f"--fp16 {FSDP}", "0.21", "unscales", "--data-parallel-sharding-strategy no_shard"),
        (f"{FSDP} {GATHER} delayed", "0.21", "two dtypes", "--no-gradient-reduce-div-fusion"),
        (f"--bf16 {FSDP} --megatron-fsdp-main-params-dtype bf16", "0.19", "clips", "--use-precision-aware-optimizer"),
        (f"{PADDED} --moe-router-fusion", "0.19", "--moe-router-fusion", "--enable-experimental --moe-permute-fusion"),
        ("--bf16 --transformer-impl local --fp8-format hybrid --gpu a100", "0.21", "cannot run", "--gpu h100"),
        (f"{GATHER} tensorwise", "0.21", "no main weights", "--bf16"),
        (
            f"--bf16 {GATHER} blockwise --use-precision-aware-optimizer --main-params-dtype fp16",
            "0.21",
            "--main-params-dtype fp16",
            "--fp8-recipe delayed",
        ),
        (f"--bf16 {GATHER} mxfp8 --gpu b200", "0.19", "--reuse-grad-buf", "--reuse-grad-buf-for-mxfp8-param-ag"),
        ("--bf16 --context-parallel-size 2 --cp-comm-type all_gather --sft", "0.19", "packed", "--cp-comm-type p2p"),
        (f"--bf16 {FULL} --freeze-parameters embedding --overlap-grad-reduce", "0.21", "frozen", "--lora-rank 8"),
        (f"{SPARSE} {GATHER} tensorwise --recompute-activations", "0.21", "core_attn", "--recompute-modules mlp"),
        (FUSED_EXPERTS, "0.21", "biases of grouped experts", "--disable-bias-linear"),
    ],
)
def test_a_job_that_would_stop_is_refused(flags, version, cause, way_out):
    def refusal(more=""):
        return random_jobs.refusal(random_jobs.by_name(f"{SHAPE} {flags} {more}"), megatron_version=version)

    assert cause in refusal()
    assert refusal(way_out) == ""


@pytest.mark.parametrize("flags", ["--hybrid-layer-pattern ME", "--lora-rank 8 --delay-wgrad-compute"])
def test_expert_overlap_is_refused_where_the_modules_lack_its_methods(flags):
    experts = f"{SHAPE} --bf16 --disable-bias-linear --num-experts 4 --expert-model-parallel-size 2"
    experts += " --overlap-moe-expert-parallel-comm"
    assert random_jobs.refusal(random_jobs.by_name(experts)) == ""
    assert "Megatron fails" in random_jobs.refusal(random_jobs.by_name(f"{experts} {flags}"))
