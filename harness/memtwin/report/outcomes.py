"""What came of a validation's cases, in words: the evidence they rest on, the conclusion, and those not compared."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from statistics import median

from memtwin import text
from memtwin.text import Table
from memtwin.validation.kinds import RunKind, kind_of
from memtwin.validation.run import CaseResult, Run
from memtwin.validation.status import Status

_ASIDE = {
    Status.UNEXPECTED_PASS: "{} passed against expectation",
    Status.EXPECTED_FAILURE: "{} failed as expected",
    Status.SKIPPED: "{} skipped",
    Status.NOT_RUN: "{} not run",
    Status.REFUSED: "{} refused",
}


def rests_on(cases: Mapping[str, int]) -> str:
    """Takes the number of cases for each kind of evidence."""
    recorded, cuda, trace, cpu = (cases.get(kind, 0) for kind in ("recorded", "cuda", "trace", "cpu"))
    lines = [
        f"On a GPU: {text.plural(recorded + cuda, 'case')} ({recorded} recorded elsewhere, {cuda} by the CUDA probe).",
        f"On the trace, which is not a GPU measurement: {text.plural(trace, 'case')}.",
    ]
    if cpu:
        lines.append(f"On a CPU: {text.plural(cpu, 'case')}.")
    return "\n".join(lines)


def rested_on(runs: Iterable[Run]) -> str:
    return rests_on(Counter(run.evidence for run in runs for result in run.results if result.comparison))


def aside(statuses: Iterable[Status]) -> list[str]:
    """A phrase for each status that is neither a plain pass nor a plain failure."""
    counts = Counter(statuses)
    return [phrase.format(counts[status]) for status, phrase in _ASIDE.items() if counts[status]]


def conclusion(run: Run) -> str:
    statuses = [result.status for result in run.results]
    cases, passes = text.plural(len(statuses), "case"), statuses.count(Status.PASS)
    against = "the recorded runs" if run.evidence == "recorded" else f"the {run.evidence} probe"
    rest = "".join(f"; {phrase}" for phrase in aside(statuses))
    if large := [result.case.name for result in run.results if result.lacking_bytes]:
        rest += f"; too large for the GPU: {text.first_of(large)}"
    if unsure := [result.case.name for result in run.results if result.guessed]:
        rest += f"; unsure, since the trace guessed some ops: {text.first_of(unsure)}"
    if own := sum(bool(result.case.tolerances) for result in run.results):
        rest += f"; {own} with tolerances of their own"
    if alone := sum(result.passed and not result.estimate for result in run.results):
        rest += f"; {text.plural(alone, 'training script')} ran, which only the gate judges"
        passes -= alone
    if run.passed:
        return f"PASSED: the twin is within tolerance of {against} on {passes} of {cases}{rest}."
    if run.nothing_judged:
        return f"FAILED: none of {cases} was compared with {against}{rest}."
    return (
        f"FAILED: of {cases} against {against}, {passes} passed, {statuses.count(Status.FAIL)} failed a check "
        f"and {statuses.count(Status.ERROR)} could not be compared{rest}."
    )


def reasons(run: Run, status: Status, title: str, *, brief: bool = False) -> Table:
    """The cases of one status. Where it is `brief`, those with one reason share a row."""
    groups = defaultdict(list)
    for result in run.results:
        if result.status == status and (why := result.error or result.reason):
            groups[why].append(result.case.name)
    rows = []
    for why, names in groups.items():
        rows += [{"Case": name, "Why": why} for name in ([text.first_of(names)] if brief else names)]
    return Table(title, rows, ("Case", "Why"))


def too_large(run: Run) -> Table:
    rows = [
        {
            "Case": result.case.name,
            "GPU": result.measured.gpu,
            "Peak": text.size(result.measured.highest_peak_bytes),
            "Lacks at least": text.size(result.lacking_bytes),
        }
        for result in sorted(run.results, key=lambda result: -(result.lacking_bytes or 0))
        if result.measured and result.lacking_bytes
    ]
    return Table("DOES NOT FIT: cases that need more than their GPU has", rows, ("Case", "GPU"))


def kinds(run: Run) -> Table:
    """The recorded runs that ship with memtwin, by the kind that sets their tolerance."""
    groups: defaultdict[RunKind, list[CaseResult]] = defaultdict(list)
    for result in run.results:
        if result.case.recorded and result.job and result.comparison:
            groups[kind_of(result.job)].append(result)
    rows = []
    for kind, results in sorted(groups.items(), key=lambda group: group[0].tolerance.peak):
        statuses, errors = [result.status for result in results], [peak_error(result) or 0 for result in results]
        rows.append(
            {
                "Kind": kind.name,
                "Tolerance": f"{kind.tolerance.peak:.1%}",
                "Runs": str(len(results)),
                "Pass": str(statuses.count(Status.PASS)),
                "Expected failures": str(statuses.count(Status.EXPECTED_FAILURE)),
                "Median size": text.percent(median(map(abs, errors))).lstrip("+"),
                "Worst": text.percent(max(errors, key=abs)),
            }
        )
    return Table("Peak error per kind of run (twin against recorded)", rows, ("Kind",))


def credit(run: Run) -> str:
    credits = Counter(result.case.recorded.credit for result in run.results if result.case.recorded)
    return "Sources: " + "; ".join(f"{name}, {text.plural(count, 'run')}" for name, count in credits.items()) + "."


def peak_error(result: CaseResult) -> float | None:
    """That of the worst rank, in step 1 where the record has no later peak."""
    checks = result.comparison.checks if result.comparison else ()
    peaks = [check for check in checks if check.quantity == "peak_bytes"]
    peaks = peaks or [check for check in checks if check.quantity == "first_step_peak_bytes"]
    return max(peaks, key=lambda check: check.severity).error if peaks else None
