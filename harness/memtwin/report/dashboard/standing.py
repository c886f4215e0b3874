"""What the gate says of the newest run of a series, and since when each of its failures has lasted."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from memtwin.history.gate import Finding, GateResult, check_run, counterparts, precedes
from memtwin.history.records import RunRecord
from memtwin.history.store import History
from memtwin.validation.status import UNJUDGED

Failure = tuple[str, str, str, str]
"""What stays the same from run to run: the kind of finding, its case, its module type and its quantity."""


@dataclass(slots=True)
class Onset:
    """The first of the runs in a row that have one failure."""

    run: RunRecord
    before: RunRecord | None
    """The last run without the failure."""
    runs: int = 1


def with_predecessors(newest_first: Iterable[RunRecord]) -> Iterator[tuple[int, RunRecord, RunRecord | None]]:
    """Each run, after the number of later runs and before the run that it follows. A series comes newest first."""
    waiting: dict[tuple[str, ...], list[tuple[int, RunRecord]]] = {}
    for age, run in enumerate(newest_first):
        later = waiting.setdefault(run.series, [])
        if later and precedes(run, later[0][1]):
            yield from ((*each, run) for each in later)
            later.clear()
        later.append((age, run))
    yield from ((*each, None) for first_runs in waiting.values() for each in first_runs)


class Standing:
    """Made from a series' newest run. `look_back` then takes its earlier runs, newest first."""

    def __init__(self, run: RunRecord, earlier: RunRecord | None, accepted: RunRecord | None, history: History) -> None:
        self._accepted, self._history = accepted, history
        self.result = self._judge(run, earlier)
        # A failure that outlasts the history began after the baseline, unless its case is newer than that.
        new = {case.name for case in run.cases} - counterparts(run, accepted).keys()
        self._onsets = {each: Onset(run, None if each[1] in new else accepted) for each in _failures(self.result)}
        self._lasting = set(self._onsets)
        self._changes: dict[tuple[int, int], GateResult] = {}

    def look_back(self, run: RunRecord, earlier: RunRecord | None) -> None:
        """A run that could not have shown a failure, such as one that skipped its case, neither ends nor extends it."""
        if not self._lasting:
            return
        namesakes = counterparts(self.result.run, run)
        renamed = {case.name: name for name, case in namesakes.items()}
        found = _failures(self._judge(run, earlier))
        failures = {(kind, renamed.get(case, case), *figure) for kind, case, *figure in found}
        judged = {name for name, case in namesakes.items() if case.status not in UNJUDGED}
        measured = {each for name, case in namesakes.items() if case.figures for each in (name, str(case.setup))}
        for failure in list(self._lasting):
            onset, (kind, case, _, quantity) = self._onsets[failure], failure
            if failure in failures:
                onset.run = run
                onset.runs += 1
            elif kind in ("missing", "nothing judged") or case in (measured if quantity else judged):
                onset.before = run
                self._lasting.remove(failure)

    def onset(self, finding: Finding) -> Onset | None:
        return self._onsets.get(_failure(finding, self.result.run)) if finding.fails else None

    def change_at(self, onset: Onset) -> GateResult:
        """What changed in the run in which a failure began."""
        key = id(onset.run), id(onset.before)
        if key not in self._changes:
            self._changes[key] = check_run(onset.run, onset.before, self._history, accepted=False)
        return self._changes[key]

    def _judge(self, run: RunRecord, earlier: RunRecord | None) -> GateResult:
        return check_run(run, self._accepted or earlier, self._history, accepted=bool(self._accepted))


def _failures(result: GateResult) -> set[Failure]:
    return {_failure(finding, result.run) for finding in result.failures}


def _failure(finding: Finding, run: RunRecord) -> Failure:
    """A drift belongs to a setup, and the case that it names may change."""
    where = finding.case
    if finding.kind == "drift":
        where = next(str(case.setup) for case in run.cases if case.name == finding.case)
    return finding.kind, where, finding.module_type, finding.quantity
