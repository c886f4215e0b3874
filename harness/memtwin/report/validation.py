"""The report on a validation run: in full for Markdown, and cut to its worst rows for a terminal."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

import pandas as pd

from memtwin import text
from memtwin.report import outcomes
from memtwin.text import UNKNOWN, Block, Table, percent
from memtwin.validation.compare import BY_RESIDENT_BYTES, SLACK_BYTES, TOLERANCES
from memtwin.validation.run import Run
from memtwin.validation.status import FAILING, Status
from memtwin.validation.summary import Summary

Row = dict[Any, Any]
_WORDS = (
    "Case",
    "Parallel",
    "Module type",
    "Worst case",
    "Worst type",
    "Result",
    "What differs",
    "Why",
    "Warning",
    "Figure",
    "Its own",
    "In",
)
_LEGEND = "TP tensor, SP sequence, CP context, PP pipeline, DP data parallel; VP chunks per interleaved stage."


_NOT_PASSING = {
    Status.ERROR: "Cases that could not be compared",
    Status.FAIL: "Expected failures that fail in another way",
    Status.UNEXPECTED_PASS: "Expected failures that pass now",
    Status.SKIPPED: "Cases skipped, since this machine cannot run them",
    Status.NOT_RUN: "Cases not run",
    Status.REFUSED: "Combinations of a grid that Megatron refuses, and that were not run",
    Status.EXPECTED_FAILURE: "Expected failures",
}


def full_report(run: Run, summary: Summary) -> Iterator[Block]:
    yield f"{outcomes.conclusion(run)} {_headline(summary)}"
    yield from _preamble(run)
    tables = [
        _largest(run, summary, 20),
        _failures(run, summary.checks, "Failed checks"),
        outcomes.too_large(run),
        _own_tolerances(run),
        outcomes.kinds(run),
        *(outcomes.reasons(run, status, title) for status, title in _NOT_PASSING.items()),
        _module_types(run, summary),
        _parallel(run, summary),
        _matrix(run, summary),
        _ranks(run, summary.ranks, "case and rank", "In flight: the micro-batches that the stage holds at its peak."),
        _warnings(run),
    ]
    yield from (table for table in tables if table.rows)


def short_report(run: Run, summary: Summary) -> Iterator[Block]:
    yield "\n".join(_preamble(run))
    real = run.evidence.capitalize()
    worst = "Largest error"
    worst_ranks = _ranks(run, summary.ranks.drop_duplicates("case"), "case, on its worst rank")
    worst_checks = summary.checks.drop_duplicates(["module_type", "quantity"])
    if _is_shipped(run):
        # Totals alone say little by parallel setting, and each run that fails is worth its line.
        tables = [outcomes.kinds(run), _cut(_failures(run, summary.checks, "Failed checks"), 30)]
    else:
        tables = [
            _largest(run, summary, 5),
            _cut(worst_ranks, 10, "Case", "Rank", f"{real} peak", "Peak error", worst, "Result"),
            _cut(
                _module_types(run, summary),
                30,
                "Module type",
                "Cases",
                f"{real} kept",
                "Activation error",
                worst,
                "Result",
            ),
            _cut(_parallel(run, summary), 30, "Parallel", "Cases", "Peak error", "Activation error", worst, "Result"),
            _cut(_crossed(run, summary), 10),
            _cut(_warnings(run), 5),
            _cut(_own_tolerances(run), 10),
            outcomes.too_large(run),
            _cut(_failures(run, worst_checks, "The worst failure of each kind"), 10),
        ]
    for status, title in _NOT_PASSING.items():
        tables.append(outcomes.reasons(run, status, title, brief=status not in (*FAILING, Status.REFUSED)))
    yield from (table for table in tables if table.rows)
    if headline := _headline(summary):
        yield headline


def _headline(summary: Summary) -> str:
    errors = summary.ranks["peak_error"].dropna().tolist()
    if not errors:
        return ""
    typical = percent(median(map(abs, errors))).lstrip("+")
    return (
        f"Peak error over {text.plural(len(errors), 'rank')}: median size {typical}, "
        f"worst {percent(max(errors, key=abs))}; {errors.count(0)} equal to the byte."
    )


def _is_shipped(run: Run) -> bool:
    return any(result.case.recorded for result in run.results)


def _preamble(run: Run) -> Iterator[str]:
    tolerance = TOLERANCES[run.evidence]
    yield text.evidence(run.evidence)
    if run.gpus:
        yield text.stack(run.gpus, run.versions)
    if _is_shipped(run):
        yield outcomes.credit(run)
        yield (
            "Error is twin / recorded - 1. To pass, every rank needs its peak within the tolerance of the run's kind, "
            f"its step-1 peak and resident bytes within {tolerance.others * 100:g}%, and its parameters exact "
            "where they were recorded. An expected failure is no pass."
        )
        return
    bar = f"its peak within {tolerance.peak * 100:g}%"
    if not any(system.probe_shows_peak for system in run.systems):
        tolerance = BY_RESIDENT_BYTES
    if others := [system.title for system in run.systems if not system.probe_shows_peak]:
        resident = f"its resident bytes within {(BY_RESIDENT_BYTES.resident or 0) * 100:g}%"
        bar = resident if len(others) == len(run.systems) else f"{bar} or {resident} for {' and '.join(others)}"
    yield (
        f"Error is twin / {run.evidence} - 1, and 0 means equal to the byte. Each row shows its worst check. "
        f"To pass, every rank needs {bar}, the activations of each module type "
        f"within {tolerance.activations * 100:g}% and the parameters of each module exact. A rank's other "
        f"figures need to be within {tolerance.others * 100:g}%, and each module's forward peak within "
        f"{tolerance.forward_peak * 100:g}%. A difference of up to {SLACK_BYTES // 1024} KiB always passes."
    )


def _largest(run: Run, summary: Summary, count: int) -> Table:
    """Each figure once, where it is furthest off, so that one fault in many cases does not hide the next."""
    checks = summary.checks[~summary.checks["negligible"] & summary.checks["error"].notna()]
    rows = [
        {
            "Error": percent(row["error"]),
            "Figure": text.figure(row["module_type"], row["quantity"]),
            "Case": row["case"],
            "Tolerance": "none" if row["tolerance"] is None else text.limit(row["tolerance"]),
        }
        for row in _records(checks.drop_duplicates(["module_type", "quantity"]).head(count))
    ]
    return _table(run, "The largest errors", rows)


def _own_tolerances(run: Run) -> Table:
    rows = [
        {"Case": result.case.name, "Its own": ", ".join(f"{name} {text.limit(limit)}" for name, limit in own.items())}
        for result in run.results
        if (own := result.case.tolerances)
    ]
    return Table("Cases that set their own tolerances", rows, _WORDS)


def _ranks(run: Run, ranks: pd.DataFrame, title: str, note: str = "") -> Table:
    rows = [
        {
            "Case": row["case"],
            "Parallel": row["parallel"],
            "Rank": str(row["rank"]),
            f"{run.evidence.capitalize()} peak": text.size(row["peak_measured"]),
            "Twin peak": text.size(row["peak_estimated"]),
            "In flight": UNKNOWN if row["micro_batches_in_flight"] is None else f"{row['micro_batches_in_flight']:g}",
            **_rank_errors(row),
        }
        for row in _records(ranks)
    ]
    return _table(run, f"Error per {title}", rows, note)


def _parallel(run: Run, summary: Summary) -> Table:
    rows = [
        {"Parallel": row["parallel"], "Cases": str(row["cases"]), **_rank_errors(row)}
        for row in _records(summary.parallel)
    ]
    return _table(run, "Error per parallel setting", rows, _LEGEND)


def _rank_errors(row: Row) -> dict[str, str]:
    return {
        "Peak error": percent(row["peak_error"]),
        "Step-1 peak error": percent(row["first_step_peak_error"]),
        "Resident error": percent(row["resident_error"]),
        "Activation error": percent(row["activation_error"]),
        "Worst type": row["activation_module_type"] if row["activation_error"] else UNKNOWN,
        **_result(row),
    }


def _module_types(run: Run, summary: Summary) -> Table:
    rows = [
        {
            "Module type": row["module_type"],
            "Cases": str(row["cases"]),
            f"{run.evidence.capitalize()} kept": text.size(row["activation_measured"]),
            "Twin kept": text.size(row["activation_estimated"]),
            "Activation error": percent(row["activation_error"]),
            "Worst case": row["activation_case"] if row["activation_error"] else UNKNOWN,
            "Forward peak error": percent(row["forward_peak_error"]),
            **_result(row),
        }
        for row in _records(summary.module_types)
        if _holds_activations(row) or row["worst_error"] or not row["passed"]
    ]
    note = "Kept is what the type's modules leave alive after one forward pass, in its worst case or else its largest."
    if idle := len(summary.module_types) - len(rows):
        note += f" Left out: {text.plural(idle, 'type')} keeping nothing on either side."
    return _table(run, "Error per module type", rows, note)


def _crossed(run: Run, summary: Summary) -> Table:
    """The pairs of module type and parallel setting that differ."""
    rows = [
        {
            "Module type": row["module_type"],
            "Parallel": row["parallel"],
            "Activation error": percent(row["activation_error"]),
            "Result": _result(row)["Result"],
        }
        for row in _by_activation_error(summary.module_types_by_parallel)
        if row["activation_error"] or not row["passed"]
    ]
    return _table(run, "Module types by parallel setting, where they differ", rows)


def _matrix(run: Run, summary: Summary) -> Table:
    cells = {
        (row["module_type"], row["parallel"]): percent(row["activation_error"]) + ("" if row["passed"] else " FAIL")
        for row in _records(summary.module_types_by_parallel)
        if row["cases"]
    }
    settings = dict.fromkeys(row["parallel"] for row in _by_activation_error(summary.module_types_by_parallel))
    rows = [
        {"Module type": row["module_type"]} | {name: cells.get((row["module_type"], name), "") for name in settings}
        for row in _by_activation_error(summary.module_types)
        if _holds_activations(row) or not row["passed"]
    ]
    note = "Activation errors, worst at the top left. An empty cell: no case uses that type under that setting."
    return _table(run, "Error per module type and parallel setting", rows, note)


def _failures(run: Run, checks: pd.DataFrame, title: str) -> Table:
    failed = checks[checks["rank"].notna() & ~checks["passed"] & checks["status"].ne(Status.EXPECTED_FAILURE)]
    rows = [
        {"Case": row["case"], "Rank": str(row["rank"]), "What differs": _difference(row)} for row in _records(failed)
    ]
    return _table(run, title, rows)


def _difference(check: Row) -> str:
    subject = f"{check['module_type']}: " if check["module_type"] else ""
    if check["problem"]:
        return f"{subject}{check['problem']}"
    figure = text.size if check["quantity"].endswith("_bytes") else "{:,}".format
    return (
        f"{subject}{check['quantity']} {percent(check['error'])}, "
        f"{figure(check['estimated'])} against {figure(check['measured'])}"
        + (f", most in {check['module']}" if check["module"] else "")
    )


def _warnings(run: Run) -> Table:
    cases: dict[str, list[str]] = {}
    for result in run.results:
        for warning in result.warnings:
            cases.setdefault(warning, []).append(result.case.name)
    rows = [{"Case": text.first_of(names), "Warning": warning} for warning, names in cases.items()]
    return Table("Warnings", rows, _WORDS)


def _result(row: Row) -> dict[str, str]:
    return {
        "Largest error": percent(row["worst_error"]),
        "In": text.figure(None, row["worst_quantity"]) if row["worst_error"] else UNKNOWN,
        "Parameters": "exact" if row["parameters_exact"] else "differ",
        "Result": "pass" if row["passed"] else "expected failure" if row["as_expected"] else "FAIL",
    }


def _holds_activations(row: Row) -> bool:
    return bool(row["activation_measured"] or row["activation_estimated"])


def _table(run: Run, title: str, rows: Sequence[dict[str, str]], note: str = "") -> Table:
    return Table(f"{title} (twin against {run.evidence})", rows, _WORDS, note)


def _cut(table: Table, count: int, *headings: str) -> Table:
    """The table's first rows, under the given headings or all of them."""
    rows = [{heading: row[heading] for heading in headings or row} for row in table.rows[:count]]
    rest = f"The first {count} of {len(table.rows)} rows; report.md has all. " if len(table.rows) > count else ""
    return table._replace(rows=rows, note=(rest + table.note).strip())


def _by_activation_error(frame: pd.DataFrame) -> list[Row]:
    return sorted(_records(frame), key=lambda row: (row["passed"], -abs(row["activation_error"] or 0)))


def _records(frame: pd.DataFrame) -> list[Row]:
    """Rows of plain values, with None for a missing one."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")
