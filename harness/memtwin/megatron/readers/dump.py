"""The argument dump at the head of a Megatron-LM log."""

import re
from dataclasses import dataclass, field

from memtwin.inputs.log_text import Prefixes, Scanner
from memtwin.megatron.job.flags import flags_by_dest
from memtwin.megatron.readers.fields import Fields

STARTS = ("- arguments -", "account_for_embedding_in_pipeline_split ")
"""The heading, and the first entry in case srun cut the heading."""
MAX_STRAY_LINES = 20_000

# Names are padded with dots to 48 characters, so the longest have none.
_ENTRY = re.compile(r"\s*(?:(\w+)\s+\.++|(\w{48,})\s)\s*(.*)")
_START_OF_ENTRY = re.compile(r"\s*\w+")
_END = re.compile(r"end\s+of\s+arguments")
_AFTER_DUMP = re.compile(r"- arguments -|padded vocab \(|number of parameters on|consumed samples:|iterations\) memory")
_LAST_THAT_COUNTS = "world_size"
# What another process's message starts with, when it lands between a value and its line end.
_MESSAGE = re.compile(r"\s+(?=[\[/a-z])|\[[a-z]|/|warning|info|error|[wie][0-9]{4} |20[0-9]{2}-[0-9]{2}-[0-9]{2}[ t]")
_FRAGMENT = re.compile(r"[\w.,'\[\]()*+|\\-]+(?: [\w.,'\[\]()]+)*")
_OTHER_NUMBERS = ("world_size", "virtual_pipeline_model_parallel_size", "log_interval")


@dataclass(slots=True)
class Dump:
    fields: Fields = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    """Values that could be read in two ways, as they stand in the log."""
    whole: bool = False


def read_dump(scanner: Scanner, prefixes: Prefixes) -> Dump:
    dump, name, stump, strays = Dump(), "", "", 0
    lines = scanner.lines()
    node: str | None = None
    for index, line in enumerate(lines):
        label, text = prefixes.split(line)
        node = node if index else label
        if dump.fields and _AFTER_DUMP.search(line):
            scanner.back(line)
            break
        if (strays := strays + 1) > MAX_STRAY_LINES:
            break
        if label != node or not text.strip():
            continue
        if dump.fields and _END.search(text):
            dump.whole = True
            break
        if entry := _entry(stump, text):
            if (entry[1] or entry[2]) in dump.fields:
                # Another run begins, and the end of this dump is lost.
                scanner.back(line)
                break
            name, stump, strays = entry[1] or entry[2], "", strays - 1
            dump.fields[name] = _without_message(name, entry[3])
            if not line.endswith("\n"):
                dump.doubts[name] = entry[3]
        elif name and _continues(name, dump.fields[name], text, labelled=label is not None):
            if label is None and dump.fields[name]:
                # Nothing cuts lines in a log without srun's labels, so this may as well be some rank's own print.
                dump.doubts[name] = f"{dump.fields[name]}, then {text.strip()}"
            dump.fields[name] += text.strip() if dump.fields[name] else text.lstrip(". ")
        elif _START_OF_ENTRY.fullmatch(text):
            stump = text
    dump.whole |= _LAST_THAT_COUNTS in dump.fields and _LAST_THAT_COUNTS not in dump.doubts
    dump.doubts |= {name: value for name, value in dump.fields.items() if not _is_sound(name, value)}
    return dump


def _entry(stump: str, text: str) -> re.Match[str] | None:
    """The entry on this line, whose name may have begun on the one before."""
    if stump and not text.startswith("  "):
        return _ENTRY.match(stump + (" " if text.startswith(".") else "") + text)
    return _ENTRY.match(text)


def _kind(name: str) -> str:
    return "int" if name in _OTHER_NUMBERS else flag.kind if (flag := flags_by_dest().get(name)) else "any"


def _is_sound(name: str, value: str) -> bool:
    """Whether the value is a whole one of the argument's type."""
    choices = flag.choices if (flag := flags_by_dest().get(name)) else ()
    match _kind(name):
        case "any":
            return True
        case _ if value == "none":
            return True
        case "on" | "off":
            return value in ("true", "false")
        case "int":
            return bool(re.fullmatch(r"-?[0-9]{1,15}", value))
        case "str" if choices and not value.startswith("torch."):
            return value.removeprefix("attnbackend.") in map(str.lower, choices)
    return bool(value) and value.count("[") + value.count("(") == value.count("]") + value.count(")")


def _without_message(name: str, value: str) -> str:
    if _kind(name) == "any":
        return "none" if _MESSAGE.match(value, 4) and value.startswith("none") else value
    heads = (value[: message.start()] for message in _MESSAGE.finditer(value[:300]))
    return next((head for head in heads if _is_sound(name, head)), value)


def _continues(name: str, value: str, text: str, *, labelled: bool) -> bool:
    """Whether a line that is no entry is the rest of the value before it."""
    if not value:
        return labelled and bool(_FRAGMENT.fullmatch(text.lstrip(". ")) or not text.strip(". "))
    if text.startswith("  ") and not text.strip().isdigit():
        return False
    rest = text.strip()
    if _kind(name) == "int":
        return _is_sound(name, value + rest)
    return labelled and bool(_FRAGMENT.fullmatch(rest)) and (" " not in rest or not _is_sound(name, value))
