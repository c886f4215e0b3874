"""Memory that a job's features take beside what PyTorch counts as allocated. Modelled from the source only."""

from memtwin.job import Job
from memtwin.twin.capture import capture, first_replayed_step, without_graphs
from memtwin.twin.layout import chunks_of
from memtwin.twin.model import Model
from memtwin.twin.pipeline import Pipeline

USERBUFFERS = 12
"""TE makes one for each product of the four linear layers: forward, input gradient and weight gradient."""
QUANTIZED_USERBUFFERS = 8
"""Those that gather hold FP8 where the model has it."""


def outside_bytes(job: Job) -> int:
    """The buffers of `--tp-comm-overlap` and the private pool of CUDA graphs, on the rank that needs most."""
    settings, total = job.settings, _uncounted_pool(job)
    if settings.tp_comm_overlap:
        elements = Model.of(job, 0).tokens * settings.hidden_size
        plain, quantized = 2 * USERBUFFERS * elements, (2 * USERBUFFERS - QUANTIZED_USERBUFFERS) * elements
        total += quantized + plain * settings.first_last_layers_bf16 if settings.fp8 else plain
    return total


def _uncounted_pool(job: Job) -> int:
    """No other tensor can use the graphs' pool, so it adds to the replays' peak. The allocated peak shows only part.

    A graph of the whole iteration needs what the eager step does.
    """
    if job.settings.cuda_graph_impl not in ("local", "transformer_engine"):
        return 0
    graphed, eager, most = Pipeline(job, 0), Pipeline(without_graphs(job), 0), 0
    for stage in range(job.parallel.pipeline):
        chunks = chunks_of(job, stage)
        static, pool = capture(graphed.model, stage, job.micro_batches, chunks)
        replays, warm_up = (each.loads(stage, chunks).activations.bytes for each in (graphed, eager))
        step = first_replayed_step(job)
        counted = max(warm_up * (step > 1), (static + max(replays, pool)) * (step <= 2))
        most = max(most, static + pool + replays - counted)
    return most
