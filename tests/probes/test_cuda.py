"""The CUDA probe on a GPU."""

import pytest

from memtwin import compare, estimate, measure

pytestmark = pytest.mark.gpu

LARGE = "--hidden-size 4096 --num-attention-heads 32 --seq-length 4096 --max-position-embeddings 4096"


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--tensor-model-parallel-size 4 --sequence-parallel",
        "--pipeline-model-parallel-size 2 --context-parallel-size 2 --global-batch-size 8",
    ],
)
def test_one_gpu_stands_in_for_any_rank_and_agrees_with_the_twin(small_job, installed, flags):
    measured = measure(small_job(f"{LARGE} {flags}"), "cuda")
    job = small_job(f"{LARGE} {flags}", gpu=measured.gpu, megatron_version=installed)
    assert measured.evidence == "cuda"
    assert all(rank.reserved_peak_bytes >= rank.peak_bytes for rank in measured.ranks)
    assert compare(estimate(job), measured).failures == []


def test_running_out_of_memory_is_a_result(small_job):
    (rank,) = measure(small_job(f"{LARGE} --micro-batch-size 512"), "cuda").ranks
    assert rank.out_of_memory_in_step in (0, 1)
    assert rank.peak_bytes is None
