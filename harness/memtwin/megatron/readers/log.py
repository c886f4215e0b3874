"""The reader of training logs: each run's settings, and what it reported of its memory."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TextIO

from memtwin.errors import InputError
from memtwin.inputs import out_of_memory
from memtwin.inputs.limits import MAX_RUNS
from memtwin.inputs.log_text import Prefixes, Scanner
from memtwin.megatron.job.flags import flags_by_dest
from memtwin.megatron.readers import bridge_log, dump
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.fields import describe_fields
from memtwin.text import size

STARTS = (*dump.STARTS, *bridge_log.STARTS)
_ITERATION = "consumed samples"
# Phrases that lead to a line worth reading, and how often a run's are followed. A line that srun may cut has two.
_LEADS = {
    "iterations)": 5000,
    "max allocated": 5000,
    "mem-max-allocated": 5000,
    "(tensor,": 5000,
    "model parallel rank (": 5000,
    "padded vocab": 20,
    "dummy": 20,
    "successfully loaded checkpoint": 20,
    _ITERATION: 200,
    **dict.fromkeys(out_of_memory.LEADS, 200),
}
_FEW_REPORTS = 1000
# Without these a job is another job. The other settings of a dump that was cut off only draw a warning.
_ESSENTIAL = (
    *("bf16", "context_parallel_size", "ffn_hidden_size", "global_batch_size", "hidden_size", "micro_batch_size"),
    *("num_attention_heads", "num_experts", "num_layers", "num_query_groups", "pipeline_model_parallel_size"),
    *("recompute_granularity", "seq_length", "sequence_parallel", "swiglu", "tensor_model_parallel_size"),
    *("untie_embeddings_and_output_weights", "use_distributed_optimizer", "world_size"),
)

# These read text without spaces. A figure counts only with its decimal point, or with what closes it.
_NUMBER = r"([0-9]{1,9}\.[0-9]{1,30})"
_HEAD = r"\[rank([0-9]{1,9})\]\(after([0-9]{1,12})iterations\)memory"
_MEGATRON = re.compile(
    rf"{_HEAD}\(mb\)\|allocated:{_NUMBER}\|maxallocated:{_NUMBER}(?:\|reserved:{_NUMBER}\|maxreserved:{_NUMBER})?"
)
_BRIDGE = re.compile(rf"{_HEAD}\(gb\)((?:\|[a-z-]+:[0-9.e-]+)+)(.?)")
_PARAMETERS = re.compile(r"modelparallelrank\(([0-9]{1,6}),(?:[0-9]+,)?([0-9]{1,6})\):([0-9]{1,15})")
_VOCABULARY = re.compile(r"paddedvocab\(size:([0-9]{1,15})\)with([0-9]{1,15})dummytokens\(newsize:([0-9]{1,15})\)")
_LOADED = re.compile(r"successfullyloadedcheckpoint.{0,600}?atiteration([0-9]{1,12})")
_STEP = re.compile(r"iteration([0-9]{1,12})/[0-9]+\|consumedsamples.{0,900}?skippediterations:([0-9]{1,9})\|")


class Report(NamedTuple):
    """The allocator's counters after one iteration, in bytes."""

    allocated: int | None
    max_allocated: int
    max_reserved: int | None = None


@dataclass(slots=True)
class Run:
    settings: dump.Dump | None = None
    bridge: Description | None = None
    vocabulary: tuple[str, str] | None = None
    reports: dict[int, dict[int, Report]] = field(default_factory=dict)
    """By rank, then by iteration."""
    begun: set[tuple[int, int]] = field(default_factory=set)
    """The rank and iteration of each report, whole or not."""
    parameters: dict[tuple[int, int], int] = field(default_factory=dict)
    """By tensor rank and pipeline stage."""
    skipped: dict[int, int] = field(default_factory=dict)
    """By iteration: the steps that fp16's loss scaling skipped since the line before."""
    loaded_iteration: int = 0
    failure: out_of_memory.Failure | None = None

    @property
    def damaged(self) -> bool:
        """Some report was cut off or garbled. Those far into a long log are not followed, and do not count."""
        return any(iteration not in self.reports.get(rank, ()) for rank, iteration in self.begun)


def read_runs(file: TextIO, origin: str, head: str = "") -> list[Run]:
    """The first run is what stands before any settings, so that there is always one."""
    runs, prefixes, followed = [Run()], Prefixes(), Counter[str]()
    scanner = Scanner(file, _ITERATION, head)
    while phrase := scanner.find([*STARTS, *(lead for lead, most in _LEADS.items() if followed[lead] < most)]):
        if phrase not in STARTS:
            followed[phrase] += 1
            if phrase in out_of_memory.LEADS:
                _read_failure(runs[-1], scanner, prefixes)
            _read_nearby(runs[-1], scanner, prefixes)
            continue
        if len(runs) > MAX_RUNS:
            raise InputError(f"{origin} holds more than {MAX_RUNS:,} runs. Split it.")
        prefixes = Prefixes(scanner.line_so_far().rstrip("- "))
        if phrase in dump.STARTS:
            runs.append(Run(settings=dump.read_dump(scanner, prefixes)))
        else:
            runs.append(Run(bridge=bridge_log.read_settings(scanner, prefixes, phrase, origin)))
        followed.clear()
        scanner.forget()
    return runs


def read_log(file: TextIO, origin: str, head: str = "") -> Description:
    """The job of the log's last run."""
    runs = read_runs(file, origin, head)
    described = [run for run in runs if run.bridge or (run.settings and run.settings.fields)]
    whole = [run for run in described if (run.bridge and run.bridge.flags) or (run.settings and run.settings.whole)]
    chosen = (whole or described or runs)[-1]
    description = describe(chosen, origin)
    warnings = list(description.warnings)
    if len(described) > 1:
        number = next(number for number, run in enumerate(described, 1) if run is chosen)
        warnings.append(
            f"{origin} holds {len(described)} runs. This is run {number}, the last whose settings are whole."
        )
    if chosen.failure and chosen.failure.capacity:
        warnings.append(
            f"The run in {origin} ran out of memory on a GPU of {size(chosen.failure.capacity)}. "
            "The last verdict is for the GPU that --gpu and --gpu-memory name."
        )
    return description._replace(warnings=warnings)


def describe(run: Run, origin: str) -> Description:
    return (run.bridge or _from_dump(run, origin))._replace(parameters=run.parameters, failure=run.failure)


def _from_dump(run: Run, origin: str) -> Description:
    if not (run.settings and run.settings.fields):
        why = (
            f"{origin} has no argument dump, which Megatron prints on rank 0 as it starts, under `--- arguments ---`. "
            "Give the whole log of that rank, or all the job's flags"
        )
        if run.failure:
            why = f"`memtwin import {origin}` explains the out-of-memory error without the job. For an estimate: {why}"
        return Description(gaps=dict.fromkeys(("--num-layers", "--hidden-size", "--world-size"), why))

    settings, doubts = run.settings, run.settings.doubts
    fields = {name: "none" if name in doubts else value for name, value in settings.fields.items()}
    description = describe_fields(fields, origin, settings.lines, run.vocabulary)
    if settings.garbled:
        raise InputError(
            f"{origin}, line {settings.garbled[0]} has a piece of an entry of the argument dump whose other pieces are "
            "lost. Mend that entry in a copy of the log, or give the job's script."
        )
    gaps = {
        flag: f"{name} in the argument dump of {origin} is cut or garbled: {value[:60]!r}"
        for name, value in doubts.items()
        for flag in _flag_for(name)
    }
    if not settings.whole:
        cut = f"The argument dump of {origin} is cut off after {next(reversed(fields))}"
        gaps |= {flag: cut for name in _ESSENTIAL if name not in fields for flag in _flag_for(name)}
        why = f"{cut}. The later settings have their defaults, so the verdict is unsure."
        unknown = {**description.unknown, "the end of the dump": why}
        description = description._replace(megatron_version=None, warnings=(), unknown=unknown)
    return description._replace(gaps={**gaps, **description.gaps})


def _flag_for(name: str) -> list[str]:
    if name == "world_size":
        return ["--world-size"]
    return [flags_by_dest()[name].name] if name in flags_by_dest() else []


def _read_failure(run: Run, scanner: Scanner, prefixes: Prefixes) -> None:
    """The first error is the cause, unless it is only a kill. Those of its kind that follow add their ranks."""
    before, after = scanner.around()
    lines = after.split("\n")
    if not (kind := out_of_memory.kind_of(lines[0])):
        return
    own = prefixes.squeezed(lines)[0].split("cudaoutofmemory")[:2]
    failure = out_of_memory.read_failure(kind, before, lines[0], "".join(own), scanner.line_number())
    if run.failure and run.failure.is_certain:
        ranks = {*run.failure.ranks, *(failure.ranks if failure.kind == run.failure.kind else ())}
        run.failure = run.failure._replace(ranks=tuple(sorted(ranks)), phase=run.failure.phase or failure.phase)
        return
    logged = re.findall(r"iteration\s+([0-9]{1,12})/", scanner.remembered())
    reported = (iteration for reports in run.reports.values() for iteration in reports)
    done = max([run.loaded_iteration, *map(int, logged[-1:]), *reported])
    run.failure = failure._replace(step=done - run.loaded_iteration + 1)


def _read_nearby(run: Run, scanner: Scanner, prefixes: Prefixes) -> None:
    lines = scanner.nearby(STARTS)
    for text in prefixes.squeezed(lines):
        if sum(map(len, run.reports.values())) < _FEW_REPORTS:
            run.begun.update((int(rank), int(iteration)) for rank, iteration in re.findall(_HEAD, text))
        for rank, iteration, report in _reports(text, closed=not lines[-1].strip()):
            known = run.reports.setdefault(rank, {})
            if iteration not in known or report.count(None) < known[iteration].count(None):
                known[iteration] = report
        for tensor, stage, count in _PARAMETERS.findall(text):
            place = int(tensor), int(stage)
            run.parameters[place] = max(int(count), run.parameters.get(place, 0))
        if not run.vocabulary and (sizes := _VOCABULARY.search(text)):
            # A piece of another rank's line among the digits would show in the sum.
            run.vocabulary = (sizes[1], sizes[3]) if int(sizes[1]) + int(sizes[2]) == int(sizes[3]) else None
        run.loaded_iteration = max([run.loaded_iteration, *map(int, _LOADED.findall(text))])
        run.skipped.update((int(iteration), int(count)) for iteration, count in _STEP.findall(text))


def _reports(text: str, *, closed: bool) -> Iterator[tuple[int, int, Report]]:
    for match in _MEGATRON.finditer(text):
        # Megatron's MB is 2^20 bytes, and the allocator reserves whole ones.
        reserved = int(float(match[6])) * 2**20 if match[6] else None
        report = Report(round(float(match[3]) * 2**20), round(float(match[4]) * 2**20), reserved)
        if _is_ordered(report) and (closed or match.end() < len(text) or reserved):
            yield int(match[1]), int(match[2]), report
    for match in _BRIDGE.finditer(text):
        pairs = re.findall(rf"\|([a-z-]+):{_NUMBER}(?=\|)", match[3] + ("|" if closed or match[4] else ""))
        sizes = {name.removeprefix("mem-").removesuffix("-gigabytes"): round(float(gb) * 1e9) for name, gb in pairs}
        if "max-allocated" in sizes:
            report = Report(sizes.get("allocated"), sizes["max-allocated"], sizes.get("max-reserved"))
            if _is_ordered(report):
                yield int(match[1]), int(match[2]), report


def _is_ordered(report: Report) -> bool:
    known = [figure for figure in report if figure is not None]
    return known == sorted(known)
