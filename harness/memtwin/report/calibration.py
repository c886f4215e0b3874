"""The reports on calibration: the fitted factors, and an estimate before and after them."""

from collections.abc import Iterator, Sequence

from memtwin.analysis.calibration import RANK_QUANTITIES, Calibrated, Calibration, Factor
from memtwin.report import text
from memtwin.report.text import UNKNOWN, Block, Table, figure


def calibration_report(calibrations: Sequence[Calibration]) -> Iterator[Block]:
    """The newest stack of each setup; the file has the others too."""
    newest = {(each.system, each.evidence, each.gpu): each for each in reversed(calibrations)}
    for calibration in sorted(newest.values(), key=calibrations.index):
        yield _origin(calibration)
        shown = [factor for factor in calibration.factors if not factor.module_type or _notable(factor)]
        rows = [
            {
                "Figure": figure(factor.module_type, factor.quantity),
                "Factor": f"{factor.factor:.4f}",
                "Interval": f"{factor.low:.4f}-{factor.high:.4f}",
                "Cases": str(factor.cases),
                "Error before": _error(factor.error_before),
                "Error after": _error(factor.error_after),
                "Verdict": factor.verdict + (", PROBABLE DEFECT" if factor.probable_defect else ""),
            }
            for factor in shown
        ]
        rest = len(calibration.factors) - len(shown)
        note = f"Left out: {text.plural(rest, 'factor')} of module types, within 0.01% of 1." if rest else ""
        if rows:
            yield Table(f"Measured over estimated, for {calibration.system}", rows, ["Figure", "Verdict"], note)
    factors = [factor for calibration in newest.values() for factor in calibration.factors]
    older = len(calibrations) - len(newest)
    yield (
        "A factor is the median over cases, with its 95% interval (the range, below 6 cases). Errors are mean sizes on "
        f"cases left out of the fit. Of {text.plural(len(factors), 'factor')}, "
        f"{sum(factor.proposed for factor in factors)} proposed and "
        f"{sum(factor.probable_defect for factor in factors)} flagged as a probable defect."
        + (f" The file also holds {text.plural(older, 'calibration')} for other versions." if older else "")
    )


def calibrated_report(calibrated: Calibrated) -> Iterator[Block]:
    calibration = calibrated.calibration
    if not calibration.factors:
        yield f"The calibration proposes no factor, so the figures above are raw. {_origin(calibration)}"
        return
    count = text.plural(len(calibration.factors), "factor")
    yield f"The figures above are calibrated, by {count}. {_origin(calibration)}"
    factors = {factor.quantity: f"{factor.factor:.4f}" for factor in calibration.factors if not factor.module_type}
    rows = [
        {
            "Rank": str(raw.rank),
            "Figure": figure(None, quantity),
            "Raw": text.size(getattr(raw, quantity)),
            "Factor": factors.get(quantity, "none"),
            "Calibrated": text.size(getattr(scaled, quantity)),
        }
        for raw, scaled in zip(calibrated.raw.ranks, calibrated.profile.ranks, strict=True)
        for quantity in RANK_QUANTITIES
        if getattr(raw, quantity) is not None
    ]
    modules = [f"{figure(f.module_type, f.quantity)} {f.factor:.4f}" for f in calibration.factors if f.module_type]
    yield Table("Raw and calibrated", rows, ["Figure"], f"In module rows: {', '.join(modules)}." if modules else "")


def _origin(calibration: Calibration) -> str:
    return f"{text.evidence(calibration.evidence)}\n{text.stack([calibration.gpu], calibration.versions)}"


def _notable(factor: Factor) -> bool:
    return factor.proposed or max(abs(factor.low - 1), abs(factor.high - 1)) > 1e-4


def _error(error: float | None) -> str:
    return UNKNOWN if error is None else f"{error:.3%}"
