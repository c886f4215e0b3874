"""Writes a validation run to a folder: JSON with both sides' raw figures, CSV tables, and a Markdown report."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd

from memtwin.history.records import known
from memtwin.history.storage import replacing_folder, write_text
from memtwin.report import markdown, outcomes
from memtwin.report.validation import full_report
from memtwin.validation.compare import BY_RESIDENT_BYTES, SLACK_BYTES, TOLERANCES
from memtwin.validation.kinds import kind_of
from memtwin.validation.run import CaseResult, Run
from memtwin.validation.status import Status
from memtwin.validation.summary import Summary

SCHEMA = 2
_STATUSES_OF_SCHEMA_1 = (Status.PASS, Status.FAIL, Status.ERROR)


def write_reports(runs: Sequence[tuple[Run, Summary]], folder: Path) -> None:
    """Takes one run, or a probe's and then that against the recorded runs. They share each table."""
    with replacing_folder(folder) as new:
        _write_into(new, runs)


def _write_into(folder: Path, runs: Sequence[tuple[Run, Summary]]) -> None:
    first, *others = (_run_record(run) for run, _ in runs)
    if others:
        first |= {"schema": SCHEMA, "passed": all(run.passed for run, _ in runs), "recorded": others[0]}
    write_text(folder / "results.json", json.dumps(first, separators=(",", ":")) + "\n")
    for table in fields(Summary):
        parts = [_with_evidence(getattr(summary, table.name), run.evidence) for run, summary in runs]
        write_text(folder / f"{table.name}.csv", _csv(pd.concat(parts)))
    opening = outcomes.rested_on(run for run, _ in runs).splitlines()
    opening += [outcomes.conclusion(run) for run, _ in runs if others]
    pages = [markdown.document(f"The twin against {run.evidence}", full_report(run, summary)) for run, summary in runs]
    write_text(folder / "report.md", "\n".join([markdown.document("memtwin validate", opening), *pages]))


def _run_record(run: Run) -> dict[str, Any]:
    # Programs read this file. One that knows only format 1 is turned away only by a run that it would misread.
    is_plain = all(result.status in _STATUSES_OF_SCHEMA_1 and not result.case.recorded for result in run.results)
    return {
        "schema": 1 if is_plain else SCHEMA,
        "evidence": run.evidence,
        "started": run.started.isoformat(timespec="seconds"),
        "gpus": run.gpus,
        "versions": dict(run.versions),
        "tolerances": _tolerances(run) | {"slack_bytes": SLACK_BYTES},
        "passed": run.passed,
        "cases": [_case_record(result) for result in run.results],
    }


def _case_record(result: CaseResult) -> dict[str, Any]:
    comparison, recorded = result.comparison, result.case.recorded
    kind = kind_of(result.job) if recorded and result.job else None
    record = {
        "name": result.case.name,
        "status": result.status,
        "error": result.error,
        "reason": result.reason,
        "source": recorded and recorded.source,
        "kind": kind and kind.name,
        "peak_tolerance": kind and kind.tolerance.peak,
        "tolerances": result.case.tolerances or None,
        "lacking_bytes": result.lacking_bytes,
        "seconds": round(result.seconds, 2),
        "parallel": result.parallel,
        "job": result.case.definition,
        "failures": comparison and [known(asdict(check)) for check in comparison.failures],
        "measured": result.measured and result.measured.to_dict(),
        "estimate": result.estimate and result.estimate.to_dict(),
    }
    return known(record)


def _tolerances(run: Run) -> dict[str, float]:
    own = {name: limit for name, limit in asdict(TOLERANCES[run.evidence]).items() if limit is not None}
    return own if all(system.probe_shows_peak for system in run.systems) else asdict(BY_RESIDENT_BYTES) | own


def _with_evidence(table: pd.DataFrame, evidence: str) -> pd.DataFrame:
    return table.assign(evidence=evidence)[["evidence", *table.columns]]


def _csv(table: pd.DataFrame) -> str:
    for column in map(str, table.select_dtypes("string")):
        # A spreadsheet would run text that starts like a formula.
        table[column] = table[column].str.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    return table.to_csv(index=False, lineterminator="\n")
