"""Reads surface.yaml, and says what a value of today's lacks of the release's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

SURFACE = yaml.safe_load(Path(__file__).with_name("surface.yaml").read_bytes())
TYPES = {
    "any": object,
    "bool": bool,
    "float": int | float,
    "int": int,
    "mapping": Mapping,
    "sequence": Sequence,
    "str": str,
}


def keys(values, name):
    return [value[name] for value in values if isinstance(value, Mapping) and name in value]


def attributes(values, name):
    return [getattr(value, name) for value in values if hasattr(value, name)]


def lacking(shape, values, read=keys, place=""):
    """The places of a shape that none of `values` fills. surface.yaml says how a shape is written."""
    if not values:
        return [f"{place} is gone"]
    if isinstance(shape, dict):
        return [gap for name in shape for gap in lacking(shape[name], read(values, name), read, f"{place}.{name}")]
    if isinstance(shape, list):
        items = [item for value in values if isinstance(value, Sequence) for item in value]
        return [gap for inner in shape for gap in lacking(inner, items, read, f"{place}[]")]
    filled = any(isinstance(value, TYPES[shape]) for value in values) if shape in TYPES else shape in values
    return [] if filled else [f"{place} was {shape!r}, and is {values[0]!r}"]


def lost(stored, today, place=""):
    """The places at which `today` no longer has what was stored. It may have further keys, and a later schema."""
    if isinstance(stored, dict) and isinstance(today, dict):
        names = stored.keys() - {"schema"}
        return [gap for name in names for gap in lost(stored[name], today.get(name), f"{place}.{name}")]
    if isinstance(stored, list) and isinstance(today, list) and len(stored) == len(today):
        return [gap for old, new in zip(stored, today, strict=True) for gap in lost(old, new, f"{place}[]")]
    return [] if stored == today else [f"{place} was {stored!r:.80}, and is {today!r:.80}"]
