"""Which layers, and which ends of the model, each chunk of a pipeline stage holds."""

from collections.abc import Iterable, Sequence
from itertools import cycle, groupby
from typing import NamedTuple

from memtwin.megatron.job import Job, Settings


class Kind(NamedTuple):
    """All that tells one layer of a model from another."""

    mixer: str
    feed_forward: str
    """Rows of the two tables in `modules/layer.py`. A hybrid's layer has only one of them, and the other is empty."""
    cp_comm_type: str
    stays_bf16: bool
    """It is exempt from the model's FP8 or FP4."""
    changes: tuple[tuple[str, object], ...] = ()
    """The settings that it has in place of the model's."""


NO_OVERLAP = "tp_comm_overlap", False
"""TE has no overlap buffer for MTP's first linear layer, and on meeting that Megatron turns overlap off."""
_SYMBOLS = {
    "M": ("mamba", ""),
    "G": ("gated_delta_net", ""),
    "*": ("attention", ""),
    "+": ("latent_attention", ""),
    "D": ("sparse_attention", ""),
    "-": ("", "mlp"),
    "E": ("", "moe"),
}
"""The layers of `--hybrid-layer-pattern`."""


class Chunk(NamedTuple):
    """All that tells one chunk's memory from another's."""

    is_first: bool
    is_last: bool
    layers: tuple[Kind, ...]
    has_final_norm: bool
    mtp_layers: tuple[Kind, ...] = ()
    """Those of one depth."""
    depths_in: int = 1
    depths_out: int = 1
    """Sets of hidden states that come in and go out: from the MTP layers on, one for each depth."""

    @property
    def has_embedding(self) -> bool:
        return self.is_first or bool(self.mtp_layers)


Chunks = tuple[tuple[Chunk, int], ...]
"""A stage's chunks in order, like neighbours given once with their number."""


def layer_kinds(settings: Settings) -> tuple[Kind, ...]:
    count = settings.num_layers
    in_bf16 = [False] * count
    if settings.first_last_layers_bf16:
        inner = range(settings.num_layers_at_start_in_bf16, count - settings.num_layers_at_end_in_bf16)
        in_bf16 = [number not in inner for number in range(count)]
    columns = list(zip(_blocks(settings), cycle(settings.cp_comm_type), in_bf16, _changes(settings)))
    kinds = {fields: Kind(*fields[0], fields[1], fields[2], fields[3]) for fields in set(columns)}
    return tuple([kinds[fields] for fields in columns])


def _all_but_every(frequency: int | tuple[int, ...], count: int) -> Sequence[int]:
    """For each layer, whether it is not among every so many. A list says so itself."""
    return frequency if isinstance(frequency, tuple) else [number % frequency for number in range(1, count + 1)]


def _blocks(settings: Settings) -> Iterable[tuple[str, str]]:
    if settings.hybrid_layer_pattern:
        return [_SYMBOLS[symbol] for symbol in settings.hybrid_layer_pattern.partition("/")[0] if symbol != "|"]
    count, frequency = settings.num_layers, settings.moe_layer_freq
    usual = "latent_attention" if settings.multi_latent_attention else "attention"
    if settings.experimental_attention_variant == "dsa" and settings.multi_latent_attention:
        mixers = ["sparse_attention"] * count
    elif settings.linear_attention_freq:
        are_linear = _all_but_every(settings.linear_attention_freq, count)
        mixers = ["gated_delta_net" if is_linear else usual for is_linear in are_linear]
    else:
        mixers = [usual] * count
    if not settings.num_experts:
        feed_forwards = ["mlp"] * count
    elif isinstance(frequency, tuple):
        feed_forwards = ["moe" if has_experts else "mlp" for has_experts in frequency]
    else:
        feed_forwards = ["mlp" if number % frequency else "moe" for number in range(count)]
    return zip(mixers, feed_forwards, strict=True)


def _changes(settings: Settings) -> list[tuple[tuple[str, object], ...]]:
    count = settings.num_layers
    changes: list[tuple[tuple[str, object], ...]] = [()] * count
    if settings.window_attn_skip_freq:
        whole = (
            ("window_size", None),
            ("kv_channels", settings.global_kv_channels or settings.kv_channels),
            ("num_query_groups", settings.num_global_query_groups or settings.num_query_groups),
        )
        changes = [() if has_window else whole for has_window in _all_but_every(settings.window_attn_skip_freq, count)]
    if frequency := settings.no_rope_freq:
        for number in range(count):
            if frequency[number] if isinstance(frequency, tuple) else (number + 1) % frequency == 0:
                changes[number] += (("position_embedding_type", "none"),)
    return changes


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
            ends_decoder = bool(layers) and start == len(kinds)
            has_final_norm = is_last if settings.mtp_stage is None or settings.hybrid_layer_pattern else ends_decoder
            mtp_layers: tuple[Kind, ...] = ()
            depths_in = depths
            if is_last_lap and stage == settings.mtp_stage:
                mtp_layers, depths = _mtp_layers(settings, layers, kinds), 1 + (settings.mtp_num_layers or 0)
                if settings.tp_comm_overlap:
                    mtp_layers = tuple([each._replace(changes=(*each.changes, NO_OVERLAP)) for each in mtp_layers])
            chunk = Chunk(index == stage == 0, is_last, layers, has_final_norm, mtp_layers, depths_in, depths)
            stages[stage].append(chunk)
    return [tuple([(chunk, len(list(like))) for chunk, like in groupby(chunks)]) for chunks in stages]


def _mtp_layers(settings: Settings, own: Sequence[Kind], kinds: Sequence[Kind]) -> tuple[Kind, ...]:
    """A GPT's MTP copies its chunk's last layer. Where there is none, it has experts if the model has."""
    if settings.hybrid_layer_pattern:
        # Its layers are numbered from 1, and so have the window and RoPE of the decoder's first layers.
        depth = zip(settings.hybrid_layer_pattern.rpartition("/")[2], cycle(kinds))
        return tuple([Kind(*_SYMBOLS[symbol], settings.cp_comm_type[0], False, like.changes) for symbol, like in depth])
    if own:
        # Its layer has the number 1, and so that layer's window and RoPE.
        return (own[-1]._replace(stays_bf16=False, changes=kinds[0].changes),)
    feed_forward = "moe" if settings.num_experts else "mlp"
    return (Kind(kinds[-1].mixer, feed_forward, settings.cp_comm_type[-1], False, kinds[0].changes),)


def with_keeper(settings: Settings, chunks: Chunks) -> list[tuple[Chunk, int, bool]]:
    """Marks the last chunk of a stage that has layers. Its backward comes first, so its last offload groups stay."""
    marked = [(chunk, number, False) for chunk, number in chunks]
    if settings.fine_grained_activation_offloading:
        last = max((index for index, (chunk, _) in enumerate(chunks) if chunk.layers or chunk.mtp_layers), default=0)
        chunk, number = chunks[last]
        marked[last] = chunk, 1, True
        if number > 1:
            marked.insert(last, (chunk, number - 1, False))
    return marked
