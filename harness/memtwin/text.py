"""What reports and messages are made of: paragraphs and tables of plain text, and the way figures are written."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

MIB, GIB = 2**20, 2**30
UNKNOWN = "-"
_CONTROL = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"

EVIDENCE = {
    "twin": "an estimate; nothing ran",
    "trace": "real Megatron and TE code on meta tensors, not a GPU measurement",
    "cuda": "real Megatron and TE, measured on a GPU",
    "cpu": "the real model on a CPU, not a GPU measurement",
    "recorded": "totals recorded by a run on GPUs elsewhere",
}
QUANTITIES = {
    "peak_bytes": "peak",
    "first_step_peak_bytes": "step-1 peak",
    "resident_bytes": "resident",
    "reserved_peak_bytes": "reserved peak",
    "activation_bytes": "activations",
    "forward_peak_bytes": "forward peak",
}
MODELS = ("GPTModel", "HybridModel", "MambaModel")
"""The classes at the root of a model chunk. What one keeps outside its children is the loss."""


class Table(NamedTuple):
    title: str
    rows: Sequence[Mapping[str, str]]
    """Each row maps the same headings to its cells."""
    left: Sequence[str] = ()
    """The headings of the columns of words. The others hold figures."""
    note: str = ""


Block = str | Table


def printable(text: str) -> str:
    """Control characters written out, so that a file cannot move a terminal's cursor or reorder its text."""
    if text.replace("\n", "").isprintable():
        return text
    return re.sub(_CONTROL, lambda found: ascii(found[0])[1:-1], text)


def evidence(kind: str) -> str:
    return f"Evidence: {kind} ({EVIDENCE.get(kind, 'unknown to this memtwin')})."


def stack(gpus: Sequence[str], versions: Mapping[str, str]) -> str:
    return "; ".join([f"GPU: {', '.join(gpus)}", *(f"{name} {version}" for name, version in versions.items())]) + "."


def module_name(module_type: str) -> str:
    """What reports call a type. Stored files keep the class's name, so they carry on when this changes."""
    return "loss" if module_type in MODELS else module_type


def figure(module_type: str | None, quantity: str) -> str:
    name = module_name(module_type or "")
    if name == "loss" and quantity == "forward_peak_bytes":
        name = "whole model"  # A forward peak includes the module's children.
    return f"{name} {QUANTITIES.get(quantity, quantity)}".strip()


def in_unit(size: int | None, unit: int) -> str:
    return UNKNOWN if size is None else f"{size / unit:,.{2 if unit == GIB else 1}f}"


def size(count: int | None) -> str:
    """Bytes with the unit that suits them."""
    if count is None:
        return UNKNOWN
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", 1024)):
        if abs(count) >= unit:
            return f"{in_unit(count, unit)} {name}"
    return f"{count} B"


def change(count: int) -> str:
    return ("+" if count > 0 else "") + size(count)


def limit(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def elements(count: int | None) -> str:
    if count is None:
        return UNKNOWN
    for name, unit, digits in (("B", 10**9, 2), ("M", 10**6, 1), ("K", 10**3, 1)):
        if count >= unit:
            return f"{count / unit:.{digits}f}{name}"
    return str(count)


def percent(error: float | None) -> str:
    """A signed error. A bare 0 is agreement to the byte; `+0.000%` is a small error."""
    if error is None:
        return UNKNOWN
    if math.isinf(error):
        return "twin only"
    return f"{error:+.{3 if abs(error) < 0.1 else 1}%}" if error else "0"


def first_of(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if names[1:] else "")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
