"""The accepted baseline: for each series, one run's figures, in a file that is fit to commit."""

import json
from datetime import UTC, datetime
from pathlib import Path

from memtwin.analysis.records import CaseRecord, RunRecord
from memtwin.analysis.storage import MALFORMED, check_schema, read_json, write_text
from memtwin.errors import InputError

SCHEMA = 1


def read_baseline(path: Path) -> list[RunRecord]:
    try:
        stored = read_json(path)
        check_schema(stored, SCHEMA, path)
        return [
            RunRecord(
                datetime.fromisoformat(run["started"]).astimezone(UTC),
                str(run["evidence"]),
                run["commit"],
                [CaseRecord.from_dict(case) for case in run["cases"]],
                [str(name) for name in run["files"]],
            )
            for run in stored["runs"]
        ]
    except MALFORMED as error:
        # Skipping it would quietly swap the accepted figures for last night's.
        raise InputError(
            f"The baseline {path} is damaged ({type(error).__name__}: {error}). "
            "Restore it, or move it away and run `memtwin gate --accept`."
        ) from error


def accept(path: Path, run: RunRecord) -> None:
    """Make the run the baseline of its series. Those of other series stay."""
    if run.absent_shards:
        raise InputError(f"The newest run lacks shard {', '.join(run.absent_shards)}, so it cannot be the baseline.")
    if not any(case.figures for case in run.cases):
        raise InputError("The newest run compared no case, so it cannot be the baseline.")
    others = [other for other in read_baseline(path) if other.series != run.series] if path.exists() else []
    runs = ",\n".join(_text(each) for each in sorted([*others, run], key=lambda each: each.series))
    write_text(path, f'{{"schema": {SCHEMA}, "runs": [\n{runs}\n]}}\n')


def _text(run: RunRecord) -> str:
    """A line for each case, so that a diff shows which moved."""
    head = {"started": run.started.isoformat(), "evidence": run.evidence, "commit": run.commit, "files": run.files}
    cases = sorted(run.cases, key=lambda case: case.name)
    lines = ",\n".join(json.dumps(case.to_dict(), separators=(",", ":")) for case in cases)
    return f'{json.dumps(head).removesuffix("}")}, "cases": [\n{lines}\n]}}'
