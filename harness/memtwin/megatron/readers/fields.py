"""From the values of Megatron's `args`, as a log or a run config prints them, back to flags."""

import re
from collections.abc import Collection, Iterator, Mapping

from memtwin.errors import InputError
from memtwin.inputs.argv import FALSE, Written, respell
from memtwin.megatron.job.flags import Flag, flag_table, flags_by_dest
from memtwin.megatron.job.refused import ARCHITECTURES, other_architecture, refuse_deepspeed_fork
from memtwin.megatron.job.versions import EARLIER_DEFAULTS, OLDEST_VERSION, format_version, parse_version
from memtwin.megatron.readers.accounting import flag_of, unknown_field, unknown_fields
from memtwin.megatron.readers.description import Description

Fields = dict[str, str]
"""Values in lower case, as Python prints them, under the names of `args`."""

NOTHING = ("none", "null", "~", "", "[]", "()")
_FORMER_NAMES = {"apply_layernorm_1p": "layernorm_zero_centered_gamma", "use_custom_fsdp": "use_megatron_fsdp"}
_DTYPES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "uint8": "fp8"}
_ATTENTION_BACKENDS = {"1": "flash", "2": "fused", "3": "unfused", "4": "local", "5": "auto"}
# The table of flags dates none before 0.18. These arguments came with the versions before that.
_CAME_WITH = {"use_megatron_fsdp": (0, 14), "cuda_graph_impl": (0, 15), "moe_latent_size": (0, 16), "use_mup": (0, 17)}
_CAME_WITH |= {"pipeline_model_parallel_layout": (0, 13)}


def fields_in(text: str) -> Fields:
    """From words such as `bf16=true`."""
    return dict(re.findall(r"(\w+)=(\S+)", text))


def describe_fields(
    fields: Fields, origin: str, lines: Mapping[str, int] = {}, vocabulary: tuple[str, str] | None = None
) -> Description:
    """The job of all of Megatron's arguments. `vocabulary` is its size before and after padding, if that is known."""
    on, refusal = {name: value for name, value in fields.items() if value not in (*NOTHING, *FALSE)}, ""
    try:
        refuse_deepspeed_fork(origin, set(map(respell, on)))
        refuse_other_architectures(on)
    except InputError as error:
        refusal = str(error)
    # The twin has no use for these, but the model's own training script does.
    others = [
        (flag.name, () if value == "true" else (value,))
        for name, value in on.items()
        if any(name in other.dumped.split() for other in ARCHITECTURES) and (flag := flag_of(name))
    ]
    fields = dict(fields)
    version, warnings = version_from_fields(fields), []
    if version == OLDEST_VERSION and "pipeline_model_parallel_layout" not in fields:
        warnings.append(
            f"{origin} is of a Megatron older than {version}, the oldest that is modelled. It is read as that."
        )
    settle_vocabulary(fields, *(vocabulary or (None, None)))
    gaps = {}
    sizes = (fields.get(name, "none") for name in ("vocab_size", "padded_vocab_size"))
    if all(size in NOTHING for size in sizes) and fields.get("tokenizer_type") != "gpt2bpetokenizer":
        gaps["--vocab-size"] = f"{origin} has no `padded vocab` line, and so does not give the vocabulary's size"
    places = {name: f"{origin}, line {line}" for name, line in lines.items()}
    unknown = {name: unknown_field(name, fields[name], places.get(name, origin)) for name in unknown_fields(fields)}
    return Description(
        [*flags_from_fields(fields), *others],
        world_size=int(size) if re.fullmatch("[0-9]{1,9}", size := fields.get("world_size", "")) else None,
        megatron_version=version,
        kind="dumped",
        gaps=gaps,
        warnings=warnings,
        unknown=unknown,
        places={
            name if name in unknown or not (flag := flag_of(name)) else flag.name: at for name, at in places.items()
        },
        refusal=refusal,
    )


def refuse_other_architectures(fields: Mapping[str, str]) -> None:
    for other in ARCHITECTURES:
        for name in other.dumped.split():
            if fields.get(name, "0") not in (*NOTHING, *FALSE):
                raise other_architecture(f"The argument {name}", other.name)


def flags_from_fields(printed: Mapping[str, str], features: Collection[str] = ()) -> list[Written]:
    """The flags that give these values, with the arguments `features` set besides.

    What has no effect on memory is left out, and with it the user's paths.
    """
    fields = {_FORMER_NAMES.get(name, name): value for name, value in printed.items() if value not in NOTHING}
    if printed.get("position_embedding_type") == "none":
        fields["position_embedding_type"] = "none"
    _undo_validation(fields)
    found = {flag: words for name, value in fields.items() for flag, words in _flag(name, value)}
    on = {*features, *(flag.dest for flag in found)}
    return [(flag.name, words) for flag, words in found.items() if not flag.gates or on.intersection(flag.gates)]


def version_from_fields(printed: Mapping[str, str]) -> str | None:
    """A log names no version. This is the oldest that has all its arguments, if they are enough to tell."""
    spans = [
        flag.versions for dest, flag in flags_by_dest().items() if dest in printed and flag.versions.since[0] < 999
    ]
    if len(spans) < 100 and all(span.until[0] == 999 for span in spans):
        return None
    firsts = [*(span.since for span in spans), *(first for name, first in _CAME_WITH.items() if name in printed)]
    return format_version(max(parse_version(OLDEST_VERSION), *firsts))


def settle_vocabulary(fields: Fields, size: str | None, padded: str | None) -> None:
    """Keep the tokenizer's own size where Megatron's padding follows from it, so that it follows a change of TP."""
    if size:
        # This size already counts the token that some tokenizers add.
        fields["vocab_size"] = size
        if fields.get("tokenizer_type") == "nulltokenizer":
            del fields["tokenizer_type"]
    if padded:
        fields["padded_vocab_size"] = padded
    numbers = [size, fields.get("padded_vocab_size"), fields.get("make_vocab_size_divisible_by", "128")]
    numbers.append(fields.get("tensor_model_parallel_size", "1"))
    if all(re.fullmatch(r"[1-9][0-9]{0,14}", number or "") for number in numbers):
        tokens, rows, divisor, tensor = (int(number or "") for number in numbers)
        if rows == -(-tokens // (divisor * tensor)) * divisor * tensor:
            del fields["padded_vocab_size"]


def _undo_validation(fields: Fields) -> None:
    """Drop what Megatron derived, where as a flag it would be refused, draw a warning or pin a value."""

    def holds(name: str) -> bool:
        return fields.get(name) == "true"

    derived = [dest for dest, flag in flags_by_dest().items() if fields.get(dest, "") == fields.get(flag.follows)]
    # The dump shows what the checkpoint supplied.
    derived += ["use_checkpoint_args", "use_mp_args_from_checkpoint_args"]
    if holds("use_layer_wise_distributed_optimizer"):
        fields["use_distributed_optimizer"] = "true"
    if holds("bf16") and "accumulate_allreduce_grads_in_fp32" in fields:
        fields["grad_reduce_in_bf16"] = "false" if holds("accumulate_allreduce_grads_in_fp32") else "true"
        derived.append("accumulate_allreduce_grads_in_fp32")
    chunks = fields.get("virtual_pipeline_model_parallel_size", "1")
    if fields.keys().isdisjoint(["pipeline_model_parallel_layout", "num_layers_per_virtual_pipeline_stage"]):
        if chunks != "1":
            fields["num_virtual_stages_per_pipeline_rank"] = chunks
        elif "num_virtual_stages_per_pipeline_rank" not in fields:
            derived.append("overlap_p2p_comm")
    if not holds("sequence_parallel") and fields.get("tensor_parallel_num_sequence_shards") == "1":
        derived.append("tensor_parallel_num_sequence_shards")
    if not holds("group_query_attention"):
        derived.append("num_query_groups")
    if fields.get("recompute_granularity") != "selective":
        derived.append("recompute_modules")
    for name in derived:
        fields.pop(name, None)


def _flag(dest: str, value: str) -> Iterator[tuple[Flag, tuple[str, ...]]]:
    """The flag that gives this value, unless that is the default in every version."""
    if not (flag := flag_of(dest)) or not flag.dest:
        return
    words = _words(flag, value)
    default = flag.default if isinstance(flag.default, tuple) else [flag.default]
    if words == tuple(str(item).lower() for item in default) and all(dest != old for old, _, _ in EARLIER_DEFAULTS):
        return
    if flag.is_switch and value in ("true", "false"):
        kind = "on" if value == "true" else "off"
        yield from ((each, ()) for each in flag_table().values() if each.dest == flag.dest and each.kind == kind)
    else:
        yield flag, words


def _words(flag: Flag, value: str) -> tuple[str, ...]:
    if flag.dest.endswith("_pattern"):
        return (value.upper(),)
    if flag.dest == "attention_backend" and value in _ATTENTION_BACKENDS:
        return (_ATTENTION_BACKENDS[value],)
    if flag.kind == "layout":
        return (value.replace("e", "E").replace("l", "L"),)
    if flag.kind in ("expr", "pair", "any"):
        return (value,)
    # An enum prints as `attnbackend.auto`, and in a list as `<cudagraphscope.attn: 1>`.
    value = re.sub(r"<[a-z]+\.(\w+): \w+>", r"\1", value)
    words = re.findall(r"""[^\s,\[\]()'"]+""", value) if flag.is_list else [value.strip("'\"")]
    words = [_DTYPES.get(word[6:], word) if word.startswith("torch.") else word for word in words]
    return tuple(word.removeprefix("attnbackend.") for word in words)
