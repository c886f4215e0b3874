"""The reader of a training command pasted into a text file. A shell script is told from one, and turned away."""

import re
import shlex
from collections.abc import Sequence

from memtwin.errors import InputError
from memtwin.inputs.argv import FLAG
from memtwin.megatron.job.argv import split_argv
from memtwin.megatron.job.refused import refuse_named_architecture
from memtwin.megatron.readers.description import Description

_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u00a0", "''\"\" ")
_COMMENT = re.compile(r"`#[^`]*`|(?:^|(?<=[\s\\]))#.*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PROGRAM = re.compile(r"\S+\.py", re.IGNORECASE)
_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(?:run|launch)|ft_launcher", re.IGNORECASE)
_END_OF_COMMAND = re.compile(r"\|&?|&&?|;|[0-9&]?>.*")
# A variable that holds flags, where others hold one path.
_FLAGS_VARIABLE = re.compile(r"\$\{?(?:\w*(?:args|opts|options|flags)\b|[@*]|\w+\[)", re.IGNORECASE)


def read_command(text: str, origin: str) -> Description:
    if re.match(r"\s*#(?:!|SBATCH)", text):
        raise _script(text, origin)
    env: dict[str, str] = {}
    commands = []
    for line in _logical_lines(text):
        try:
            words = shlex.split(line)
        except ValueError:
            if _ASSIGNMENT.match(line):
                raise _script(text, origin) from None
            raise InputError(f"{origin} has a quote that is never closed. Is the command cut off?") from None
        if words[:1] == ["export"] and all(map(_ASSIGNMENT.fullmatch, words[1:])):
            env |= dict(word.split("=", 1) for word in words[1:])
        elif any(map(FLAG.match, words)):
            commands.append(words)
        elif words and words[0] != "cd":
            raise _script(text, origin)
    if len(commands) != 1 or any(map(_FLAGS_VARIABLE.search, commands[0])):
        raise _script(text, origin)

    words = commands[0]
    start = next((index + 1 for index, word in enumerate(words) if _PROGRAM.fullmatch(word)), 0)
    if not start and "-m" in words:
        start = len(words) - words[::-1].index("-m") + 1
    start = start or next(index for index, word in enumerate(words) if FLAG.match(word))
    if start and (program := re.search(r"pretrain_([a-z0-9]+)(?:\.py)?$", words[start - 1].lower())):
        refuse_named_architecture(f"{program[0]} in {origin}", [program[1]])
    end = next((index for index in range(start, len(words)) if _END_OF_COMMAND.fullmatch(words[index])), len(words))
    env |= {match[1]: match[2] for word in words[:start] if (match := _ASSIGNMENT.fullmatch(word))}
    warnings = []
    if _COMMENT.sub("", text.rstrip().rpartition("\n")[2]).rstrip().endswith("\\"):
        warnings.append(f"{origin} ends in a backslash. If the command is cut off, the rest of its flags are missing.")
    world_size, gaps = _world_size(words[:start], origin)
    return Description(split_argv(words[start:end]), env, world_size, gaps=gaps, warnings=warnings)


def _logical_lines(text: str) -> list[str]:
    """A line goes on after a backslash, and before a flag: pasting loses backslashes."""
    lines: list[list[str]] = []
    goes_on = False
    for raw in text.translate(_TYPOGRAPHY).splitlines():
        line = _COMMENT.sub("", raw).strip().removeprefix("$ ").removeprefix("> " if goes_on else "")
        if not line or line.startswith("```"):
            continue
        if not (lines and (goes_on or FLAG.match(line))):
            lines.append([])
        goes_on = line.endswith("\\")
        lines[-1].append(line.removesuffix("\\"))
    return [" ".join(parts) for parts in lines]


def _world_size(launch: Sequence[str], origin: str) -> tuple[int | None, dict[str, str]]:
    text = re.sub(r"[\N{EN DASH}\N{EM DASH}]", "-", " ".join(launch))
    if not any(map(_LAUNCHER.search, launch)):
        if "srun" in launch or "mpirun" in launch:
            tasks = re.search(r"(?<!\S)(?:--ntasks[ =]|-np? ?)([0-9]{1,9})(?!\S)", " ".join(launch))
            why = f"The launcher in {origin} does not say how many GPUs it uses"
            return (int(tasks[1]), {}) if tasks else (None, {"--world-size": why})
        return None, {}
    nodes, each = (re.search(rf"-{name}[ =](\S+)", text, re.IGNORECASE) for name in ("nnodes", "nproc.per.node"))
    if not nodes and "srun" in launch and re.search(r"(?<!\S)(?:--nodes[ =]|-N ?)(?!1\b)", text):
        return None, {"--world-size": f"In {origin}, srun takes several nodes, but the launcher has no --nnodes"}
    counts = [match[1] if match else "1" for match in (nodes, each)]
    if all(re.fullmatch("[0-9]{1,9}", count) for count in counts):
        return int(counts[0]) * int(counts[1]), {}
    return None, {"--world-size": f"The launcher in {origin} runs {counts[0]} nodes of {counts[1]} processes"}


def _script(text: str, origin: str) -> InputError:
    """Show the script's training command, and what to put in its place."""
    lines = [(number, _COMMENT.sub("", line).strip()) for number, line in enumerate(text.splitlines(), 1)]
    starts = [(number, line) for number, line in lines if _LAUNCHER.search(line)]
    starts = starts or [(number, line) for number, line in lines if re.search(r"train\w*\.py", line)]
    number, line = starts[-1] if starts else (0, "torchrun ... pretrain_gpt.py $ARGS")
    rest = program[1] if (program := re.search(r"\.py\b[\"']?(.*)", line)) else " \\"
    place = f"on line {number}" if number else "that starts training"
    return InputError(
        f"{origin} is a shell script, and memtwin never runs one. In a copy, swap the command {place},\n"
        f"    {line[:200]}\n"
        "up to and including the name of the Python file, for\n"
        f"    memtwin estimate --world-size N --{rest[:200]}\n"
        "with N the number of GPUs, and run the copy yourself."
    )
