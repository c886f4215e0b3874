"""The report of `memtwin import`: what a run recorded, beside the twin's estimate."""

from collections.abc import Iterator, Sequence

from memtwin import text
from memtwin.fit.verdict import reserved_band
from memtwin.history.imported import Imported
from memtwin.megatron.traits import describe
from memtwin.profile import RankProfile
from memtwin.report.diagnosis import diagnosis_report
from memtwin.report.profile import source_lines
from memtwin.text import MIB, UNKNOWN, Block, Table

_FIGURES = {"Resident": "resident_bytes", "Step-1 peak": "first_step_peak_bytes", "Peak": "peak_bytes"}
_MOST_MODULES = 20


def imported_report(imported: Imported) -> Iterator[Block]:
    measured, job, estimate = imported.measured, imported.job, imported.estimate
    if diagnosis := imported.diagnosis:
        yield from diagnosis_report(diagnosis)
    head = [text.evidence("recorded"), f"Run: {imported.name}. " + text.stack([measured.gpu], measured.versions)]
    yield "\n".join([*head, *(describe(job, measured) if job else ())])
    if rows := [row for real, ours in _pairs(imported) for row in _rows(imported, real, ours)]:
        yield Table("Recorded and estimated, in MiB", rows, left=["Figure"])
    if modules := list(imported.recording.peak_by_module.items())[:_MOST_MODULES]:
        held = [{"MiB": text.in_unit(size, MIB), "Module": module} for module, size in modules]
        yield Table("Who holds the memory at the peak, by the stack frames", held, left=["Module"])
    yield from (source_lines(rank) for rank in measured.ranks if rank.peak_lines)

    closing = []
    if all(rank.peak_bytes is None for rank in measured.ranks) and estimate:
        peak = estimate.highest_peak_bytes
        closing.append(f"The record ends before step 2, for which the twin predicts a peak of {text.size(peak)}.")
    if measured.unmodelled:
        closing.append(f"NOT MODELLED, so the estimate may be wrong: {' '.join(measured.unmodelled)}")
    if closing:
        yield "\n".join(closing)


def many_report(imports: Sequence[Imported]) -> Iterator[Block]:
    yield text.evidence("recorded")
    ranked = []
    for imported in imports:
        real, ours = max(_pairs(imported), key=lambda pair: pair[0].peak_bytes or pair[0].first_step_peak_bytes or 0)
        figure = "Peak" if real.peak_bytes else "Step-1 peak"
        recorded, estimated = (getattr(side, _FIGURES[figure]) for side in (real, ours))
        name = f"{imported.name} *" if imported.measured.unmodelled else imported.name
        row = {"Run": name, "GPU": imported.measured.gpu, "Rank": str(real.rank), **_row(figure, recorded, estimated)}
        ranked.append((abs(estimated / recorded - 1) if recorded and estimated else 0, row))
    rows = [row for _, row in sorted(ranked, key=lambda pair: -pair[0])]
    note = "* has flags that are not modelled." if any(imported.measured.unmodelled for imported in imports) else ""
    yield Table(f"{text.plural(len(rows), 'run')}: the fullest rank of each, in MiB", rows, ["Run", "Figure"], note)


def _pairs(imported: Imported) -> list[tuple[RankProfile, RankProfile]]:
    ours = {rank.rank: rank for rank in imported.estimate.ranks} if imported.estimate else {}
    return [(real, ours.get(real.rank, RankProfile(real.rank))) for real in imported.measured.ranks]


def _rows(imported: Imported, real: RankProfile, ours: RankProfile) -> Iterator[dict[str, str]]:
    rows = [_row(name, size, getattr(ours, key)) for name, key in _FIGURES.items() if (size := getattr(real, key))]
    if real.phase_peak_bytes:
        before = [size for phase, size in (ours.phase_peak_bytes or {}).items() if phase in ("build", "load")]
        rows.append(_row("Peak before any step", max(real.phase_peak_bytes.values()), max(before, default=None)))
    if real.reserved_peak_bytes:
        rows.append(_row("Reserved peak", real.reserved_peak_bytes, None))
        if imported.job and ours.peak_bytes:
            low, high = reserved_band(imported.job, real.rank, ours.peak_bytes)
            rows[-1]["Twin"] = f"{low / MIB:,.0f} to {high / MIB:,.0f}"
            rows[-1]["Error"] = "inside" if low <= real.reserved_peak_bytes <= high else "outside"
    if real.parameters:
        counts = {"Recorded": f"{real.parameters:,}", "Twin": f"{ours.parameters:,}" if ours.parameters else UNKNOWN}
        rows.append(_row("Parameters (count)", real.parameters, ours.parameters) | counts)
    return ({"Rank": str(real.rank), **row} for row in rows)


def _row(figure: str, recorded: int | None, estimated: int | None) -> dict[str, str]:
    return {
        "Figure": figure,
        "Recorded": text.in_unit(recorded, MIB),
        "Twin": text.in_unit(estimated, MIB),
        "Error": text.percent(estimated / recorded - 1 if recorded and estimated else None),
    }
