"""Walks the history once, keeping of each run only its factors and what changed since the run before."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from memtwin.history.factors import Fit, fit_all
from memtwin.history.figures import Figure
from memtwin.history.gate import GateResult, check_run, precedes
from memtwin.history.records import RunRecord, Setup
from memtwin.history.store import History

MODEL_RUNS = 60
"""Each model gets factors of its own in this many of a setup's newest runs."""


class Scope(NamedTuple):
    setup: Setup
    model: str | None
    """None for all models together."""


@dataclass(frozen=True, slots=True)
class Step:
    """One run in the history."""

    change: GateResult
    """Against the run before, so that a regression is marked on the night it came and not on each one after."""
    standing: GateResult | None
    """For the newest run of a series, what the gate says of it."""
    fits: Mapping[Scope, Mapping[Figure, Fit]]


def steps(history: History, accepted: Sequence[RunRecord]) -> Iterator[Step]:
    """A step for each run; within a series, newest first."""
    baselines = {run.series: run for run in accepted}
    waiting: dict[tuple[str, ...], list[tuple[RunRecord, bool]]] = {}
    seen: Counter[Setup] = Counter()

    def step(run: RunRecord, newest: bool, earlier: RunRecord | None) -> Step:
        baseline = baselines.get(run.series)
        standing = check_run(run, baseline or earlier, history, accepted=bool(baseline)) if newest else None
        return Step(check_run(run, earlier, history, accepted=True), standing, _fits(run, seen))

    for run in reversed(history):
        newest = run.series not in waiting
        later = waiting.setdefault(run.series, [])
        if later and precedes(run, later[0][0]):
            yield from (step(*each, run) for each in later)
            later.clear()
        later.append((run, newest))
    yield from (step(*each, None) for first_runs in waiting.values() for each in first_runs)


def _fits(run: RunRecord, seen: Counter[Setup]) -> dict[Scope, dict[Figure, Fit]]:
    seen.update({case.setup for case in run.cases if case.setup})
    scopes = defaultdict(list)
    for case in run.cases:
        if case.setup and case.figures:
            scopes[Scope(case.setup, None)].append(case)
            if seen[case.setup] <= MODEL_RUNS:
                scopes[Scope(case.setup, case.model)].append(case)
    return {scope: fit_all(cases) for scope, cases in scopes.items()}
