"""Sets a recording beside the twin's estimate, and stores it in the history in a form that can be shared."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.fit.diagnosis import Diagnosis, diagnose
from memtwin.history.records import CaseRecord, RunRecord
from memtwin.history.store import History, add_run
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import collect, split_argv
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.load import load_job
from memtwin.profile import Profile, RankProfile
from memtwin.recorded.recording import Recording, Setting
from memtwin.validation.cases import Case
from memtwin.validation.run import CaseResult, Run, compare_stored

_PRIVATE_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSWORD|DIR|PATH|HOME|FILE")
_CLOCKS_DIFFER_BY = timedelta(minutes=5)
_PUBLIC_TEXTS = ("--tokenizer-type", "--step-batch-size-schedule")


@dataclass(frozen=True, slots=True)
class Given:
    """What the user says of a run. It overrides what the recording says."""

    flags: Sequence[str] = ()
    world_size: int | None = None
    gpu: str | None = None
    megatron_version: str | None = None
    rank: int | None = None
    name: str | None = None
    date: datetime | None = None
    vocab_size: int | None = None
    """Only for a recording that does not give its own, so that one figure can serve a tree of runs."""


@dataclass(frozen=True, slots=True)
class Imported:
    name: str
    date: datetime | None
    recording: Recording
    measured: Profile
    job: Job | None = None
    estimate: Profile | None = None
    problem: str | None = None
    """Why there is no job, and so no estimate."""

    @property
    def diagnosis(self) -> Diagnosis | None:
        failure = self.recording.description.failure
        return failure and diagnose(failure, self.job)

    def to_dict(self) -> dict[str, Any]:
        content = self.measured.to_dict() | {"name": self.name}
        if self.recording.peak_by_module:
            content["peak_by_module"] = dict(self.recording.peak_by_module)
        if self.estimate:
            totals = [replace(rank, modules=None) for rank in self.estimate.ranks]
            content["estimate"] = replace(self.estimate, ranks=totals).to_dict()
        if diagnosis := self.diagnosis:
            content["out_of_memory"] = diagnosis.to_dict()
        return content


def import_recording(recording: Recording, given: Given) -> Imported:
    date, now = given.date or recording.date, datetime.now(UTC)
    if date and date > now + _CLOCKS_DIFFER_BY:
        raise InputError(
            f"The run is dated {date:%Y-%m-%d %H:%M} UTC, which is in the future: it is now {now:%Y-%m-%d %H:%M}. "
            "It would hide every run until then. Give its true date with --date."
        )
    description = recording.description
    gpu = given.gpu or recording.gpu
    version = given.megatron_version or description.megatron_version
    world_size = given.world_size or description.world_size
    if recording.needs_job and description.kind == "dumped" and "--world-size" not in description.gaps:
        gap = {"--world-size": "The log does not say how many GPUs the run had"}
        description = description._replace(gaps={**description.gaps, **gap})
    warnings: list[str] = []
    stated = collect(description.flags, []).get("--vocab-size")
    if given.vocab_size and not stated:
        given = replace(given, flags=[*given.flags, "--vocab-size", str(given.vocab_size)])
    elif given.vocab_size and stated and stated[0] != str(given.vocab_size):
        warnings.append("The run states its own vocabulary, which is used. `-- --vocab-size N` overrides it.")
    job, problem = None, None
    try:
        if not (description.flags or description.gaps or given.flags):
            raise InputError("The recording does not hold the job. Give --job, or Megatron's flags after a lone '--'.")
        # The shell that imports a run is not the one that started it.
        job = load_job(
            description,
            flags=given.flags,
            world_size=world_size,
            gpu=gpu or "h100",
            megatron_version=version,
            environ={},
        )
    except InputError as error:
        if recording.needs_job:
            raise
        problem = str(error)

    if not gpu:
        warnings.append("The recording does not name its GPU. It is taken as h100; --gpu names another.")
    if job and not given.megatron_version:
        guess = f"Its arguments are those of {version}, or older" if version else "The twin takes the newest"
        warnings.append(f"The recording does not name Megatron's version. {guess}; --megatron-version names it.")
    fp16 = "--fp16" in collect([*description.flags, *split_argv(given.flags)], [])
    ranks = recording.figures(Setting(world_size, given.rank, fp16), warnings)
    estimate = None
    if job:
        if strays := [rank.rank for rank in ranks if rank.rank >= job.world_size]:
            raise InputError(
                f"The run has a rank {strays[0]}, but the job has {job.world_size} GPUs. Set --world-size."
            )
        ranks = [_placed(rank, job, recording) for rank in ranks]
        estimate = twin.estimate(job, [rank.rank for rank in ranks])
    versions = {"megatron": version} if version else {}
    measured = Profile("recorded", gpu or "h100", ranks, versions, job.unmodelled if job else (), warnings)
    return Imported(given.name or recording.name, date, recording, measured, job, estimate, problem)


def _placed(rank: RankProfile, job: Job, recording: Recording) -> RankProfile:
    stage = job.parallel.stage_of(rank.rank)
    return replace(
        rank, stage=stage, parameters=recording.parameters.get((job.parallel.tensor_rank_of(rank.rank), stage))
    )


def store(reports: Path, imports: Sequence[Imported], given: Given, warnings: list[str]) -> list[Path]:
    """One run of the history for each date, GPU and version, unless the history has it already."""
    now, stored = datetime.now(UTC), list(History(reports).imports())
    jobs = {(case.name, *run.gpus): case.hash for run in reversed(stored) for case in run.cases}
    groups: defaultdict[tuple[datetime | None, str, str | None], dict[str, CaseResult]] = defaultdict(dict)
    for imported in imports:
        if not imported.job:
            continue
        # The names of a fork's settings are its owner's business.
        named = (name if name in flag_table() else "unknown settings" for name in imported.measured.unmodelled)
        measured = replace(imported.measured, unmodelled=tuple(dict.fromkeys(named)))
        case = Case.of(imported.name, shareable(imported.job))
        group = groups[imported.date, measured.gpu, measured.versions.get("megatron")]
        if jobs.setdefault((case.name, measured.gpu), case.hash) != case.hash:
            if given.name:
                warnings.append(f"The last run called {case.name} was of another job. This one continues its series.")
            else:
                case = replace(case, name=f"{case.name}-{case.hash[:6]}")
                warnings.append(
                    f"Another job is called {imported.name}, so this is {case.name}. --name names a series."
                )
        if case.name in group:
            case = replace(case, name=f"{case.name}-{len(group) + 1}")
        group[case.name] = compare_stored(case, measured)

    paths = []
    for (date, *_), group in groups.items():
        earlier = {name: _stored_before(result, date, given, stored) for name, result in group.items()}
        # A tree in which some runs changed stays whole, so that it can be compared with its last import.
        if all(earlier.values()) or not any(group.keys() == {case.name for case in run.cases} for run in stored):
            warnings += [f"{name} is not stored again: {where}." for name, where in earlier.items() if where]
            group = {name: result for name, result in group.items() if not earlier[name]}
        if group:
            paths.append(add_run(reports, Run("recorded", list(group.values()), date or now), imported=now))
    return paths


def _stored_before(result: CaseResult, date: datetime | None, given: Given, stored: Sequence[RunRecord]) -> str | None:
    """Says where the history has the same job with the same figures. Another date or --name makes it another run."""

    def identity(case: CaseRecord) -> object:
        return case.hash, case.stack, case.figures.layout.names, case.figures.measured

    new = identity(CaseRecord.of(result))
    for run in stored:
        for case in run.cases:
            if identity(case) == new and date in (None, run.started) and given.name in (None, case.name):
                return f"{run.files[0]} has the same job and figures as {case.name}"
    return None


def shareable(job: Job) -> Job:
    """Only what bears on memory, which leaves out data, checkpoints and trackers. Of a file, only that there is one."""
    flags = {}
    for name, words in job.flags.items():
        flag = flag_table()[name]
        if flag.effect != "none":
            private = (flag.kind == "any" and name not in _PUBLIC_TEXTS) or any("/" in word for word in words)
            flags[name] = ("omitted",) if private and words else words
    env = {name: value for name, value in job.env.items() if "/" not in value and not _PRIVATE_VARIABLE.search(name)}
    return replace(job, flags=flags, env=env)
