"""Which layers, and which ends of the model, each chunk of a pipeline stage holds."""

from collections.abc import Sequence
from itertools import cycle, groupby
from typing import NamedTuple

from memtwin.megatron.job import Job, Settings


class Kind(NamedTuple):
    """All that tells one layer of a model from another."""

    mixer: str
    feed_forward: str
    """Rows of the two tables in `modules/layer.py`."""
    cp_comm_type: str
    stays_bf16: bool
    """It is exempt from the model's FP8 or FP4."""


class Chunk(NamedTuple):
    """All that tells one chunk's memory from another's."""

    is_first: bool
    is_last: bool
    layers: tuple[Kind, ...]
    has_final_norm: bool
    mtp_layer: Kind | None = None
    depths_in: int = 1
    depths_out: int = 1
    """Sets of hidden states that come in and go out: from the MTP layers on, one for each depth."""

    @property
    def has_embedding(self) -> bool:
        return self.is_first or self.mtp_layer is not None


Chunks = tuple[tuple[Chunk, int], ...]
"""A stage's chunks in order, like neighbours given once with their number."""


def layer_kinds(settings: Settings) -> tuple[Kind, ...]:
    count, frequency = settings.num_layers, settings.moe_layer_freq
    mixers = ["latent_attention" if settings.multi_latent_attention else "attention"] * count
    if not settings.num_experts:
        feed_forwards = ["mlp"] * count
    elif isinstance(frequency, tuple):
        feed_forwards = ["moe" if has_experts else "mlp" for has_experts in frequency]
    else:
        feed_forwards = ["mlp" if number % frequency else "moe" for number in range(count)]
    in_bf16 = [False] * count
    if settings.first_last_layers_bf16:
        inner = range(settings.num_layers_at_start_in_bf16, count - settings.num_layers_at_end_in_bf16)
        in_bf16 = [number not in inner for number in range(count)]
    kinds: list[Kind] = []
    for fields, like in groupby(zip(mixers, feed_forwards, cycle(settings.cp_comm_type), in_bf16)):
        kinds += [Kind(*fields)] * len(list(like))
    return tuple(kinds)


def stages_of(job: Job) -> list[Chunks]:
    """The chunks of every stage. Layers are dealt to each stage's first chunk, then to each one's second, and so on."""
    settings, parallel, kinds = job.settings, job.parallel, layer_kinds(job.settings)
    stages: list[list[Chunk]] = [[] for _ in job.layers]
    start, depths = 0, 1
    for index in range(parallel.virtual):
        is_last_lap = index == parallel.virtual - 1
        for stage, counts in enumerate(job.layers):
            layers = kinds[start : start + counts[index]]
            start += len(layers)
            is_last = is_last_lap and stage == parallel.pipeline - 1
            # With MTP the final norm stays with the decoder's last layer.
            has_final_norm = is_last if settings.mtp_stage is None else bool(layers) and start == len(kinds)
            mtp_layer, depths_in = None, depths
            if is_last_lap and stage == settings.mtp_stage:
                mtp_layer, depths = _mtp_layer(settings, layers, kinds), 1 + (settings.mtp_num_layers or 0)
            chunk = Chunk(index == stage == 0, is_last, layers, has_final_norm, mtp_layer, depths_in, depths)
            stages[stage].append(chunk)
    return [tuple([(chunk, len(list(like))) for chunk, like in groupby(chunks)]) for chunks in stages]


def _mtp_layer(settings: Settings, own: Sequence[Kind], kinds: Sequence[Kind]) -> Kind:
    """MTP copies its chunk's last layer. Where there is none, it has experts if the model has."""
    if own:
        return own[-1]._replace(stays_bf16=False)
    return Kind(kinds[-1].mixer, "moe" if settings.num_experts else "mlp", settings.cp_comm_type[-1], False)


def with_keeper(settings: Settings, chunks: Chunks) -> list[tuple[Chunk, int, bool]]:
    """Marks the last chunk of a stage that has layers. Its backward comes first, so its last offload groups stay."""
    marked = [(chunk, number, False) for chunk, number in chunks]
    if settings.fine_grained_activation_offloading:
        last = max((index for index, (chunk, _) in enumerate(chunks) if chunk.layers or chunk.mtp_layer), default=0)
        chunk, number = chunks[last]
        marked[last] = chunk, 1, True
        if number > 1:
            marked.insert(last, (chunk, number - 1, False))
    return marked
