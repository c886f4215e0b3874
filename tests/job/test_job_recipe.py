"""What is refused among low precision, the optimizers, FSDP, offload, overlap and CUDA graphs."""

import pytest

from memtwin import MemtwinError

FP8 = "--fp8-format hybrid --fp8-recipe"
FSDP = "--use-megatron-fsdp --grad-reduce-in-bf16"


@pytest.mark.parametrize(
    ("flags", "unable", "able"),
    [(f"{FP8} delayed", "a100", "h100"), (f"{FP8} mxfp8", "h200", "b200"), ("--fp4-format e2m1", "h100", "gb200")],
)
def test_a_recipe_needs_its_gpu(small_job, flags, unable, able):
    assert small_job(flags, gpu=able).unmodelled == ()
    with pytest.raises(MemtwinError, match=f"--gpu {unable} cannot run {flags.split()[0]}.*{able}"):
        small_job(flags, gpu=unable)


@pytest.mark.parametrize(
    ("accepted", "fault"),
    [
        (f"{FP8} delayed", "--first-last-layers-bf16"),
        (f"{FP8} tensorwise", "--fp8-param-gather"),
        (FSDP, "--pipeline-model-parallel-size 2"),
        (FSDP, "--optimizer muon"),
        (f"{FSDP} --data-parallel-sharding-strategy no_shard", "--init-model-with-meta-device"),
        ("", "--use-megatron-fsdp"),
        ("--use-distributed-optimizer", "--optimizer-cpu-offload"),
        ("", "--tp-comm-overlap"),
        ("", "--delay-wgrad-compute"),
        ("--num-experts 4 --disable-bias-linear", "--overlap-moe-expert-parallel-comm"),
        ("--pipeline-model-parallel-size 2", "--cpu-offloading-num-layers 1"),
        ("", "--fine-grained-activation-offloading"),
        ("--recompute-granularity full --recompute-method block --recompute-num-layers 1", "--cuda-graph-impl local"),
    ],
)
def test_a_refusal_names_the_flag(small_job, accepted, fault):
    small_job(accepted, world_size=4)
    with pytest.raises(MemtwinError, match=fault.split()[0]):
        small_job(f"{accepted} {fault}", world_size=4)
