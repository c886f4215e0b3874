"""LoRA, freezing, the phases around training, host memory and uneven routing."""

from importlib.util import find_spec

import pytest

from memtwin import MemtwinError, assess, compare, estimate, load_job
from memtwin.megatron.twin.layout import stages_of
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.step.pipeline import run_chunk
from memtwin.tape.autograd import Tape
from memtwin.tape.folding import FoldingTape

GIB, MIB = 2**30, 2**20
SMALL = "--num-layers 3 --hidden-size 1024 --ffn-hidden-size 4096 --num-attention-heads 8"
SMALL += " --vocab-size 8192 --seq-length 2048"
NARROW = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


def job_of(flags, model="llama3-8b", **options):
    return load_job(model, flags=flags.split(), environ={}, **options)


def test_lora_on_llama_3_8b_has_the_figures_of_a_trace_of_the_real_code():
    flags = "--lora-rank 32 --seq-length 2048 --global-batch-size 2 --no-create-attention-mask-in-dataloader"
    (rank,) = estimate(job_of(flags, world_size=1, megatron_version="0.19")).ranks
    assert (rank.parameters, rank.parameters - rank.trainable_parameters) == (8_101_564_416, 8_030_261_248)
    assert rank.peak_bytes == pytest.approx(26_905 * MIB, rel=0.002)


@pytest.mark.parametrize(
    "flags",
    [
        "--freeze-parameters decoder.layers.0 decoder.layers.1 embedding",
        "--freeze-parameters *.2.mlp *.3.mlp *.5.mlp",
        "--lora-rank 8 --lora-target-modules *.4.*.linear_qkv *.5.*.linear_qkv *.6.*.linear_qkv",
        "--lora-rank 8 --recompute-granularity full --recompute-method uniform --recompute-num-layers 2",
    ],
)
def test_folding_keeps_apart_layers_that_train_differently(flags):
    job = job_of(f"--num-layers 8 {flags}", world_size=1)
    ((chunk, _),) = stages_of(job)[0]
    folded, plain = (run_chunk(tape, Trees(Model.of(job, 0)), chunk, False) for tape in (FoldingTape({}), Tape()))
    assert (folded.in_flight, folded.forward.peak, folded.backward.peak) == (
        plain.in_flight,
        plain.forward.peak,
        plain.backward.peak,
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-rank 8 --lora-target-modules linear_qvk", "no layer gets an adapter"),
        ("--lora-rank 8 --lora-dropout 1", "less than 1"),
        ("--freeze-parameters (a+)+b", "names of modules"),
    ],
)
def test_a_mistake_in_what_to_train_is_named(flags, cause):
    with pytest.raises(MemtwinError, match=cause):
        estimate(job_of(flags, world_size=1))


def test_a_pattern_that_matches_nothing_draws_a_warning():
    warnings = estimate(job_of("--freeze-parameters embedding decoder.layer.0", world_size=1)).warnings
    assert [warning for warning in warnings if "matches no" in warning] == [
        "--freeze-parameters decoder.layer.0 matches no module of this model."
    ]


def test_a_job_that_trains_can_fail_as_it_resumes():
    flags = f"--seq-length 1024 {NARROW}"
    fresh, resumed, tuned = (
        assess(job_of(f"{flags} {more}", world_size=4, gpu_memory=88)).verdict
        for more in ("", "--load x", "--load x --finetune")
    )
    assert (fresh.answer, tuned.answer) == ("fits", "fits")
    assert (resumed.answer, resumed.fails_in, resumed.fullest.phase) == ("does not fit", "load", "load")


def test_a_larger_micro_batch_in_evaluation_can_hold_the_peak_and_leaves_peak_bytes_alone():
    plain, evaluated = (
        assess(job_of(f"--lora-rank 8 --eval-iters 5 {more}", world_size=1))
        for more in ("", "--eval-micro-batch-size 32")
    )
    assert plain.profile.ranks[0].peak_bytes == evaluated.profile.ranks[0].peak_bytes
    assert (plain.verdict.answer, evaluated.verdict.fails_in) == ("fits", "evaluation")


def test_host_memory_is_part_of_the_verdict_only_when_it_is_given():
    flags = "--optimizer-cpu-offload --use-precision-aware-optimizer --seq-length 1024"
    unknown, roomy, small = (assess(job_of(flags, world_size=8, host_memory=size)).verdict for size in (None, 512, 100))
    # Four fp32 tensors for each weight, two of them rounded up to a power of two.
    assert 16 * 8.03e9 < unknown.host.bytes_per_node < 24 * 8.03e9
    assert (unknown.answer, roomy.answer, small.answer, small.fails_in) == ("fits", "fits", "does not fit", "host")


def test_a_job_that_fits_only_when_balanced_is_tight():
    flags = "--expert-model-parallel-size 8 --num-layers 24"
    balanced = assess(job_of(f"{flags} --expert-imbalance 1", "qwen3-30b-a3b", world_size=8)).verdict
    just_enough = (balanced.fullest.total.high + MIB) / GIB
    answers = [
        assess(job_of(f"{flags} {more}", "qwen3-30b-a3b", world_size=8, gpu_memory=just_enough)).verdict.answer
        for more in ("", "--expert-imbalance 1", "--moe-router-force-load-balancing")
    ]
    assert answers == ["tight", "fits", "fits"]


@pytest.mark.probe
@pytest.mark.parametrize("flags", [NARROW, "--use-distributed-optimizer false --eval-micro-batch-size 4"])
def test_the_phases_agree_with_the_trace(tracer, installed, flags):
    job = job_of(f"{SMALL} --load x --save x --eval-iters 1 {flags}", world_size=2, megatron_version=installed)
    twin, real = (profile.ranks[0].phase_peak_bytes for profile in (estimate(job), tracer.measure(job)))
    assert real.keys() == {"build", "load", "evaluation", "save"}
    for phase in ("load", "evaluation", "save"):
        assert twin[phase] == pytest.approx(real[phase], rel=0.0025), phase


@pytest.mark.probe
@pytest.mark.parametrize(
    "flags", ["--tensor-model-parallel-size 2 --lora-dropout 0.1", "--use-megatron-fsdp --grad-reduce-in-bf16"]
)
def test_lora_agrees_with_bridges_own(tracer, installed, flags):
    if not find_spec("megatron.bridge"):
        pytest.skip("Megatron-Bridge is not installed")
    job = job_of(f"{SMALL} --lora-rank 32 {flags}", world_size=4, megatron_version=installed)
    assert compare(estimate(job), tracer.measure(job)).failures == []
