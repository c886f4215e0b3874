"""The page's controls, and how their values and a job's flags turn into each other.

The page's state is a mapping of text: each control's value under its name, and any other flags under `flags`. A
control without a value leaves the job as it is.
"""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from memtwin.errors import InputError
from memtwin.fit import layouts
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import Flags, find_flag, join_argv, split_argv

State = Mapping[str, str]


class Control(NamedTuple):
    name: str
    label: str
    group: str
    flag: str = ""
    """The one that takes what is typed."""
    options: Mapping[str, str] = {}
    """Or else the flags of each choice, from the least specific to the most."""
    replaces: Sequence[str] = ()
    """The job's flags that go when it has a value."""
    is_text: bool = False

    @property
    def choices(self) -> dict[str, Flags]:
        return {label: dict(split_argv(flags.split())) for label, flags in self.options.items()}

    @property
    def flags(self) -> set[str]:
        return {self.flag, *self.replaces, *(name for flags in self.choices.values() for name in flags)} - {""}


_FP8 = "--bf16 --fp8-format {} --fp8-recipe {}".format
_PRECISIONS = {
    "FP32": "",
    "FP16": "--fp16",
    "BF16": "--bf16",
    "FP8, delayed": "--bf16 --fp8-format hybrid",
    "FP8, per tensor": _FP8("hybrid", "tensorwise"),
    "FP8, blockwise": _FP8("e4m3", "blockwise"),
    "MXFP8": _FP8("e4m3", "mxfp8"),
    "NVFP4": "--bf16 --fp4-format e2m1",
}
_PRECISION_FLAGS = ("--bf16", "--fp16", "--fp8-format", "--fp8-recipe", "--fp4-format")
_RECOMPUTES = {"None": "", "Selective": "--recompute-granularity selective", "Full": layouts.FULL_RECOMPUTE}
_OPTIMIZERS = {"Adam": "", "Muon": "--optimizer muon", "SGD": "--optimizer sgd"}
_DISTRIBUTED = "--use-distributed-optimizer"
_SHARDINGS = {"None": "", "Optimizer": _DISTRIBUTED, "FSDP": f"{_DISTRIBUTED} {layouts.WITH_FSDP} {layouts.FSDP_FP32}"}
_STATES = {"FP32": "", "BF16 moments": layouts.BF16_MOMENTS, "Offloaded": layouts.OFFLOAD}
_STATE_FLAGS = [word for flags in _STATES.values() for word in flags.split() if word.startswith("--")]
_SEQUENCE = "--sequence-parallel"

CONTROLS = (
    Control("tp", "Tensor (TP)", "Parallelism", layouts.TENSOR),
    Control("pp", "Pipeline (PP)", "Parallelism", layouts.PIPELINE),
    Control("vp", "Chunks (VP)", "Parallelism", layouts.CHUNKS, replaces=layouts.SPLIT[:3]),
    Control("cp", "Context (CP)", "Parallelism", layouts.CONTEXT),
    Control("ep", "Expert (EP)", "Parallelism", layouts.EXPERT),
    Control("etp", "Expert TP", "Parallelism", layouts.EXPERT_TENSOR),
    Control("sp", "Sequence (SP)", "Parallelism", options={"Off": "", "On": _SEQUENCE}, replaces=[_SEQUENCE]),
    Control("split", "Pipeline layout", "Parallelism", layouts.LAYOUT, replaces=layouts.SPLIT, is_text=True),
    Control("seq", "Sequence length", "Batch", "--seq-length"),
    Control("mbs", "Micro-batch", "Batch", layouts.MICRO_BATCH),
    Control("gbs", "Global batch", "Batch", layouts.GLOBAL_BATCH),
    Control("recompute", "Recompute", "Training", options=_RECOMPUTES, replaces=layouts.RECOMPUTE[:-1]),
    Control("modules", "Recomputed modules", "Training", "--recompute-modules", is_text=True),
    Control("precision", "Precision", "Training", options=_PRECISIONS, replaces=_PRECISION_FLAGS),
    Control("optimizer", "Optimizer", "Training", options=_OPTIMIZERS, replaces=["--optimizer"]),
    Control("sharding", "Sharding", "Training", options=_SHARDINGS, replaces=[_DISTRIBUTED, layouts.FSDP]),
    Control("state", "Optimizer state", "Training", options=_STATES, replaces=_STATE_FLAGS),
    Control("lora", "LoRA rank", "Training", "--lora-rank"),
)
# The page has controls for these options too.
_OPTIONS = {"gpus": "--world-size", "gpu": "--gpu", "memory": "--gpu-memory"}


class Refusal(InputError):
    """Bad input of which it is known which control has it."""

    def __init__(self, control: str, message: str) -> None:
        super().__init__(message)
        self.control = control


def words_of(state: State) -> list[str]:
    """The flags of a state. A control has the last word."""
    try:
        own = shlex.split(state.get("flags", "").replace("\\\n", " "), comments=True)
        split_argv(own)
    except (ValueError, InputError) as error:
        raise Refusal("flags", f"These flags cannot be read: {error}") from None
    removed, added = [], []
    for control in CONTROLS:
        if not (value := state.get(control.name, "").strip()):
            continue
        if control.options and value not in control.options:
            raise Refusal(control.name, f"Choose from {', '.join(control.options)}.")
        removed += [f"{name}=null" for name in control.replaces]
        added += control.options[value].split() if control.options else [f"{control.flag}={value}"]
    return [*own, *removed, *added]


def state_of(words: Sequence[str], job: Job, source_flags: Collection[str]) -> dict[str, str]:
    """The controls' values for flags that give `job`. What no control can say exactly goes under `flags`."""
    given = {(flag.name if (flag := find_flag(name)) else name): values for name, values in split_argv(words)}
    futile = {*layouts.SEARCHED} - {*source_flags}
    rest = {name: values for name, values in given.items() if name in job.flags or name not in futile}
    state = {}
    for control in CONTROLS:
        if rest.keys().isdisjoint({control.flag, *control.replaces}):
            continue
        if control.options:
            value = shown_value(control, job)
            flags = control.choices[value]
        else:
            value = " ".join(job.flags.get(control.flag, ())) if control.flag in rest else ""
            flags = {control.flag: ()}
        if value and job.flags.keys() & set(control.replaces) <= flags.keys():
            state[control.name] = value
            rest = {name: values for name, values in rest.items() if name not in (*flags, *control.replaces)}
    return state | {"flags": shlex.join(join_argv(rest))}


def shown_value(control: Control, job: Job) -> str:
    """What the job has for a control."""
    if control.options:
        return [label for label, flags in control.choices.items() if flags.items() <= job.flags.items()][-1]
    parallel = job.parallel
    sizes = {"tp": parallel.tensor, "pp": parallel.pipeline, "vp": parallel.virtual, "cp": parallel.context}
    sizes |= {"ep": parallel.expert, "etp": parallel.expert_tensor, "gbs": job.settings.global_batch_size}
    return str(sizes.get(control.name) or " ".join(job.flags.get(control.flag, ())))


def blamed(error: InputError, state: State) -> list[str]:
    """The controls that a refusal may concern: first those that have a value and whose flags it names."""
    if isinstance(error, Refusal):
        return [error.control]
    named = set(re.findall(r"--[\w-]+", str(error)))
    flags = {control.name: control.flags for control in CONTROLS} | {name: {each} for name, each in _OPTIONS.items()}
    flags["flags"] = set(re.findall(r"--[\w-]+", state.get("flags", "")))
    return sorted((name for name, own in flags.items() if own & named), key=lambda name: not state.get(name))
