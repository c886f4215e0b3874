"""The GPU and the three packages' versions are inputs of a job."""

import pytest

from memtwin import MemtwinError, estimate, load_job
from memtwin.gpus import GPUS, find_gpu

MIB = 2**20
SMALL = "--num-layers 2 --seq-length 1024 --global-batch-size 2"


def figures(flags="", environ=None, **options):
    job = load_job("llama3-8b", flags=f"{SMALL} {flags}".split(), environ=environ or {}, **options)
    return estimate(job).ranks[0]


def test_every_gpu_is_found_by_its_own_name_and_by_the_drivers():
    for gpu in GPUS.values():
        assert find_gpu(gpu.name) is find_gpu(gpu.name.upper()) is find_gpu(gpu.device_name) is gpu


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        ("NVIDIA A100-PCIE-40GB", "a100-40gb"),
        ("NVIDIA A100 80GB PCIe", "a100"),
        ("NVIDIA GH200 480GB", "gh200"),
        (" H100 SXM5 ", "h100"),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", None),
        ("Tesla V100-SXM2-32GB", None),
    ],
)
def test_a_boards_name_is_read_only_where_the_memory_is_certain(printed, name):
    assert find_gpu(printed) is GPUS.get(name)


def test_the_capacity_is_what_cuda_offers():
    assert load_job("llama3-8b", gpu="NVIDIA H100 80GB HBM3").gpu_memory_bytes == 81_079 * MIB


def test_a_rule_of_transformer_engine_follows_its_version_and_not_megatrons():
    def kept_by_the_loss(megatron, te):
        flags = "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te"
        return figures(flags, megatron_version=megatron, te_version=te).modules[0].activation_bytes

    assert kept_by_the_loss("0.21", "2.17") == kept_by_the_loss("0.20", "2.17") < kept_by_the_loss("0.21", "2.19")
    assert kept_by_the_loss("0.21", "2.18") == kept_by_the_loss("0.20", "2.18") > kept_by_the_loss("0.21", "2.19")


def test_torch_keeps_the_cublas_workspaces_before_2_15_or_when_told_to():
    kept = figures(torch_version="2.14").resident_bytes
    assert kept - figures(torch_version="2.15").resident_bytes == 64 * MIB
    assert figures(torch_version="2.15", environ={"TORCH_CUBLAS_WORKSPACE_CACHE": "1"}).resident_bytes == kept


def test_deterministic_cudnn_attention_holds_every_scores_gradient():
    flags = "--seq-length 8192 --vocab-size 1024"
    extra = figures(flags, {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}).peak_bytes - figures(flags).peak_bytes
    # 32 heads of 8,192 by 8,192 scores take 4 GiB, by when the last layer's MLP has released its activations.
    assert 2 * 2**30 < extra < 4 * 2**30


@pytest.mark.parametrize("option", ["torch", "te"])
def test_a_version_that_is_none_names_its_option(option):
    with pytest.raises(MemtwinError, match=f"--{option}-version 'newest' is not a version"):
        load_job("llama3-8b", **{f"{option}_version": "newest"})
