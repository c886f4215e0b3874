"""Writes a validation run to a folder: JSON with both sides' raw figures, CSV tables, and a Markdown report."""

import json
import uuid
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import pandas as pd

from memtwin.analysis.compare import SLACK_BYTES, TOLERANCES
from memtwin.analysis.summary import Summary
from memtwin.analysis.validate import CaseResult, Run
from memtwin.report import markdown
from memtwin.report.validation import full_report

SCHEMA = 1


def write_reports(run: Run, summary: Summary, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write(folder / "results.json", json.dumps(_run_record(run), separators=(",", ":")) + "\n")
    for table in fields(summary):
        _write(folder / f"{table.name}.csv", _csv(getattr(summary, table.name), run.evidence))
    _write(folder / "report.md", markdown.document(f"The twin against {run.evidence}", full_report(run, summary)))


def _run_record(run: Run) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "evidence": run.evidence,
        "started": run.started.isoformat(timespec="seconds"),
        "gpus": run.gpus,
        "versions": dict(run.versions),
        "tolerances": asdict(TOLERANCES[run.evidence]) | {"slack_bytes": SLACK_BYTES},
        "passed": run.passed,
        "cases": [_case_record(result) for result in run.results],
    }


def _case_record(result: CaseResult) -> dict[str, Any]:
    job, comparison = result.job, result.comparison
    record = {
        "name": result.case.name,
        "status": result.status,
        "error": result.error,
        "seconds": round(result.seconds, 2),
        "parallel": result.parallel,
        "job": job and {"world_size": job.world_size, "gpu": job.gpu, "flags": dict(job.flags), "env": dict(job.env)},
        "failures": comparison and [_known(asdict(check)) for check in comparison.failures],
        "measured": result.measured and result.measured.to_dict(),
        "estimate": result.estimate and result.estimate.to_dict(),
    }
    return _known(record)


def _known(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if value is not None}


def _csv(table: pd.DataFrame, evidence: str) -> str:
    table = table.copy()
    table.insert(0, "evidence", evidence)
    for column in map(str, table.select_dtypes("string")):
        # A spreadsheet would run text that starts like a formula.
        table[column] = table[column].str.replace(r"^(?=[=+\-@\t\r])", "'", regex=True)
    return table.to_csv(index=False, lineterminator="\n")


def _write(path: Path, content: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(content, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
