"""Sorts the keys of a user's DeepSpeed config by the table in keys.ini. They are case-sensitive, as in DeepSpeed."""

import json
from collections.abc import Mapping
from configparser import ConfigParser
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from memtwin.deepspeed.releases import KEYS_REMOVED, KEYS_SINCE, UPSTREAM, Release
from memtwin.errors import InputError

_TABLE = ConfigParser()
_TABLE.read(Path(__file__).with_suffix(".ini"))
SECTIONS = {path.lstrip("."): dict(_TABLE[paths]) for paths in _TABLE.sections() for path in paths.split()}


def keys_of(path: str, kinds: str = "followed harmless unsure") -> dict[str, Any]:
    """Each with the value at which it does nothing."""
    words = [word.partition("=") for kind in kinds.split() for word in SECTIONS[path].get(kind, "").split()]
    return {key: json.loads(idle) if idle else False for key, _, idle in words}


def sift(config: Mapping[str, Any], origin: str, release: Release, unsure: list[str], warnings: list[str]) -> Any:
    """What DeepSpeed sees of the config. The rest is added to the two lists."""
    if config and not config.keys() & keys_of(""):
        raise InputError(f"{origin} is not a DeepSpeed config: it has none of its keys, such as zero_optimization.")

    def visit(content: Any, path: str) -> Any:
        if path.endswith("layer_specs") and isinstance(content, list):
            return [visit(entry, path) if isinstance(entry, Mapping) else entry for entry in content]
        if path not in SECTIONS or not isinstance(content, Mapping):
            return content
        known, idle, seen = keys_of(path), keys_of(path, "unsure"), {}
        for key, value in content.items():
            name = f"{path}.{key}".removeprefix(".")
            if key in ("device", "grad_accum_dtype") and isinstance(value, str) and value != value.lower():
                raise InputError(f"DeepSpeed refuses {value!r:.40} for {name} in {origin}. Write it in lower case.")
            if key in known:
                seen[key] = visit(value, name)
                if release < KEYS_SINCE.get(key, release) or (key in KEYS_REMOVED and release >= KEYS_REMOVED[key]):
                    warnings.append(f"{UPSTREAM} this release of DeepSpeed refuses a config that has {name}.")
                if key in idle and _switch(key, value) not in (None, "auto", [], idle[key]):
                    unsure.append(name)
            elif "open" not in SECTIONS[path] or not str(key).startswith(("_", "#", "//")):
                warnings.append(_unknown(f"{name} in {origin}", str(key), path))
                unsure.append(name)
        return seen

    return visit(config, "")


def _switch(key: str, value: Any) -> Any:
    """Two features are on as soon as they have a section."""
    is_section = isinstance(value, Mapping)
    return value.get("enabled", any(value.values()) or key in ("zenflow", "reflow")) if is_section else value


def _unknown(name: str, key: str, path: str) -> str:
    """A key that is nothing like a known one may be of a release that memtwin does not know, and is no error."""
    nearest = get_close_matches(key.strip().lower(), keys_of(path), n=1, cutoff=0.85)
    fate = "may pass over it without a word" if "open" in SECTIONS[path] else "refuses it"
    message = f"{name} is not a known key, and DeepSpeed {fate}." + "".join(f" Did you mean {key}?" for key in nearest)
    if path == "tensor_parallel" and key in keys_of("tensor_parallel.tp"):
        raise InputError(f"{name} belongs one level down, in tensor_parallel.tp.")
    if nearest and "open" not in SECTIONS[path]:
        raise InputError(message)
    return message
