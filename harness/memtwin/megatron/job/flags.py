"""The table of Megatron's flags: the fields of `Settings`, then flags.txt, whose head describes the attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal

from memtwin.megatron.job.refused import ARCHITECTURES
from memtwin.megatron.job.settings import DType, Settings
from memtwin.megatron.job.versions import EARLIER_DEFAULTS, Span, Version, parse_version

_KINDS: dict[object, str] = {
    int: "int",
    float: "float",
    str: "str",
    tuple[str, ...]: "str+",
    tuple[float, ...]: "float+",
}
_KINDS |= {annotation | None: kind for annotation, kind in _KINDS.items()} | {DType: "str"}  # type: ignore[operator]
_ALL_VERSIONS = Span()


@dataclass(slots=True, eq=False)
class Flag:
    """One row of the table. All spellings of a flag share the one object."""

    name: str
    effect: Literal["modelled", "neutral", "unmodelled", "architecture", "none"]
    kind: str = "any"
    dest: str = ""
    default: object = None
    choices: tuple[str, ...] = ()
    modelled: tuple[str, ...] = ()
    """The values that the twin follows; empty if it follows them all."""
    gates: tuple[str, ...] = ()
    """The flag does nothing unless one of these arguments is set."""
    alias: tuple[str, ...] = ()
    bridge: str = ""
    follows: str = ""
    least: int = 1
    versions: Span = _ALL_VERSIONS
    for_probe: bool = False
    architecture: str = ""
    arity: str = ""
    """Of a flag without effect: ! for a switch, + for a list."""

    @property
    def is_switch(self) -> bool:
        return self.kind in ("on", "off")

    @property
    def is_list(self) -> bool:
        return self.kind[-1] in "+*"

    @property
    def item_kind(self) -> str:
        return self.kind.rstrip("+*")


@cache
def flag_table() -> Mapping[str, Flag]:
    """Every known flag under each of its spellings."""
    flags = [*_from_settings(), *_from_text()]
    for other in ARCHITECTURES:
        flags += [Flag(name, "architecture", architecture=other.name) for name in other.flags.split()]
    return {name: flag for flag in flags for name in (flag.name, *flag.alias)}


@cache
def flags_by_dest() -> Mapping[str, Flag]:
    """The first flag of each argument."""
    return {flag.dest: flag for flag in reversed(list(flag_table().values())) if flag.dest}


@cache
def defaults(version: Version) -> Mapping[str, object]:
    """What each argument holds when no flag sets it."""
    newest = {dest: flag.default for dest, flag in flags_by_dest().items()}
    return newest | {dest: value for dest, value, span in EARLIER_DEFAULTS if span.covers(version)}


def _from_settings() -> Iterator[Flag]:
    for field in fields(Settings):
        if not field.metadata:
            continue
        usual = {"name": "--" + field.name.replace("_", "-"), "kind": _KINDS.get(field.type)}
        attributes: dict[str, Any] = {**usual, "effect": "modelled", "dest": field.name, **field.metadata}
        if field.type is bool:
            attributes["default"] = bool(attributes["default"])
            attributes["kind"] = attributes["kind"] or ("off" if attributes["default"] else "on")
        yield _flag(**attributes)


def _from_text() -> Iterator[Flag]:
    section: list[str] = []
    for line in Path(__file__).with_name("flags.txt").read_text(encoding="utf-8").splitlines():
        if not line or line.startswith("#"):
            continue
        if line.startswith("["):
            section = line.strip("[]").split()
        elif section[0] in ("no", "outside"):
            yield from (
                Flag(name.rstrip("!+"), "none", for_probe=section[0] == "no", arity=name[-1]) for name in line.split()
            )
        else:
            name, kind, *pairs = line.split()
            attributes: dict[str, Any] = {"dest": name[2:].replace("-", "_"), "gates": ",".join(section[2:])}
            attributes |= dict(pair.split("=") for pair in pairs)
            attributes["default"] = _default(kind, attributes.get("default", ""))
            yield _flag(name=name, effect=section[0], kind=kind, **attributes)


def _flag(since: str = "", until: str = "", probe: str = "yes", least: int = 1, **attributes: Any) -> Flag:
    for key in attributes.keys() & ("choices", "modelled", "gates", "alias"):
        attributes[key] = tuple(attributes[key].split(",")) if attributes[key] else ()
    if since or until:
        attributes["versions"] = Span(parse_version(since or "0.0"), parse_version(until or "999.0"))
    return Flag(for_probe=probe != "no", least=int(least), **attributes)


def _default(kind: str, text: str) -> object:
    if kind in ("on", "off"):
        return None if text == "none" else kind == "off"
    return {"int": int, "expr": int, "float": float}.get(kind, str)(text) if text else None
