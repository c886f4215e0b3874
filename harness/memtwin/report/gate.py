"""The gate's result in words: for a terminal, a CI page's Markdown, JUnit XML and the dashboard."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from memtwin import text
from memtwin.history.gate import BOTH, TWIN, Finding, GateResult, Move
from memtwin.history.records import RunRecord, known
from memtwin.report import outcomes
from memtwin.text import UNKNOWN, Block, Table, figure
from memtwin.validation.status import UNJUDGED, Status

_LABELS = {
    "tolerance": "past tolerance",
    "error": "not compared",
    "growth": "memory grew",
    "drift": "factor drifted",
    "redefined": "job changed",
    "new": "new case",
}
"""The other kinds of finding go by their own names."""
_NO_PASS = (*UNJUDGED, Status.EXPECTED_FAILURE)
"""JUnit has one word, skipped, for all that is neither a pass nor a failure."""
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def gate_report(results: Sequence[GateResult], warnings: Sequence[str]) -> Iterator[Block]:
    """For Markdown."""
    yield from _conclusions(results)
    yield from (f"Warning: {warning}" for warning in warnings)
    for result in results:
        yield from _facts(result)
        yield from _tables(result)


def _tables(result: GateResult) -> Iterator[Table]:
    for title, groups, note in _sections(result, 100):
        rows = [
            {
                "Finding": label(group[0]),
                "Figure": figure(group[0].module_type, group[0].quantity) or UNKNOWN,
                "Moved": side(group[0]) or UNKNOWN,
                "Case": _cases(group),
                "Detail": detail(group[0]),
            }
            for group in groups
        ]
        yield Table(title, rows, list(rows[0]), note)


def gate_lines(results: Sequence[GateResult]) -> Iterator[str]:
    """For a terminal or a CI log, where a table's cells would break the names that people search for."""
    for result in results:
        yield from _facts(result)
        for title, groups, note in _sections(result, 20):
            yield f"\n{title}:"
            yield from (f"  {_subject(group)}\n      {detail(group[0])}" for group in groups)
            yield from filter(None, [note])
        yield ""
    yield from _conclusions(results)


def _conclusions(results: Sequence[GateResult]) -> Iterator[str]:
    for result in results:
        which = f" ({describe_series(result.run)})" if results[1:] else ""
        yield f"{'PASSED' if result.passed else 'FAILED'}{which}: {headline(result)}"


def _facts(result: GateResult) -> Iterator[str]:
    yield from (text.evidence(kind) for kind in evidence_kinds(result.run))
    yield f"Run: {describe_run(result.run)}."
    yield f"Baseline: {describe_baseline(result)}."
    yield from _versions(result)


def _sections(result: GateResult, limit: int) -> Iterator[tuple[str, list[list[Finding]], str]]:
    for title, fails in (("What fails the gate", True), ("What does not fail it", False)):
        if groups := grouped([finding for finding in result.findings if finding.fails == fails]):
            note = f"These are the first {limit} of {len(groups)}; gate.xml has all." if groups[limit:] else ""
            yield title, groups[:limit], note


def _cases(group: Sequence[Finding]) -> str:
    return text.first_of([finding.case for finding in group])


def _subject(group: Sequence[Finding]) -> str:
    first = group[0]
    what = f"{figure(first.module_type, first.quantity)} in " if first.quantity else ""
    return f"{label(first)}: {what}{_cases(group)}" + (f" (moved: {side(first)})" if first.move else "")


def headline(result: GateResult) -> str:
    statuses = [case.status for case in result.run.cases]
    if failures := result.failures:
        counts = Counter(kind for kind, _ in dict.fromkeys((each.kind, each.case) for each in failures))
        counts["drift"] = sum(finding.kind == "drift" for finding in failures)
        phrases = {
            "tolerance": "{} past tolerance",
            "error": "{} not compared",
            "unexpected pass": "{} passed against expectation",
            "nothing judged": "no case was judged",
            "missing": "{} missing",
            "growth": "measured memory grew in {}",
            "drift": "{} drifted",
            "does not fit": "{} too large for the GPU",
            "redefined": "the job changed and its peak grew in {}",
        }
        earlier = {case.name for case in result.baseline.cases} if result.baseline else set()
        only_cases = all(finding.case in earlier for finding in failures if finding.kind == "missing")
        nouns = {"drift": "factor", "missing": "case" if only_cases else "item"}
        parts = (
            phrase.format(text.plural(counts[kind], nouns.get(kind, "case")))
            for kind, phrase in phrases.items()
            if counts[kind]
        )
        return "; ".join([*parts, *outcomes.aside(status for status in statuses if status in _NO_PASS)]) + "."
    cases = text.plural(len(result.run.cases), "case")
    accepted = len({finding.case for finding in result.findings if finding.kind in ("tolerance", "error")})
    passes = statuses.count(Status.PASS)
    within = cases if passes == len(statuses) else f"{passes} of {cases}"
    state = f"{accepted} of {cases} failing as accepted" if accepted else f"{within} within tolerance"
    state = "; ".join([state, *outcomes.aside(statuses)])
    if large := [finding.case for finding in result.findings if finding.kind == "does not fit"]:
        state += f"; too large for the GPU: {text.first_of(large)}"
    if redefined := sum(finding.kind == "redefined" for finding in result.findings):
        state += f"; the job of {text.plural(redefined, 'case')} changed"
        largest = max(result.findings, key=lambda finding: abs(finding.peak_change or 0))
        if change := round(largest.peak_change or 0, 2):
            state += (
                f", and the measured peak of {largest.case} {'rose' if change > 0 else 'fell'} by {abs(change)} GiB"
            )
        if not result.compared:
            return f"{state}; no case can be compared with the baseline."
    if not result.compared:
        return f"{state}; there is no comparable baseline, so no change could be seen."
    moved = len({finding.case for finding in result.findings if finding.kind == "moved"})
    compared = f"the {result.compared} compared with the baseline"
    return f"{state}; " + (f"{moved} of {compared} moved, and none grew." if moved else f"nothing moved in {compared}.")


def evidence_kinds(run: RunRecord) -> list[str]:
    return sorted({case.setup.evidence for case in run.cases if case.setup} or {run.evidence})


def describe_series(run: RunRecord) -> str:
    return f"import {text.first_of([case.name for case in run.cases])}" if run.imported else " ".join(run.series)


def describe_run(run: RunRecord) -> str:
    gpus = f"{'on' if run.evidence in ('cuda', 'recorded') else 'for'} {', '.join(run.gpus)}" if run.gpus else ""
    parts = [f"{run.started:%Y-%m-%d %H:%M} UTC", f"{run.evidence} {gpus}".strip()]
    parts += [run.cases[0].name] if run.imported and len(run.cases) == 1 else []
    parts += [f"commit {run.commit}"] if run.commit else []
    parts += [f"measurements of {run.measured_at:%Y-%m-%d %H:%M}"] if run.measured_at else []
    return ", ".join(parts)


def describe_baseline(result: GateResult) -> str:
    if not result.baseline:
        return "none, since no earlier run can be compared with this one"
    return f"{describe_run(result.baseline)} ({'accepted' if result.accepted else 'the run before'})"


def _versions(result: GateResult) -> Iterator[str]:
    if result.baseline:
        changes = ", ".join(f"{name} {old} → {new}" for name, (old, new) in result.version_changes.items())
        yield f"Versions that changed: {changes or 'none'}."


def grouped(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Findings that differ in their case alone, worst first."""
    groups = defaultdict(list)
    for each in findings:
        groups[each.kind, each.fails, each.module_type, each.quantity, side(each), each.remark].append(each)
    return list(groups.values())


def label(finding: Finding) -> str:
    accepted = not finding.fails and finding.kind in ("tolerance", "error", "unexpected pass")
    return _LABELS.get(finding.kind, finding.kind) + (", as accepted" if accepted else "")


def side(finding: Finding) -> str:
    return finding.move.side if finding.move else ""


def detail(finding: Finding) -> str:
    parts = []
    if check := finding.check:
        amount = text.size if check.quantity.endswith("_bytes") else "{:,}".format
        parts.append(
            check.problem
            or f"error {text.percent(check.error)}, {amount(check.estimated)} against {amount(check.measured)}"
        )
        parts += [f"tolerance {text.limit(check.tolerance)}"] if check.tolerance and not check.problem else []
        parts += [f"most in {check.module}"] if check.module else []
    if finding.move:
        parts.append(_sides(finding.move))
    place = finding.check or finding.move
    factors = "factor {:.4f} → {:.4f}; ".format(*finding.factors) if finding.factors else ""
    figures = factors + (f"rank {place.rank}: " if place else "") + "; ".join(parts)
    return ". ".join(filter(None, [figures, finding.remark]))


def _sides(move: Move) -> str:
    twin, real = (
        f"{text.size(old)} → {text.size(new)}" + (f" ({new / old - 1:+.2%})" if old else "")
        for old, new in zip(move.before, move.after, strict=True)
    )
    if move.side == BOTH:
        return f"measured {real}; " + ("the estimate changed by as much" if twin == real else f"twin {twin}")
    return f"twin {twin}" if move.side == TWIN else f"measured {real}"


def gate_json(results: Sequence[GateResult], warnings: Sequence[str]) -> dict[str, Any]:
    """The object that `gate --json` prints."""
    runs = [
        {
            "passed": result.passed,
            "summary": headline(result),
            **_run_json(result.run),
            **({"baseline": _run_json(result.baseline) | {"accepted": result.accepted}} if result.baseline else {}),
            "compared": result.compared,
            "version_changes": result.version_changes,
            "findings": [_finding_json(finding) for finding in result.findings],
        }
        for result in results
    ]
    return {"schema": 1, "passed": all(result.passed for result in results), "runs": runs, "warnings": warnings}


def _run_json(run: RunRecord) -> dict[str, Any]:
    when = {"started": run.started.isoformat(), "commit": run.commit}
    return known({"evidence": run.evidence, **when, "gpus": run.gpus, "versions": run.versions, "files": run.files})


def _finding_json(finding: Finding) -> dict[str, Any]:
    content: dict[str, Any] = {
        "kind": _LABELS.get(finding.kind, finding.kind),
        "fails": finding.fails,
        "case": finding.case,
        "module_type": text.module_name(finding.module_type) or None,
        "quantity": finding.quantity or None,
        "detail": detail(finding),
        "factors": finding.factors,
        "peak_change_bytes": finding.peak_change and round(finding.peak_change * text.GIB),
    }
    if check := finding.check:
        content |= {name: getattr(check, name) for name in ("rank", "estimated", "measured", "tolerance")}
    if move := finding.move:
        before, after = ({"estimated": each[0], "measured": each[1]} for each in (move.before, move.after))
        content |= {"rank": move.rank, "side": move.side, "before": before, "after": after}
    return known(content)


def junit(results: Sequence[GateResult]) -> str:
    """A suite for each run."""
    suites = [_suite(result) for result in results]
    root = ElementTree.Element("testsuites")
    root.extend(suites)
    for element in (root, *suites):
        for name, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(name, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return _NOT_XML.sub("\ufffd", ElementTree.tostring(root, "unicode", xml_declaration=True)) + "\n"


def _suite(result: GateResult) -> ElementTree.Element:
    """A test for each case, missing ones included, and one for the factors."""
    factors = "calibration factors"
    tests: dict[str, list[Finding]] = {name: [] for name in (*(case.name for case in result.run.cases), factors)}
    for finding in result.findings:
        tests.setdefault(factors if finding.kind == "drift" else finding.case, []).append(finding)
    started = f"{result.run.started:%Y-%m-%dT%H:%M:%S}"
    suite = ElementTree.Element("testsuite", name="memtwin gate", timestamp=started)
    properties = ElementTree.SubElement(suite, "properties")
    facts = {"run": describe_run(result.run), "baseline": describe_baseline(result)} | result.run.versions
    for name, value in facts.items():
        ElementTree.SubElement(properties, "property", name=name, value=value)

    evidence = {case.name: case.setup.evidence for case in result.run.cases if case.setup}
    for name, findings in tests.items():
        group = f"memtwin.{evidence.get(name, result.run.evidence)}"
        test = ElementTree.SubElement(suite, "testcase", classname=group, name=name)
        if failures := [_sentence(finding) for finding in findings if finding.fails]:
            failure = ElementTree.SubElement(test, "failure", type=findings[0].kind, message=failures[0])
            failure.text = "\n".join([*failures, *_versions(result)])
        elif aside := next((finding for finding in findings if finding.kind in _NO_PASS), None):
            ElementTree.SubElement(test, "skipped", type=aside.kind, message=f"{label(aside)}: {detail(aside)}")
        if others := [_sentence(finding) for finding in findings if not finding.fails]:
            ElementTree.SubElement(test, "system-out").text = "\n".join(others)
    return suite


def _sentence(finding: Finding) -> str:
    return f"{_subject([finding])}; {detail(finding)}"
