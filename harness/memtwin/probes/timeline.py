"""A rank's history as a file for PyTorch's memory_viz, with the source line, the modules and the phase as its stack."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from memtwin.memory_viz import Allocation, Frame, Release, write_snapshot
from memtwin.probes.attribution import History, Mark


def write(path: Path, history: History) -> None:
    write_snapshot(path, _events(history))


def _events(history: History) -> Iterator[Allocation | Release]:
    stack, position = [Frame("phase", 0, "build")], 0
    for mark in [*history.marks, Mark(len(history.events), "phase", "")]:
        for event in history.events[position : mark.position]:
            if event.bytes > 0:
                yield Allocation(event.address, event.bytes, (*_source(event.line), *stack))
            else:
                yield Release(event.address)
        position = mark.position
        if mark.kind == "phase":
            stack[-1] = Frame("phase", 0, mark.name)
        elif mark.kind == "enter":
            stack.insert(0, Frame("module", 0, mark.name or f"chunk {mark.chunk}"))
        else:
            del stack[0]


@cache
def _source(line: str | None) -> tuple[Frame, ...]:
    found = re.fullmatch(r"(.*):(\d+) \((.*)\)", line or "")
    return (Frame(found[1], int(found[2]), found[3]),) if found else ()
