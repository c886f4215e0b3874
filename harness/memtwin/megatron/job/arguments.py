"""From flags as text to typed arguments under the names of Megatron's `args`."""

import math
import re
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import NamedTuple

from memtwin.errors import InputError, RefusedError
from memtwin.inputs.limits import MAX_INTEGER
from memtwin.megatron.job.flags import Flag, defaults, flag_table, flags_by_dest
from memtwin.megatron.job.refused import other_architecture, refuse_named_architecture
from memtwin.megatron.job.versions import Version

Args = SimpleNamespace

SIZES = {"tp": "tensor_model_parallel_size", "cp": "context_parallel_size", "pp": "pipeline_model_parallel_size"}
SIZES |= {"ep": "expert_model_parallel_size", "etp": "expert_tensor_parallel_size"}
# The arguments of which it depends on others whether the twin follows them.
_UNMODELLED_IF: dict[str, Callable[[Args], object]] = {
    "hierarchical_context_parallel_sizes": lambda args: "a2a+p2p" in args.cp_comm_type,
    **dict.fromkeys(
        ("sft", "dataloader_inter_document_masking"),
        # Unfused attention pads every document to the longest, so its size depends on the data.
        lambda args: args.attention_backend == "unfused" or not (args.bf16 or args.fp16),
    ),
    "spec": lambda args: not re.search(r"megatron\.core\.\S+\W+(hybrid|mamba)_stack_spec\b", args.spec),
    # These jobs fall to the backends that hold every score, where the twin leaves the sinks' column out.
    "softmax_type": lambda args: args.softmax_type != "vanilla" and _holds_scores(args),
    # Gated DeltaNet then runs on other kernels.
    "deterministic_mode": lambda args: args.linear_attention_freq or "G" in (args.hybrid_layer_pattern or ""),
    # Megatron gives TE's graphs an input in bf16, whatever the model's dtype, and the layers after them get fp32.
    # And TE will not capture modules on which Megatron-FSDP has its hooks.
    "cuda_graph_impl": lambda args: (
        args.cuda_graph_impl == "transformer_engine" and (not args.bf16 or args.use_megatron_fsdp)
    ),
    # In fp32 the optimizer then steps dequantized copies of the weights.
    "fp8_param_gather": lambda args: args.fp8_recipe in ("blockwise", "mxfp8") and not (args.bf16 or args.fp16),
    "fine_grained_activation_offloading": lambda args: args.recompute_granularity == "full",
    "overlap_moe_expert_parallel_comm": lambda args: args.recompute_granularity == "full",
    # Only the op fuser's kernel reads interleaved channels in place.
    "moe_mlp_glu_interleave_size": lambda args: not args.use_transformer_engine_op_fuser,
    "lora_rank": lambda args: args.use_transformer_engine_op_fuser or args.cuda_graph_impl != "none",
    # The twin has adapters for tensor-parallel linear layers, which these are not.
    "lora_target_modules": lambda args: re.search("router|output_layer", " ".join(args.lora_target_modules)),
}
# Otherwise Megatron does not look at the value.
_READ_IF: dict[str, Callable[[Args], object]] = {
    "cp_comm_type": lambda args: args.context_parallel_size > 1,
    "cross_entropy_fusion_impl": lambda args: args.cross_entropy_loss_fusion,
    "fp8_recipe": lambda args: args.fp8,
    "recompute_modules": lambda args: args.recompute_granularity == "selective" or args.recompute_activations,
}


class Parsed(NamedTuple):
    args: Args
    active: list[Flag]
    """The given flags that bear on memory. A flag whose feature is off is not among them."""
    unmodelled: tuple[str, ...]


def parse_arguments(flags: Mapping[str, tuple[str, ...]], version: Version) -> Parsed:
    table = flag_table()
    last_for_dest = {}
    for name, words in flags.items():
        flag = table[name]
        if flag.dest:
            last_for_dest[flag.dest] = flag
        # Old versions described a plain GPT with ratios and encoder sizes of zero.
        elif flag.architecture and words not in (("0",), ("0.0",)):
            raise other_architecture(name, flag.architecture)

    args = Args()
    values = vars(args)
    values.update(defaults(version))
    # A feature's own flag is read before the flags that only it gives a meaning.
    active = [flag for flag in last_for_dest.values() if not flag.gates]
    for flag in active:
        values[flag.dest] = _parse(flag, flags[flag.name])
    for flag in last_for_dest.values():
        for gate in flag.gates:
            if is_set(values, gate, version):
                values[flag.dest] = _parse(flag, flags[flag.name])
                active.append(flag)
                break

    _refuse_other_architectures(args)
    doubtful = [flag for flag in active if flag.modelled or flag.effect == "unmodelled" or flag.dest in _UNMODELLED_IF]
    return Parsed(args, active, tuple(flag.name for flag in doubtful if _is_unmodelled(flag, args, version)))


def is_set(values: Mapping[str, object], dest: str, version: Version) -> bool:
    """Whether an argument is away from its default. No experts, or no MTP layers, is the default too."""
    value = values[dest]
    return value != defaults(version)[dest] and not (value == 0 and dest in ("num_experts", "mtp_num_layers"))


def flags_on(args: Args, *dests: str) -> list[str]:
    """The flags of those among these arguments that are on."""
    return [flags_by_dest()[dest].name for dest in dests if getattr(args, dest)]


def refusal(args: Args, message: str) -> RefusedError:
    """In the message, `<num_layers>` stands for that argument's flag and value, and `<tp>` for a parallel size's."""

    def spell(match: re.Match[str]) -> str:
        dest = SIZES.get(match[1], match[1])
        if not hasattr(args, dest):
            return match[0]
        name = flags_by_dest()[dest].name if dest in flags_by_dest() else "--" + dest.replace("_", "-")
        return f"{name} {getattr(args, dest)}"

    return RefusedError(re.sub(r"<(\w+)>", spell, message))


def _holds_scores(args: Args) -> bool:
    is_unfused = args.attention_backend == "unfused" or args.transformer_impl == "local"
    is_unfused = is_unfused or (args.window_size and args.attention_dropout)
    return bool(is_unfused or args.deterministic_mode or not (args.bf16 or args.fp16))


def _is_unmodelled(flag: Flag, args: Args, version: Version) -> bool:
    if flag.dest in _UNMODELLED_IF:
        return bool(_UNMODELLED_IF[flag.dest](args))
    if flag.effect == "unmodelled":
        return is_set(vars(args), flag.dest, version)
    if flag.dest in _READ_IF and not _READ_IF[flag.dest](args):
        return False
    value = getattr(args, flag.dest)
    return not set(value).issubset(flag.modelled) if flag.is_list else value not in flag.modelled


def _parse(flag: Flag, words: tuple[str, ...]) -> object:
    text = " ".join(words)
    # Most flags are a plain count, a bare switch or one of their choices.
    if flag.kind == "int" and text.isdecimal() and len(text) < 10:
        return int(text)
    if not words and flag.is_switch:
        return flag.kind == "on"
    if text in flag.choices and flag.kind == "str":
        return text
    if flag.kind == "any":
        return text
    if "$" in text and re.search(r"\$[{(A-Za-z_0-9]", text):
        raise InputError(
            f"{flag.name} is {_quote(text)}, and bears on memory. memtwin expands no variables: "
            f"write the value itself, or override it with {flag.name} on the command line."
        )
    if flag.is_switch:
        raise InputError(f"{flag.name} is a switch: it can be true or false, but not {_quote(text)}.")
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
    if text.startswith("-") and not re.match(r"-[\d.]", text):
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
        raise other_architecture("--position-embedding-type relative", "T5")
    if args.encoder_seq_length and args.decoder_seq_length:
        raise other_architecture("--encoder-seq-length with --decoder-seq-length", "T5")
    if (args.tokenizer_type or "").startswith("BertWordPiece"):
        raise other_architecture(f"--tokenizer-type {args.tokenizer_type}", "BERT or T5")
    if args.spec:
        refuse_named_architecture(f"--spec {args.spec}", re.split(r"[\W_]+", args.spec.lower()))
