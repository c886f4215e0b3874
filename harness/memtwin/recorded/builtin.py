"""The runs on real GPUs that ship with memtwin: a file in runs/ for each source. docs/reference.md has the format."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.megatron.job.argv import split_argv
from memtwin.profile import Profile, RankProfile

SCHEMA = 1
RUNS = Path(__file__).with_name("runs")
EXPECTED_FAILURES = Path(__file__).with_name("expected_failures.toml")


@dataclass(frozen=True, slots=True)
class ExpectedFailure:
    """The twin is known to miss these runs' figures."""

    cause: str
    runs: Sequence[str]
    """Names, or globs of names."""
    percent: Sequence[float] = (0, 0)
    """The lowest and the highest error of the peak that the cause accounts for."""
    others: Sequence[float] = (0, 0)
    """The same for the step-1 peak and the resident bytes."""

    def covers(self, error: float, is_peak: bool) -> bool:
        low, high = self.percent if is_peak else self.others
        return low <= 100 * error <= high


@dataclass(frozen=True, slots=True)
class RecordedRun:
    name: str
    model: str
    config: Mapping[str, Any]
    """The job, as a case file has it."""
    measured: Profile
    highest_peak_bytes: Mapping[int, int]
    """By rank, the highest peak of the whole run, which drifting routing and checkpoints raise."""
    credit: str
    source: str
    """The credit, and the place in that source."""
    group: str
    """Its row in the table of docs/accuracy.md."""
    scored: bool
    """False for a repeat of another run's figures and for figures since replaced, which that table leaves out."""
    expected_failure: ExpectedFailure | None
    whole_device: bool = False
    """Its peaks include what lies outside the allocator."""


def expected_failures() -> list[ExpectedFailure]:
    return [ExpectedFailure(**entry) for entry in _read(EXPECTED_FAILURES).get("failure", ())]


def recorded_runs() -> list[RecordedRun]:
    failures = expected_failures()
    return [run for path in sorted(RUNS.glob("*.toml")) for run in _runs(_read(path), failures)]


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = tomllib.loads(path.read_text(encoding="utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if stored.get("schema") != SCHEMA:
        raise InputError(f"{path} has schema {stored.get('schema')}, and this memtwin reads {SCHEMA}.")
    return stored


def _runs(stored: Mapping[str, Any], failures: Sequence[ExpectedFailure]) -> Iterator[RecordedRun]:
    system = stored.get("system", "megatron")
    jobs = [(model, job) for model in stored["model"] for job in model["job"]]
    for model, job in jobs:
        flags = dict(split_argv([*model["flags"].split(), *job.get("flags", "").split()]))
        env = dict(variable.split("=", 1) for variable in job.get("env", "").split())
        for run in job["run"]:
            name, setup = run["name"], run["setup"]
            config = {"SYSTEM": system, "MODEL_ARGS": flags, "ENV_VARS": env}
            config |= {"WORLD_SIZE": str(setup["world_size"]), "GPU": setup["gpu"]}
            config |= {"HF_CONFIG": model["config"]} if "config" in model else {}
            ranks = [dict(rank) for rank in run["ranks"]]
            highest = {rank["rank"]: rank.pop("highest_peak_bytes") for rank in ranks if "highest_peak_bytes" in rank}
            figures = tuple(map(RankProfile.from_dict, ranks))
            warnings = []
            if setup.get("world_size_inferred"):
                warnings.append("The source does not give the world size. It was deduced from the optimizer's state.")
            yield RecordedRun(
                name=name,
                model=model["name"],
                config=config,
                measured=Profile("recorded", setup["gpu"], figures, setup["versions"], (), warnings, system),
                highest_peak_bytes=highest,
                credit=stored["credit"],
                source=stored["credit"] + (f", {run['source']}" if "source" in run else ""),
                group=job["group"],
                scored=run.get("scored", True),
                expected_failure=next((each for each in failures if _names(each, name)), None),
                whole_device=stored.get("whole_device", False),
            )


def _names(failure: ExpectedFailure, name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in failure.runs)
