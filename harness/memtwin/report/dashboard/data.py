"""What the page shows, as plain data: the results for its template, and the rest for its scripts."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from memtwin import text
from memtwin.history.calibration import RANK_QUANTITIES
from memtwin.history.figures import WHOLE_RANK
from memtwin.history.gate import BOTH, REAL, TWIN, Finding, GateResult, comparable, counterparts, with_lost_runs
from memtwin.history.records import CaseRecord, RunRecord, Setup
from memtwin.history.store import History
from memtwin.history.trends import MODEL_RUNS, Scope, Step, steps
from memtwin.profile import RankProfile
from memtwin.report import gate
from memtwin.report.tree import Branch, chunk_trees, folded
from memtwin.validation.compare import SLACK_BYTES, TOLERANCES
from memtwin.validation.run import CaseResult

Data = dict[str, Any]
_CHANGES = ("moved", "redefined")
_FINDINGS_PER_RUN = 5
_FINDINGS_PER_RESULT = 100
_FINDINGS_PER_CASE = 30


def page_data(history: History, accepted: Sequence[RunRecord]) -> tuple[list[Data], Data]:
    """The result on the newest run of each series, in the gate's order of choice, and the scripts' data."""
    gated = [run.files for run in history.current()]
    runs: list[Data] = []
    standings = []
    trends: defaultdict[Scope, defaultdict[tuple[str, str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for step in steps(history, accepted):
        for scope, fits in step.fits.items():
            for figure, (factor, low, high, cases) in fits.items():
                # Five whole numbers a point, the factors in millionths off 1, keep a long history's page small.
                if not (scope.model and figure[1] == "forward_peak_bytes"):
                    millionths = round(factor * 1e6 - 1e6), round((factor - low) * 1e6), round((high - factor) * 1e6)
                    trends[scope][figure] += len(runs), *millionths, cases
        runs.append(_run(step))
        standings += [step.standing] if step.standing else []
    standings = [with_lost_runs(each, history) if each.run.files in gated else each for each in standings]

    def prominence(result: GateResult) -> tuple[object, ...]:
        """The banner shows the first, which must fail if the gate does."""
        is_gated = result.run.files in gated
        return is_gated, is_gated and not result.passed, result.run.evidence != "recorded", result.run.started

    standings.sort(key=prominence, reverse=True)
    data = {
        "runs": runs,
        "trends": [
            {
                "setup": scope.setup._asdict(),
                "model": scope.model,
                "figures": [[*figure, points] for figure, points in figures.items()],
            }
            for scope, figures in trends.items()
        ],
        "cases": [case for result in standings for case in _cases(result, history)],
        "evidence": text.EVIDENCE,
        "quantities": text.QUANTITIES,
        "tolerances": {name: asdict(tolerance) for name, tolerance in TOLERANCES.items()},
        "slack": SLACK_BYTES,
        "modelRuns": MODEL_RUNS,
    }
    return [_result(result) for result in standings], data


def _run(step: Step) -> Data:
    change, run = step.change, step.change.run
    cases = {case.name: case for case in run.cases}
    groups = gate.grouped([finding for finding in change.findings if finding.fails or finding.kind in _CHANGES])
    marks: defaultdict[tuple[Setup | None, str, str], set[str]] = defaultdict(set)
    for finding in change.failures:
        if finding.quantity:
            case = cases[finding.case]
            marks[case.setup, finding.module_type, finding.quantity].add(case.model)
    return {
        "time": run.started.timestamp(),
        "commit": run.commit,
        "setups": [setup._asdict() for setup in sorted({case.setup for case in run.cases if case.setup})],
        "evidence": run.evidence,
        "models": sorted({case.model for case in run.cases}) if groups or change.version_changes else [],
        "versions": [f"{name} {old} → {new}" for name, (old, new) in change.version_changes.items()],
        "regressed": None if change.passed else gate.headline(change),
        "findings": [_finding(group) for group in groups[:_FINDINGS_PER_RUN]],
        "more": len(groups[_FINDINGS_PER_RUN:]),
        "marks": [[str(setup), *figure, sorted(models)] for (setup, *figure), models in marks.items()],
    }


def _finding(group: Sequence[Finding]) -> Data:
    first = group[0]
    return {
        "fails": first.fails,
        "label": gate.label(first),
        "name": text.figure(first.module_type, first.quantity),
        "quantity": first.quantity if first.module_type else None,
        "side": gate.side(first),
        "case": first.case,
        "others": len(group) - 1,
        "detail": gate.detail(first),
    }


def _result(result: GateResult) -> Data:
    run, groups = result.run, gate.grouped(result.findings)
    errors = [
        estimated / measured - 1
        for case in run.cases
        for (_, module_type, quantity), (estimated, measured) in case.figures.items()
        if (module_type, quantity) == (WHOLE_RANK, "peak_bytes") and measured
    ]

    def moved(side: str) -> int | None:
        cases = {finding.case for finding in result.findings if gate.side(finding) in (side, BOTH)}
        return len(cases) if result.compared else None

    return {
        "passed": result.passed,
        "time": run.started.timestamp(),
        "headline": gate.headline(result),
        "evidence": gate.evidence_kinds(run),
        "run": gate.describe_run(run),
        "baseline": gate.describe_baseline(result),
        "versions": run.versions,
        "changes": result.version_changes,
        "cases": [case.name for case in run.cases],
        "passing": sum(case.status == "pass" for case in run.cases),
        "worst": text.percent(max(errors, key=abs, default=None)),
        "real_moved": moved(REAL),
        "twin_moved": moved(TWIN),
        "findings": [_finding(group) for group in groups[:_FINDINGS_PER_RESULT]],
        "more": len(groups[_FINDINGS_PER_RESULT:]),
    }


def _cases(result: GateResult, history: History) -> Iterator[Data]:
    earlier = counterparts(result.run, result.baseline)
    findings = defaultdict(list)
    for finding in result.findings:
        findings[finding.case].append(finding)
    for case in result.run.cases:
        old = earlier.get(case.name)
        old = old if old and comparable(old, case) else None
        now, before = history.details(case), history.details(old) if old else None
        own = findings[case.name]
        yield {
            "name": case.name,
            "model": case.model,
            "parallel": case.parallel,
            "setup": case.setup._asdict() if case.setup else {"evidence": result.run.evidence},
            "time": result.run.started.timestamp(),
            "versions": case.versions,
            "status": case.status,
            "source": case.source,
            "regressed": any(finding.fails for finding in own),
            "side": _side({gate.side(finding) for finding in own} - {""}),
            "findings": [_finding([finding]) for finding in own[:_FINDINGS_PER_CASE]],
            "more": len(own[_FINDINGS_PER_CASE:]),
            "failed": sorted({(check.module_type or WHOLE_RANK, check.quantity) for check in case.failures}),
            "figures": [[*key, *pair] for key, pair in case.figures.items()],
            "ranks": [_rank(rank, case, old, now, before) for rank in sorted({key[0] for key in case.figures})],
            "job": now and now.case.definition,
        }


def _side(sides: set[str]) -> str:
    return BOTH if len(sides) > 1 else "".join(sides)


def _rank(rank: int, case: CaseRecord, old: CaseRecord | None, *results: CaseResult | None) -> Data:
    """`results` are the case's profiles now and in the baseline, where they are at hand."""
    profiles = [profile for each in results for profile in ((each.estimate, each.measured) if each else (None, None))]
    ranks = [
        next((each for each in profile.ranks if each.rank == rank), None) if profile else None for profile in profiles
    ]
    twin, real = (each or RankProfile(rank) for each in ranks[:2])
    return {
        "rank": rank,
        "stage": twin.stage if real.stage is None else real.stage,
        "totals": {
            quantity: [*case.figures[key], *(old.figures.get(key, ()) if old else ())]
            for quantity in RANK_QUANTITIES
            if (key := (rank, WHOLE_RANK, quantity)) in case.figures
        },
        "parts": [twin.at_peak, real.at_peak],
        "places": [each.peak_at and asdict(each.peak_at) for each in (twin, real)],
        "tree": list(_tree(chunk_trees([each.modules if each else None for each in ranks]))),
    }


def _tree(chunks: Mapping[int, Branch]) -> Iterator[list[Any]]:
    """Rows of [depth, name, type, kept bytes, forward peak, parameters], top down."""

    def rows(depth: int, name: str, times: int, branch: Branch) -> Iterator[list[Any]]:
        label = f"{name} (each of {times})" if times > 1 else name
        yield [depth, label, branch.type, branch.kept, branch.forward_peak, branch.parameters]
        for fold in branch.children:
            yield from rows(depth + 1, *fold)

    for name, times, root in folded((str(chunk), root) for chunk, root in chunks.items()):
        yield from rows(0, f"chunk {name}" if len(chunks) > 1 else "model", times, root)
