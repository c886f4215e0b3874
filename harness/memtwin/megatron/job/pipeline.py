"""How the transformer layers are split among the chunks of the pipeline stages."""

import re

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_LAYOUT_LENGTH
from memtwin.megatron.job.arguments import Args, flags_on

Layers = tuple[tuple[int, ...], ...]

_LAYOUT = "--pipeline-model-parallel-layout"
_PER_CHUNK = "--num-layers-per-virtual-pipeline-stage"
_CHUNKS = "--num-virtual-stages-per-pipeline-rank"
_FIRST = "--decoder-first-pipeline-num-layers"
_LAST = "--decoder-last-pipeline-num-layers"
_EMBEDDING = "--account-for-embedding-in-pipeline-split"
_LOSS = "--account-for-loss-in-pipeline-split"
_CONFLICTS = (
    ((_LAYOUT,), (_PER_CHUNK, _CHUNKS, _FIRST, _LAST, _EMBEDDING, _LOSS), "The layout alone places every layer."),
    ((_PER_CHUNK,), (_CHUNKS,), "Keep one."),
    ((_PER_CHUNK,), (_FIRST, _LAST), f"Interleave uneven stages with {_CHUNKS}."),
    ((_FIRST, _LAST), (_EMBEDDING, _LOSS), "Keep one way of giving the first and last stages fewer layers."),
)


def split_layers(args: Args) -> Layers:
    """`layers[stage][chunk]`. Adds `mtp_stage` to `args`."""
    _refuse_mixed_splits(args)
    args.mtp_stage = args.pipeline_model_parallel_size - 1 if args.mtp_num_layers else None
    if args.pipeline_model_parallel_layout is not None:
        return _from_layout(args)

    uneven = args.decoder_first_pipeline_num_layers or args.decoder_last_pipeline_num_layers
    stages = _uneven_stages(args) if uneven else _even_stages(args)
    chunks = args.num_virtual_stages_per_pipeline_rank or 1
    if per_chunk := args.num_layers_per_virtual_pipeline_stage:
        if stages[0] % per_chunk:
            raise InputError(f"{_PER_CHUNK} {per_chunk} must divide the {stages[0]} layers of each pipeline stage.")
        chunks = stages[0] // per_chunk
    for count in stages:
        if count % chunks:
            raise InputError(f"{_CHUNKS} {chunks} must divide the layers of every pipeline stage, but one has {count}.")

    layers = [[count // chunks] * chunks for count in stages]
    if args.account_for_embedding_in_pipeline_split:
        layers[0][0] -= 1
    if args.account_for_loss_in_pipeline_split:
        layers[-1][-1] -= 1
    return tuple(map(tuple, layers))


def _refuse_mixed_splits(args: Args) -> None:
    given = {
        _LAYOUT: args.pipeline_model_parallel_layout,
        _PER_CHUNK: args.num_layers_per_virtual_pipeline_stage,
        _CHUNKS: args.num_virtual_stages_per_pipeline_rank,
        _FIRST: args.decoder_first_pipeline_num_layers,
        _LAST: args.decoder_last_pipeline_num_layers,
        _EMBEDDING: args.account_for_embedding_in_pipeline_split,
        _LOSS: args.account_for_loss_in_pipeline_split,
    }
    for these, those, way_out in _CONFLICTS:
        for this in filter(given.get, these):
            for that in filter(given.get, those):
                raise InputError(f"{this} cannot be used with {that}. {way_out}")


def _even_stages(args: Args) -> list[int]:
    pipeline = args.pipeline_model_parallel_size
    extra = flags_on(args, "account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
    total = args.num_layers + len(extra)
    if total % pipeline:
        counted = f" ({total} with {' and '.join(extra)})" if extra else ""
        raise InputError(
            f"--num-layers {args.num_layers}{counted} must be a multiple of --pipeline-model-parallel-size "
            f"{pipeline}. Change one, or split unevenly with {_FIRST}, {_LAST} or {_LAYOUT}."
        )
    return [total // pipeline] * pipeline


def _uneven_stages(args: Args) -> list[int]:
    first = [count for count in [args.decoder_first_pipeline_num_layers] if count]
    last = [count for count in [args.decoder_last_pipeline_num_layers] if count]
    layers_left = args.num_layers - sum(first + last)
    stages_left = args.pipeline_model_parallel_size - len(first + last)
    if layers_left == stages_left == 0:
        return first + last
    if layers_left <= 0 or stages_left <= 0 or layers_left % stages_left:
        given = " and ".join([f"{_FIRST} {count}" for count in first] + [f"{_LAST} {count}" for count in last])
        raise InputError(
            f"With {given}, --num-layers {args.num_layers} and --pipeline-model-parallel-size "
            f"{args.pipeline_model_parallel_size} leave {layers_left} layers for {stages_left} other stages. "
            "Choose counts that leave each of those the same number, and at least one."
        )
    return first + [layers_left // stages_left] * stages_left + last


def _from_layout(args: Args) -> Layers:
    layout = _expand(args.pipeline_model_parallel_layout)
    pipeline = args.pipeline_model_parallel_size
    chunks, symbols = layout.split("|"), layout.replace("|", "")
    if stray := re.search("[^EtmL]", symbols):
        raise InputError(f"{_LAYOUT} has a stray {stray[0]!r}. It is made of E, t, m, L, |, x*N and (...)*N.")
    if not re.fullmatch("Et*m*L", symbols):
        raise InputError(f"{_LAYOUT} must run from one E through the t layers and any m layers to one L.")
    if symbols.count("t") != args.num_layers:
        raise InputError(f"{_LAYOUT} has {symbols.count('t')} t layers, but --num-layers is {args.num_layers}.")
    if symbols.count("m") != (args.mtp_num_layers or 0):
        raise InputError(
            f"{_LAYOUT} has {symbols.count('m')} m layers, but --mtp-num-layers is {args.mtp_num_layers or 0}."
        )
    if len(chunks) % pipeline:
        raise InputError(
            f"{_LAYOUT} has {len(chunks)} parts between its | signs, which must be a multiple of "
            f"--pipeline-model-parallel-size {pipeline}."
        )
    if args.mtp_num_layers:
        args.mtp_stage = next(index for index, chunk in enumerate(chunks) if "m" in chunk) - len(chunks) + pipeline
        if args.mtp_stage < 0 or sum("m" in chunk for chunk in chunks) > 1:
            raise InputError(f"{_LAYOUT} must have all its m layers in one part, the last of its pipeline stage.")
    return tuple(tuple(chunk.count("t") for chunk in chunks[stage::pipeline]) for stage in range(pipeline))


def _expand(layout: str) -> str:
    """Write out `(tt|)*3`, and then `t*3`. Groups do not nest."""
    layout = layout.replace(",", "")
    length = len(layout)

    def repeat(match: re.Match[str]) -> str:
        nonlocal length
        length += len(match[1]) * int(match[2]) - len(match[0])
        if length > MAX_LAYOUT_LENGTH:
            raise InputError(f"{_LAYOUT} expands beyond the limit of {MAX_LAYOUT_LENGTH:,} characters.")
        return match[1] * int(match[2])

    for repetition in (r"\(([^()]+)\)\*(\d{1,18})", r"(.)\*(\d{1,18})"):
        layout = re.sub(repetition, repeat, layout)
    return layout
