"""The reader of launch scripts and pasted commands. It finds the command that trains; nothing is ever run."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from memtwin.errors import InputError
from memtwin.inputs.argv import DASHES, FALSE, FLAG, TRUE, Written, check_flag_limits, respell
from memtwin.inputs.launchers import LAUNCHER_MODULE, world_size
from memtwin.inputs.shell.script import Command, Script, passed_on
from memtwin.inputs.shell.unknowns import MARK, Unknown
from memtwin.megatron.job.argv import is_unset, unknown_flags
from memtwin.megatron.job.environment import bears_on_memory
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.launch import SWIFT, Launch, read_launch

# What pasting does to a command, and how it is undone. None of these changes the number of lines.
_PASTING = {
    "\N{NO-BREAK SPACE}": " ",
    r"\x1b\[[0-9;]*m": "",
    "(?<=[\\s=])[\u201c\u2018]([^\u201c\u201d\u2018\u2019\n]*)[\u201d\u2019]": r'"\1"',
    r"(?m)^(?:\([\w.-]+\) )?(?:\[?[\w.-]+@[^$#\n]{1,200}[$#]|[$%]|\++) ": "",
    r"(?<=\\\n)> ": "",
    r"(?<=\s)`#[^`\n]*`": "",
    r"(?m)\\(?:[ \t]*#.*|[ \t]+)$": r"\\",
    # `<path to data>` is no redirection.
    r"(?<=[\s=/])<([A-Za-z](?:[\w ./-]{0,80}\w)?)>": lambda found: "${" + re.sub(r"\W", "_", found[1]) + "}",
    r"(?<=[-_]layout[ =])[\w,*]*+[|(][\w,*|()]*(?<!\))(?=\s|$)": r"'\g<0>'",
    r"(?<=[-_]freq[ =])\((?:[\d\[\],*+]|\([\d\[\],*+]*\))*+\)[\d\[\],*+]*": r"'\g<0>'",
}
_OUTPUT = re.compile(r"(?m)^(?:```|\S{0,40} ?\[(?:rank|default) ?[0-9]+\]|Traceback |\s+File \").*")
_ITEM = r"""(?:'[^'\n]*+(?<!\[)'|"[^"\n]*+(?<!\[)")"""
_LIST = re.compile(rf"(?m)^.*?(\[(?:\s*+{_ITEM}\s*+,?)++\s*+\]).*")
_TRAINER = re.compile(r"train|finetun|sft|megatron ")
_HOLDS_FLAGS = re.compile(r"args|opt|flag|config|extra|param", re.IGNORECASE)
_SAYS_NOTHING_OF_MEMORY = re.compile(r"MASTER|PORT|ADDR|RANK|PATH|DIR|HOME|USER|WANDB|KEY|TOKEN$|NAME|NCCL|^PS1|^IFS")


class _Call(NamedTuple):
    launcher: list[str]
    program: str
    arguments: list[str]
    command: Command

    @property
    def likelihood(self) -> tuple[bool, bool]:
        """Scripts also convert checkpoints with the model's flags, and name the training program to kill it."""
        has_flags = any(map(_is_memory_flag, self.arguments)) or bool(SWIFT.search(self.program))
        name = self.program.rpartition("/")[2]
        may_have_flags = has_flags or any(MARK.search(word) or FLAG.match(word) for word in self.arguments)
        return has_flags, may_have_flags and bool(_TRAINER.search(name))


def read_script(
    text: str, origin: str, path: Path | None, environ: Mapping[str, str], arguments: Sequence[str] | None
) -> Description:
    """With no `path`, no file that the text names is opened, and no model is fetched."""
    is_script = bool(re.search(r"(?m)^[ \t]*#(?:! ?/|SBATCH)", text))
    if re.search(r"(?m)^```", text) and not text.startswith("#!"):
        blocks = re.split(r"(?m)^[ \t]*```.*", text)
        text = "".join(
            block if number % 2 or len(blocks) < 3 else "\n" * block.count("\n") for number, block in enumerate(blocks)
        )
    text = text if is_script else _OUTPUT.sub("", _LIST.sub(_as_command, text))
    for damage, repair in _PASTING.items():
        text = re.sub(damage, repair, text)  # type: ignore[call-overload]
    script = Script(text, origin, path, environ, arguments)
    return _Reader(script, is_script).describe(origin, path)


def _as_command(found: re.Match[str]) -> str:
    """Python prints a command as a list of its words."""
    words = [item[1:-1] for item in re.findall(_ITEM, found[1])]
    return shlex.join(words) + "\n" * found[0].count("\n") if any(map(_is_memory_flag, words)) else found[0]


class _Reader:
    def __init__(self, script: Script, is_script: bool) -> None:
        self.script, self.is_script, self.unknowns = script, is_script, script.words.unknowns
        self.unknown: dict[str, str] = {}
        self.places: dict[str, str] = {}

    def doubt(self, name: str, place: str, why: str) -> None:
        self.unknown[name], self.places[name] = f"{place}: {why}, so the verdict is unsure.", place

    def describe(self, origin: str, path: Path | None) -> Description:
        script, words = self.script, self.script.words
        for place, text in list(script.unparsed.items())[:3]:
            if not self.is_script and (text.count("'") % 2 or text.count('"') % 2):
                raise InputError(f"{place} has a quote that is never closed. Is the command cut off?")
            self.doubt(f"the syntax of {place}", place, f"{text[:40]!r} is not understood as bash")
        call = self._training_call(origin)
        flags, unsettled = self._flags(call)
        size = world_size(call.launcher, call.command.env)
        if isinstance(size, str):
            causes = self.unknowns.found(size)
            size = f"{causes[0]}, and gives the number of GPUs" if causes else f"{call.command.place}: {size}"
        env = self._environment(call)
        if defaulted := [name for name in words.defaulted if not _SAYS_NOTHING_OF_MEMORY.search(name)]:
            place, what = next(iter(words.unread.items()))
            self.doubt(f"${defaulted[0]}", place, f"${defaulted[0]} is taken as unset, but may be set by {what}")

        shown = self.unknowns.shown(call.program)
        description = read_launch(Launch(shown, flags, unsettled, env, size, call.command.place, path))
        named = [
            *(name for name, _ in flags if name not in flag_table() or _is_memory_flag(name)),
            *description.unknown,
        ]
        places = {name: found for name in named[:500] if (found := script.place_of(name))}
        warnings = list(description.warnings)
        if taken := [name for name in words.taken if not _SAYS_NOTHING_OF_MEMORY.search(name)]:
            warnings.append(f"{origin} takes these variables from your shell: {', '.join(taken)}.")
        if script.sources[0].text.rstrip().endswith("\\") and not self.is_script:
            self.doubt("the end of the command", origin, "it ends in a backslash and may be cut off")
        unknown = {**description.unknown, **self.unknown}
        return description._replace(unknown=unknown, places=places | self.places, warnings=warnings)

    def _training_call(self, origin: str) -> _Call:
        calls = [call for command in self._joined() if (call := _call(command))]
        best = max((call.likelihood for call in calls), default=(False, False))
        if not any(best):
            unread = "".join(f" It takes in {what}." for what in list(self.script.words.unread.values())[:1])
            raise InputError(
                f"{origin} starts no Megatron job that memtwin can find: no program such as pretrain_gpt.py is given "
                f"Megatron's flags.{unread} Give the script that has them, or the log of a run."
            )
        *others, chosen = [call for call in calls if call.likelihood == best]
        if other := next((call for call in others if self._essence(call) != self._essence(chosen)), None):
            why = f"this starts another job than the last one, at {chosen.command.place}, which is estimated"
            self.doubt("another job", other.command.place, why)
        return chosen

    def _essence(self, call: _Call) -> object:
        flags = {name: [self.unknowns.shown(word) for word in words] for name, words in self._groups(call)}
        counts = {name: words for name, words in flags.items() if _is_memory_flag(name)}
        return counts, self.unknowns.shown(str(world_size(call.launcher, call.command.env)))

    def _joined(self) -> list[Command]:
        """A line that starts with a flag goes on with the command before it: pasting loses backslashes."""
        commands: list[Command] = []
        for command in self.script.commands:
            if not (commands and FLAG.match(command.words[0].strip())):
                commands.append(command._replace(words=list(command.words)))
                continue
            if self.is_script or not _call(commands[-1]):
                why = f"bash takes {command.words[0]} for a command, since the line before does not go on"
                self.doubt(f"the flags from {command.words[0]} on", command.place, self.unknowns.shown(why))
            commands[-1].words.extend(command.words)
        return commands

    def _groups(self, call: _Call) -> list[tuple[str, list[str]]]:
        groups: list[tuple[str, list[str]]] = [("", [])]
        for word in _pieces(call.arguments):
            flag = FLAG.match(word)
            if flag:
                groups.append((flag[1], [flag[2]] if flag[2] else []))
            elif word not in ("", "--", "\\"):
                groups[-1][1].append(word)
        return groups

    def _flags(self, call: _Call) -> tuple[list[Written], dict[str, str]]:
        """The flags, and why the value or the presence of some is not known."""
        flags: list[Written] = []
        unsettled: dict[str, str] = {}
        for name, values in self._groups(call):
            plain = self.unknowns.without(name, "branch", "optional")
            flag = flag_table().get(respell(plain))
            if hidden := self.unknowns.found(plain):
                self._hidden_flags(hidden[0])
                continue
            is_bare = not name or (
                flag is not None and (flag.is_switch or flag.arity == "!") and not SWIFT.search(call.program)
            )
            values = list(
                self._values(plain, values, 0 if is_bare else 1, is_list=not flag or flag.is_list or flag.arity == "+")
            )
            if not name:
                continue
            # Of a path, only that there is one can bear on memory.
            causes = [] if flag and flag.kind == "any" and flag.dest else self.unknowns.found(name + "".join(values))
            unsettled.pop(respell(plain), None)
            unsettled |= {respell(plain): str(causes[0])} if causes else {}
            flags.append((plain, tuple(self.unknowns.shown(value) or "$UNSET" for value in values)))
        check_flag_limits(flags)
        for name in unknown_flags([(name, ()) for name, words in flags if is_unset(words)]):
            if not SWIFT.search(call.program):
                self.doubt(name, self.script.place_of(name) or call.command.place, f"memtwin does not know {name}")
        return flags, unsettled

    def _values(self, name: str, words: list[str], count: int, *, is_list: bool) -> Iterator[str]:
        """Those that are the flag's. A further word that cannot be known may stand for other flags."""
        for index, word in enumerate(words):
            plain = self.unknowns.without(word, "optional", "branch").lstrip(DASHES)
            hidden = self.unknowns.found(plain)
            if plain in ("...", "\N{HORIZONTAL ELLIPSIS}"):
                self.doubt("...", self.script.place_of(plain) or self.script.sources[0].origin, "flags are left out")
            elif index < count:
                yield word
            elif hidden and not MARK.sub("", plain) and (not is_list or _HOLDS_FLAGS.search(hidden[0].name)):
                self._hidden_flags(hidden[0])
            elif plain and (count or plain.lower() in (*TRUE, *FALSE)):
                yield word
            elif plain:
                shown = self.unknowns.shown(word)
                place = self.script.place_of(shown) or self.script.sources[0].origin
                self.doubt(shown, place, f"{shown} is neither a flag nor the value of {name or 'one'}")

    def _hidden_flags(self, unknown: Unknown) -> None:
        """bash would pass nothing for a variable that is not set, but a pasted command was run where it was."""
        if self.is_script and unknown.kind != "output":
            self.doubt(unknown.name, unknown.place, f"{unknown.name} {unknown.why} and may hold flags")
            return
        way_out = "Write them in its place"
        if unknown.kind == "unset":
            way_out += f", or set it for memtwin: {unknown.name[1:]}='...' memtwin estimate FILE"
        raise InputError(f"{unknown}. It stands among the flags, and may hold some that bear on memory. {way_out}.")

    def _environment(self, call: _Call) -> dict[str, str]:
        """The script's exports, and those that `env`, a container's `-e` or Ray's runtime environment add."""
        front = " ".join(call.launcher)
        env = call.command.env | dict(re.findall(r'"([A-Z][A-Z0-9_]*)"\s*:\s*"([^"]*)"', front))
        env |= passed_on(call.launcher)
        env = {name: self.unknowns.without(value, "optional") for name, value in env.items()}
        for name, value in env.items():
            if bears_on_memory(name) and (causes := self.unknowns.found(value)):
                self.doubt(name, causes[0].place, f"{name} is not known: {causes[0].name} {causes[0].why}")
        return {
            name: self.unknowns.shown(value)
            for name, value in env.items()
            if not (bears_on_memory(name) and MARK.search(value))
        }


def _pieces(words: Sequence[str]) -> Iterator[str]:
    """An array's item may hold a flag with its value, or several flags."""
    for word in map(str.strip, words):
        yield from re.split(r"\s+(?=--[a-z])", word) if FLAG.match(word) else [word]


def _is_memory_flag(word: str) -> bool:
    found = FLAG.match(MARK.sub("", word).strip())
    flag = found and flag_table().get(respell(found[1]))
    return bool(flag and flag.effect != "none")


def _call(command: Command) -> _Call | None:
    words = command.words
    plain = [MARK.sub("", word).strip().lower() for word in words]
    for index in range(1, len(words)):
        if SWIFT.fullmatch(name := f"{plain[index - 1].rpartition('/')[2]} {plain[index]}"):
            return _Call(words[: index - 1], name, words[index + 1 :], command)
    first = next((index for index, word in enumerate(words) if _is_memory_flag(word)), len(words))
    programs = [
        index
        for index, word in enumerate(plain[:first])
        if word.endswith(".py") or (plain[index - 1] == "-m" and index and not LAUNCHER_MODULE.fullmatch(word))
    ]
    if programs:
        index = next((index for index in programs if _TRAINER.search(plain[index].rpartition("/")[2])), programs[0])
        return _Call(words[:index], plain[index], words[index + 1 :], command)
    if first == len(words):
        return None
    # Flags alone, or a program whose name is in a variable.
    hidden = (index + 1 for index in range(first) if MARK.fullmatch(words[index]) and plain[index + 1][:1] == "-")
    start = 0 if FLAG.match(plain[0]) else next(hidden, first)
    return _Call(
        words[: max(start - 1, 0)] if MARK.fullmatch(words[start - 1]) else words[:start], "", words[start:], command
    )
