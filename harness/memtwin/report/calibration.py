"""The reports on calibration: the fitted factors, and an estimate before and after them."""

from collections.abc import Iterator, Sequence

from memtwin import text
from memtwin.history.calibration import MODULE_QUANTITIES, Calibrated, Calibration, Factor
from memtwin.text import UNKNOWN, Block, Table, figure


def calibration_report(calibrations: Sequence[Calibration]) -> Iterator[Block]:
    """The newest stack of each setup; the file has the others too."""
    newest = {(each.system, each.evidence, each.gpu): each for each in reversed(calibrations)}
    for calibration in sorted(newest.values(), key=calibrations.index):
        yield _origin(calibration)
        subject = f"{calibration.system} on {calibration.gpu}"
        for quantity in (None, *MODULE_QUANTITIES):
            factors = [each for each in calibration.factors if (each.module_type and each.quantity) == quantity]
            factors.sort(key=lambda factor: -abs(factor.factor - 1))
            rows = [_row(factor) for factor in factors if not quantity or _notable(factor)]
            if rows:
                title = f"Measured over estimated for {subject}: {figure(None, quantity or 'the whole rank')}"
                yield Table(title, rows, ["Of", "Decision"])
        if suspects := ", ".join(f"{f.name} {f.factor:.3f}" for f in calibration.factors if f.probable_defect):
            stack = text.stack([calibration.gpu], calibration.versions)
            yield f"PROBABLE DEFECT, since a sound twin is not this far off: {suspects}. {stack}"
    factors = [factor for calibration in newest.values() for factor in calibration.factors]
    decisions = [_row(factor)["Decision"] for factor in factors]
    older = len(calibrations) - len(newest)
    yield (
        f"Of {text.plural(len(factors), 'factor')}, {decisions.count('proposed')} proposed "
        f"and {decisions.count('withheld')} withheld. "
        "One that is a probable defect or rests on one model is withheld, unless `--all-factors` asks for it. "
        "A factor is the median over cases, and its 95% interval lies within the given distance. The errors, before "
        "and after it, are mean sizes on cases left out of the fit. Module types within 0.01% of 1 are not shown."
        + (f" The file also holds {text.plural(older, 'calibration')} for other versions." if older else "")
    )


def _row(factor: Factor) -> dict[str, str]:
    return {
        "Of": text.module_name(factor.module_type) if factor.module_type else factor.name,
        "Factor": f"{factor.factor:.4f}",
        "Within": f"{max(factor.high - factor.factor, factor.factor - factor.low):.4f}",
        "Cases": str(factor.cases),
        "Models": str(factor.models),
        "Before": _error(factor.error_before),
        "After": _error(factor.error_after),
        "Decision": "withheld" if factor.proposed and factor.doubt else factor.decision,
    }


def calibrated_report(calibrated: Calibrated, job: str = "this job") -> Iterator[Block]:
    calibration = calibrated.calibration
    withheld = "".join(
        f"\nNot applied: {each.name} {each.factor:.4f}, since {each.doubt}." for each in calibrated.withheld
    )
    if not calibration.factors:
        yield f"No factor applies to this job, so the figures above are raw. {_origin(calibration)}{withheld}"
        return
    count = text.plural(len(calibration.factors), "factor")
    yield f"The figures above are calibrated, by {count}. {_origin(calibration)}{withheld}"
    changes = {factor: calibrated.change_bytes(factor) for factor in calibration.factors}
    applied = [
        {"Of": factor.name, "Factor": f"{factor.factor:.4f}", "Change": text.change(change), "In bytes": f"{change:+,}"}
        for factor, change in sorted(changes.items(), key=lambda item: -abs(item[1]))
    ]
    note = "Each on the rank where its figure is largest. A module type's factor changes its rows, and not the peak."
    yield Table(f"The factors that applied to {job}", applied, ["Of"], note)
    rows = [
        {
            "Rank": str(raw.rank),
            "Figure": figure(None, quantity),
            "Raw": text.size(getattr(raw, quantity)),
            "Factor": f"{factor:.4f}",
            "Calibrated": text.size(getattr(scaled, quantity)),
        }
        for raw, scaled in zip(calibrated.raw.ranks, calibrated.profile.ranks, strict=True)
        for quantity, factor in calibrated.rank_factors.items()
    ]
    if rows:
        yield Table("Raw and calibrated", rows, ["Figure"])


def _origin(calibration: Calibration) -> str:
    return f"{text.evidence(calibration.evidence)}\n{text.stack([calibration.gpu], calibration.versions)}"


def _notable(factor: Factor) -> bool:
    return factor.proposed or max(abs(factor.low - 1), abs(factor.high - 1)) > 1e-4


def _error(error: float | None) -> str:
    return UNKNOWN if error is None else f"{error:.2%}"
