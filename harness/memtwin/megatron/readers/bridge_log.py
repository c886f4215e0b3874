"""The settings at the head of a Megatron-Bridge log: the whole config as YAML, or in later versions a summary."""

import re
from itertools import islice
from typing import Any

from memtwin.inputs.log_text import Line, Prefixes, Scanner
from memtwin.inputs.yaml_document import YamlDocument
from memtwin.megatron.readers.bridge import read_bridge_config
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.dump import AFTER_SETTINGS, MAX_STRAY_LINES

_SUMMARY = "configuration summary (non-default values"
_CONFIG = "_target_: megatron.bridge.training.config.configcontainer"
STARTS = ("- task configuration -", _SUMMARY, _CONFIG)

_YAML_LINE = re.compile(r"\w+:(?: [\w.{}\[\]-]+)?$| +(?:- )*(?:\w+:(?: .*)?|(?<=- ).*)$")
_SUMMARY_LINE = re.compile(r"\[(\w+)\](?::| non-default.*)$|\s+(\w+): (.*?)(?:\s+\(mcore default: .*)?$")
_START_OF_LINE = re.compile(r" *\w*")
_FRAGMENT = re.compile(r"[\w.\[\]{}|*()-]+(?:\s+\(mcore default: .*)?")
# The summary leaves out what has Megatron-Core's default, and some of those differ from the flags' own.
_CORE_DEFAULTS = dict.fromkeys(
    (
        *("gradient_accumulation_fusion", "overlap_p2p_comm", "masked_softmax_fusion", "bias_dropout_fusion"),
        *("bias_activation_fusion", "apply_rope_fusion"),
    ),
    "false",
) | {"attention_softmax_in_fp32": "true"}
_MLA_DEFAULTS = {
    "multi_latent_attention": "true",
    "normalization": "rmsnorm",
    "q_lora_rank": "512",
    "kv_lora_rank": "512",
}
_NOT_IN_SUMMARY = ("--vocab-size", "--position-embedding-type", "--untie-embeddings-and-output-weights")


def read_settings(scanner: Scanner, prefixes: Prefixes, start: str, origin: str) -> Description:
    is_summary = start == _SUMMARY
    lines, whole = _lines(scanner, prefixes, start, _SUMMARY_LINE if is_summary else _YAML_LINE)
    if not whole:
        why = f"The configuration in {origin} is cut off. Give the run_config.yaml, or all the job's flags"
        return Description(gaps=dict.fromkeys(("--num-layers", "--hidden-size"), why))
    if not is_summary:
        # A quoted text can run over several lines, and none bears on memory but a layout.
        kept = (
            line if line.count("'") % 2 == line.count('"') % 2 == 0 else re.split("['\"]", line)[0] for line in lines
        )
        return read_bridge_config(YamlDocument("\n".join(kept), origin).content, origin)
    description = read_bridge_config(_summary(lines), origin)
    why = f"Megatron-Bridge leaves some settings out of the summary in {origin}; its run_config.yaml has them all"
    return description._replace(gaps={**description.gaps, **dict.fromkeys(_NOT_IN_SUMMARY, why)})


def _lines(scanner: Scanner, prefixes: Prefixes, start: str, shape: re.Pattern[str]) -> tuple[list[str], bool]:
    """The lines of that shape, mended where srun cut them, and whether their end came."""
    kept: list[str] = []
    stump, first, rule = "", Line(None, "", ""), "={20,}" if start == _SUMMARY else "-{20,}"
    # A config without a banner has no closing rule. Its sections are in alphabetical order.
    has_train = has_batch = False
    for index, line in enumerate(islice(scanner.lines(), MAX_STRAY_LINES)):
        label, text, begins = piece = prefixes.split(line)
        first = first if index else piece
        if kept and (any(phrase in line for phrase in STARTS) or AFTER_SETTINGS.search(line)):
            scanner.back(line)
            break
        if not piece.may_follow(first):
            continue
        if kept and re.fullmatch(rule, text.strip()):
            return kept, True
        is_cut = label is not None and not begins
        if is_cut and stump and (stump.isspace() or not text.startswith("  ")):
            text, stump = stump + text, ""
        if label is not None and _START_OF_LINE.fullmatch(text) and (text[:2] == "  " or begins or not text.strip()):
            stump = text
        elif shape.match(text := text.rstrip()):
            kept.append(text)
            has_train |= text == "train:"
            has_batch |= has_train and text.startswith("  micro_batch_size:") and line.endswith("\n")
        elif kept and is_cut and _FRAGMENT.fullmatch(text.strip()):
            kept[-1] += f" {text.strip()}" if kept[-1].endswith((":", "-")) else text
        elif start == _CONFIG and has_batch and text:
            scanner.back(line)
            break
    return kept, start == _CONFIG and has_batch


def _summary(lines: list[str]) -> dict[str, Any]:
    config: dict[str, Any] = {"ddp": {"grad_reduce_in_fp32": "false"}}
    section: dict[str, str] = {}
    for line in lines:
        if not (match := _SUMMARY_LINE.match(line)):
            continue
        if match[1]:
            section = config.setdefault(match[1], {})
            if match[1] == "model":
                section |= _CORE_DEFAULTS | (_MLA_DEFAULTS if "mlatransformerconfig" in line else {})
        else:
            section[match[2]] = re.sub(r"^<\w+\.(\w+): \w+>$", r"\1", match[3].strip("'"))
    return config
