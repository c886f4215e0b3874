"""The calibration file, and what it does to an estimate. `estimate` imports this, so it imports nothing heavy."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.history.storage import MALFORMED, MAX_JSON_BYTES, check_schema, write_text
from memtwin.inputs.files import read_json
from memtwin.profile import Profile, RankProfile
from memtwin.text import figure

SCHEMA = 2
DECISIONS = PROPOSED, NO_HELP, UNNEEDED, TOO_FEW = "proposed", "no help", "unneeded", "too few"
_KEYS = {"decision": "verdict"}
"""The fields that have another name in JSON."""
RANK_QUANTITIES = ("peak_bytes", "first_step_peak_bytes", "resident_bytes", "reserved_peak_bytes")
MODULE_QUANTITIES = ("activation_bytes", "forward_peak_bytes")


@dataclass(frozen=True, slots=True)
class Factor:
    """Measured over estimated, for one quantity of a module type or, where that is None, of the whole rank."""

    module_type: str | None
    quantity: str
    factor: float
    low: float
    high: float
    cases: int
    error_before: float | None
    error_after: float | None
    """The mean size of the error on cases left out of the fit, without the factor and with it."""
    decision: str
    probable_defect: bool
    models: int | None = None
    """How many models its cases are of. Version 1 of the file does not say."""

    @property
    def doubt(self) -> str | None:
        """Why it is applied only on request."""
        return (
            "it is a probable defect" if self.probable_defect else "it rests on one model" if self.models == 1 else None
        )

    @property
    def proposed(self) -> bool:
        return self.decision == PROPOSED

    @property
    def name(self) -> str:
        return figure(self.module_type, self.quantity)


@dataclass(frozen=True, slots=True)
class Calibration:
    """The factors of one system, kind of evidence, GPU and stack."""

    system: str
    evidence: str
    gpu: str
    versions: Mapping[str, str]
    factors: Sequence[Factor]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self, dict_factory=lambda fields: {_KEYS.get(name, name): value for name, value in fields})


@dataclass(frozen=True, slots=True)
class Calibrated:
    """An estimate before and after the factors of one calibration."""

    raw: Profile
    profile: Profile
    calibration: Calibration
    """With only the factors that were applied to a figure of this job."""
    withheld: Sequence[Factor]
    """Those that are proposed for a figure of this job, and in doubt."""

    @property
    def rank_factors(self) -> dict[str, float]:
        return {factor.quantity: factor.factor for factor in self.calibration.factors if not factor.module_type}

    def change_bytes(self, factor: Factor) -> int:
        """What the factor adds to its figure, on the rank where that is largest."""
        size = max(_figure(rank, factor) for rank in self.raw.ranks)
        return round(size * factor.factor) - size

    def to_dict(self) -> dict[str, Any]:
        """The object that `estimate --calibration FILE --json` prints."""
        raw_ranks = [rank.to_dict() for rank in self.raw.ranks]
        calibration = self.calibration.to_dict()
        for factor, entry in zip(self.calibration.factors, calibration["factors"], strict=True):
            entry["change_bytes"] = self.change_bytes(factor)
        calibration["withheld"] = [
            {"module_type": each.module_type, "quantity": each.quantity, "factor": each.factor, "reason": each.doubt}
            for each in self.withheld
        ]
        return self.profile.to_dict() | {"calibration": calibration, "raw_ranks": raw_ranks}


def _figure(rank: RankProfile, factor: Factor) -> int:
    if not factor.module_type:
        return getattr(rank, factor.quantity) or 0
    sizes = [getattr(row, factor.quantity) or 0 for row in rank.modules or () if row.type == factor.module_type]
    return sum(sizes) if factor.quantity == "activation_bytes" else max(sizes, default=0)


def write_calibrations(path: Path, calibrations: Sequence[Calibration]) -> None:
    stored = {"schema": SCHEMA, "calibrations": [calibration.to_dict() for calibration in calibrations]}
    write_text(path, json.dumps(stored, indent=1) + "\n")


def read_calibrations(path: Path) -> list[Calibration]:
    try:
        stored = read_json(path, MAX_JSON_BYTES)
        check_schema(stored, SCHEMA, path)
        return [
            Calibration(
                str(entry["system"]),
                str(entry["evidence"]),
                str(entry["gpu"]),
                {name: str(version) for name, version in entry["versions"].items()},
                [_factor(**factor) for factor in entry["factors"]],
            )
            for entry in stored["calibrations"]
        ]
    except MALFORMED as error:
        raise InputError(
            f"{path} is not a calibration file ({type(error).__name__}: {error}). `memtwin calibrate` writes one."
        ) from error


def _factor(verdict: str, **fields: Any) -> Factor:
    factor = Factor(decision=verdict, **fields)
    if factor.quantity not in (MODULE_QUANTITIES if factor.module_type else RANK_QUANTITIES):
        raise ValueError(f"there is no figure {factor.name}")
    if factor.decision not in DECISIONS:
        raise ValueError(f"{factor.name} is marked {factor.decision!r}, not one of {', '.join(DECISIONS)}")
    numbers = factor.factor, factor.low, factor.high
    if not all(isinstance(value, int | float) and 0 < value < 1e12 for value in numbers):
        raise ValueError(f"the factor of {factor.name} and its interval must be positive numbers")
    return factor


def apply_calibration(path: Path, estimate: Profile, *, all_factors: bool = False) -> Calibrated:
    """Scale an estimate by the file's calibration whose GPU and stack are closest to its own.

    With `all_factors`, even the proposed factors that are in doubt apply.
    """
    candidates = [calibration for calibration in read_calibrations(path) if calibration.system == estimate.system]
    if not candidates:
        raise InputError(f"{path} has no factors for {estimate.system}. Validate its cases, then calibrate again.")
    # The file lists the newest first, and max takes the first of equals.
    chosen = max(candidates, key=lambda calibration: _likeness(calibration, estimate))
    relevant = [each for each in chosen.factors if each.proposed and any(_figure(r, each) for r in estimate.ranks)]
    withheld = [factor for factor in relevant if factor.doubt and not all_factors]
    chosen = replace(chosen, factors=[factor for factor in relevant if factor not in withheld])
    factors = {(factor.module_type, factor.quantity): factor.factor for factor in chosen.factors}
    warnings = (*estimate.warnings, *_warnings(chosen, withheld, estimate))
    ranks = tuple(_scaled(rank, factors) for rank in estimate.ranks)
    return Calibrated(estimate, replace(estimate, ranks=ranks, warnings=warnings), chosen, withheld)


def _likeness(calibration: Calibration, estimate: Profile) -> tuple[int, ...]:
    differences = len(list(_other_versions(calibration, estimate)))
    on_gpus = calibration.evidence in ("cuda", "recorded")
    enough = any(factor.decision != TOO_FEW for factor in calibration.factors)
    return enough, calibration.gpu == estimate.gpu, on_gpus, -differences, calibration.evidence == "cuda"


def _other_versions(calibration: Calibration, estimate: Profile) -> Iterator[str]:
    """The release series that differ from the estimate's or, where it names none, from those installed here."""
    for name, theirs in calibration.versions.items():
        with suppress(metadata.PackageNotFoundError, ValueError):
            ours = estimate.versions.get(name) or metadata.version(name)
            if theirs.split(".")[:2] != ours.split(".")[:2]:
                yield f"{name} {theirs}, not {ours}"


def _warnings(calibration: Calibration, withheld: Sequence[Factor], estimate: Profile) -> Iterator[str]:
    if calibration.gpu != estimate.gpu:
        yield f"The calibration is from another GPU: {calibration.gpu}, not {estimate.gpu}."
    if others := list(_other_versions(calibration, estimate)):
        yield f"The calibration is from another stack: {'; '.join(others)}."
    for factor in calibration.factors:
        if factor.doubt:
            yield f"The factor {factor.factor:.4f} of {factor.name} is applied as asked, although {factor.doubt}."
    for factor in withheld:
        yield f"The factor {factor.factor:.4f} of {factor.name} is withheld: {factor.doubt}. --all-factors applies it."


def _scaled(rank: RankProfile, factors: Mapping[tuple[str | None, str], float]) -> RankProfile:
    def changes(source: object, module_type: str | None) -> dict[str, Any]:
        return {
            quantity: round(getattr(source, quantity) * factors[module_type, quantity])
            for quantity in (MODULE_QUANTITIES if module_type else RANK_QUANTITIES)
            if (module_type, quantity) in factors and getattr(source, quantity) is not None
        }

    modules = rank.modules and tuple(replace(row, **changes(row, row.type)) for row in rank.modules)
    scaled = replace(rank, **changes(rank, None), modules=modules)
    if not (rank.at_peak and rank.peak_bytes and scaled.peak_bytes):
        return scaled
    # A factor does not say which part is off, so all share it; the largest takes the rounding, so that they add up.
    parts = {name: size * scaled.peak_bytes // rank.peak_bytes for name, size in rank.at_peak.items()}
    parts[max(parts, key=parts.__getitem__)] += scaled.peak_bytes - sum(parts.values())
    return replace(scaled, at_peak=parts)
