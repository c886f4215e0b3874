"""The versions of Megatron, torch and Transformer Engine that a job runs on."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from memtwin.errors import InputError

Version = tuple[int, int]
"""A release series, such as (0, 21)."""


class Stack(NamedTuple):
    megatron: Version
    torch: Version
    transformer_engine: Version

    def to_dict(self) -> dict[str, str]:
        return {name: format_version(version) for name, version in zip(self._fields, self, strict=True)}


# What a Megatron release is taken to run on where the job does not say: packages of its own time.
_USUAL = (
    Stack((0, 17), (2, 11), (2, 13)),
    Stack((0, 18), (2, 12), (2, 15)),
    Stack((0, 19), (2, 12), (2, 16)),
    Stack((0, 20), (2, 14), (2, 19)),
    Stack((0, 21), (2, 16), (2, 21)),
)
NEWEST = _USUAL[-1]
OPTIONS: Mapping[str, str] = {
    "megatron": "--megatron-version",
    "torch": "--torch-version",
    "transformer_engine": "--te-version",
}


def stack_of(megatron: str | None = None, torch: str | None = None, transformer_engine: str | None = None) -> Stack:
    stack = NEWEST
    if megatron is not None:
        version = parse_version(megatron)
        stack = next((usual for usual in _USUAL if version <= usual.megatron), NEWEST)._replace(megatron=version)
    if torch is not None:
        stack = stack._replace(torch=parse_version(torch, "torch"))
    if transformer_engine is not None:
        stack = stack._replace(transformer_engine=parse_version(transformer_engine, "transformer_engine"))
    return stack


def parse_version(text: object, package: str = "megatron") -> Version:
    """The release series of `0.19`, `0.19.2`, `v0.19.0rc1`, `core_r0.19.0` or `2.11.0a0+eb65b36.nv26.02`."""
    match = re.fullmatch(r"(?:core_)?[vr]?(\d{1,3})\.(\d{1,3})(?:[.+a-z][\w.+-]*)?", str(text).strip())
    if not match:
        example = format_version(getattr(NEWEST, package))
        raise InputError(f"{OPTIONS[package]} {text!r} is not a version: give one such as {example}.")
    return int(match[1]), int(match[2])


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
