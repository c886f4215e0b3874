"""From a program and its flags to a job: Megatron-LM's own, or one of the trainers that are built on it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from memtwin.errors import InputError
from memtwin.inputs.argv import Written, respell
from memtwin.megatron.job.argv import find_flag, is_unset, split_argv
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.job.refused import refuse_deepspeed_fork, refuse_named_architecture
from memtwin.megatron.readers.description import Description

SWIFT = re.compile(r"megatron[ ./](sft|pt|rlhf)(?:\.py)?$")
_OF_SLIME = ("--actor-num-nodes", "--actor-num-gpus-per-node", "--hf-checkpoint", "--rollout-batch-size")


class Launch(NamedTuple):
    program: str
    flags: Sequence[Written]
    unsettled: Mapping[str, str]
    """The flags, respelled, of which only running the script would tell the value or the presence, and why."""
    env: Mapping[str, str]
    world_size: int | str | None
    """The launcher's, or why it is not known."""
    place: str
    path: Path | None
    """Of the file. Without one, no other file may be opened."""
    models: Mapping[str, Description] = {}
    """Those that have been read, by name."""


def read_launch(launch: Launch) -> Description:
    names = {respell(name) for name, words in launch.flags if not is_unset(words)}
    try:
        refuse_deepspeed_fork(f"The command at {launch.place}", names)
        if program := re.search(r"pretrain_([a-z0-9]+)(?:\.py)?$", launch.program):
            refuse_named_architecture(f"{program[0]} at {launch.place}", [program[1]])
    except InputError as refusal:
        return as_megatron(launch)._replace(refusal=str(refusal))
    if SWIFT.search(launch.program):
        from memtwin.megatron.readers.swift import read_swift

        return read_swift(launch)
    if names.intersection(_OF_SLIME):
        from memtwin.megatron.readers.slime import read_slime

        return read_slime(launch)
    return as_megatron(launch)


def overridden(description: Description, flags: Sequence[str]) -> tuple[Description, Sequence[str]]:
    """The job with those of the user's flags that are its trainer's own, and the flags that are left for Megatron."""
    if not (launch := description.launch):
        return description, flags
    from memtwin.megatron.readers import slime, swift

    trainer = swift if SWIFT.search(launch.program) else slime
    doubts, rest = set(map(respell, description.unknown)), []
    theirs: dict[str, tuple[str, ...]] = {}
    for written, words in split_argv(flags):
        name = respell(written)
        if name not in flag_table() and trainer.takes(name, words) and not (is_unset(words) and name in doubts):
            theirs[name] = words
        else:
            rest += [written, *words]
            theirs |= {} if is_unset(words) else dict.fromkeys(trainer.ALSO_SETS.get(name, ()), words)
    if not theirs:
        return description, flags
    kept = [(name, words) for name, words in launch.flags if respell(name) not in theirs]
    # ms-swift's switches take `false`, and slime's stand alone.
    off = ("false",) if trainer is swift else ()
    added = [(name, words) for name, words in theirs.items() if not is_unset(words) or words[0].lower() in off]
    unsettled = {name: why for name, why in launch.unsettled.items() if name not in theirs}
    old, new = read_launch(launch), read_launch(launch._replace(flags=[*kept, *added], unsettled=unsettled))
    # What the script's reader had to say besides still holds.
    unknown = {name: why for name, why in description.unknown.items() if name not in old.unknown} | {**new.unknown}
    warnings = [*new.warnings, *(each for each in description.warnings if each not in old.warnings)]
    places = {name: place for name, place in description.places.items() if respell(name) not in theirs}
    shell = description.ignores_shell
    return new._replace(unknown=unknown, warnings=warnings, places=places, ignores_shell=shell), rest


def as_megatron(launch: Launch) -> Description:
    gaps = {flag.name: why for name, why in launch.unsettled.items() if (flag := find_flag(name)) and flag.dest}
    if isinstance(launch.world_size, str):
        return Description(launch.flags, launch.env, gaps=gaps | {"--world-size": launch.world_size})
    return Description(launch.flags, launch.env, launch.world_size, gaps=gaps)
