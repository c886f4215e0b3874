"""Jobs with experts, latent attention and multi-token prediction."""

import pytest

from memtwin import MemtwinError, estimate

EXPERTS = "--num-experts 8 --disable-bias-linear"
ROPE = "--position-embedding-type rope"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--expert-model-parallel-size 3", "--expert-model-parallel-size 3"),
        ("--moe-layer-freq [0,1,1]", "--moe-layer-freq has 3 entries"),
        ("--moe-layer-freq [0,2,1,1]", "--moe-layer-freq"),
        ("--moe-layer-freq [1]*99999999999", "--moe-layer-freq"),
        (f"--moe-layer-freq {'(' * 500}[1]{')' * 500}", "--moe-layer-freq"),
        ("--moe-layer-freq __import__('os')", "--moe-layer-freq"),
        ("--moe-layer-freq 0", "--moe-layer-freq"),
        ("--moe-router-topk 9", "--moe-router-topk 9"),
        ("--tensor-model-parallel-size 2", "--sequence-parallel"),
        ("--expert-tensor-parallel-size 3", "--moe-ffn-hidden-size"),
        ("--moe-pad-expert-input-to-capacity", "--moe-expert-capacity-factor"),
        ("--expert-imbalance 0.5", "--expert-imbalance"),
        ("--num-experts 100000", "--num-experts"),
        ("--multi-latent-attention --group-query-attention", "--group-query-attention"),
        ("--mtp-num-layers 1", "--position-embedding-type"),
        (
            f"{ROPE} --mtp-num-layers 2 --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et*4m|mL",
            "m l",
        ),
    ],
)
def test_a_job_that_cannot_run_is_refused_with_the_flag_at_fault(small_job, flags, named):
    with pytest.raises(MemtwinError, match=named) as caught:
        small_job(f"{EXPERTS} {flags}")
    assert caught.value.exit_status == 2


@pytest.mark.parametrize("text", ["[0]+[1]*3", "([0,1]+2*[1])", "[0,1,1,1,]"])
def test_layer_patterns_are_read_as_python_would(small_job, text):
    assert small_job(f"{EXPERTS} --moe-layer-freq {text}").settings.moe_layer_freq == (0, 1, 1, 1)


def test_without_a_world_size_there_are_ranks_enough_for_the_experts(small_job):
    parallel = small_job(f"{EXPERTS} --expert-model-parallel-size 4 --pipeline-model-parallel-size 2").parallel
    assert (parallel.world_size, parallel.data, parallel.expert_data) == (8, 4, 1)


def test_imbalance_raises_the_peak_unless_experts_are_padded_to_capacity(small_job):
    def peaks(flags):
        jobs = [small_job(f"{EXPERTS} --expert-model-parallel-size 4 {flags} --expert-imbalance {x}") for x in (1, 2)]
        return [estimate(job).ranks[0].peak_bytes for job in jobs]

    balanced, skewed = peaks("")
    assert skewed > balanced
    balanced, skewed = peaks("--moe-expert-capacity-factor 1 --moe-pad-expert-input-to-capacity")
    assert skewed == balanced
