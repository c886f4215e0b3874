"""The commands of a script: its builtins are followed, and so are the scripts that it sources or starts."""

import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from memtwin.errors import InputError
from memtwin.inputs.files import read_text
from memtwin.inputs.shell.conditions import Truth, holds
from memtwin.inputs.shell.printers import PRINTERS
from memtwin.inputs.shell.statements import Leave, Statements
from memtwin.inputs.shell.unknowns import MARK, Value, items
from memtwin.inputs.shell.words import Text

_SHELLS = ("bash", "sh", "zsh", "dash")
_SCRIPT = re.compile(r".*\.(?:sh|bash|sbatch|slurm|sub)")
_STARTERS = ("sbatch", "srun", "nohup", "exec", "mpirun", "torchrun", "env", "time")
_REMOTE_SHELLS = ("ssh", "pdsh", "tmux", "screen", "sbatch")
# These set up Python and the like, and nothing of a job.
_SETUP = re.compile(r"/etc/.*|(?:.*/)?(?:\.\w*(?:rc|profile)|activate|conda\.sh|set_env\.sh)")
_SLURM = {
    "--nodes|-N": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "--ntasks|-n": ("SLURM_NTASKS", "SLURM_NPROCS"),
    "--ntasks-per-node|--tasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "--gpus-per-node|--gres": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}
_DEEPEST = 20


class Command(NamedTuple):
    words: list[str]
    """Its own, after those of the commands that start its shell, such as `srun`."""
    env: dict[str, str]
    """What the script exports to it, and what `#SBATCH` lines make Slurm export."""
    place: str


class Script(Statements):
    """With no `path`, no file is opened."""

    def __init__(
        self, text: str, origin: str, path: Path | None, environ: Mapping[str, str], arguments: Sequence[str] | None
    ) -> None:
        source = Text(_plain(text), origin)
        super().__init__(source, {name: _plain(value) for name, value in environ.items()})
        self.commands: list[Command] = []
        self.sources = [source]
        self._folder = path and path.absolute().parent
        self._starters: list[str] = []
        self._depth = 0
        self._open = [path.resolve()] if path else []
        own = str(path.absolute()) if path else origin
        self.words.variables |= {"0": own, "BASH_SOURCE": own, "PWD": posixpath.dirname(own) or "."}
        if arguments is not None:
            self.words.variables["@"] = list(map(_plain, arguments))
        self._allocate(_directives(text))
        try:
            with suppress(Leave):
                self.follow(source)
        except RecursionError:
            raise InputError(f"{origin} is nested too deeply. Give the command that it starts.") from None

    def place_of(self, word: str) -> str | None:
        """Where the script or a file that it sources has this word, outside comments."""
        pattern = re.compile(rb"(?<![\w-])" + re.escape(word.encode(errors="replace")) + rb"(?![\w-])")
        for source in self.sources:
            for found in pattern.finditer(source.bytes):
                if not re.search(rb"(?:^|\s)#", source.bytes[: found.start()].rpartition(b"\n")[2]):
                    return source.place(found.start())
        return None

    def command(self, node: Node, words: list[str], env: dict[str, str]) -> Truth:
        unknowns, variables = self.words.unknowns, self.words.variables
        # A backslash before a space, as where a pasted command has lost its line ends, makes a blank word.
        words = [word for word in words if not word.isspace() or words[0] in PRINTERS]
        while words and not unknowns.without(words[0], "optional"):
            words = words[1:]
        match words:
            case [] | ["true" | ":" | "popd" | "trap" | "ulimit", *_]:
                return True
            case ["false" | "getopts", *_] if words[0] == "false" or not variables.get("@"):
                return False
            case [name, *arguments] if name in self.functions:
                return self._call(name, arguments)
            case ["break" | "continue" | "return" as name, *_]:
                raise Leave(name)
            case ["exit", *_]:
                # A guard, such as one against a missing file, says nothing about the job.
                if not self.conditions:
                    raise Leave("exit")
                self.exits += 1
            case ["test", *rest] | ["[", *rest, "]"]:
                return holds(rest, unknowns)
            case ["shift", *rest] if "@" in variables:
                variables["@"] = items(variables["@"])[int(rest[0][:9]) if rest and rest[0].isdecimal() else 1 :]
            case ["set", "--", *rest]:
                variables["@"] = rest
            case ["set", *rest]:
                self.exports_all |= any(re.fullmatch(r"-\w*a\w*|allexport", word) for word in rest)
            case ["cd" | "pushd", *_, folder]:
                variables["PWD"] = posixpath.join(items(variables["PWD"])[0], folder)
            case ["pwd", *_]:
                self.printed.append(posixpath.normpath(items(variables["PWD"])[0]))
            case ["let", *expressions]:
                for expression in expressions:
                    self.words.calculated(expression, node)
            case ["read" | "mapfile" | "readarray" | "getopts", *rest]:
                return self._read(node, words[0], rest, env)
            case ["printf", "-v", name, *rest]:
                self.assign(name, self._printed(node, "printf", rest))
            case [name, *rest] if name in PRINTERS:
                self.printed.append(self._printed(node, name, rest))
            case ["eval", *rest]:
                if MARK.fullmatch("".join(rest)) and not unknowns.is_empty("".join(rest)):
                    self.words.unread[self._place(node)] = f"the text of `eval` ({self._place(node)})"
                    return None
                return self._nested(Text(" ".join(rest), self.words.source.origin, self._place(node)))
            case ["source" | ".", name, *arguments]:
                return self._source(node, name, arguments)
            case _:
                self._start(node, words, env)
                return None
        return True

    def _place(self, node: Node) -> str:
        return self.words.source.place(node.start_byte)

    def _printed(self, node: Node, name: str, arguments: list[str]) -> str:
        text = PRINTERS[name](arguments, self.words.output(node) if self.stdin is None else self.stdin)
        return self.words.output(node) if text is None else text

    def _read(self, node: Node, command: str, arguments: list[str], env: dict[str, str]) -> Truth:
        names = [word for word in arguments if word.isidentifier()]
        options = "".join(word for word in arguments if word.startswith("-"))
        if command != "read" or self.stdin is None or MARK.search(self.stdin):
            for name in [*names, "OPTARG"]:
                self.assign(name, self.words.output(node))
            return None
        if "d" in options and len(names) == 1:
            self.assign(names[0], self.stdin)
            return True
        line = self.stdin.partition("\n")[0].strip()
        fields = re.split(
            f"[{re.escape(env.get('IFS') or ' ')}]+", line, maxsplit=0 if "a" in options else len(names) - 1
        )
        for name, value in zip(names, [fields] if "a" in options else fields if names[1:] else [line], strict=False):
            self.assign(name, value)
        return True

    def _call(self, name: str, arguments: list[str]) -> Truth:
        before = dict(self.words.variables)
        self.words.variables["@"] = arguments
        self.locals.append({"@"})
        try:
            return self._nested(*self.functions[name])
        finally:
            for local in self.locals.pop():
                self.words.variables.pop(local, None)
                self.words.variables |= {local: before[local]} if local in before else {}

    def _nested(self, source: Text, node: Node | None = None) -> Truth:
        if self._depth == _DEEPEST:
            return None
        self._depth += 1
        try:
            return self.follow(source, node)
        except Leave as leave:
            if leave.args[0] != "return":
                raise
            return None
        finally:
            self._depth -= 1

    def _source(self, node: Node, name: str, arguments: list[str]) -> Truth:
        if _SETUP.fullmatch(name):
            return True
        if not (found := self._file(name)):
            shown = self.words.unknowns.shown(name)
            self.words.unread[self._place(node)] = f"{shown} ({self._place(node)}), which memtwin could not read"
            return None
        outer: dict[str, Value] = {
            key: self.words.variables[key] for key in ("BASH_SOURCE", "@") if key in self.words.variables
        }
        self.words.variables |= {"BASH_SOURCE": found[1]} | ({"@": arguments} if arguments else {})
        try:
            return self._nested(found[0])
        finally:
            self.words.variables |= outer

    def _file(self, name: str) -> tuple[Text, str] | None:
        """A file that the script writes, or one near it whose path ends as `name` does."""
        if name in self.files:
            return Text(self.files[name], self.words.unknowns.shown(name)), name
        for path in self._candidates(name):
            # os.path answers False for a name that is too long or out of reach, where pathlib raises.
            if os.path.isfile(path) and path.resolve() not in self._open[:1]:  # noqa: PTH113
                self.sources.append(Text(_plain(read_text(path)), os.path.relpath(path)))
                return self.sources[-1], str(path)
        return None

    def _candidates(self, name: str) -> Iterator[Path]:
        if self._folder:
            parts = Path(MARK.split(name)[-1].lstrip("/") if MARK.search(name) else name).parts
            for start in range(len(parts)):
                yield from (folder.joinpath(*parts[start:]) for folder in (self._folder, *self._folder.parents[:3]))

    def _start(self, node: Node, words: list[str], env: dict[str, str]) -> None:
        """Note a program, or follow it if it is a shell."""
        self.printed.append(self.words.output(node))
        names = [posixpath.basename(self.words.unknowns.without(word, "branch")) for word in words]
        place, origin = self._place(node), self.words.source.origin
        for index, (word, name) in enumerate(zip(words, names, strict=True)):
            if name.endswith(".py") and len(word.split()) == 1:
                break
            in_shell = any(earlier in _SHELLS for earlier in names[:index])
            wrapped = names[0] in _REMOTE_SHELLS and len(word.split()) > 1
            if wrapped or (in_shell and re.fullmatch("-[a-z]*c[a-z]*", words[index - 1])):
                text = Text(word.removeprefix("--wrap="), origin, place)
                return self._child(text, words[:index], words[index + 1 :] or [origin], env)
            is_run = not index or in_shell or names[0] in _STARTERS
            if is_run and (word in self.files or _SCRIPT.fullmatch(name)) and (found := self._file(word)):
                return self._child(found[0], words[:index], [found[1], *words[index + 1 :]], env)
        else:
            if self.stdin and (names[0] in _REMOTE_SHELLS or any(name in _SHELLS for name in names)):
                return self._child(Text(self.stdin, origin, place), words, [origin], env)
        exported = {name: value for name in self.exported if isinstance(value := self.words.variables.get(name), str)}
        self.words.spend(len(exported) + len(self._starters))
        self.commands.append(Command([*self._starters, *words], exported | env, place))

    def _child(self, source: Text, starters: list[str], arguments: list[str], env: dict[str, str]) -> None:
        """Another shell, which sees only what is exported."""
        outer = self._starters, self.stdin, self.conditions
        env = env | passed_on(starters)
        with self.subshell():
            kept = {name: value for name, value in self.words.variables.items() if name in {*self.exported, "PWD"}}
            self.words.variables = kept | env | {"0": arguments[0], "BASH_SOURCE": arguments[0], "@": arguments[1:]}
            self.exported |= set(env)
            if starters[:1] == ["sbatch"]:
                self._allocate(_directives(source.text) + starters)
                starters = []
            self._starters, self.stdin, self.conditions = [*self._starters, *starters], None, 0
            self._nested(source)
        self._starters, self.stdin, self.conditions = outer

    def _allocate(self, options: list[str]) -> None:
        variables = slurm_variables(options)
        self.words.variables |= variables
        self.exported |= set(variables)


def passed_on(starters: Sequence[str]) -> dict[str, str]:
    """The variables that `env`, a container's `-e` or Slurm's `--export` set."""
    return dict(re.findall(r"(?<![\w-])([A-Z][A-Z0-9_]*)=(\S*?)(?=,[A-Z0-9_]+=|\s|$)", " ".join(starters)))


def slurm_variables(options: Sequence[str]) -> dict[str, str]:
    """What Slurm exports for these options of `sbatch` or `srun`. A count that is no number stays as it is."""
    variables: dict[str, str] = {}
    for option, names in _SLURM.items():
        if values := re.findall(rf"(?<!\S)(?:{option})(?:[ =]|(?<=-[Nn]))(\S+)", " ".join(options)):
            variables |= dict.fromkeys(names, values[-1].rpartition(":")[2])
    counts = [variables.get(name, "") for name in ("SLURM_NNODES", "SLURM_NTASKS_PER_NODE")]
    if all(re.fullmatch("[0-9]{1,9}", count) for count in counts):
        return dict.fromkeys(_SLURM["--ntasks|-n"], str(int(counts[0]) * int(counts[1]))) | variables
    return variables


def _directives(text: str) -> list[str]:
    """Slurm reads no further than the first command."""
    head = re.match(r"(?:[ \t]*(?:#.*)?\n)*+", text)
    return " ".join(re.findall(r"^[ \t]*#SBATCH\s([^#\n]*)", head[0] if head else "", re.MULTILINE)).split()


def _plain(text: str) -> str:
    """Without the characters that have a meaning of their own while a script is followed."""
    return MARK.sub("\ufffd", text).replace("\0", "\ufffd").replace("\1", "\ufffd")
