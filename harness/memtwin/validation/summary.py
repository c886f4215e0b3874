"""Groups a run's errors by case and rank, module type and parallel setting, worst first.

A group's error is the signed error of its worst check, never a sum or a mean, so that errors cannot cancel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from memtwin.text import module_name
from memtwin.validation.labels import SETTING_COLUMNS, setting_of
from memtwin.validation.run import Run
from memtwin.validation.status import UNJUDGED, Status

_CHECK_COLUMNS = {
    "module_type": "string",
    "quantity": "string",
    "estimated": "Int64",
    "measured": "Int64",
    "difference": "Int64",
    "error": "Float64",
    "tolerance": "Float64",
    "negligible": "bool",
    "passed": "boolean",
    "module": "string",
    "problem": "string",
}
_COLUMNS = {"case": "string", "parallel": "string", "rank": "Int64", "stage": "Int64", **_CHECK_COLUMNS}
_COLUMNS |= {"status": "string", "reason": "string"}
_COLUMNS |= dict.fromkeys(SETTING_COLUMNS, "Int64") | {"recompute": "string", "precision": "string"}
_WORST = {"error": "worst_error", "quantity": "worst_quantity"}
_PREFIXES = {
    "peak_bytes": "peak",
    "first_step_peak_bytes": "first_step_peak",
    "resident_bytes": "resident",
    "activation_bytes": "activation",
    "forward_peak_bytes": "forward_peak",
}


@dataclass(frozen=True, slots=True)
class Summary:
    """The tables of one run. docs/reference.md lists their columns."""

    cases: pd.DataFrame
    checks: pd.DataFrame
    ranks: pd.DataFrame
    module_types: pd.DataFrame
    parallel: pd.DataFrame
    module_types_by_parallel: pd.DataFrame


def summarize(run: Run) -> Summary:
    checks = _checks(run)
    compared = checks[checks["rank"].notna()]
    modules = compared[compared["module_type"].notna()]
    of_modules = ["activation_bytes", "forward_peak_bytes"]
    by_rank = _grouped(compared, ["case", "parallel", "rank", "stage"], list(_PREFIXES))
    ranks = ((each.case.name, rank) for each in run.results if each.estimate for rank in each.estimate.ranks)
    held = {(name, rank.rank): rank.micro_batches_in_flight for name, rank in ranks}
    places = zip(by_rank["case"], by_rank["rank"], strict=True)
    by_rank["micro_batches_in_flight"] = pd.array([held.get(place) for place in places], dtype="Float64")
    return Summary(
        cases=_cases(run, checks),
        checks=checks,
        ranks=by_rank.drop(columns=["cases", *by_rank.filter(regex="_case$")]),
        module_types=_grouped(modules, ["module_type"], of_modules),
        parallel=_grouped(compared, ["parallel"], list(_PREFIXES)),
        module_types_by_parallel=_grouped(modules, ["module_type", "parallel"], of_modules),
    )


def _cases(run: Run, checks: pd.DataFrame) -> pd.DataFrame:
    rows = [
        {
            "case": result.case.name,
            "parallel": result.parallel,
            "status": result.status,
            "reason": result.error or result.reason,
            "gpu": result.measured and result.measured.gpu,
            "versions": result.measured and ", ".join(map(" ".join, result.measured.versions.items())),
            "source": result.case.recorded and result.case.recorded.source,
            "lacking_bytes": result.lacking_bytes,
        }
        for result in run.results
    ]
    cases = pd.DataFrame(rows, dtype=object).astype("string").astype({"lacking_bytes": "Int64"})
    worst = checks.drop_duplicates("case")[["case", *SETTING_COLUMNS, *_WORST]].rename(columns=_WORST)
    return cases.merge(worst, on="case", how="right")


def _checks(run: Run) -> pd.DataFrame:
    """One row per check, and one for each case that was not compared."""
    rows: list[dict[str, object]] = []
    for result in run.results:
        case: dict[str, object] = {"case": result.case.name, "parallel": result.parallel}
        case |= {"status": result.status, "reason": result.reason, **(setting_of(result.job) if result.job else {})}
        if not result.comparison or not result.measured:
            passed = None if result.status in UNJUDGED else False
            rows.append(case | {"negligible": False, "passed": passed, "problem": result.error})
            continue
        sides = (profile for profile in (result.estimate, result.measured) if profile)
        stages = {rank.rank: rank.stage for profile in sides for rank in profile.ranks if rank.stage is not None}
        for check in result.comparison.checks:
            place = {"rank": check.rank, "stage": stages.get(check.rank)}
            figures = {name: getattr(check, name) for name in _CHECK_COLUMNS}
            rows.append(case | place | figures | {"module_type": check.module_type and module_name(check.module_type)})
    checks = pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object).astype(_COLUMNS)
    return _worst_first(checks)


def _worst_first(checks: pd.DataFrame) -> pd.DataFrame:
    """Failures, then expected ones, then differences past the slack, each by the size of their error.

    Equals go by the memory at stake.
    """
    keys = pd.DataFrame(
        {
            "unexpected": _unexpected(checks),
            "failed": ~checks["passed"].fillna(True),
            "notable": ~checks["negligible"],
            "error": checks["error"].abs(),
            "bytes": checks["measured"].where(checks["quantity"].isin(list(_PREFIXES)), 0),
        }
    ).fillna(0)
    return checks.loc[keys.sort_values(list(keys.columns), ascending=False, kind="stable").index]


def _unexpected(checks: pd.DataFrame) -> "pd.Series[bool]":
    return ~checks["passed"].fillna(True) & checks["status"].ne(Status.EXPECTED_FAILURE)


def _grouped(checks: pd.DataFrame, keys: list[str], quantities: Sequence[str]) -> pd.DataFrame:
    """A row per group, in the order of the checks, with the group's worst check of each quantity."""
    tallies = checks["quantity"].isin(["parameters", "modules"])
    # TE builds all its attention backends and runs one. A case in which a type sits idle proves nothing about it.
    idle = checks["passed"] & (tallies | (checks["measured"].eq(0) & checks["estimated"].eq(0)))
    table = (
        checks.assign(parameters_exact=checks["passed"] | ~tallies, active_case=checks["case"].mask(idle))
        .groupby(keys, sort=False, dropna=False)
        .agg(cases=("active_case", "nunique"), passed=("passed", "all"), parameters_exact=("parameters_exact", "all"))
        .reset_index()
    )
    for quantity in quantities:
        worst = _worst_first(checks[checks["quantity"] == quantity]).drop_duplicates(keys)
        details = ["error", "estimated", "measured", "case"]
        if quantity == "activation_bytes" and "module_type" not in keys:
            details.append("module_type")
        figures = worst[keys].assign(**{f"{_PREFIXES[quantity]}_{name}": worst[name] for name in details})
        table = table.merge(figures, on=keys, how="left")
    # Behind the figures, so that these keep their places.
    as_expected = (~_unexpected(checks)).groupby([checks[key] for key in keys], sort=False, dropna=False).all()
    worst = checks.drop_duplicates(keys)
    further = {"as_expected": as_expected} | {name: worst[column] for column, name in _WORST.items()}
    if "parallel" in keys:
        further |= {name: worst[name] for name in SETTING_COLUMNS}
        # A parallel setting may have cases of several precisions.
        kinds = checks.drop_duplicates([*keys, "precision"]).groupby(keys, sort=False, dropna=False)["precision"]
        further["precision"] = kinds.agg(" ".join).astype("string")
    return table.assign(**{name: column.array for name, column in further.items()})
