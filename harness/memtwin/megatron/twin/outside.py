"""Memory that a job's features take beside what PyTorch counts as allocated. Modelled from the source only."""

from memtwin.megatron.job import Job
from memtwin.megatron.twin.dispatch_buffers import dispatch_buffer_bytes
from memtwin.megatron.twin.estimator import uncounted_pool
from memtwin.megatron.twin.model import Model

USERBUFFERS = 12
"""TE makes one for each product of the four linear layers: forward, input gradient and weight gradient."""
QUANTIZED_USERBUFFERS = 8
"""Those that gather hold FP8 where the model has it."""


def outside_bytes(job: Job) -> int:
    """The buffers of `--tp-comm-overlap`, DeepEP and HybridEP, and the pool of CUDA graphs, on the fullest rank."""
    settings, total = job.settings, uncounted_pool(job) + dispatch_buffer_bytes(job)
    if settings.tp_comm_overlap:
        elements = Model.of(job, 0).tokens * settings.hidden_size
        plain, quantized = 2 * USERBUFFERS * elements, (2 * USERBUFFERS - QUANTIZED_USERBUFFERS) * elements
        total += quantized + plain * settings.first_last_layers_bf16 if settings.fp8 else plain
    return total
