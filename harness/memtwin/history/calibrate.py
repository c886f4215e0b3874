"""Fits calibration factors to the history, and proposes those that help on cases left out of the fit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean, median

from memtwin.history.calibration import NO_HELP, PROPOSED, TOO_FEW, UNNEEDED, Calibration, Factor
from memtwin.history.factors import fit_all
from memtwin.history.records import CaseRecord, RunRecord
from memtwin.validation.labels import version_order

MIN_CASES = 3
FOLDS = 10
MIN_GAIN = 0.1
"""The share of the held-out error that a factor must remove."""
MIN_ERROR = 1e-4
"""A held-out error below this is not worth a factor."""
DEFECT = 0.05
"""A factor further than this from 1 points to a mechanism that the twin has wrong."""


def fit_calibrations(newest_first: Iterable[RunRecord]) -> list[Calibration]:
    """One calibration for each setup and stack, newest first. A job counts once: a year of repeats proves no more."""
    groups: defaultdict[object, dict[str, CaseRecord]] = defaultdict(dict)
    for run in newest_first:
        # The recorded runs are of many stacks, and the newest of those comes first too.
        for case in sorted(run.cases, key=_megatron_version, reverse=True):
            if case.figures:
                groups[case.setup, case.stack].setdefault(case.hash, case)
    return [_calibration(list(cases.values())) for cases in groups.values()]


def _megatron_version(case: CaseRecord) -> list[int]:
    return version_order(case.versions.get("megatron", ""))


def _calibration(cases: Sequence[CaseRecord]) -> Calibration:
    factors = []
    for figure, fit in sorted(fit_all(cases).items()):
        before = after = None
        if fit.cases < MIN_CASES:
            decision = TOO_FEW
        else:
            samples = [(case.model, case.ratios[figure]) for case in cases if figure in case.ratios]
            before = fmean(abs(1 / ratio - 1) for _, ratio in samples)
            after = fmean(_held_out_errors(samples))
            helps = after <= (1 - MIN_GAIN) * before and not fit.low <= 1 <= fit.high
            decision = UNNEEDED if before < MIN_ERROR else PROPOSED if helps else NO_HELP
        module_type, quantity = figure
        suspect = decision != TOO_FEW and abs(fit.factor - 1) > DEFECT
        models = _count_models([case for case in cases if figure in case.ratios])
        factors.append(Factor(module_type or None, quantity, *fit, before, after, decision, suspect, models))
    assert cases[0].setup
    return Calibration(*cases[0].setup, cases[0].versions, factors)


def _count_models(cases: Sequence[CaseRecord]) -> int:
    """Cases are of one model if they come from one file, or have the same shape under different names."""
    return min(len({case.model for case in cases}), len({case.shape or case.model for case in cases}))


def _held_out_errors(samples: Sequence[tuple[str, float]]) -> Iterator[float]:
    """Each case's error under a factor fitted without it and, where there are several models, without its model."""
    models = {model: number for number, model in enumerate(sorted({model for model, _ in samples}))}
    folded = [
        ((models[model] if len(models) > 1 else number) % FOLDS, ratio) for number, (model, ratio) in enumerate(samples)
    ]
    for left_out in {fold for fold, _ in folded}:
        factor = median(ratio for fold, ratio in folded if fold != left_out)
        yield from (abs(factor / ratio - 1) for fold, ratio in folded if fold == left_out)
