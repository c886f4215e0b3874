"""From flags as text to typed arguments under the names of Megatron's `args`."""

import math
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_INTEGER
from memtwin.megatron.job.flags import Flag, defaults, flag_table
from memtwin.megatron.job.versions import Version

Args = SimpleNamespace

_VARIABLE = re.compile(r"\$[{(A-Za-z_0-9]")
_SPEC_ARCHITECTURES = {"mamba": "Mamba or hybrid", "hybrid": "Mamba or hybrid", "bert": "BERT", "t5": "T5"}


class Parsed(NamedTuple):
    args: Args
    active: dict[Flag, Any]
    """The given flags that bear on memory, with their values. A flag whose feature is off is not among them."""
    unmodelled: tuple[str, ...]


def parse_arguments(flags: Mapping[str, tuple[str, ...]], version: Version) -> Parsed:
    table, default = flag_table(), defaults(version)
    given = [table[name] for name in flags]
    for flag in given:
        # Old versions described a plain GPT with ratios and encoder sizes of zero.
        if flag.effect == "architecture" and flags[flag.name] not in (("0",), ("0.0",)):
            raise _other_architecture(flag.name, flag.architecture)

    values = dict(default)
    active: dict[Flag, Any] = {}
    last_for_dest = {flag.dest: flag for flag in given if flag.dest}
    # A feature's own flag is read before the flags that only it gives a meaning.
    for flag in sorted(last_for_dest.values(), key=lambda flag: bool(flag.gates)):
        if not flag.gates or any(is_set(values, gate, version) for gate in flag.gates):
            values[flag.dest] = active[flag] = _parse(flag, flags[flag.name])

    args = Args(**values)
    _refuse_other_architectures(args)
    unmodelled = tuple(flag.name for flag in active if _is_unmodelled(flag, values, version))
    return Parsed(args, active, unmodelled)


def is_set(values: Mapping[str, object], dest: str, version: Version) -> bool:
    """Whether an argument is away from its default. No experts, or no MTP layers, is the default too."""
    value = values[dest]
    return value != defaults(version)[dest] and not (value == 0 and dest in ("num_experts", "mtp_num_layers"))


def _is_unmodelled(flag: Flag, values: Mapping[str, Any], version: Version) -> bool:
    value = values[flag.dest]
    if flag.effect == "unmodelled":
        if flag.dest == "hierarchical_context_parallel_sizes":
            return "a2a+p2p" in values["cp_comm_type"]
        return is_set(values, flag.dest, version)
    if flag.dest in ("sft", "dataloader_inter_document_masking"):
        # Unfused attention pads every document to the longest, so its size depends on the data.
        return values["attention_backend"] == "unfused" or not (values["bf16"] or values["fp16"])
    if flag.dest in ("fine_grained_activation_offloading", "overlap_moe_expert_parallel_comm"):
        return bool(values["recompute_granularity"] == "full")
    is_read = {
        "cp_comm_type": values["context_parallel_size"] > 1,
        "cross_entropy_fusion_impl": values["cross_entropy_loss_fusion"],
        "recompute_modules": values["recompute_granularity"] == "selective" or values["recompute_activations"],
    }.get(flag.dest, True)
    return bool(is_read and flag.modelled and set(value if flag.is_list else [value]) - set(flag.modelled))


def _parse(flag: Flag, words: tuple[str, ...]) -> object:
    text = " ".join(words)
    if flag.kind == "any":
        return text
    if _VARIABLE.search(text):
        raise InputError(
            f"{flag.name} is {_quote(text)}, and bears on memory. memtwin expands no variables: "
            f"write the value itself, or override it with {flag.name} on the command line."
        )
    if flag.is_switch:
        if words:
            raise InputError(f"{flag.name} is a switch: it can be true or false, but not {_quote(text)}.")
        return flag.kind == "on"
    if not text and flag.kind[-1] != "*":
        raise InputError(f"{flag.name} needs a value.")
    if flag.is_list:
        return tuple(_parse_item(flag, word) for word in words)
    if len(words) > 1:
        raise InputError(f"{flag.name} takes one value, but has {len(words)}: {_quote(text)}.")
    return _parse_item(flag, text)


def _parse_item(flag: Flag, text: str) -> object:
    if flag.choices and text not in flag.choices:
        raise InputError(f"{flag.name} cannot be {_quote(text)}. Choose from {', '.join(flag.choices)}.")
    # In a probe's command line, such a value would be a flag of its own.
    if re.match(r"-(?![\d.])", text):
        raise InputError(f"{flag.name} cannot be {_quote(text)}, which looks like a flag. Give each flag its own line.")
    match flag.item_kind:
        case "int":
            return _number(flag, text, int, "a whole number")
        case "float":
            return _number(flag, text, float, "a number")
        case "pair" if not re.fullmatch(r"-?\d+,-?\d+", text):
            raise InputError(f"{flag.name} must be two whole numbers such as 4096,0, not {_quote(text)}.")
        # Megatron evaluates these, so nothing but a list expression may reach a probe.
        case "expr" if not re.fullmatch(r"[\d,+*()\[\]]+", text) or "**" in text:
            raise InputError(f"{flag.name} must be a number or a list such as [0]*3+[1]*58, not {_quote(text)}.")
        case "expr" if re.fullmatch(r"\d{1,9}", text):
            return int(text)
    return text


def _number(flag: Flag, text: str, convert: type[int] | type[float], what: str) -> float:
    try:
        number = convert(text)
    except ValueError:
        number = math.nan
    if number != number:  # math.isnan overflows on a huge integer
        raise InputError(f"{flag.name} must be {what}, not {_quote(text)}.")
    if abs(number) > MAX_INTEGER:
        raise InputError(f"{flag.name} is {_quote(text)}, beyond the limit of {MAX_INTEGER:,}.")
    return number


def _quote(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def _refuse_other_architectures(args: Args) -> None:
    if args.position_embedding_type == "relative":
        raise _other_architecture("--position-embedding-type relative", "T5")
    if args.encoder_seq_length and args.decoder_seq_length:
        raise _other_architecture("--encoder-seq-length with --decoder-seq-length", "T5")
    if (args.tokenizer_type or "").startswith("BertWordPiece"):
        raise _other_architecture(f"--tokenizer-type {args.tokenizer_type}", "BERT or T5")
    for word in re.split(r"[\W_]+", (args.spec or "").lower()):
        if word in _SPEC_ARCHITECTURES:
            raise _other_architecture(f"--spec {args.spec}", _SPEC_ARCHITECTURES[word])


def _other_architecture(flags: str, architecture: str) -> InputError:
    return InputError(f"{flags} belongs to a {architecture} model. memtwin covers GPT-style decoders only.")
