"""From a program and its flags to a job: Megatron-LM's own, or one of the trainers that are built on it."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from memtwin.inputs.argv import Written, respell
from memtwin.megatron.job.argv import find_flag, is_unset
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


def read_launch(launch: Launch) -> Description:
    names = {respell(name) for name, words in launch.flags if not is_unset(words)}
    refuse_deepspeed_fork(f"The command at {launch.place}", names)
    if program := re.search(r"pretrain_([a-z0-9]+)(?:\.py)?$", launch.program):
        refuse_named_architecture(f"{program[0]} at {launch.place}", [program[1]])
    if SWIFT.search(launch.program):
        from memtwin.megatron.readers.swift import read_swift

        return read_swift(launch)
    if names.intersection(_OF_SLIME):
        from memtwin.megatron.readers.slime import read_slime

        return read_slime(launch)
    return as_megatron(launch)


def as_megatron(launch: Launch) -> Description:
    gaps = {flag.name: why for name, why in launch.unsettled.items() if (flag := find_flag(name)) and flag.dest}
    if isinstance(launch.world_size, str):
        return Description(launch.flags, launch.env, gaps=gaps | {"--world-size": launch.world_size})
    return Description(launch.flags, launch.env, launch.world_size, gaps=gaps)
