"""The accepted baseline: for each series, one run's figures, in a file that is fit to commit."""

import json
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from memtwin.errors import InputError
from memtwin.history.records import CaseRecord, RunRecord
from memtwin.history.storage import MALFORMED, MAX_JSON_BYTES, check_schema, write_text
from memtwin.inputs.files import read_json
from memtwin.validation.status import Status

SCHEMA = 2


def read_baseline(path: Path) -> list[RunRecord]:
    try:
        stored = read_json(path, MAX_JSON_BYTES)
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


def accept_runs(path: Path, runs: Sequence[RunRecord]) -> list[str]:
    """Make each run the baseline of its series, and name the cases that are no longer in it.

    The baselines of other series stay, as do the cases that a run skipped.
    """
    dropped: list[str] = []
    baselines = {run.series: run for run in read_baseline(path)} if path.exists() else {}
    for run in runs:
        if run.absent_shards:
            shards = ", ".join(run.absent_shards)
            raise InputError(f"The newest run lacks shard {shards}, so it cannot be the baseline.")
        if not run.has_figures:
            raise InputError("The newest run compared no case, so it cannot be the baseline.")
        earlier = {case.name: case for case in baselines.get(run.series, run).cases}
        cases = [
            earlier.get(case.name, case) if case.status in (Status.SKIPPED, Status.NOT_RUN) else case
            for case in run.cases
        ]
        kept = {each for case in cases for each in (case.name, case.hash)}
        dropped += [name for name, case in earlier.items() if kept.isdisjoint((name, case.hash))]
        baselines[run.series] = replace(run, cases=cases)
    lines = ",\n".join(_text(run) for _, run in sorted(baselines.items()))
    write_text(path, f'{{"schema": {SCHEMA}, "runs": [\n{lines}\n]}}\n')
    return dropped


def _text(run: RunRecord) -> str:
    """A line for each case, so that a diff shows which moved."""
    head = {"started": run.started.isoformat(), "evidence": run.evidence, "commit": run.commit, "files": run.files}
    cases = sorted(run.cases, key=lambda case: case.name)
    lines = ",\n".join(json.dumps(case.to_dict(), separators=(",", ":")) for case in cases)
    return f'{json.dumps(head).removesuffix("}")}, "cases": [\n{lines}\n]}}'
