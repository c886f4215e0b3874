"""The calibrations that `memtwin calibrate` gives, and each factor's value in the single runs."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from memtwin.history.calibrate import fit_calibrations
from memtwin.history.factors import fit_all
from memtwin.history.figures import WHOLE_RANK, Figure
from memtwin.history.records import CaseRecord, RunRecord, Setup

MODEL_RUNS = 60
"""Each model gets a trend of its own over this many of a setup's newest runs."""
_ALL_MODELS = ""
Stack = tuple[tuple[str, str], ...]


class Factors:
    """Takes the runs one at a time, so that a long history is read once."""

    def __init__(self) -> None:
        self._runs_seen: Counter[Setup] = Counter()
        self._stacks: dict[Stack, int] = {}
        self._job_sets: dict[object, int] = {}
        self._trends: defaultdict[tuple[Setup, str], defaultdict[Figure, list[int]]] = defaultdict(
            lambda: defaultdict(list)
        )
        self._samples: list[tuple[int, int, int]] = []
        """The run, the stack and the set of jobs behind a point. Only points of one set of jobs can be compared."""
        self._shown: set[tuple[Setup, Stack]] = set()
        self._jobs_seen: set[object] = set()
        self._runs: dict[int, RunRecord] = {}
        """With only the newest result of each job on the stacks that are shown: all that a calibration rests on."""

    def add(self, age: int, run: RunRecord) -> None:
        groups: defaultdict[tuple[Setup, Stack], dict[str, CaseRecord]] = defaultdict(dict)
        for case in run.cases:
            if case.setup and case.figures:
                groups[case.setup, case.stack].setdefault(case.hash, case)
        self._runs_seen.update({setup for setup, _ in groups})
        newest = []
        for (setup, stack), jobs in groups.items():
            # A probe's earlier stacks are history, which the trend shows. Recorded runs are of many at once.
            if self._runs_seen[setup] == 1 or setup.evidence == "recorded":
                self._shown.add((setup, stack))
            if (setup, stack) in self._shown:
                keys = {(run.series, setup, stack, job): case for job, case in jobs.items()}
                newest += [case for key, case in keys.items() if key not in self._jobs_seen]
                self._jobs_seen.update(keys)
            for model, cases in _by_model(list(jobs.values())).items():
                if model == _ALL_MODELS or self._runs_seen[setup] <= MODEL_RUNS:
                    self._add_points(age, run, setup, stack, model, cases)
        if newest:
            self._runs[age] = replace(run, cases=newest)

    def _add_points(
        self, age: int, run: RunRecord, setup: Setup, stack: Stack, model: str, cases: Sequence[CaseRecord]
    ) -> None:
        jobs = run.series, frozenset(case.hash for case in cases)
        trend, sample = self._trends[setup, model], len(self._samples)
        self._samples.append(
            (
                age,
                self._stacks.setdefault(stack, len(self._stacks)),
                self._job_sets.setdefault(jobs, len(self._job_sets)),
            )
        )
        for figure, (factor, low, high, count) in fit_all(cases).items():
            # Five whole numbers a point, with the factor in millionths off 1, keep a long history's page small.
            millionths = round(factor * 1e6 - 1e6), round((factor - low) * 1e6), round((high - factor) * 1e6)
            trend[figure] += sample, *millionths, count

    def to_dict(self) -> dict[str, Any]:
        return {
            "calibrations": list(self._calibrations()),
            "stacks": [dict(stack) for stack in self._stacks],
            "samples": self._samples,
            "trends": [
                {"setup": str(setup), "model": model, "figures": [[*figure, flat] for figure, flat in trend.items()]}
                for (setup, model), trend in self._trends.items()
            ],
        }

    def _calibrations(self) -> Iterator[dict[str, Any]]:
        """In the order of `calibrate`. A factor has the time of the newest run that it rests on."""
        models: defaultdict[str, list[RunRecord]] = defaultdict(list)
        for _, run in sorted(self._runs.items()):
            for model, cases in _by_model(run.cases).items():
                models[model].append(replace(run, cases=cases))
        for model, runs in models.items():
            times = {
                (case.setup, case.stack, *figure): run.started.timestamp()
                for run in reversed(runs)
                for case in run.cases
                for figure in case.ratios
            }
            for each in fit_calibrations(runs):
                setup = Setup(each.system, each.evidence, each.gpu)
                stack = tuple(sorted(item for item in each.versions.items() if item[0] != "memtwin"))
                factors = [
                    asdict(factor)
                    | {"time": times[setup, stack, factor.module_type or WHOLE_RANK, factor.quantity]}
                    | {"doubt": factor.doubt}
                    for factor in each.factors
                ]
                place = {"setup": str(setup), "stack": self._stacks[stack], "model": model}
                yield setup._asdict() | place | {"factors": factors}


def _by_model(cases: Sequence[CaseRecord]) -> dict[str, Sequence[CaseRecord]]:
    models = defaultdict(list)
    for case in cases:
        models[case.model].append(case)
    return {**models, _ALL_MODELS: cases}
