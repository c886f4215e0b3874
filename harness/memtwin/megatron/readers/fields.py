"""From the values of Megatron's `args`, as a log or a run config prints them, back to flags."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

from memtwin.megatron.job.argv import Written
from memtwin.megatron.job.flags import Flag, defaults, flag_table
from memtwin.megatron.job.versions import EARLIER_DEFAULTS, NEWEST_VERSION, format_version, parse_version

Fields = dict[str, str]
"""Values in lower case, as Python prints them, under the names of `args`."""

NOTHING = ("none", "null", "~", "", "[]", "()")
_FORMER_NAMES = {"apply_layernorm_1p": "layernorm_zero_centered_gamma", "use_custom_fsdp": "use_megatron_fsdp"}
_DTYPES = {"float32": "fp32", "float": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16", "uint8": "fp8"}
# Arguments that only other architectures set. The rest of theirs have values in a GPT's dump too.
_OTHER_ARCHITECTURES = (
    *("is_hybrid_model", "hybrid_layer_pattern", "hybrid_override_pattern"),
    *("decoder_num_layers", "vision_pretraining", "retro_add_retriever"),
)
# Megatron fills in each of these from the other, and they must follow it if a flag changes that.
_COPIES = {
    "encoder_num_layers": "num_layers",
    "encoder_seq_length": "seq_length",
    "max_seq_length_per_sample": "seq_length",
    "tensor_parallel_num_weight_shards": "tensor_model_parallel_size",
    "tensor_parallel_num_sequence_shards": "tensor_model_parallel_size",
    "expert_tensor_parallel_num_weight_shards": "expert_tensor_parallel_size",
    "expert_tensor_parallel_size": "tensor_model_parallel_size",
    "moe_router_aux_loss_fusion": "moe_router_fusion",
    "microbatch_group_size_per_vp_stage": "pipeline_model_parallel_size",
}
_UNDATED_VERSION = (0, 17)


@cache
def flags_by_dest() -> Mapping[str, list[Flag]]:
    found = defaultdict(list)
    for flag in dict.fromkeys(flag_table().values()):
        if flag.dest:
            found[flag.dest].append(flag)
    return dict(found)


def flags_from_fields(printed: Mapping[str, str]) -> list[Written]:
    """The flags that give these values. What has no effect on memory is left out, and with it the user's paths."""
    fields = {_FORMER_NAMES.get(name, name): value for name, value in printed.items() if value not in NOTHING}
    if printed.get("position_embedding_type") == "none":
        fields["position_embedding_type"] = "none"
    _undo_validation(fields)
    others = (name for name in _OTHER_ARCHITECTURES if fields.get(name, "false") not in ("false", "0"))
    found = {flag: words for name, value in fields.items() for flag, words in _flag(name, value)}
    features = {flag.dest for flag in found}
    return [
        *(("--" + name.replace("_", "-"), ()) for name in others),
        *((flag.name, words) for flag, words in found.items() if not flag.gates or features.intersection(flag.gates)),
    ]


def version_from_fields(printed: Mapping[str, str]) -> str | None:
    """A log names no version, but a whole dump lists the arguments that its version has."""
    flags = [same for name, same in flags_by_dest().items() if name in printed]
    if len(flags) < len(flags_by_dest()) / 3:
        return None
    return format_version(max(_UNDATED_VERSION, *(min(flag.versions.since for flag in same) for same in flags)))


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

    derived = [name for name, source in _COPIES.items() if name in fields and fields[name] == fields.get(source)]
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
    default = defaults(parse_version(NEWEST_VERSION)).get(dest)
    always = any(dest == changed for changed, _, _ in EARLIER_DEFAULTS)
    for flag in flags_by_dest().get(dest, ()):
        if flag.is_switch and value in ("true", "false"):
            if (flag.kind == "on") == (value == "true") and (always or default != (value == "true")):
                yield flag, ()
            continue
        words = _words(flag, value)
        usual = tuple(str(item).lower() for item in (default if isinstance(default, tuple) else [default]))
        if always or words != usual:
            yield flag, words
        return


def _words(flag: Flag, value: str) -> tuple[str, ...]:
    if flag.kind == "layout":
        return (value.replace("e", "E").replace("l", "L"),)
    if flag.kind in ("expr", "pair", "any"):
        return (value,)
    # An enum prints as `attnbackend.auto`, and in a list as `<cudagraphscope.attn: 1>`.
    value = re.sub(r"<[a-z]+\.(\w+): \w+>", r"\1", value)
    words = re.findall(r"""[^\s,\[\]()'"]+""", value) if flag.is_list else [value.strip("'\"")]
    words = [_DTYPES.get(word[6:], word) if word.startswith("torch.") else word for word in words]
    return tuple(word.removeprefix("attnbackend.") for word in words)
