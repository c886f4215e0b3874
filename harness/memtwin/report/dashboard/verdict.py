"""The first screen's answer: whether the estimator is right, and how far off it is."""

from collections.abc import Sequence
from statistics import median

from memtwin import text
from memtwin.report.dashboard.cases import Data
from memtwin.validation.status import Status

_TROUBLES = {
    "error": "{} could not be compared",
    "growth": "memory grew in {}",
    "drift": "a calibration factor drifted",
    "unexpected pass": "{} passed against expectation",
    "nothing judged": "a run checked no case",
    "missing": "results are missing",
}
"""What else fails the gate, gravest first."""


def accuracy(cases: Sequence[Data]) -> Data | None:
    compared = [case for case in cases if case.get("error") is not None]
    if not compared:
        return None
    worst = max(compared, key=lambda case: abs(case["error"]))
    tolerances = [case["tolerance"] for case in compared]
    return {
        "cases": len(compared),
        "typical": median(abs(case["error"]) for case in compared),
        "worst": worst["id"],
        "resident": any(case["quantity"] == "resident_bytes" for case in compared),
        "tolerances": [min(tolerances), max(tolerances)],
    }


def verdict(cases: Sequence[Data], findings: Sequence[Data]) -> Data:
    """The state is the gate's. Missing cases are no regression."""
    failures = [finding for finding in findings if finding["fails"]]
    tonight = [finding for finding in failures if finding["gated"]]
    is_wrong = any(case["status"] == Status.FAIL for case in cases)
    if any(finding["kind"] != "missing" for finding in tonight):
        tone = "bad"
    else:
        tone = "warn" if failures or any(case["status"] in (Status.FAIL, Status.ERROR) for case in cases) else "good"
    headline = _rightness([case["status"] for case in cases if case["checks"]])
    for kind, phrase in _TROUBLES.items():
        if troubled := {(each["source"], each["name"]) for each in failures if each["kind"] == kind}:
            joint = "and" if is_wrong or not any(case["checks"] for case in cases) else "but"
            headline += f", {joint} {phrase.format(text.plural(len(troubled), 'case'))}"
            break
    return {
        "state": "gate failed" if tonight else "gate passed",
        "tone": tone,
        "headline": headline,
        "real": accuracy([case for case in cases if case["real"]]),
    }


def _rightness(statuses: Sequence[str]) -> str:
    cases = text.plural(len(statuses), "case")
    if not statuses:
        return "The estimator was not checked"
    if wrong := statuses.count(Status.FAIL):
        return f"The estimator is past its tolerance in {wrong:,} of {cases}"
    if known := statuses.count(Status.EXPECTED_FAILURE):
        return f"The estimator is within tolerance in {len(statuses) - known:,} of {cases} ({known:,} fail as expected)"
    return f"The estimator is within tolerance in {f'all {cases}' if statuses[1:] else 'its one case'}"
