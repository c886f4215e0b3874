"""The settings at the head of a Megatron-Bridge log: the whole config as YAML, or in later versions a summary."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from memtwin.inputs.log_text import Prefixes, Scanner
from memtwin.inputs.yaml_document import YamlDocument
from memtwin.megatron.readers.bridge import read_bridge_config
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.dump import MAX_STRAY_LINES

STARTS = ("- task configuration -", "configuration summary (non-default values")

_YAML_LINE = re.compile(r"\w+:(?: [\w.{}]+)?$| +(?:- )*(?:\w+:(?: .*)?|(?<=- ).*)$")
_SUMMARY_LINE = re.compile(r"\[(\w+)\](?::| non-default.*)$|\s+(\w+): (.*?)(?:\s+\(mcore default: .*)?$")
_FRAGMENT = re.compile(r"[\w.]+(?:\s+\(mcore default: .*)?")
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
    if start == STARTS[0]:
        lines, whole = _lines(scanner, prefixes, _YAML_LINE, end=r"-{20,}")
    else:
        lines, whole = _lines(scanner, prefixes, _SUMMARY_LINE, end=r"={20,}")
    if not whole:
        why = f"The configuration in {origin} is cut off. Give the run_config.yaml, or all the job's flags"
        return Description(gaps=dict.fromkeys(("--num-layers", "--hidden-size"), why))
    if start == STARTS[0]:
        # A quoted text can run over several lines, and none bears on memory but a layout.
        kept = (
            line if line.count("'") % 2 == line.count('"') % 2 == 0 else re.split("['\"]", line)[0] for line in lines
        )
        return read_bridge_config(YamlDocument("\n".join(kept), origin).content, origin)
    description = read_bridge_config(_summary(lines), origin)
    why = f"Megatron-Bridge leaves some settings out of the summary in {origin}; its run_config.yaml has them all"
    return description._replace(gaps={**description.gaps, **dict.fromkeys(_NOT_IN_SUMMARY, why)})


def _lines(scanner: Scanner, prefixes: Prefixes, shape: re.Pattern[str], end: str) -> tuple[list[str], bool]:
    """The lines of that shape, mended where srun cut them, and whether the closing rule came."""
    kept: list[str] = []
    stump = ""
    for label, text in _own_lines(scanner, prefixes):
        if kept and re.fullmatch(end, text.strip()):
            return kept, True
        if stump and not text.startswith("  ") and shape.match(stump + text):
            kept.append(stump + text)
        elif shape.match(text):
            kept.append(text)
        elif kept and label is not None and _FRAGMENT.fullmatch(text):
            kept[-1] += f" {text}" if kept[-1].endswith(":") else text
        stump = text if re.fullmatch(r"\s+\w+", text) else ""
    return kept, False


def _own_lines(scanner: Scanner, prefixes: Prefixes) -> Iterator[tuple[str | None, str]]:
    lines = scanner.lines()
    node, _ = prefixes.split(next(lines))
    for line in islice(lines, MAX_STRAY_LINES):
        if any(start in line for start in STARTS):
            scanner.back(line)
            return
        label, text = prefixes.split(line)
        if label == node:
            yield label, text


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
