"""One case as the page shows it: the checks that the CSV reports hold, its ranks, and their module trees."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from memtwin.errors import InputError
from memtwin.history.figures import WHOLE_RANK
from memtwin.history.records import CaseRecord
from memtwin.history.store import History
from memtwin.profile import RankProfile
from memtwin.report.tree import Branch, chunk_trees, folded
from memtwin.validation.compare import Check, compare_within
from memtwin.validation.kinds import kind_of
from memtwin.validation.run import CaseResult, compare_case
from memtwin.validation.status import Status

Data = dict[str, Any]
ESTIMATE_ONLY = 1e9
"""Stands for an infinite error, which JSON lacks."""
_HEADLINES = ("peak_bytes", "first_step_peak_bytes", "resident_bytes")
"""The first of these that was judged stands for a case."""


def identity(case: CaseRecord) -> Data:
    return {"name": case.name, "model": case.model, "gpu": case.setup.gpu if case.setup else ""}


def case_data(case: CaseRecord, old: CaseRecord | None, history: History) -> Data:
    """`old` is the same job in the baseline."""
    now, before = history.details(case), history.details(old) if old else None
    checks = _checks(case, now) if now else list(case.failures)
    profiles = [profile for profile in (now.estimate, now.measured) if profile] if now else []
    headline = _headline(checks)
    return identity(case) | {
        "status": case.status,
        "parallel": case.parallel,
        "setup": case.setup and str(case.setup),
        "versions": case.versions,
        "credit": case.source,
        "lacking": case.lacking_bytes,
        "warnings": now.warnings if now else [],
        "unmodelled": list(dict.fromkeys(flag for profile in profiles for flag in profile.unmodelled)),
        "checks": [_row(check, case, old) for check in checks],
        "headline": checks.index(headline) if headline else None,
        "error": headline and _error(headline),
        "tolerance": headline and headline.tolerance,
        "quantity": headline and headline.quantity,
        "ranks": [_rank(rank, now, before) for rank in sorted({check.rank for check in checks})],
        "job": now and now.case.definition,
    }


def _checks(case: CaseRecord, result: CaseResult) -> list[Check]:
    """Of its checks, a run stores the failed ones. Those stand, whatever the tolerances are today."""
    if not (case.figures and result.estimate and result.measured):
        return list(case.failures)
    comparison = None
    if case.source:
        with suppress(InputError):
            tolerance = kind_of(result.case.job(versions=result.measured.versions)).tolerance
            comparison = compare_within(result.estimate, result.measured, tolerance)
    comparison = comparison or compare_case(result.case, result.estimate, result.measured)
    failed = {(check.rank, check.module_type, check.quantity) for check in case.failures}
    others = [
        check if check.passed else replace(check, tolerance=None, problem=None)
        for check in comparison.checks
        if (check.rank, check.module_type, check.quantity) not in failed and _says_something(check)
    ]
    return [*case.failures, *others]


def _says_something(check: Check) -> bool:
    """Most module types hold nothing, and a count that agrees needs no row."""
    is_count = check.module_type and not check.quantity.endswith("_bytes")
    return check.error is not None and bool(check.estimated or check.measured) and not is_count


def _headline(checks: Sequence[Check]) -> Check | None:
    for quantity in _HEADLINES:
        of_ranks = [check for check in checks if check.quantity == quantity and check.error is not None]
        if judged := [check for check in of_ranks if check.tolerance is not None]:
            return max(judged, key=lambda check: check.severity)
    return None


def _error(check: Check) -> float | None:
    return check.error and min(check.error, ESTIMATE_ONLY)


def _row(check: Check, case: CaseRecord, old: CaseRecord | None) -> list[Any]:
    """common.js names the columns."""
    if not check.passed:
        outcome = "expected" if case.status == Status.EXPECTED_FAILURE else "fails"
    elif check.negligible:
        outcome = "equal"
    else:
        outcome = "unjudged" if check.tolerance is None else "within"
    place = check.rank, check.module_type or WHOLE_RANK, check.quantity
    figures = check.estimated, check.measured, _error(check), check.tolerance
    before = old.figures.get(place) if old and not check.module_type else None
    return [*place, *figures, outcome, check.module, check.problem, before]


def _rank(rank: int, *results: CaseResult | None) -> Data:
    """`results` are the case's profiles now and in the baseline, where they are at hand."""
    profiles = [profile for each in results for profile in ((each.estimate, each.measured) if each else (None, None))]
    ranks = [
        next((each for each in profile.ranks if each.rank == rank), None) if profile else None for profile in profiles
    ]
    twin, real = (each or RankProfile(rank) for each in ranks[:2])
    return {
        "rank": rank,
        "stage": twin.stage if real.stage is None else real.stage,
        "inFlight": twin.micro_batches_in_flight,
        "parts": [twin.at_peak, real.at_peak],
        "phases": [each.peak_at and each.peak_at.phase for each in (twin, real)],
        "tree": list(_tree(chunk_trees([each.modules if each else None for each in ranks]))),
    }


def _tree(chunks: Mapping[int, Branch]) -> Iterator[list[Any]]:
    """Rows of [depth, name, how many it stands for, type, kept bytes, forward peak, parameters], top down."""

    def rows(depth: int, name: str, times: int, branch: Branch) -> Iterator[list[Any]]:
        yield [depth, name, times, branch.type, branch.kept, branch.forward_peak, branch.parameters]
        for fold in branch.children:
            yield from rows(depth + 1, *fold)

    for fold in folded((str(chunk), root) for chunk, root in chunks.items()):
        yield from rows(0, *fold)
