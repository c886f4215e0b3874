"""Walks the history once, and gives what the page shows as plain data."""

from collections import Counter
from collections.abc import Iterator, Sequence

from memtwin import text
from memtwin.gpus import GPUS
from memtwin.history.calibrate import MIN_CASES
from memtwin.history.calibration import MODULE_QUANTITIES
from memtwin.history.gate import (
    TWIN,
    Finding,
    GateResult,
    accepted_for,
    check_run,
    comparable,
    counterparts,
    due_runs,
    with_lost_runs,
)
from memtwin.history.records import RunRecord
from memtwin.history.store import History
from memtwin.report import gate
from memtwin.report.dashboard.cases import ESTIMATE_ONLY, Data, case_data, identity
from memtwin.report.dashboard.factors import MODEL_RUNS, Factors
from memtwin.report.dashboard.standing import Standing, with_predecessors
from memtwin.report.dashboard.verdict import accuracy, verdict
from memtwin.validation.compare import SLACK_BYTES

FULL_CHANGES = 10_000
"""Once the newest runs have this many findings, older ones list only the gravest of each case."""
_SOURCES = {
    "cuda": "Your GPUs",
    "imported": "Your imported runs",
    "recorded": "Recorded GPU runs",
    "trace": "The trace",
    "cpu": "The model on a CPU",
}
"""Where measurements come from, real GPUs first."""
_ON_GPUS = ("cuda", "recorded")
_CHANGES = ("moved", "redefined")


def page_data(history: History, accepted: Sequence[RunRecord]) -> Data:
    gated = [run.files for run in due_runs(history, accepted)]
    standings: dict[tuple[str, ...], Standing] = {}
    factors, runs, listed = Factors(), {}, 0
    for age, run, earlier in with_predecessors(reversed(history)):
        if run.series in standings:
            standings[run.series].look_back(run, earlier)
        else:
            standings[run.series] = Standing(run, earlier, accepted_for(run, accepted), history)
        factors.add(age, run)
        runs[age] = _run(check_run(run, earlier, history, accepted=True), in_full=listed < FULL_CHANGES)
        listed += len(runs[age]["findings"])

    sources: dict[str, Data] = {}
    cases: dict[object, Data] = {}
    findings: list[Data] = []
    for standing in sorted(standings.values(), key=_prominence):
        run = standing.result.run
        is_gated = run.files in gated
        # A run that measured nothing names no GPU, and so may be a series that no later run continues.
        if is_gated or run.has_figures:
            result = standing.result
            if is_gated:
                result = with_lost_runs(result, history, any_probe=run.files == gated[0])
            source = sources.setdefault(_source(run), _source_data(result))
            ids = _add_cases(cases, result, history)
            findings += _standing_findings(standing, result, ids, gated=is_gated)
    for source in sources.values():
        source["accuracy"] = accuracy([case for case in cases.values() if case["source"] == source["id"]])
    return {
        "verdict": verdict(list(cases.values()), findings),
        "sources": list(sources.values()),
        "cases": list(cases.values()),
        "findings": findings,
        "runs": [runs[age] for age in sorted(runs)],
        **factors.to_dict(),
        "damaged": history.damaged,
        "gpus": list(GPUS),
        "quantities": text.QUANTITIES,
        "typeNames": {
            f"{model} {quantity}": text.figure(model, quantity).removesuffix(f" {text.QUANTITIES[quantity]}")
            for model in text.MODELS
            for quantity in MODULE_QUANTITIES
        },
        "limits": {"slack": SLACK_BYTES, "minCases": MIN_CASES, "modelRuns": MODEL_RUNS, "error": ESTIMATE_ONLY},
    }


def _source(run: RunRecord) -> str:
    """A user's imports are many series, which the page shows together."""
    return "imported" if run.imported else " ".join(run.series)


def _prominence(standing: Standing) -> tuple[int, float]:
    run = standing.result.run
    return [*_SOURCES, run.evidence].index("imported" if run.imported else run.evidence), -run.started.timestamp()


def _source_data(result: GateResult) -> Data:
    run = result.run
    kind, *gpus = _source(run).split()
    return {
        "id": _source(run),
        "title": _SOURCES.get(kind, kind) + (f" ({', '.join(gpus)})" if gpus else ""),
        "evidence": run.evidence,
        "about": "; ".join(text.EVIDENCE.get(each, each) for each in gate.evidence_kinds(run)),
        "real": run.evidence in _ON_GPUS,
        "time": run.started.timestamp(),
        "run": gate.describe_run(run),
        "baseline": gate.describe_baseline(result),
        "versions": run.versions,
    }


def _add_cases(cases: dict[object, Data], result: GateResult, history: History) -> dict[str, str]:
    """Adds a run's cases, and those that it lacks, and gives their ids by name. A job imported twice counts once."""
    run, source = result.run, _source(result.run)
    earlier = counterparts(run, result.baseline)
    missing = {finding.case for finding in result.findings if finding.kind == "missing"}
    lacking = [case for case in result.baseline.cases if case.name in missing] if result.baseline else []
    taken = Counter(case["link"] for case in cases.values())
    ids = {}
    for case in (*run.cases, *lacking):
        key = source, case.name, case.hash, case.setup, case.stack
        if key in cases:
            continue
        if case.name in missing:
            data = identity(case) | {"status": "missing", "parallel": case.parallel, "checks": []}
        else:
            old = earlier.get(case.name)
            data = case_data(case, old if old and comparable(old, case) else None, history)
        link = "/".join([source, *(run.gpus if run.imported else ()), case.name])
        ids[case.name] = f"{link}/{taken[link] + 1}" if taken[link] else link
        real = bool(case.setup and case.setup.evidence in _ON_GPUS)
        place = {"id": ids[case.name], "link": link, "source": source, "real": real, "time": run.started.timestamp()}
        cases[key] = data | place
    return ids


def _standing_findings(standing: Standing, result: GateResult, ids: dict[str, str], *, gated: bool) -> Iterator[Data]:
    superseded = {case.name for case in result.run.cases} - ids.keys()
    current = [each for each in result.findings if each.case not in superseded or (gated and each.fails)]
    for finding, data in zip(current, _findings(result, current), strict=True):
        place = {"case": ids.get(finding.case), "source": _source(result.run), "gated": gated}
        yield data | place | {"since": _since(standing, finding)}


def _since(standing: Standing, finding: Finding) -> Data | None:
    """When a failure began, and which side and which versions changed then."""
    onset = standing.onset(finding)
    if not onset:
        return None
    change = standing.change_at(onset)
    own = [each for each in change.findings if each.case == finding.case]
    same = [each for each in own if (each.module_type, each.quantity) == (finding.module_type, finding.quantity)]
    # Slow growth moves nothing in any one run, and then only the baseline tells the side.
    side = next(filter(None, map(gate.side, [*same, finding])), "")
    earlier = {case.name: case for case in onset.before.cases} if onset.before else {}
    was = (earlier | counterparts(standing.result.run, onset.before)).get(finding.case)
    return {
        "was": was and was.status,
        "time": onset.run.started.timestamp(),
        "commit": onset.run.commit,
        "runs": onset.runs,
        "before": onset.before and onset.before.started.timestamp(),
        "side": "job" if any(each.kind == "redefined" for each in own) else side,
        "changes": change.version_changes,
        "versions": onset.run.versions,
    }


def _run(change: GateResult, *, in_full: bool) -> Data:
    """What differs from the run before. A series' first run has nothing to differ from."""
    run = change.run
    findings = [each for each in change.findings if change.baseline and (each.fails or each.kind in _CHANGES)]
    gravest = {finding.case: finding for finding in reversed(findings)}
    kept = [each for each in findings if in_full or each.kind == "drift" or each is gravest[each.case]]
    return {
        "time": run.started.timestamp(),
        "commit": run.commit,
        "source": _source(run),
        "changes": change.version_changes,
        "findings": list(_findings(change, kept)),
        "abridged": len(kept) < len(findings),
    }


def _label(finding: Finding) -> str:
    if finding.kind == "moved":
        return "estimate changed" if gate.side(finding) == TWIN else "memory fell"
    return gate.label(finding)


def _findings(result: GateResult, findings: Sequence[Finding]) -> Iterator[Data]:
    cases = {case.name: case for run in (result.baseline, result.run) if run and findings for case in run.cases}
    for finding in findings:
        case = cases.get(finding.case)
        yield (identity(case) if case else {"name": finding.case, "model": "", "gpu": ""}) | {
            "kind": finding.kind,
            "fails": finding.fails,
            "label": _label(finding),
            "type": finding.module_type,
            "quantity": finding.quantity,
            "rank": place.rank if (place := finding.check or finding.move) else None,
            "side": gate.side(finding),
            "detail": gate.detail(finding),
        }
