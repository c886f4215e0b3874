"""What FasterTransformer allocates on a rank. It takes every buffer at the start of a request, and keeps it."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from memtwin.fastertransformer.job import ITEM_BYTES, FasterTransformerJob
from memtwin.profile import Place, Profile, RankProfile
from memtwin.version import __version__

_CUBLAS_BYTES = 32 * 2**20
_CONTEXT_TOKENS = 1024
"""A pipeline halves its context micro-batch while it holds more than this."""


def estimate(job: FasterTransformerJob, ranks: Sequence[int] | None = None) -> Profile:
    """Predict the memory of the given ranks, or else of one rank of each pipeline stage."""
    stages = [_weights(job, stage) for stage in range(job.parallel.pipeline)]
    buffers = _buffers(job, job.batch_size)
    figures = []
    for rank in job.select(ranks):
        stage = job.parallel.stage_of(rank)
        parameters, weights = stages[stage]
        parts = {"weights": weights, **buffers}
        figures.append(
            RankProfile(
                rank=rank,
                stage=stage,
                parameters=parameters,
                resident_bytes=weights + buffers["kv_cache"],
                peak_bytes=sum(parts.values()),
                peak_at=Place("forward"),
                at_peak=parts,
            )
        )
    largest = _largest(job, max(weights for _, weights in stages))
    versions = {"memtwin": __version__}
    return Profile("twin", job.gpu, tuple(figures), versions, job.unmodelled, job.warnings, job.system, largest)


def _weights(job: FasterTransformerJob, stage: int) -> tuple[int, int]:
    """Elements and bytes. Every rank of every stage holds the whole embedding, head and outer norms."""
    model, item = job.model, ITEM_BYTES[job.dtype]
    hidden, tensor, layers = model.hidden, job.parallel.tensor, model.layers // job.parallel.pipeline
    sparse = sum(number // layers == stage for number in model.expert_layers)

    def there_and_back(width: int, times: int) -> Iterator[tuple[int, int, int]]:
        if width:
            yield from ((hidden, width // tensor, times), (width // tensor, hidden, times))

    kernels = [
        (hidden, 3 * hidden // tensor, layers),
        (hidden // tensor, hidden, layers),
        *there_and_back(model.ffn, layers - sparse + sparse * model.experts),
        *there_and_back(model.adapter, 2 * layers),
    ]
    matrices = sum(inputs * outputs * times for inputs, outputs, times in kernels)
    # Each output column has a bias, and under int8 a scale.
    columns = sum(outputs * times for _, outputs, times in kernels)
    rows = 4 * layers + sparse * model.experts + 2 * model.outer_norms + model.positions
    rest = columns + hidden * (rows + model.vocabulary * (1 if model.tied else 2))
    return matrices + rest, (matrices + columns * item if job.int8 else matrices * item) + rest * item


def _buffers(job: FasterTransformerJob, batch: int) -> dict[str, int]:
    model, item, tensor = job.model, ITEM_BYTES[job.dtype], job.parallel.tensor
    hidden, prompt, length = model.hidden, job.input_len, job.input_len + job.output_len
    sequences = batch * job.beam_width
    unit = tensor * (8 if item == 2 else 1)
    padded = -(-model.vocabulary // unit) * unit
    cache = 2 * item * model.layers // job.parallel.pipeline * sequences * length * hidden // tensor
    # Beams look their history up in two tables of cache positions.
    cache += 2 * 4 * sequences * length * (job.beam_width > 1)

    # Hidden states and the mask are not split by TP. Shared contexts take a compacted copy of some.
    context = item * sequences * prompt * (6 * hidden + prompt)
    ratio = job.shared_contexts_ratio if batch > 1 else 0
    context += item * sequences * prompt * (3 * hidden + prompt) * (ratio > 0)
    # A prompt's beams are duplicates, and run once. Below a ratio of 1, that takes prompts which are alike as well.
    at_once = _context_batch(job, batch if ratio >= 1 else sequences) * prompt
    scratch = item * at_once * (8 * hidden + max(model.ffn, model.adapter)) // tensor
    scores = 0 if job.fused_attention else (item + 4) * at_once * model.heads // tensor * prompt
    logits = 2 * 4 * sequences * padded
    if job.context_log_probs:
        # Two sets of fp32 logits, a normed hidden state and a log-probability for every token of the prompt.
        logits += sequences * prompt * (2 * 4 * padded + item * hidden + 4)

    # Both samplers are set up whichever is used, and each copies the logits. Top-p also has their ids, a sorted copy
    # of both, and as much again as the sort's scratch. Beam search uses neither.
    samplers = (2 + 1 + 2 + 2) * 4 * batch * padded * (job.beam_width == 1)
    padded_head = item * hidden * padded * (padded != model.vocabulary)
    return {
        "kv_cache": cache,
        "activations": context + scratch + scores + logits + padded_head,
        "workspace": _CUBLAS_BYTES + samplers,
    }


def _context_batch(job: FasterTransformerJob, sequences: int) -> int:
    stages = job.parallel.pipeline
    if stages == 1:
        return sequences
    batch = sequences if sequences % stages else sequences // stages
    while batch % 2 == 0 and batch * job.input_len > _CONTEXT_TOKENS:
        batch //= 2
    return batch


def _largest(job: FasterTransformerJob, weights: int) -> int:
    """The largest batch for which the verdict is "fits".

    A pipeline halves a batch only while it is even, so a batch can fit where a smaller one does not. Each power of
    two is therefore searched on its own, over its odd multiples, among which the buffers do grow with the batch.
    """
    room = job.gpu_memory_bytes - job.most_outside

    def is_too_large(batch: int) -> bool:
        return job.most_reserved(weights + sum(_buffers(job, batch).values())) > room

    most, stages = max(room, 0) // _buffers(job, 1)["kv_cache"], job.parallel.pipeline
    steps = [1] if stages == 1 else [unit << power for unit in {1, stages} for power in range(most.bit_length())]
    best = 0
    for step in steps:
        batches = range(step, most + 1, 1 if stages == 1 else 2 * step)
        if fitting := bisect_left(batches, True, key=is_too_large):
            best = max(best, batches[fitting - 1])
    return best
