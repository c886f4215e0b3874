"""Compares a run with its baseline, and says what moved and on which side. docs/nightly.md has the rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from operator import attrgetter
from pathlib import Path
from statistics import median
from typing import NamedTuple

from memtwin.errors import InputError
from memtwin.history.baseline import read_baseline
from memtwin.history.figures import WHOLE_RANK, Figure
from memtwin.history.records import CaseRecord, RunRecord, Setup
from memtwin.history.redefinition import redefinition
from memtwin.history.store import History
from memtwin.text import GIB, size
from memtwin.validation.cases import selects
from memtwin.validation.compare import SLACK_BYTES, TOLERANCES, Check
from memtwin.validation.status import UNJUDGED, Status, nothing_judged

NIGHT = timedelta(hours=12)
"""Runs that are stored this close to the newest are of the same night."""
REAL, TWIN, BOTH = "real model", "twin", "both"
_FAILING_KINDS = ("tolerance", "error", "unexpected pass", "nothing judged", "missing", "growth", "drift")
_REMARKS = ("moved", "skipped", "not run", "expected failure", "new", "not comparable", "refused")
KINDS = (*_FAILING_KINDS, "does not fit", "unsure", "redefined", *_REMARKS)
"""The kinds of finding, gravest first."""


class Move(NamedTuple):
    """One figure of one rank: (estimated, measured) in the baseline and now."""

    rank: int
    before: tuple[int, int]
    after: tuple[int, int]
    side: str

    @property
    def size(self) -> int:
        return max(abs(new - old) for old, new in zip(self.before, self.after, strict=True))


@dataclass(frozen=True, slots=True)
class Finding:
    kind: str
    fails: bool
    case: str
    module_type: str = WHOLE_RANK
    quantity: str = ""
    move: Move | None = None
    check: Check | None = None
    factors: tuple[float, float] | None = None
    """A drifting factor, in the baseline and now. `case` is then the one that moved it most."""
    remark: str = ""
    peak_change: float | None = None
    """Of a case whose job changed: what that did to its measured peak, in GiB."""
    fails_if_strict: bool = False


@dataclass(frozen=True, slots=True)
class GateResult:
    run: RunRecord
    baseline: RunRecord | None
    accepted: bool
    """Whether the baseline was accepted, and is not just the run before."""
    compared: int
    """How many cases can be compared with the baseline."""
    findings: Sequence[Finding]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.fails]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def version_changes(self) -> dict[str, tuple[str, str]]:
        before, after = (self.baseline or self.run).versions, self.run.versions
        return {name: (old, after[name]) for name, old in before.items() if after.get(name, old) != old}


def threshold(evidence: str) -> float:
    """The smallest change that counts, as a fraction: half of what the peak may be off."""
    return TOLERANCES.get(evidence, TOLERANCES["cuda"]).peak / 2


def accepted_runs(history: History, path: Path | None) -> list[RunRecord]:
    default = history.reports / "baseline.json"
    return [history.located(run) for run in read_baseline(path or default)] if path or default.exists() else []


def due_runs(history: History, accepted: Sequence[RunRecord], evidence: str | None = None) -> list[RunRecord]:
    """The current runs, and the newest of each other series that has a baseline, is later than all, or is tonight's."""
    runs = {run.series: run for run in history.current(evidence)}
    latest = [run for run in history.latest if evidence in (None, run.evidence)]
    tonight = max(map(history.stored_at, [*runs.values(), *latest])) - NIGHT
    since = min(tonight, max((run.started for run in accepted), default=tonight))
    for run in latest:
        if history.stored_at(run) > since or accepted_for(run, accepted):
            runs.setdefault(run.series, run)
    return list(runs.values())


def runs_with(history: History, patterns: Sequence[str], evidence: str | None) -> list[RunRecord]:
    """Of the newest run of each series, those that have one of these cases."""
    return [run for run in history.latest if evidence in (None, run.evidence) and _only(run, patterns).cases]


def accepted_for(run: RunRecord, accepted: Sequence[RunRecord]) -> RunRecord | None:
    """That of its series. An imported name keeps its baseline, whichever other names are imported with it."""
    own = next((each for each in accepted if each.series == run.series), None)
    if own or not run.imported:
        return own
    names = {case.name for case in run.cases}
    alike = sorted((each for each in accepted if each.imported and each.gpus == run.gpus), key=attrgetter("started"))
    found = {case.name: (each, case) for each in alike for case in each.cases if case.name in names}
    return next((replace(each, cases=[case for _, case in found.values()]) for each, _ in found.values()), None)


def run_gate(
    history: History,
    baseline_path: Path | None = None,
    patterns: Sequence[str] = (),
    evidence: str | None = None,
    *,
    strict: bool = False,
) -> list[GateResult]:
    """Judge the runs that are due. A baseline that is named must be comparable; `patterns` limit all to some cases."""
    accepted = accepted_runs(history, baseline_path)
    runs = due_runs(history, accepted, evidence)
    if elsewhere := [each for each in patterns if not any(_only(run, [each]).cases for run in runs)]:
        runs += runs_with(history, elsewhere, evidence)
    results = []
    for run in runs:
        baseline = own = accepted_for(run, accepted)
        if not baseline and not baseline_path:
            baseline = next((each for each in history.before(run) if precedes(each, run)), None)
        baseline = baseline and _only(baseline, patterns)
        results.append(check_run(_only(run, patterns), baseline, history, accepted=bool(own)))
    for pattern in patterns:
        if not any(_concerns(result, [pattern]) for result in results):
            raise InputError(f"Neither the newest runs nor their baselines have a case {pattern!r}.")
    results = [result for result in results if not patterns or _concerns(result, patterns)]
    # The recorded runs' baseline must not stand in for one of the probe, which comes first.
    if baseline_path and results[0].passed and not results[0].compared:
        raise InputError(
            f"{baseline_path} has no case to compare with the newest run ({', '.join(results[0].run.series)}), so "
            "nothing was gated. `memtwin gate --accept` makes this run the baseline."
        )
    results = [_strictly(result) if strict else result for result in results]
    newest = None if evidence else runs[0].files
    return [with_lost_runs(result, history, any_probe=result.run.files == newest) for result in results]


def _strictly(result: GateResult) -> GateResult:
    findings = (replace(each, fails=each.fails or each.fails_if_strict) for each in result.findings)
    return replace(result, findings=sorted(findings, key=_gravity))


def _concerns(result: GateResult, patterns: Sequence[str]) -> bool:
    return any(_only(run, patterns).cases for run in (result.run, result.baseline) if run)


def with_lost_runs(result: GateResult, history: History, *, any_probe: bool = True) -> GateResult:
    """An older run must not pass in the place of one that cannot be read."""
    remark = "this later run is damaged. Validate again, or move the file away"
    lost = [
        Finding("missing", True, name, remark=remark) for name in history.lost_since(result.run, any_probe=any_probe)
    ]
    return replace(result, findings=[*lost, *result.findings])


def precedes(earlier: RunRecord, run: RunRecord) -> bool:
    """Whether a run from before `run` can be its baseline."""
    return earlier.files != run.files and earlier.series == run.series and earlier.has_figures


def _only(run: RunRecord, patterns: Sequence[str]) -> RunRecord:
    def selected(case: CaseRecord) -> bool:
        return any(selects(pattern, case.name, case.model) for pattern in patterns)

    return replace(run, cases=list(filter(selected, run.cases))) if patterns else run


def counterparts(run: RunRecord, baseline: RunRecord | None) -> dict[str, CaseRecord]:
    """The baseline's case for each of the run's names: its namesake, or else the same job under a name now gone."""
    earlier = {case.name: case for case in baseline.cases} if baseline else {}
    names = {case.name for case in run.cases}
    gone = {case.hash: case for name, case in earlier.items() if name not in names}
    return {case.name: old for case in run.cases if (old := earlier.get(case.name) or gone.get(case.hash))}


def comparable(old: CaseRecord, new: CaseRecord) -> bool:
    return bool(old.figures and new.figures) and (old.hash, old.setup) == (new.hash, new.setup)


def check_run(run: RunRecord, baseline: RunRecord | None, history: History, *, accepted: bool) -> GateResult:
    """Failures that an `accepted` baseline already has do not fail again, unless they grew."""
    findings = [Finding("missing", True, f"shard {shard}", remark="it left no file") for shard in run.absent_shards]
    if nothing_judged(case.status for case in run.cases):
        findings.append(Finding("nothing judged", True, "the run", remark="every case was skipped or not run"))
    earlier = counterparts(run, baseline)
    pairs: defaultdict[Setup | None, list[_Pair]] = defaultdict(list)
    for case in run.cases:
        old = earlier.get(case.name)
        if case.status == Status.REFUSED and old and old.figures and old.hash == case.hash:
            findings.append(Finding("error", True, case.name, remark=f"it ran before, and is refused: {case.reason}"))
            continue
        if case.status in UNJUDGED:
            findings.append(Finding(case.status, False, case.name, remark=case.reason or ""))
            continue
        moves = {}
        if old and comparable(old, case):
            moves = _moves(old, case)
            pairs[case.setup].append(_Pair(old, case, moves))
        elif old and old.hash != case.hash and not case.error and (old.sizes or not old.error):  # Both had a job.
            remark, change = redefinition(old, case, history)
            grew = (change or 0) * GIB > max(threshold(run.evidence) * (old.peak_bytes or 0), SLACK_BYTES)
            findings.append(
                Finding("redefined", False, case.name, remark=remark, peak_change=change, fails_if_strict=grew)
            )
        elif baseline and not case.error:
            findings.append(_not_compared(old, case))
        findings += _case_findings(case, moves, old if accepted and old and old.hash == case.hash else None)
    matched = {case.name for case in earlier.values()}
    findings += [
        Finding("missing", True, case.name, remark="it is in the baseline and not in this run")
        for case in (baseline.cases if baseline else ())
        if case.name not in matched
    ]
    for setup, of_setup in pairs.items():
        findings += _drifts(of_setup, threshold(setup.evidence if setup else run.evidence))
    findings.sort(key=_gravity)
    return GateResult(run, baseline, accepted, sum(map(len, pairs.values())), findings)


Moves = dict[Figure, list[Move]]


class _Pair(NamedTuple):
    old: CaseRecord
    new: CaseRecord
    moves: Moves


def _moves(old: CaseRecord, new: CaseRecord) -> Moves:
    """The figures that changed, on either side, by more than the threshold and the slack."""
    assert new.setup
    limit, moves = threshold(new.setup.evidence), defaultdict(list)
    for key, old_twin, old_real, new_twin, new_real in old.figures.beside(new.figures):
        twin = SLACK_BYTES < abs(new_twin - old_twin) > limit * old_twin
        real = SLACK_BYTES < abs(new_real - old_real) > limit * old_real
        if twin or real:
            side = BOTH if twin and real else TWIN if twin else REAL
            moves[key[1:]].append(Move(key[0], (old_twin, old_real), (new_twin, new_real), side))
    return dict(moves)


def _case_findings(case: CaseRecord, moves: Moves, accepted: CaseRecord | None) -> Iterator[Finding]:
    if case.error:
        yield Finding("error", not (accepted and accepted.error), case.name, remark=case.error)
    if case.lacking_bytes and case.setup:
        remark = (
            f"its peak is {size(case.peak_bytes)}, and the {case.setup.gpu} lacks at least {size(case.lacking_bytes)}"
        )
        yield Finding("does not fit", False, case.name, remark=remark, fails_if_strict=True)
    if case.guessed:
        yield Finding("unsure", False, case.name, remark=f"the trace guessed these ops: {', '.join(case.guessed)}")
    if case.status == Status.UNEXPECTED_PASS:
        yield Finding(
            case.status, not (accepted and accepted.status == case.status), case.name, remark=case.reason or ""
        )
    known = {_place(check): check for check in accepted.failures} if accepted and accepted.status == Status.FAIL else {}
    expected = case.status == Status.EXPECTED_FAILURE
    reported = set()
    for check in case.failures:
        figure, old = _place(check)[1:], known.get(_place(check))
        assert case.setup
        worse = not old or abs(check.error or 0) > abs(old.error or 0) + threshold(case.setup.evidence)
        kind, fails = (case.status, False) if expected else ("tolerance", worse)
        if (figure, fails) not in reported:  # The worst rank comes first.
            reported.add((figure, fails))
            move = next((move for move in moves.get(figure, ()) if move.rank == check.rank), None)
            yield Finding(kind, fails, case.name, *figure, move=move, check=check, remark=case.reason or "")
    for figure, of_ranks in moves.items():
        grown = [move for move in of_ranks if move.side != TWIN and move.after[1] > move.before[1]]
        yield Finding("growth" if grown else "moved", bool(grown), case.name, *figure, move=_largest(grown or of_ranks))


def _drifts(pairs: Sequence[_Pair], limit: float) -> Iterator[Finding]:
    """Each factor is fitted on the same cases in both runs, so that a new case cannot pass for drift."""
    for figure in dict.fromkeys(figure for pair in pairs for figure in pair.moves):
        fitted = [pair for pair in pairs if figure in pair.old.ratios and figure in pair.new.ratios]
        shifts = [
            (abs(pair.new.ratios[figure] / pair.old.ratios[figure] - 1), pair.new.name, _largest(pair.moves[figure]))
            for pair in fitted
            if figure in pair.moves
        ]
        if shifts:
            before = median(pair.old.ratios[figure] for pair in fitted)
            after = median(pair.new.ratios[figure] for pair in fitted)
            if abs(after / before - 1) > limit:
                _, case, move = max(shifts)
                yield Finding("drift", True, case, *figure, move=move, factors=(before, after))


def _largest(moves: Iterable[Move]) -> Move:
    return max(moves, key=lambda move: move.size)


def _place(check: Check) -> tuple[int, str, str]:
    return check.rank, check.module_type or WHOLE_RANK, check.quantity


def _not_compared(old: CaseRecord | None, new: CaseRecord) -> Finding:
    if not old:
        return Finding("new", False, new.name, remark="it is not in the baseline")
    why = f"it ran as {new.setup}, and before as {old.setup}" if old.figures else "the baseline has no figures for it"
    return Finding("not comparable", False, new.name, remark=why)


def _gravity(finding: Finding) -> tuple[bool, int, bool, float]:
    """The largest change by share comes first: that is the module at fault, ahead of the totals that include it."""
    move, check = finding.move, finding.check
    share = abs(check.error or 0) if check else move.size / max(*move.before, 1) if move else 0
    return not finding.fails, KINDS.index(finding.kind), finding.quantity == "forward_peak_bytes", -share
