"""The table of Megatron's flags, read from flags.txt, whose head describes the format."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from memtwin.megatron.job.versions import EARLIER_DEFAULTS, Span, Version, parse_version

Effect = Literal["modelled", "unmodelled", "architecture", "none"]

# Earlier names of flags that still exist. They are read as the new name.
RENAMED = {
    "--use-custom-fsdp": "--use-megatron-fsdp",
    "--muon-use-nesterov": "--muon-nesterov",
}

# Flags that bear on memory and that a job cannot use, each with the way out.
REFUSED = {
    "--batch-size": "Megatron no longer takes it. Use --micro-batch-size.",
    "--model-parallel-size": "Megatron no longer takes it. Use --tensor-model-parallel-size.",
    "--checkpoint-activations": (
        "Megatron no longer takes it. Use --recompute-granularity full with --recompute-method and "
        "--recompute-num-layers."
    ),
    "--yaml-cfg": "memtwin does not read that form of configuration. Give the flags, or a model_config.yaml.",
}


class Flag(NamedTuple):
    name: str
    effect: Effect
    kind: str = "any"
    dest: str = ""
    default: object = None
    choices: tuple[str, ...] = ()
    modelled: tuple[str, ...] = ()
    """The values that the twin follows; empty if it follows them all."""
    gates: tuple[str, ...] = ()
    """The flag does nothing unless one of these arguments is set."""
    versions: Span = Span()
    for_probe: bool = False
    architecture: str = ""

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
    table: dict[str, Flag] = {}
    section: list[str] = []
    for line in Path(__file__).with_name("flags.txt").read_text(encoding="utf-8").splitlines():
        if not line or line.startswith("#"):
            continue
        if line.startswith("["):
            section = line.strip("[]").split()
        elif section[0] == "no":
            table.update((name, Flag(name, "none")) for name in line.split())
        elif section[0] == "architecture":
            model = " ".join(section[1:])
            table.update((name, Flag(name, "architecture", architecture=model)) for name in line.split())
        else:
            table.update(_entries(line, "modelled" if section[0] == "modelled" else "unmodelled", tuple(section[2:])))
    return table | {old: table[new] for old, new in RENAMED.items()}


@cache
def defaults(version: Version) -> Mapping[str, object]:
    """What each modelled or unmodelled argument holds when no flag sets it."""
    newest = {flag.dest: flag.default for flag in flag_table().values() if flag.dest}
    return newest | {dest: value for dest, value, span in EARLIER_DEFAULTS if span.covers(version)}


def _entries(line: str, effect: Effect, gates: tuple[str, ...]) -> dict[str, Flag]:
    name, kind, *pairs = line.split()
    attributes = dict(pair.split("=") for pair in pairs)

    def items(key: str) -> tuple[str, ...]:
        return tuple(attributes[key].split(",")) if key in attributes else ()

    flag = Flag(
        name,
        effect,
        kind,
        dest=attributes.get("dest") or name[2:].replace("-", "_"),
        default=_default(kind, items("default")),
        choices=items("choices"),
        modelled=items("modelled"),
        gates=gates,
        versions=Span(parse_version(attributes.get("since", "0.0")), parse_version(attributes.get("until", "999.0"))),
        for_probe=attributes.get("probe") != "no",
    )
    return dict.fromkeys((name, *items("alias")), flag)


def _default(kind: str, texts: tuple[str, ...]) -> object:
    if kind in ("on", "off"):
        return {"true": True, "false": False, "none": None}[texts[0]] if texts else kind == "off"
    if not texts:
        return None
    convert = {"int": int, "expr": int, "float": float}.get(kind.rstrip("+*"), str)
    return tuple(map(convert, texts)) if kind[-1] in "+*" else convert(texts[0])
