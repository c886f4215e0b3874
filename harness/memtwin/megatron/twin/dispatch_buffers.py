"""The communication buffers of DeepEP and HybridEP, which the libraries allocate from CUDA and not from PyTorch.

The sizes follow the layouts that DeepEP (github.com/deepseek-ai/DeepEP) publishes. No probe has checked them.
"""

from memtwin.gpus import GPUS
from memtwin.megatron.job import Job
from memtwin.megatron.twin.routing import Experts
from memtwin.text import MIB

_NVLINK_PEERS = 8
"""DeepEP takes a node to have so many GPUs."""
_NVLINK_QUEUE = {8: 256, 64: 288, 128: 560}
"""Tokens in each of DeepEP's queues within a node, for groups of up to so many ranks."""
_LONGEST_NVLINK_QUEUE, _RDMA_QUEUE = 720, 128
_BESIDE_A_TOKEN = 128 * (8 + 4 + 4) + 8
"""A queue has room for 128 indices, probabilities and scales with each token, and for its source."""
_DEEP_EP_WORKSPACE = 32 * MIB
_NVSHMEM_GRANULE = 512 * MIB


def dispatch_buffer_bytes(job: Job) -> int:
    settings = job.settings
    if not settings.num_experts or settings.moe_token_dispatcher_type != "flex":
        return 0
    experts, row = Experts.of(settings, job.parallel, 2), 2 * (settings.moe_latent_size or settings.hidden_size)
    if settings.moe_flex_dispatcher_backend == "hybridep":
        return _hybrid_ep(experts, row, GPUS[job.gpu].cluster.nvlink_domain)
    return _deep_ep(experts.senders, row, channels=(settings.moe_deepep_num_sms or 20) // 2)


def _deep_ep(ranks: int, row: int, channels: int) -> int:
    """Queues of a fixed length: for each channel one to every peer in the node, and two to every node."""
    length = next((length for most, length in _NVLINK_QUEUE.items() if ranks <= most), _LONGEST_NVLINK_QUEUE)
    slot = channels * (row + _BESIDE_A_TOKEN)
    within = min(ranks, _NVLINK_PEERS) * length * slot
    between = 2 * (ranks // _NVLINK_PEERS) * _RDMA_QUEUE * slot if ranks > _NVLINK_PEERS else 0
    return _DEEP_EP_WORKSPACE + within + -(-between // _NVSHMEM_GRANULE) * _NVSHMEM_GRANULE


def _hybrid_ep(experts: Experts, row: int, domain: int) -> int:
    """Room for the worst case, in which every token of every sender comes here, with its probabilities."""
    peers = min(experts.senders, domain)
    slot = experts.tokens * (row + 4 * experts.local * peers)
    other_domains = -(-experts.senders // peers) - 1
    # Dispatch and combine share the large buffer. Between domains, dispatch has one more for each, and combine two.
    return slot * (experts.senders + (1 + 3 * other_domains if other_domains else 0))
