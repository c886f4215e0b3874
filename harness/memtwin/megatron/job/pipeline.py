"""How the transformer layers are split among the chunks of the pipeline stages."""

import re

from memtwin.errors import InputError, RefusedError
from memtwin.inputs.limits import MAX_LAYOUT_LENGTH
from memtwin.megatron.job.arguments import Args, flags_on, refusal
from memtwin.megatron.job.flags import flags_by_dest

Layers = tuple[tuple[int, ...], ...]

_LAYOUT = "--pipeline-model-parallel-layout"
_FIRST, _LAST = "decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers"
_PER_CHUNK, _CHUNKS = "num_layers_per_virtual_pipeline_stage", "num_virtual_stages_per_pipeline_rank"
_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_CONFLICTS = (
    (
        ["pipeline_model_parallel_layout"],
        [_PER_CHUNK, _CHUNKS, _FIRST, _LAST, *_ENDS],
        "The layout places every layer.",
    ),
    (
        ["hybrid_layer_pattern"],
        ["pipeline_model_parallel_layout", _PER_CHUNK, _CHUNKS, *_ENDS],
        "Put a | in the pattern between each chunk and the next.",
    ),
    ([_PER_CHUNK], [_CHUNKS], "Keep one."),
    ([_PER_CHUNK], [_FIRST, _LAST], "Interleave uneven stages with --num-virtual-stages-per-pipeline-rank."),
    ([_FIRST, _LAST], _ENDS, "Keep one way of giving the first and last stages fewer layers."),
)


def split_layers(args: Args) -> Layers:
    """`layers[stage][chunk]`. Adds `mtp_stage` to `args`."""
    for these, those, way_out in _CONFLICTS:
        for this in these:
            if getattr(args, this) and (others := flags_on(args, *those)):
                raise RefusedError(f"{flags_by_dest()[this].name} cannot be used with {others[0]}. {way_out}")
    args.mtp_stage = args.pipeline_model_parallel_size - 1 if args.mtp_num_layers else None
    if args.pipeline_model_parallel_layout is not None:
        return _from_layout(args)
    if "|" in (args.hybrid_layer_pattern or ""):
        return _from_pattern(args)

    uneven = args.decoder_first_pipeline_num_layers or args.decoder_last_pipeline_num_layers
    stages = _uneven_stages(args) if uneven else _even_stages(args)
    chunks = args.num_virtual_stages_per_pipeline_rank or 1
    if per_chunk := args.num_layers_per_virtual_pipeline_stage:
        if stages[0] % per_chunk:
            raise refusal(args, f"<{_PER_CHUNK}> must divide the {stages[0]} layers of each pipeline stage.")
        chunks = stages[0] // per_chunk
    for count in stages:
        if count % chunks:
            raise refusal(args, f"<{_CHUNKS}> must divide the layers of every pipeline stage, but one has {count}.")

    layers = [[count // chunks] * chunks for count in stages]
    if args.account_for_embedding_in_pipeline_split:
        layers[0][0] -= 1
    if args.account_for_loss_in_pipeline_split:
        layers[-1][-1] -= 1
    return tuple(map(tuple, layers))


def _even_stages(args: Args) -> list[int]:
    pipeline, extra = args.pipeline_model_parallel_size, flags_on(args, *_ENDS)
    total = args.num_layers + len(extra)
    if total % pipeline:
        counted = f" ({total} with {' and '.join(extra)})" if extra else ""
        uneven = f"with --decoder-first-pipeline-num-layers, --decoder-last-pipeline-num-layers or {_LAYOUT}"
        if args.hybrid_layer_pattern:
            uneven = "with a | between the stages in --hybrid-layer-pattern"
        raise refusal(args, f"<num_layers>{counted} must be a multiple of <pp>. Change one, or split them {uneven}.")
    return [total // pipeline] * pipeline


def _uneven_stages(args: Args) -> list[int]:
    first = [args.decoder_first_pipeline_num_layers] if args.decoder_first_pipeline_num_layers else []
    last = [args.decoder_last_pipeline_num_layers] if args.decoder_last_pipeline_num_layers else []
    layers_left = args.num_layers - sum(first + last)
    stages_left = args.pipeline_model_parallel_size - len(first + last)
    if layers_left == stages_left == 0:
        return first + last
    if layers_left <= 0 or stages_left <= 0 or layers_left % stages_left:
        given = " and ".join(f"<{dest}>" for dest in (_FIRST, _LAST) if getattr(args, dest))
        problem = f"With {given}, <num_layers> and <pp> leave {layers_left} layers for {stages_left} other stages."
        raise refusal(args, f"{problem} Choose counts that leave each of those the same number, and at least one.")
    return first + [layers_left // stages_left] * stages_left + last


def _from_pattern(args: Args) -> Layers:
    pipeline, counts = args.pipeline_model_parallel_size, args.hybrid_layer_pattern.partition("/")[0].split("|")
    if uneven := flags_on(args, _FIRST, _LAST):
        raise RefusedError(f"{uneven[0]} cannot be used with a | in --hybrid-layer-pattern. Keep one.")
    if len(counts) % pipeline:
        raise refusal(args, f"--hybrid-layer-pattern has {len(counts)} parts, which must be a multiple of <pp>.")
    return tuple([tuple(map(len, counts[stage::pipeline])) for stage in range(pipeline)])


def _from_layout(args: Args) -> Layers:
    layout = _expand(args.pipeline_model_parallel_layout)
    pipeline = args.pipeline_model_parallel_size
    chunks, symbols = layout.split("|"), layout.replace("|", "")
    if stray := re.search("[^EtmL]", symbols):
        raise InputError(f"{_LAYOUT} has a stray {stray[0]!r}. It is made of E, t, m, L, |, x*N and (...)*N.")
    if not re.fullmatch("Et*m*L", symbols):
        raise InputError(f"{_LAYOUT} must run from one E through the t layers and any m layers to one L.")
    for symbol, name, count in (("t", "--num-layers", args.num_layers), ("m", "--mtp-num-layers", args.mtp_num_layers)):
        if symbols.count(symbol) != (count or 0):
            raise RefusedError(f"{_LAYOUT} has {symbols.count(symbol)} {symbol} layers, but {name} is {count or 0}.")
    if len(chunks) % pipeline:
        raise refusal(args, f"{_LAYOUT} has {len(chunks)} parts between its | signs, which must be a multiple of <pp>.")
    if args.mtp_num_layers:
        first, last = (layout.count("|", 0, place) for place in (layout.index("m"), layout.rindex("m")))
        args.mtp_stage = first - len(chunks) + pipeline
        if args.mtp_stage < 0 or first != last:
            raise RefusedError(f"{_LAYOUT} must have all its m layers in one part, the last of its pipeline stage.")
    counts = tuple([chunk.count("t") for chunk in chunks])
    return tuple([counts[stage::pipeline] for stage in range(pipeline)])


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
