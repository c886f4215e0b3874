"""Compares an estimate with a measurement, figure by figure."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from memtwin.errors import InputError
from memtwin.profile import ModuleRow, Profile, RankProfile
from memtwin.systems import SYSTEMS

SLACK_BYTES = 64 * 1024
"""A difference of this many bytes passes whatever its percentage."""


@dataclass(frozen=True, slots=True)
class Tolerance:
    """The largest passing errors, as fractions. Parameters are always exact."""

    peak: float
    activations: float
    others: float = 0.02
    """For the step-1 peak and the resident bytes."""
    forward_peak: float = 0.02
    resident: float | None = None
    """Where this is set, resident bytes take the peak's place, and the peak is among the others."""


TOLERANCES = {
    "trace": Tolerance(peak=0.0025, activations=0.001),
    # A module's forward peak on a GPU includes scratch that native code takes and that no shape rule knows of.
    "cuda": Tolerance(peak=0.01, activations=0.02, others=0.03, forward_peak=0.1),
    "cpu": Tolerance(peak=0.01, activations=0.02),
    # A whole training job also holds what no probe runs, such as its data loader's batches. This is for a user's
    # imports; the recorded runs that ship with memtwin have a tolerance of the peak for each kind. Resident bytes are
    # smaller than the peak and have the same unknowns, and step 1 counts whatever the job did before it.
    "recorded": Tolerance(peak=0.025, activations=0.02, others=0.1),
}
BY_RESIDENT_BYTES = Tolerance(peak=0.01, activations=0.02, resident=0.005)
"""For a system whose probes show the peak on a GPU only in part or not at all."""
_STACK = {"megatron": "megatron_version", "torch": "torch_version", "transformer_engine": "te_version"}
"""The packages that the twin's rules depend on, each with its argument of `load_job`."""


@dataclass(frozen=True, slots=True)
class Check:
    """One figure of one rank, from both sides."""

    rank: int
    quantity: str
    """A field of the profile, or `modules`: how many modules of the type there are."""
    estimated: int | None
    measured: int | None
    tolerance: float | None = None
    """None only in runs that the first release stored, which did not judge every figure."""
    module_type: str | None = None
    """None for a figure of the whole rank."""
    module: str | None = None
    """The module of that type that differs most."""
    problem: str | None = None
    """A disagreement that fails the check whatever its error."""
    hint: str | None = None
    """On a failed check, the comparison's hint."""

    @property
    def difference(self) -> int | None:
        return None if self.estimated is None or self.measured is None else self.estimated - self.measured

    @property
    def error(self) -> float | None:
        """`estimated / measured - 1`; infinite where only the twin has any."""
        if not self.difference:
            return None if self.difference is None else 0.0
        return self.difference / self.measured if self.measured else math.inf

    @property
    def negligible(self) -> bool:
        return abs(self.difference or 0) <= (SLACK_BYTES if self.quantity.endswith("_bytes") else 0)

    @property
    def passed(self) -> bool:
        if self.problem:
            return False
        return self.tolerance is None or self.negligible or abs(self.error or 0) <= self.tolerance

    @property
    def severity(self) -> tuple[bool, bool, float]:
        """Sorts failures highest, then differences past the slack, each by the size of the error."""
        return not self.passed, not self.negligible, abs(self.error or 0)


@dataclass(frozen=True, slots=True)
class Comparison:
    """Every check of one job, and the evidence they rest on."""

    evidence: str
    checks: Sequence[Check]
    hint: str | None = None
    """Says so where the two profiles are of different stacks, which may explain any failure."""

    @property
    def failures(self) -> list[Check]:
        """The checks that did not pass, worst first."""
        failed = [check for check in self.checks if not check.passed]
        return sorted(failed, key=lambda check: check.severity, reverse=True)

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def compare(estimate: Profile, measured: Profile) -> Comparison:
    """Compare the twin's profile of a job with a probe's, under the tolerances of that probe.

    Warns if the two are of different stacks.
    """
    comparison = compare_within(estimate, measured, tolerance_of(measured))
    if comparison.hint:
        warnings.warn(comparison.hint, stacklevel=2)
    return comparison


def tolerance_of(measured: Profile) -> Tolerance:
    if measured.evidence not in TOLERANCES:
        raise InputError(
            f"compare takes the estimate, then a measurement by {' or '.join(TOLERANCES)}; "
            f"its second profile rests on {measured.evidence!r}."
        )
    shows_peak = measured.system in SYSTEMS and SYSTEMS[measured.system]().probe_shows_peak
    return TOLERANCES[measured.evidence] if shows_peak else BY_RESIDENT_BYTES


def compare_within(estimate: Profile, measured: Profile, tolerance: Tolerance) -> Comparison:
    ours, theirs = ({rank.rank: rank for rank in profile.ranks} for profile in (estimate, measured))
    if any(name.startswith("activations(") for name in estimate.unmodelled):
        # The activations are those of a stand-in for the model, so only the lasting state can be judged.
        unknown: dict[str, Any] = dict.fromkeys(("modules", "peak_bytes", "first_step_peak_bytes"))
        ours = {number: replace(rank, **unknown) for number, rank in ours.items()}
    checks: list[Check] = []
    for rank in sorted(ours.keys() | theirs.keys()):
        rule = _recorded_checks if measured.evidence == "recorded" else _rank_checks
        checks += rule(ours.get(rank, RankProfile(rank)), theirs.get(rank, RankProfile(rank)), tolerance)
    hint = _other_stack(estimate, measured)
    checks = [check if check.passed else replace(check, hint=hint) for check in checks]
    return Comparison(measured.evidence, tuple(checks), hint)


def _other_stack(estimate: Profile, measured: Profile) -> str | None:
    ours, theirs = _release_series(estimate), _release_series(measured)
    differing = [name for name in ours if theirs.get(name, ours[name]) != ours[name]]
    if not differing:
        return None
    estimated, real = (", ".join(f"{name} {side[name]}" for name in differing) for side in (ours, theirs))
    arguments = ", ".join(f'{_STACK[name]}="{version}"' for name, version in theirs.items())
    return (
        f"The two profiles are of different stacks: the estimate is for {estimated}, and the measurement is of {real}. "
        f"Estimate the job of load_job(..., {arguments})."
    )


def _release_series(profile: Profile) -> dict[str, str]:
    """X.Y of each package of the stack that the profile names."""
    return {name: found[0] for name in _STACK if (found := re.search(r"\d+\.\d+", profile.versions.get(name, "")))}


def _rank_checks(twin: RankProfile, real: RankProfile, tolerance: Tolerance) -> Iterator[Check]:
    problem, judged = None, "resident_bytes" if tolerance.resident else "peak_bytes"
    if real.out_of_memory_in_step is not None:
        problem = f"the probe ran out of memory in step {real.out_of_memory_in_step}"
    elif getattr(twin, judged) is None or getattr(real, judged) is None:
        problem = f"the {'twin' if getattr(twin, judged) is None else 'probe'} has no figures for this rank"
    limits = {
        "peak_bytes": tolerance.others if tolerance.resident else tolerance.peak,
        "first_step_peak_bytes": tolerance.others,
        "resident_bytes": tolerance.resident or tolerance.others,
        "host_bytes": tolerance.resident or tolerance.others,
        "parameters": 0.0,
    }
    if problem:
        yield Check(real.rank, "peak_bytes", twin.peak_bytes, real.peak_bytes, limits["peak_bytes"], problem=problem)
        return
    for quantity, limit in limits.items():
        if getattr(twin, quantity) is not None and getattr(real, quantity) is not None:
            yield Check(real.rank, quantity, getattr(twin, quantity), getattr(real, quantity), limit)
    # A probe has no module rows where the schedule runs the layers' parts itself.
    if real.modules is not None and (twin.modules is not None or not tolerance.resident):
        yield from _module_checks(real.rank, twin.modules or (), real.modules or (), tolerance)


def _recorded_checks(twin: RankProfile, real: RankProfile, tolerance: Tolerance) -> Iterator[Check]:
    """A record has some totals and no modules. Where it ends after step 1, that step's peak is the one judged."""
    limits = {
        "peak_bytes": tolerance.peak,
        "first_step_peak_bytes": tolerance.peak if real.peak_bytes is None else tolerance.others,
        "resident_bytes": tolerance.others,
        "parameters": 0.0,
    }
    for quantity, limit in limits.items():
        estimated, measured = getattr(twin, quantity), getattr(real, quantity)
        if measured is not None:
            problem = f"the twin has no {quantity} for this rank" if estimated is None else None
            yield Check(real.rank, quantity, estimated, measured, limit, problem=problem)


Rows = dict[tuple[int, str], ModuleRow]


def _module_checks(
    rank: int, twin: Sequence[ModuleRow], real: Sequence[ModuleRow], tolerance: Tolerance
) -> Iterator[Check]:
    ours, theirs = ({(row.chunk, row.path): row for row in rows} for rows in (twin, real))
    by_type: defaultdict[str, tuple[Rows, Rows]] = defaultdict(lambda: ({}, {}))
    for side, rows in enumerate((ours, theirs)):
        for key, row in rows.items():
            by_type[row.type][side][key] = row

    for module_type, (mine, yours) in sorted(by_type.items()):
        check = partial(Check, rank, module_type=module_type)
        alone = [key for key in mine | yours if key not in mine or key not in yours]
        problem = (
            _unmatched(ours.get(alone[0]), theirs.get(alone[0])) + _all_of([path for _, path in alone])
            if alone
            else None
        )
        yield check("modules", len(mine), len(yours), 0.0, problem=problem)

        pairs = [(row, yours[key]) for key, row in mine.items() if key in yours]
        miscounted = [(a, b) for a, b in pairs if a.parameters != b.parameters]
        problem = None
        if miscounted:
            a, b = miscounted[0]
            problem = f"{_name(a)} has {a.parameters:,} parameters in the twin and {b.parameters:,} in the real model"
            problem += _all_of([row.path for row, _ in miscounted])
        yield check("parameters", _total(mine, "parameters"), _total(yours, "parameters"), 0.0, problem=problem)

        differing = [(abs(a.activation_bytes - b.activation_bytes), a) for a, b in pairs]
        most, culprit = max(differing, key=lambda pair: pair[0], default=(0, None))
        totals = _total(mine, "activation_bytes"), _total(yours, "activation_bytes")
        yield check(
            "activation_bytes", *totals, tolerance.activations, module=_name(culprit) if culprit and most else None
        )

        # High-water marks do not add up, so the worst module stands for its type.
        peaks = {
            (a.forward_peak_bytes, b.forward_peak_bytes): a
            for a, b in reversed(pairs)
            if a.forward_peak_bytes is not None and b.forward_peak_bytes is not None
        }
        each = [
            check("forward_peak_bytes", *both, tolerance.forward_peak, module=_name(a)) for both, a in peaks.items()
        ]
        if each:
            yield max(each, key=lambda one: (one.severity, one.measured))


def _total(rows: Rows, quantity: str) -> int:
    return sum(getattr(row, quantity) for row in rows.values())


def _name(row: ModuleRow) -> str:
    return (row.path or "the model") + (f" of chunk {row.chunk}" if row.chunk else "")


def _unmatched(twin: ModuleRow | None, real: ModuleRow | None) -> str:
    if twin and real:
        return f"{_name(real)} is a {twin.type} in the twin and a {real.type} in the real model"
    if twin:
        return f"{_name(twin)} is only in the twin"
    assert real
    return f"{_name(real)} is only in the real model"


def _all_of(paths: Sequence[str]) -> str:
    places = dict.fromkeys(re.sub(r"\.\d+", ".*", path) or "the model" for path in paths)
    return f" ({len(paths)} modules differ, at {', '.join(places)})" if paths[1:] else ""
