"""The argument dump at the head of a Megatron-LM log."""

import re
from dataclasses import dataclass, field
from itertools import combinations

from memtwin.inputs.log_text import Line, Prefixes, Scanner
from memtwin.megatron.job.flags import flags_by_dest
from memtwin.megatron.readers.accounting import flag_of
from memtwin.megatron.readers.fields import Fields

STARTS = ("- arguments -", "account_for_embedding_in_pipeline_split ")
"""The heading, and the first entry in case srun cut the heading."""
MAX_STRAY_LINES = 20_000

_WIDTH = 48
"""Names are padded with dots to so many characters, so the longest have none."""
_HEAD = re.compile(r"\s*(\w*)(?:(?:\s+|(?<!\w))(\.++)(?=\s|$))?\s*")
_AFTER_OTHER_TEXT = re.compile(r"(?<=\S)  (\w++) (\.++)(?: |$)")
_START_OF_NUMBER = {"int": r"-?[0-9]*", "float": r"-?[0-9]*\.?[0-9]*(?:e[-+]?[0-9]*)?|inf?|i"}
_MOST_STUMPS = 8
_DTYPES = ("torch.float32", "torch.bfloat16", "torch.float16", "torch.uint8")
_WORDS = ("true", "false", "none", "torch_dist")
_END = re.compile(r"end\s+of\s+arguments")
AFTER_SETTINGS = re.compile(
    r"- arguments -|padded vocab \(|number of parameters on|consumed samples:|iterations\) memory|out of memory"
)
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
    lines: dict[str, int] = field(default_factory=dict)
    garbled: list[int] = field(default_factory=list)
    """The lines that hold a piece of an entry whose other pieces are lost."""
    whole: bool = False


def read_dump(scanner: Scanner, prefixes: Prefixes) -> Dump:
    reader, strays, heading = _Reader(), 0, Line(None, "", "")
    dump, first = reader.dump, scanner.line_number()
    for index, line in enumerate(scanner.lines()):
        piece = prefixes.split(line)
        heading = heading if index else piece
        if dump.fields and AFTER_SETTINGS.search(line):
            scanner.back(line)
            break
        if (strays := strays + 1) > MAX_STRAY_LINES + len(dump.fields):
            break
        if not piece.may_follow(heading):
            continue
        if dump.fields and _END.search(piece.text):
            dump.whole = True
            break
        if not reader.take(piece, first + index):
            # Another run begins, and the end of this dump is lost.
            scanner.back(line)
            break
        if not line.endswith("\n") and dump.lines.get(reader.name) == first + index:
            dump.doubts[reader.name] = dump.fields[reader.name]
    reader.close(scanner.line_number())
    dump.whole |= _LAST_THAT_COUNTS in dump.fields and _LAST_THAT_COUNTS not in dump.doubts
    dump.fields = {name: value.strip() for name, value in dump.fields.items()}
    dump.doubts |= {name: value for name, value in dump.fields.items() if not _is_sound(name, value)}
    return dump


class _Reader:
    """Puts entries together from the pieces into which srun cuts lines, with other ranks' lines between them.

    A name and its dots are 48 characters long, which shows whether a piece has the whole of them.
    """

    def __init__(self) -> None:
        self.dump, self.name = Dump(), ""
        self._stumps: list[str] = []
        """Pieces that may be the start of the next entry."""
        self._is_closed = False
        """The next entry has begun, so that nothing more belongs to the last value."""

    def take(self, piece: Line, number: int) -> bool:
        """False for an entry that the dump already has."""
        entry = _AFTER_OTHER_TEXT.search(piece.text)
        if entry and len(entry[1]) + len(entry[2]) == _WIDTH:
            return self._begin(entry[1], piece.text[entry.end() :], number)
        head = _HEAD.match(piece.text)
        assert head
        name, dots, value = head[1], head[2] or "", piece.text[head.end() :]
        starts_line = bool(name) and (piece.text.startswith("  ") or bool(piece.rank))
        if name and (dots or len(name) >= _WIDTH) and (len(name + dots) >= _WIDTH or (starts_line and value)):
            # The longest names have no dots to show whether they are whole.
            return self._begin(name if starts_line or dots else "".join(self._stumps) + name, value, number)
        if dots and not starts_line and (whole := self._completed(name + dots, has_value=bool(value))):
            return self._begin(whole, value, number)
        if (
            not dots
            and self._stumps[-1:]
            and self._stumps[-1].endswith(".")
            and (whole := self._completed("", has_value=True))
        ):
            return self._begin(whole, piece.text, number)
        if self._continues(piece):
            return True
        if not value:
            self._stumps += [name + dots] if name + dots else []
            self._is_closed |= bool(self.dump.fields.get(self.name)) and bool(piece.rank or piece.text[:1] == " ")
        elif len(dots) > 2 and len(value.split()) == 1 and self.name:
            self.dump.garbled.append(number)
        return True

    def _completed(self, end: str, *, has_value: bool) -> str | None:
        """The name of the entry whose dots this piece ends, if the stumps give just one. They are then used up."""
        stumps, ways = self._stumps[-_MOST_STUMPS:], {}
        for count in range(1, len(stumps) + 1):
            for chosen in combinations(stumps, count):
                head = "".join(chosen) + end
                if len(head) == _WIDTH and head.rstrip(".").isidentifier():
                    ways[head.rstrip(".")] = chosen
        names = [name for name in ways if flag_of(name) or name in _OTHER_NUMBERS]
        # Until the value comes, another rank's word may have made up the length.
        names = names or (list(ways) if has_value else [])
        if len(names) != 1:
            return None
        for stump in ways[names[0]]:
            self._stumps.remove(stump)
        return names[0]

    def _begin(self, name: str, value: str, number: int) -> bool:
        if name in self.dump.fields:
            return False
        self.close(number)
        self.name, self._stumps, self._is_closed = name, [], False
        self.dump.fields[name], self.dump.lines[name] = _without_message(name, value.strip()), number
        return True

    def close(self, number: int) -> None:
        """A stump that is left over may have been part of the last value, or of an entry that is lost."""
        for stump in self._stumps:
            if stump.isdecimal() and _kind(self.name) in _START_OF_NUMBER:
                self.dump.doubts[self.name] = f"{self.dump.fields[self.name]}, then {stump}"
            elif stump.endswith("....") and len(self._stumps) > 1:
                self.dump.garbled.append(number - 1)

    def _continues(self, piece: Line) -> bool:
        """Add a line that is no entry to the value before it, if it can be the rest of that."""
        name, rest = self.name, piece.text.strip()
        # Nothing cuts lines in a log without srun's labels.
        if not name or not rest or piece.rank or piece.label is None or self._is_closed:
            return False
        value, kind = self.dump.fields[name], _kind(name)
        is_open = not value or not _is_sound(name, value) or value[-1] in ",:"
        if piece.text.startswith("  ") or (piece.text.startswith(" ") and not is_open):
            return False
        choices = flag.choices if (flag := flags_by_dest().get(name)) and kind == "str" else ()
        words = [*_WORDS, *(f"{prefix}{choice}".lower() for choice in choices for prefix in ("", "attnbackend."))]
        words += [str(flag.default).lower()] if flag and kind == "str" else []
        if any(word.startswith(value + rest) for word in [*words, *(_DTYPES if choices else ())]):
            fits = True
        elif kind in _START_OF_NUMBER:
            fits = bool(re.fullmatch(_START_OF_NUMBER[kind], value + rest))
        else:
            is_text = kind not in ("on", "off") and not choices and value not in words
            is_text &= not value.isdecimal() or rest[0] in "0123456789.,"
            fits = is_text and bool(_FRAGMENT.fullmatch(rest)) and (is_open or " " not in rest)
        if fits:
            self.dump.fields[name] += rest
        return fits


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
        case "float":
            return bool(re.fullmatch(r"-?(?:[0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?|inf)", value))
        case "str" if choices and not value.startswith("torch."):
            return value.removeprefix("attnbackend.") in map(str.lower, choices)
    return bool(value) and value.count("[") + value.count("(") == value.count("]") + value.count(")")


def _without_message(name: str, value: str) -> str:
    if _kind(name) == "any":
        return "none" if _MESSAGE.match(value, 4) and value.startswith("none") else value
    heads = (value[: message.start()] for message in _MESSAGE.finditer(value[:300]))
    return next((head for head in heads if _is_sound(name, head)), value)
