"""What a log's error says of memory that ran out: whose, on which rank, in which phase, and PyTorch's own figures."""

import re
from typing import Literal, NamedTuple

Kind = Literal["allocator", "nccl", "cuda", "host"]

LEADS = ("out of memory", "kill", "allocate memory", "failed to cuda")
"""Phrases in lower case, one of which each of the errors has."""
# The first that matches the find's line decides.
_KINDS: dict[str, Kind] = {
    r"cuda out of memory|outofmemoryerror: cuda": "allocator",
    r"failed to cuda host": "host",
    r"cuda failure.{0,12}out of memory|failed to cuda (?:calloc|malloc)|nccl.*out of memory": "nccl",
    r"cuda error:? .{0,20}out of memory|cuda.{0,40}out of memory": "cuda",
    r"oom.kill|task [0-9-]+: out of memory|out of memory: kill|allocate memory|\(sigkill\)": "host",
}
# Functions of a traceback. The first that is there decides.
_PHASES = {
    r"load_checkpoint\w*": "loading the checkpoint",
    r"save_checkpoint\w*": "saving a checkpoint",
    r"evaluate\w*": "evaluation",
    r"create_cudagraphs|make_graphed_callables": "capturing CUDA graphs",
    r"setup_model_and_optimizer|get_model|provide_distributed_model|get_megatron_optimizer": "building the model",
    r"initialize_megatron|set_jit_fusion_options": "starting up",
    r"backward_step|backward|_engine_run_backward": "the backward pass",
    r"forward_step|forward": "the forward pass",
    r"finalize_model_grads": "the reduction of gradients",
    r"step|step_with_ready_grads": "the optimizer step",
}
_IN_THE_TWIN = {"loading the checkpoint": "load", "saving a checkpoint": "save", "evaluation": "evaluation"}
_IN_THE_TWIN |= {"building the model": "build", "starting up": "build"}
NOTABLE = 2**30
"""The driver's own part of a GPU belongs to no process, and a cache always has some pieces that are too small."""
_SIZE = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(bytes|kib|mib|gib)"
_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# In text without spaces. PyTorch changed the wording in 2.1.
_FIGURES = {
    "requested": rf"triedtoallocate{_SIZE}",
    "capacity": rf"totalcapaci?tyof{_SIZE}|;{_SIZE}totalcapacity",
    "free": rf"ofwhich{_SIZE}isfree|;{_SIZE}free",
    "allocated": rf"allocatedmemory{_SIZE}isallocated|;{_SIZE}alreadyallocated",
    "cached": rf"and{_SIZE}isreservedby",
    "reserved": rf";{_SIZE}reservedintotal",
    "process": rf"thisprocesshas{_SIZE}",
}


class Failure(NamedTuple):
    """Sizes are in bytes, and only PyTorch's allocator gives them."""

    kind: Kind
    line: int
    ranks: tuple[int, ...] = ()
    phase: str | None = None
    step: int | None = None
    """The first that the log does not report as done."""
    is_certain: bool = True
    """A process that was only seen to be killed may have been killed for something else."""
    requested: int | None = None
    capacity: int | None = None
    free: int | None = None
    allocated: int | None = None
    cached: int | None = None
    """Reserved by the allocator, and not allocated."""
    process: int | None = None
    """All that the process holds of the GPU."""

    @property
    def twin_phase(self) -> str | None:
        return self.phase and _IN_THE_TWIN.get(self.phase, "step 2")

    @property
    def held_by_others(self) -> int:
        """The bytes of the GPU that other processes had, if they are notable."""
        if self.capacity is None or self.free is None or self.process is None:
            return 0
        others = self.capacity - self.free - self.process
        return others if others >= NOTABLE else 0


def kind_of(line: str) -> Kind | None:
    return next((kind for pattern, kind in _KINDS.items() if re.search(pattern, line)), None)


def read_failure(kind: Kind, before: str, line: str, squeezed: str, number: int) -> Failure:
    """`line` is line `number`, `before` the text above it, and `squeezed` the error's own text without spaces."""
    rank = re.findall(r"\[rank([0-9]{1,9})\]", line)[:1]
    own = [text for text in before.splitlines() if not rank or f"[rank{rank[0]}]" in text]
    _, has_traceback, traceback = "\n".join(own).rpartition("traceback (most recent")
    functions = " ".join(re.findall(r", line [0-9]+, in (\w+)", traceback if has_traceback else ""))
    phase = next((phase for names, phase in _PHASES.items() if re.search(rf"\b(?:{names})\b", functions)), None)
    if kind == "cuda" and "nccl" in f"{line} {own[-1:]}":
        kind = "nccl"
    elif kind == "cuda" and "pin_memory" in traceback[-1500:]:
        kind = "host"
    figures = _figures(squeezed) if kind == "allocator" else {}
    return Failure(kind, number, tuple(map(int, rank)), phase, None, "(sigkill)" not in line, **figures)


def _figures(text: str) -> dict[str, int]:
    sizes = {name: _bytes(found) for name, pattern in _FIGURES.items() if (found := re.search(pattern, text))}
    if (reserved := sizes.pop("reserved", None)) and "allocated" in sizes:
        sizes["cached"] = reserved - sizes["allocated"]
    if "process" not in sizes:
        # In a container, PyTorch does not find its own process among those that it lists.
        listed = map(_bytes, re.finditer(rf"process[0-9]+has{_SIZE}", text))
        held = sizes.get("allocated", 0) + sizes.get("cached", 0)
        if candidates := [size for size in listed if size >= held]:
            sizes["process"] = min(candidates)
    return sizes


def _bytes(found: re.Match[str]) -> int:
    number, unit = filter(None, found.groups())
    return round(float(number) * _UNITS[unit])
