"""From the syntax of a word to its text: quotes, variables, arrays, arithmetic and word splitting."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase, translate
from itertools import pairwise
from typing import Literal

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_SCRIPT_CHARACTERS, MAX_SCRIPT_STEPS
from memtwin.inputs.shell.arithmetic import calculate
from memtwin.inputs.shell.unknowns import MARK, Kind, Unknown, Unknowns, Value, items

# While a word is expanded, these stand between its fields, and for quotes that keep an empty one.
_BREAK, _QUOTES = "\0", "\1"
Mode = Literal["split", "whole", "quoted", "heredoc"]
_ESCAPES = {"split": r"\\(.)", "whole": r"\\(.)", "quoted": r'\\([$`"\\\n])', "heredoc": r"\\([$`\\\n])"}
_PARTS: tuple[str, ...] = ("string", "raw_string", "ansi_c_string", "simple_expansion", "expansion", "brace_expression")
_PARTS += ("arithmetic_expansion", "command_substitution", "process_substitution")
_OPERATOR = re.compile(rb":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|")
_OF_THE_CLUSTER = re.compile(r"[0-9]+|SLURM_\w+|\w*(?:RANK|HOST)\w*")
_OF_ONE_LINE = ("command", "declaration_command", "file_redirect")
_LONGEST_TRIMMED, _MOST_REPAIRS = 2000, 5


class Text:
    """A script, or a text that it hands to another shell, with its syntax tree."""

    def __init__(self, text: str, origin: str, fixed_place: str = "") -> None:
        """`fixed_place` stands for all lines of a text that the script has put together."""
        self.text, self.origin, self._fixed_place = text, origin, fixed_place
        self.bytes = text.encode(errors="replace") + b"\n"
        parser = Parser(Language(tree_sitter_bash.language()))
        self.root = parser.parse(self.bytes).root_node
        for _ in range(_MOST_REPAIRS):
            if not (ends := sorted(_missed_line_ends(self.root, self.bytes))):
                break
            self.bytes = b";".join(self.bytes[start:end] for start, end in pairwise([0, *ends, len(self.bytes)]))
            self.root = parser.parse(self.bytes).root_node
        self._line_starts = [0, *(end.end() for end in re.finditer(b"\n", self.bytes))]

    def place(self, offset: int) -> str:
        return self._fixed_place or f"{self.origin}, line {bisect_right(self._line_starts, offset)}"

    def of(self, node: Node) -> str:
        return self.between(node.start_byte, node.end_byte)

    def between(self, start: int, end: int) -> str:
        return self.bytes[start:end].decode(errors="replace")


class Words:
    """The variables of a shell, and the expansion of words with them."""

    def __init__(self, source: Text, environ: Mapping[str, str], output_of: Callable[[Node], str]) -> None:
        self.source, self.unknowns, self._output_of = source, Unknowns(), output_of
        self.variables: dict[str, Value] = {}
        """The script's arguments are the array `@`, which is absent where they are not known."""
        self.environ = dict(environ)
        self.taken: dict[str, None] = {}
        """The variables of `environ` that the script has read."""
        self.assigned: set[str] = set()
        """The names that the script sets anywhere, reached or not."""
        self.has_arrays = False
        self.unread: dict[str, str] = {}
        """What the script takes in and could not be read, by its place."""
        self.defaulted: dict[str, None] = {}
        """The variables that were found unset since then."""
        self._steps = self._characters = 0

    def spend(self, characters: int = 0) -> None:
        self._steps, self._characters = self._steps + 1, self._characters + characters
        if self._steps > MAX_SCRIPT_STEPS or self._characters > MAX_SCRIPT_CHARACTERS:
            raise InputError(
                f"{self.source.origin} takes more than {MAX_SCRIPT_STEPS:,} steps, or makes more than "
                f"{MAX_SCRIPT_CHARACTERS:,} characters, which is the limit. Give the command that it starts."
            )

    def mark(self, kind: Kind, name: str, node: Node, why: str) -> str:
        return self.unknowns.mark(Unknown(kind, name, self.source.place(node.end_byte - 1), why))

    def output(self, node: Node) -> str:
        return self.mark(
            "output", f"`{' '.join(self.source.of(node).split())[:60]}`", node, "is known only by running it"
        )

    def get(self, name: str) -> Value | None:
        if name.isdecimal() and name != "0":
            arguments = self.variables.get("@")
            return None if arguments is None else "".join(items(arguments)[int(name[:9]) - 1 :][:1])
        if name in ("@", "*", "#"):
            arguments = items(self.variables.get("@"))
            return str(len(arguments)) if name == "#" else arguments
        if name not in self.variables and name in self.environ:
            self.taken[name] = None
            return self.environ[name]
        if name not in self.variables and self.unread:
            self.defaulted[name] = None
        return self.variables.get(name)

    def fields(self, nodes: Iterable[Node], mode: Mode = "split") -> list[str]:
        """The words of a command. The parser sometimes makes two nodes of one word."""
        texts, end = [], None
        for node in nodes:
            is_apart = end is None or self.source.bytes[end : node.start_byte].replace(b"\\\n", b"")
            texts += [_BREAK if is_apart else "", self._node(node, mode)]
            end = node.end_byte
        return [field.replace(_QUOTES, "") for field in "".join(texts).split(_BREAK) if field]

    def text(self, node: Node | None, mode: Mode = "whole") -> str:
        return _joined(self._node(node, mode)) if node else ""

    def number(self, node: Node, start: int, end: int) -> str:
        """The value of the arithmetic in this stretch of the node."""
        return self.calculated(_joined(self._stretch(node, start, end, "whole")), node)

    def calculated(self, text: str, node: Node) -> str:
        met = [text]

        def read(name: str) -> str:
            self.spend()
            met.append(self.unknowns.without(items(self._or_unknown(name, node) or "0")[0], "optional") or "0")
            return met[-1]

        number = calculate(self.unknowns.without(text, "optional"), read, self.variables.__setitem__)
        if number is not None:
            return str(number)
        causes = self.unknowns.found("".join(met))
        mark = self.unknowns.mark(causes[0]._replace(kind="output")) if causes else self.output(node)
        if target := re.match(r"\s*(\w+)\s*[-+*/%]?=(?!=)", text):
            self.variables[target[1]] = mark
        return mark

    def index(self, subscript: Node) -> str:
        """The key of an associative array, or else a number."""
        start, end = subscript.children[0].end_byte + 1, subscript.end_byte - 1
        key = _joined(self._stretch(subscript, start, end, "whole"))
        is_key = key in ("@", "*") or isinstance(self.variables.get(self.source.of(subscript.children[0])), dict)
        return key if is_key else self.calculated(key, subscript)

    def _node(self, node: Node, mode: Mode) -> str:
        text = (
            self._part(node, mode) if node.type in _PARTS else self._stretch(node, node.start_byte, node.end_byte, mode)
        )
        self.spend(len(text))
        return text

    def _stretch(self, node: Node, start: int, end: int, mode: Mode, splits: bool = False) -> str:
        """Literal text is what lies between the parts, so that it does not matter how the parser has cut it up."""
        pieces = []
        for part in [*_parts(node, start, end), None]:
            stop = end
            if part:
                raw = self.source.bytes[part.start_byte : part.end_byte]
                stop = part.end_byte - len(raw.lstrip())
            literal = self.source.between(start, stop)
            if "\\" in literal:
                literal = re.sub(_ESCAPES[mode], lambda escape: escape[1].strip("\n"), literal, flags=re.DOTALL)
            pieces.append(_BREAK.join(re.split(r"\s+", literal)) if splits else literal)
            if part:
                pieces.append(self._node(part, mode))
                start = part.end_byte
        return "".join(pieces)

    def _part(self, node: Node, mode: Mode) -> str:
        text = self.source.of(node).lstrip()
        start, end = node.end_byte - len(text.encode()), node.end_byte
        value: Value
        if node.type == "string":
            inner = self._stretch(node, start + 1, end - 1, "quoted")
            return inner if "@" in text and not inner else _QUOTES + inner
        if node.type == "raw_string":
            return text if mode == "quoted" else _QUOTES + text[1:-1]
        if node.type == "ansi_c_string":
            return _QUOTES + text[2:-1].replace("\\n", "\n").replace("\\t", "\t")
        if node.type == "brace_expression" and (ends := re.fullmatch(r"\{([0-9]{1,4})\.\.([0-9]{1,4})\}", text)):
            return _BREAK.join(map(str, range(int(ends[1]), int(ends[2]) + 1))) if mode == "split" else text
        if node.type == "expansion":
            return self._expansion(node, mode)
        if node.type == "simple_expansion":
            value = self._or_unknown(text[1:], node)
            value = value if text in ("$@", "$*") else "".join(items(value)[:1])
        elif text.startswith("$((") and text.endswith("))"):
            value = self.number(node, start + 3, end - 2)
        elif node.type == "arithmetic_expansion":
            value = self.number(node, start + 2, end - 1)
        else:
            value = self._output_of(node) if node.type == "command_substitution" else self.output(node)
        return self._placed(value, mode, joins=text == "$*")

    def _placed(self, value: Value, mode: Mode, joins: bool) -> str:
        separators = items(self.variables.get("IFS", " \t\n"))[0]
        if mode == "split" and separators:
            return re.sub(f"[{re.escape(separators)}]+", _BREAK, _BREAK.join(items(value)))
        return (separators[:1] if joins else _BREAK).join(items(value))

    def _or_unknown(self, name: str, node: Node, is_array: bool = False) -> Value:
        if (value := self.get(name)) is not None:
            return value
        if name.isdecimal():
            return self.mark("outside", f"${name}", node, "is an argument of the script (--script-args gives those)")
        if self.unread:
            return self.mark("output", f"${name}", node, f"may be set by {next(iter(self.unread.values()))}")
        if _OF_THE_CLUSTER.fullmatch(name) or not name.isidentifier():
            return self.mark("outside", f"${name}", node, "is set only when the job runs")
        # An array cannot come from the environment.
        is_optional = name in self.assigned or (is_array and self.has_arrays)
        return self.mark("optional" if is_optional else "unset", f"${name}", node, "is not set")

    def _expansion(self, node: Node, mode: Mode) -> str:
        """`${...}`."""
        if not node.named_children:
            return str(len(items(self.get("@")))) if self.source.of(node).strip() == "${#}" else self.output(node)
        target = node.named_children[0]
        prefix = self.source.between(node.start_byte, target.start_byte).strip()[2:]
        name, index = self.source.of(target), "0"
        if target.type == "subscript":
            name, index = self.source.of(target.children[0]), self.index(target)
        elif name in ("@", "*"):
            index = name
        elif prefix == "!":
            name, prefix = "".join(items(self._or_unknown(name, node))), ""
        if causes := self.unknowns.found(name + index):
            return self.unknowns.mark(causes[0]._replace(kind="output"))
        found = _OPERATOR.match(self.source.bytes, target.end_byte)
        assert found
        sign, start, end = found[0].decode(), found.end(), node.end_byte - 1

        whole = self.get(name)
        value: Value | None = None if whole is None else _element(whole, index)
        if sign[-1:] in ("-", "=", "+"):
            text = "".join(items(value))
            is_absent = value is None or (self.unknowns.is_empty(text) and bool(text or ":" in sign))
            if is_absent != (sign[-1] == "+"):
                operand = self._stretch(node, start, end, mode, splits=mode == "split")
                if sign[-1] == "=":
                    self.variables[name] = _joined(operand)
                return self.output(node) if "`" in operand else operand
            if sign[-1] == "+":
                return ""
        if whole is None:
            value = self._or_unknown(name, node, is_array=index in ("@", "*"))
        value = "" if value is None else value
        if prefix == "!":
            value = list(whole) if isinstance(whole, dict) else [str(key) for key in range(len(items(whole)))]
        elif prefix == "#":
            text = self.unknowns.without("".join(items(value)), "optional")
            count = len(value) if isinstance(value, list) else len(text)
            value = self.output(node) if MARK.search(text) and not isinstance(value, list) else str(count)
        elif sign == ":":
            operand = _joined(self._stretch(node, start, end, "whole"))
            bounds = [self.calculated(bound or "0", node) for bound in operand.split(":")[:2]]
            value = self.output(node) if MARK.search("".join(bounds)) else _sliced(value, name, *map(int, bounds))
        elif sign[:1] in ("#", "%", "/", "^", ","):
            operand = _joined(self._stretch(node, start, end, "whole"))
            self.spend(len(operand) * len("".join(items(value))))
            edited = [_edited(item, sign, operand) for item in items(value)]
            value = edited if isinstance(value, list) else edited[0]
        return self._placed(value, mode, joins=index == "*")


def _missed_line_ends(root: Node, text: bytes) -> Iterator[int]:
    """The parser takes the line after `A=1 B=2` for the rest of a command. A semicolon there sets it right."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        children = [child for child in node.children if child.type != "comment"]
        waiting += [child for child in children if child.child_count]
        for one, other in pairwise(children) if node.type in _OF_ONE_LINE else ():
            if re.search(rb"(?<!\\)\n|#", text[one.end_byte : other.start_byte]):
                yield one.end_byte


def _parts(node: Node, start: int, end: int) -> Iterator[Node]:
    for child in node.children:
        if child.type in _PARTS and start < child.end_byte <= end:
            yield child
        elif child.child_count and child.type not in _PARTS:
            yield from _parts(child, start, end)


def _joined(text: str) -> str:
    return text.replace(_BREAK, " ").replace(_QUOTES, "")


def _element(value: Value, index: str) -> str | list[str] | None:
    if index in ("@", "*"):
        return items(value)
    if isinstance(value, dict):
        return value.get(index)
    return items(value)[int(index)] if -len(items(value)) <= int(index) < len(items(value)) else None


def _sliced(value: Value, name: str, offset: int, length: int | None = None) -> Value:
    if isinstance(value, dict) or (isinstance(value, str) and MARK.search(value)):
        return value
    # The script's arguments count from 1.
    return value[offset - 1 if name in ("@", "*") and offset > 0 else offset :][:length]


def _edited(text: str, sign: str, operand: str) -> str:
    if sign[0] in "^,":
        count = len(text) if sign[1:] else 1
        return (text[:count].upper() if sign[0] == "^" else text[:count].lower()) + text[count:]
    pattern, _, replacement = operand.partition("/") if sign[0] == "/" else (operand, "", "")
    if sign in ("/", "//"):
        # Each * could multiply the time that a search takes.
        expression = translate(pattern).removesuffix(r"\Z") if pattern.count("*") < 2 else re.escape(pattern)
        edited = re.sub(expression, lambda _: replacement, text, count=0 if sign == "//" else 1) if pattern else text
        return edited if MARK.findall(edited) == MARK.findall(text) else text
    from_start = "#" in sign
    lengths = range(min(len(text), _LONGEST_TRIMMED) + 1)
    for length in lengths if len(sign) == 1 else reversed(lengths):
        cut = length if from_start else len(text) - length
        removed = text[:cut] if from_start else text[cut:]
        if not MARK.search(removed) and fnmatchcase(removed, pattern):
            return replacement + text[cut:] if from_start else text[:cut] + replacement
    return text
