"""Writes a validation run to a folder: JSON with both sides' raw figures, CSV tables, and a Markdown report."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd

from memtwin.analysis.compare import OTHER_SYSTEMS, SLACK_BYTES, TOLERANCES
from memtwin.analysis.records import known
from memtwin.analysis.storage import write_text
from memtwin.analysis.summary import Summary
from memtwin.analysis.validate import CaseResult, Run
from memtwin.report import markdown
from memtwin.report.validation import full_report

SCHEMA = 1


def write_reports(run: Run, summary: Summary, folder: Path) -> None:
    write_text(folder / "results.json", json.dumps(_run_record(run), separators=(",", ":")) + "\n")
    for table in fields(summary):
        write_text(folder / f"{table.name}.csv", _csv(getattr(summary, table.name), run.evidence))
    write_text(folder / "report.md", markdown.document(f"The twin against {run.evidence}", full_report(run, summary)))


def _run_record(run: Run) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "evidence": run.evidence,
        "started": run.started.isoformat(timespec="seconds"),
        "gpus": run.gpus,
        "versions": dict(run.versions),
        "tolerances": _tolerances(run) | {"slack_bytes": SLACK_BYTES},
        "passed": run.passed,
        "cases": [_case_record(result) for result in run.results],
    }


def _case_record(result: CaseResult) -> dict[str, Any]:
    comparison = result.comparison
    record = {
        "name": result.case.name,
        "status": result.status,
        "error": result.error,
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
    others = any(result.case.system != "megatron" for result in run.results)
    return asdict(OTHER_SYSTEMS) | own if others else own


def _csv(table: pd.DataFrame, evidence: str) -> str:
    table = table.copy()
    table.insert(0, "evidence", evidence)
    for column in map(str, table.select_dtypes("string")):
        # A spreadsheet would run text that starts like a formula.
        table[column] = table[column].str.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    return table.to_csv(index=False, lineterminator="\n")
