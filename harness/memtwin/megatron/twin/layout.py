"""Which layers, and which ends of the model, each chunk of a pipeline stage holds."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from memtwin.megatron.job import Job, Settings
from memtwin.megatron.twin.modules.layer import Kind

Runs = tuple[tuple[Kind, int], ...]
"""Consecutive like layers: their kind, and how many there are."""


class Chunk(NamedTuple):
    """All that tells one chunk's memory from another's."""

    is_first: bool
    is_last: bool
    runs: Runs
    has_final_norm: bool = False
    predicts: Kind | None = None
    """The kind of its MTP layers, where it has them."""
    depths_in: int = 1
    depths_out: int = 1
    """Sets of hidden states that come in and go out: from the MTP layers on, one for each depth."""

    @property
    def layers(self) -> int:
        return sum(count for _, count in self.runs)

    @property
    def has_embedding(self) -> bool:
        return self.is_first or self.predicts is not None


def chunks_of(job: Job, stage: int) -> list[tuple[Chunk, int]]:
    """A stage's chunks in order, like neighbours given once with their number."""
    settings, counts = job.settings, job.layers[stage]
    layers_differ = len(set(settings.cp_comm_type)) > 1 or settings.moe_layer_freq != 1
    if layers_differ or settings.first_last_layers_bf16 or settings.mtp_num_layers:
        return [(chunk, len(list(group))) for chunk, group in groupby(_each_chunk(job, stage))]
    kind = _kind(settings, 0)
    chunks = [(Chunk(False, False, ((kind, layers),)), len(list(group))) for layers, group in groupby(counts)]
    if stage == 0:
        chunk, number = chunks[0]
        chunks[:1] = [(chunk._replace(is_first=True), 1), (chunk, number - 1)][: min(number, 2)]
    if stage == job.parallel.pipeline - 1:
        chunk, number = chunks[-1]
        chunks[-1:] = [(chunk, number - 1), (chunk._replace(is_last=True, has_final_norm=True), 1)][-min(number, 2) :]
    return chunks


def with_keeper(settings: Settings, chunks: Sequence[tuple[Chunk, int]]) -> list[tuple[Chunk, int, bool]]:
    """Marks the last chunk of a stage that has layers. Its backward comes first, so its last groups stay."""
    marked = [(chunk, number, False) for chunk, number in chunks]
    if settings.fine_grained_activation_offloading:
        last = max((index for index, (chunk, _) in enumerate(chunks) if chunk.layers or chunk.predicts), default=0)
        chunk, number = chunks[last]
        marked[last : last + 1] = [(chunk, number - 1, False), (chunk, 1, True)][number == 1 :]
    return marked


def _kind(settings: Settings, number: int) -> Kind:
    pattern, exchanges = settings.moe_layer_freq, settings.cp_comm_type
    is_sparse = pattern[number] if isinstance(pattern, tuple) else number % pattern == 0
    inner = range(settings.num_layers_at_start_in_bf16, settings.num_layers - settings.num_layers_at_end_in_bf16)
    stays_bf16 = settings.first_last_layers_bf16 and number not in inner
    return Kind(exchanges[number % len(exchanges)], bool(settings.num_experts and is_sparse), stays_bf16)


def _each_chunk(job: Job, stage: int) -> Iterator[Chunk]:
    settings, parallel, start = job.settings, job.parallel, 0
    mtp_stage, depths = settings.mtp_stage, 1 + (settings.mtp_num_layers or 0)
    for index, counts in enumerate(zip(*job.layers, strict=True)):
        layers = range(start + sum(counts[:stage]), start + sum(counts[: stage + 1]))
        start += sum(counts)
        runs = tuple((kind, len(list(group))) for kind, group in groupby(_kind(settings, each) for each in layers))
        is_last = index == parallel.virtual - 1 and stage == parallel.pipeline - 1
        # With MTP the final norm stays with the decoder's last layer.
        has_final_norm = is_last if mtp_stage is None else settings.num_layers - 1 in layers
        chunk = Chunk(index == stage == 0, is_last, runs, has_final_norm)
        if index < parallel.virtual - 1 or mtp_stage is None or stage < mtp_stage:
            yield chunk
        elif stage == mtp_stage:
            # MTP copies the chunk's last layer. Where there is none, it has experts if the model has.
            kind = runs[-1][0] if runs else Kind(settings.cp_comm_type[-1], bool(settings.num_experts))
            yield chunk._replace(predicts=kind._replace(stays_bf16=False), depths_out=depths)
        else:
            yield chunk._replace(depths_in=depths, depths_out=depths)
