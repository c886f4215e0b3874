"""Recordings from a training log: one for each of its runs that reported its memory."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TextIO

from memtwin.errors import InputError
from memtwin.inputs.files import name_of
from memtwin.megatron.readers.log import Run, describe, read_runs
from memtwin.profile import RankProfile
from memtwin.recorded.recording import Recording, Setting, rank_figures


def from_log(file: TextIO, path: Path) -> list[Recording]:
    origin, name = name_of(path), Path(path.name.removesuffix(".gz")).stem
    runs = read_runs(file, origin)
    reported = [run for run in runs if run.reports or run.failure]
    if not reported:
        cut = " One is there, but cut off or garbled." if any(run.damaged for run in runs) else ""
        raise InputError(
            f"{origin} has no whole `[Rank 0] (after 1 iterations) memory` line.{cut} Megatron prints one at the first "
            "--log-interval, on data-parallel rank 0. `memtwin estimate` needs only the log's arguments."
        )
    # What stands before the first dump belongs to a run whose start is lost.
    reported = [run for run in reported if run is not runs[0]] or reported
    return [
        Recording(
            name if len(reported) == 1 else f"{name}-run{number}",
            partial(_figures, run),
            describe(run, origin),
            needs_job=bool(run.reports),
            parameters=run.parameters,
        )
        for number, run in enumerate(reported, 1)
    ]


def _figures(run: Run, setting: Setting, warnings: list[str]) -> list[RankProfile]:
    start = run.loaded_iteration
    fresh = not start or (run.settings is not None and run.settings.fields.get("no_load_optim") == "true")
    state_after = _first_update(run) if fresh else start
    first = start + 1 if fresh and state_after == start + 1 else None
    if not fresh:
        warnings.append(f"The run resumed at iteration {start}: its peak includes the loading of the checkpoint.")
    if run.damaged:
        warnings.append("A memory report in the log is cut off or garbled, and is left out.")
    ranks = {
        rank: rank_figures(rank, series, warnings, first=first, state_after=state_after)
        for rank, series in run.reports.items()
    }
    if any(figures == RankProfile(rank) for rank, figures in ranks.items()):
        highest = max(report.max_allocated for series in run.reports.values() for report in series.values())
        warnings.append(
            f"The log reports up to {highest / 2**20:,.0f} MiB, but from steps that fp16's loss scaling skipped, "
            "before the optimizer had its state. No estimate matches that. Train with --log-memory-interval 50."
        )

    if run.failure and run.failure.kind == "host":
        ranks = ranks or {setting.rank or 0: RankProfile(setting.rank or 0)}
    elif run.failure:
        step = run.failure.step
        if not run.settings or run.settings.fields.get("log_interval") != "1":
            warnings.append(f"Memory ran out in step {step}, or in a later one before the next line was logged.")
        if not run.failure.ranks:
            warnings.append("The log does not say which rank ran out of memory, so each is marked.")
        for rank in run.failure.ranks or list(ranks) or [setting.rank or 0]:
            ranks[rank] = replace(ranks.get(rank, RankProfile(rank)), out_of_memory_in_step=step)
    return [ranks[rank] for rank in sorted(ranks)]


def _first_update(run: Run) -> int:
    """The latest iteration at which the first step that was not skipped can have been."""
    before = run.loaded_iteration
    for iteration, skipped in sorted(run.skipped.items()):
        if iteration > before:
            if skipped < iteration - before:
                return before + skipped + 1
            before = iteration
    return before + 1
