"""From a training script and its flags to a `ScriptJob`, and from its run to jobs for the twin and the verdict."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import lcm
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.gpus import capacity, gpu_named
from memtwin.inputs.argv import Written, respell
from memtwin.inputs.limits import MAX_WORLD_SIZE
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import Flags, is_unset, join_argv, split_argv
from memtwin.megatron.job.environment import job_environment
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.job.script import ScriptJob
from memtwin.megatron.load import load_job, merge_flags
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.source import Source, read_source
from memtwin.parallel import Parallel
from memtwin.profile import Profile
from memtwin.stack import format_version, parse_version

_OPTIONS = ("--vocab-size", "--expert-imbalance")
"""The probe applies these itself, since not every script takes them."""
_ANY_JOB = "--num-layers 1 --hidden-size 64 --num-attention-heads 1 --seq-length 64 --max-position-embeddings 64"


def load_script(
    script: Path,
    source: Source | None = None,
    *,
    arguments: Sequence[str] = (),
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str = "h100",
    gpu_memory: float | None = None,
    megatron_version: str | None = None,
) -> ScriptJob:
    """`arguments` reach the script as they are. After them come the flags of `source`, overridden by `flags`."""
    description, gpu = read_source(source), gpu_named(gpu).name
    world_size, warnings = world_size or description.world_size, list(description.warnings)
    own = split_argv(flags)
    known = description._replace(flags=[each for each in description.flags if _is_known(each)])
    given = merge_flags(known, list(filter(_is_known, own)), world_size, warnings)
    given = {name: _as_list(words) for name, words in given.items()} | _forks_flags(description.flags, own)
    vocab_size, imbalance = (" ".join(given.pop(name, ())) for name in _OPTIONS)
    env = job_environment({} if description.ignores_shell else os.environ, description.env)
    if unset := [name for name in description.env if name not in env and not re.search("NCCL|^CUDA_DEVICE", name)]:
        warnings.append(f"The job's {', '.join(unset)} did not reach the script. Export in the shell what it needs.")
    version = megatron_version or description.megatron_version
    return ScriptJob(
        script=script,
        arguments=tuple(arguments),
        flags=given,
        env=env,
        gpu=gpu,
        gpu_memory_bytes=capacity(gpu, gpu_memory),
        parallel=_parallel([*arguments, *join_argv(given)], world_size),
        megatron_version=version and format_version(parse_version(version)),
        vocab_size=int(_number("--vocab-size", vocab_size, r"[1-9]\d{0,8}")) if vocab_size else None,
        expert_imbalance=float(_number("--expert-imbalance", imbalance or "1", r"[1-9]\d{0,8}(\.\d*)?")),
        unmodelled=tuple(description.unknown),
        warnings=(*warnings, *filter(None, description.unknown.values())),
    )


def _is_known(written: Written) -> bool:
    """A fork's flag must not be taken for the beginning of one of Megatron's."""
    return written[0] in flag_table() or respell(written[0]) in flag_table()


def _forks_flags(in_file: Sequence[Written], own: Sequence[Written]) -> Flags:
    """In a file, `true` is a switch and `false` leaves the flag out, as in Megatron-LM's own tests."""
    flags: Flags = {}
    for written in in_file:
        name, words = written
        if not _is_known(written):
            flags[name] = () if [word.lower() for word in words] == ["true"] else _as_list(words)
    flags = {name: words for name, words in flags.items() if not is_unset(words)}
    for written in own:
        name, words = written
        if not _is_known(written) and (flags.pop(name, None) is None or not is_unset(words)):
            flags[name] = words
    return flags


def _as_list(words: tuple[str, ...]) -> tuple[str, ...]:
    """Megatron-LM's tests write several words as `[first second]`."""
    listed = re.fullmatch(r"\[([^\[\],]+ [^\[\],]+)\]", " ".join(words))
    return tuple(listed[1].split()) if listed else words


def _number(name: str, text: str, pattern: str) -> str:
    if not re.fullmatch(pattern, text):
        raise InputError(f"{name} must be a number from 1 up, not {text!r:.40}.")
    return text


def _parallel(argv: Sequence[str], world_size: int | None) -> Parallel:
    def size(name: str) -> int:
        given = re.findall(rf"--{name}-parallel-size[ =]([1-9]\d{{0,6}})\b", " ".join(argv))
        return int(given[-1]) if given else 0

    tensor, context, pipeline, expert = (
        size(name) or 1 for name in ("tensor-model", "context", "pipeline-model", "expert-model")
    )
    replica = tensor * context * pipeline
    world_size = world_size or lcm(replica, (size("expert-tensor") or tensor) * expert * pipeline)
    if world_size > MAX_WORLD_SIZE or world_size % replica:
        raise InputError(
            f"--world-size is {world_size:,}. It must be a multiple of TP x CP x PP = {replica:,}, "
            f"and at most {MAX_WORLD_SIZE:,}."
        )
    return Parallel(tensor, context, world_size // replica, pipeline)


def definition(job: ScriptJob) -> dict[str, Any]:
    """The case that gives this job."""
    return {
        "SCRIPT": [str(job.script), *job.arguments],
        "MODEL_ARGS": _with_options(job),
        "ENV_VARS": dict(job.env),
        "WORLD_SIZE": str(job.world_size),
        "GPU": job.gpu,
    }


def _with_options(job: ScriptJob) -> Flags:
    values = job.vocab_size, job.expert_imbalance if job.expert_imbalance > 1 else None
    return {**job.flags, **{name: (str(value),) for name, value in zip(_OPTIONS, values, strict=True) if value}}


def twin_job(job: ScriptJob, measured: Profile) -> Job:
    """The job as the twin reads its flags, on the stack that ran the script. Raises InputError if the twin cannot."""
    assert measured.script
    twin = load_job(
        Description(env=job.env),
        flags=[*(measured.script.flags or job.arguments), *join_argv(_with_options(job))],
        environ={},
        world_size=job.world_size,
        gpu=job.gpu,
        **_stack(job, measured.versions),
    )
    if twin.parallel != Parallel(**measured.script.parallel):
        raise InputError("The script's parallel sizes are not those of its flags.")
    return replace(twin, gpu_memory_bytes=job.gpu_memory_bytes)


def _stack(job: ScriptJob, versions: Mapping[str, str]) -> dict[str, Any]:
    return {
        "megatron_version": job.megatron_version or versions.get("megatron"),
        "torch_version": versions.get("torch"),
        "te_version": versions.get("transformer_engine"),
    }


def job_as_run(job: ScriptJob, measured: Profile) -> Job:
    """A job with the sizes that the run showed. It serves the verdict and the reports, and cannot be estimated."""
    assert measured.script
    settings, unmodelled = dict(measured.script.settings), job.unmodelled
    has_graphs = settings.pop("cuda_graph_impl", "none") != "none"
    try:
        base = twin_job(job, measured)
    except InputError:
        unmodelled += ("the private pool of CUDA graphs",) if has_graphs else ()
        base = load_job(flags=f"{_ANY_JOB} --micro-batch-size 1 --vocab-size 1".split(), environ={}, gpu=job.gpu)
    return replace(
        base,
        env=job.env,
        world_size=job.world_size,
        gpu_memory_bytes=job.gpu_memory_bytes,
        parallel=Parallel(**measured.script.parallel),
        settings=replace(base.settings, **settings),
        unmodelled=unmodelled,
        warnings=job.warnings,
    )
