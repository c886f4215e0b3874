"""The report of `memtwin measure`."""

from collections.abc import Iterator

from memtwin import text
from memtwin.measurement import Measurement, ModuleGap
from memtwin.report.profile import figures, peak_against_capacity
from memtwin.report.verdict import verdict_report
from memtwin.text import MIB, Block, Table

_FIGURES = {"Resident": "resident_bytes", "Peak": "peak_bytes"}
_MOST_MODULES = 15


def measurement_report(measurement: Measurement, modules: bool) -> Iterator[Block]:
    job, profile = measurement.job, measurement.profile
    yield from figures(job, profile, modules)
    if profile.script:
        changes = (f"- {change}" for change in profile.script.replaced)
        yield "\n".join([f"{profile.script.path} ran with these changes:", *changes])
        yield from _beside_the_twin(measurement)
    if not measurement.verdict:
        yield "\n".join(peak_against_capacity(job, profile))
        return
    if reserved := max(rank.reserved_peak_bytes or 0 for rank in profile.ranks):
        modelled = ", by a model of the allocator" if profile.evidence == "trace" else ""
        yield f"With its cache, the allocator reserved up to {text.size(reserved)} in these two steps{modelled}."
    if any("(called at " in name for name in profile.unmodelled):
        yield "The trace guessed what some ops allocate. docs/measuring.md shows how to describe one in a few lines."
    yield from verdict_report(job, measurement.verdict, ())


def _beside_the_twin(measurement: Measurement) -> Iterator[Block]:
    estimate = measurement.estimate
    if not estimate:
        yield f"There is no estimate beside this, since the twin does not take the job. {measurement.refusal}"
        return
    rows = [
        {"Rank": str(real.rank), "Figure": name, **_sides("", getattr(real, key), getattr(ours, key))}
        for real, ours in zip(measurement.profile.ranks, estimate.ranks, strict=True)
        for name, key in _FIGURES.items()
    ]
    note = f"The twin leaves out {' '.join(estimate.unmodelled)}." if estimate.unmodelled else ""
    yield Table("The script beside the twin's estimate for its flags, in MiB", rows, ["Figure"], note)
    if gaps := measurement.gaps:
        note = "A row sums all the rank's layers. Kept is the MiB that one micro-batch's forward pass leaves alive."
        if len(gaps) > _MOST_MODULES:
            note += f" --json has all {len(gaps)}."
        title = f"The modules of rank {measurement.fullest.rank} in which the two differ"
        yield Table(title, list(map(_row, gaps[:_MOST_MODULES])), ["Module"], note)


def _row(gap: ModuleGap) -> dict[str, str]:
    more = gap.parameters[0] - gap.parameters[1]
    row = {"Module": f"{gap.path} {gap.type}".strip(), "More params": f"{more:+,}" if more else "0"}
    return row | _sides(" kept", *gap.activation_bytes)


def _sides(figure: str, script: int | None, twin: int | None) -> dict[str, str]:
    more = text.UNKNOWN if script is None or twin is None else f"{(script - twin) / MIB:+,.1f}"
    sides = {"Script": text.in_unit(script, MIB), "Twin": text.in_unit(twin, MIB), "More": more}
    return {name + figure: value for name, value in sides.items()}
