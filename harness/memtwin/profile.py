"""The one result type that the twin and the probes return. docs/output.md defines every field."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

from memtwin.errors import InputError
from memtwin.text import GIB, evidence

if TYPE_CHECKING:
    from pandas import DataFrame

SCHEMA = 2


@dataclass(frozen=True, slots=True)
class ModuleRow:
    """One module of one model chunk. `parameters` and `activation_bytes` leave its children out, so rows add up."""

    chunk: int
    path: str
    type: str
    parameters: int
    activation_bytes: int
    forward_peak_bytes: int | None
    """None inside a replayed CUDA graph, where no module's code runs and nothing is allocated."""


@dataclass(frozen=True, slots=True)
class Place:
    """A moment of the training step. `module` is absent outside the model's modules."""

    phase: str
    module: str | None = None


@dataclass(frozen=True, slots=True)
class SourceLine:
    """Memory that one line of Megatron or TE allocated and that is alive at the peak."""

    line: str
    bytes: int


@dataclass(frozen=True, slots=True)
class RankProfile:
    """One rank's memory in bytes. None stands for a figure that cannot be known."""

    rank: int
    stage: int | None = None
    parameters: int | None = None
    resident_bytes: int | None = None
    first_step_peak_bytes: int | None = None
    peak_bytes: int | None = None
    peak_at: Place | None = None
    at_peak: Mapping[str, int] | None = None
    phase_peak_bytes: Mapping[str, int] | None = None
    reserved_peak_bytes: int | None = None
    out_of_memory_in_step: int | None = None
    micro_batches: int | None = None
    peak_lines: Sequence[SourceLine] | None = None
    modules: Sequence[ModuleRow] | None = None
    trainable_parameters: int | None = None
    """Only where some are frozen."""
    micro_batches_in_flight: float | None = None
    """At the peak. Under interleaving, a micro-batch counts by the share of the stage's chunks that hold it."""
    host_bytes: int | None = None
    """What ZeRO-Offload keeps in host memory for this rank."""

    def to_dict(self) -> dict[str, Any]:
        known = {item.name: value for item in fields(self) if (value := getattr(self, item.name)) is not None}
        if self.peak_at:
            known["peak_at"] = {name: value for name, value in asdict(self.peak_at).items() if value is not None}
        for name in known.keys() & {"peak_lines", "modules"}:
            known[name] = [asdict(row) for row in known[name]]
        return known

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        known = dict(stored)
        if "peak_at" in known:
            known["peak_at"] = Place(**known["peak_at"])
        for name, row_type in (("peak_lines", SourceLine), ("modules", ModuleRow)):
            if name in known:
                known[name] = tuple(row_type(**row) for row in known[name])
        return cls(**known)


@dataclass(frozen=True, slots=True)
class ScriptRun:
    """The user's own training script, what stood in for parts of its job, and the sizes that it came to."""

    path: str
    replaced: Sequence[str]
    parallel: Mapping[str, Any]
    settings: Mapping[str, Any]
    flags: Sequence[str] = ()
    """For a recipe of Megatron-Bridge, the flags that its config comes to."""


@dataclass(frozen=True, slots=True)
class Profile:
    """The memory of some ranks of one job, and the evidence it rests on: `twin`, `trace`, `cpu` or `cuda`."""

    evidence: str
    gpu: str
    ranks: Sequence[RankProfile]
    versions: Mapping[str, str] = field(default_factory=dict)
    unmodelled: Sequence[str] = ()
    warnings: Sequence[str] = ()
    system: str = "megatron"
    largest_batch: int | None = None
    """For inference: the most sequences that fit the GPU."""
    script: ScriptRun | None = None

    @property
    def highest_peak_bytes(self) -> int:
        return max(rank.peak_bytes or 0 for rank in self.ranks)

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        rare = {"largest_batch": self.largest_batch, "script": self.script and asdict(self.script)}
        return {
            "schema": SCHEMA,
            "system": self.system,
            "evidence": self.evidence,
            "gpu": self.gpu,
            "versions": dict(self.versions),
            "ranks": [rank.to_dict() for rank in self.ranks],
            "unmodelled": list(self.unmodelled),
            "warnings": list(self.warnings),
        } | {name: value for name, value in rare.items() if value is not None}

    def to_dataframe(self, modules: bool = False) -> "DataFrame":
        """A row for each rank, or for each module of each rank. Nested fields get names such as `at_peak.weights`."""
        import pandas

        if modules:
            rows = [{"rank": rank.rank} | asdict(row) for rank in self.ranks for row in rank.modules or ()]
            return pandas.DataFrame(rows, columns=["rank", *(item.name for item in fields(ModuleRow))])
        totals = [replace(rank, modules=None, peak_lines=None).to_dict() for rank in self.ranks]
        return pandas.json_normalize(totals).set_index("rank")

    def _repr_html_(self) -> str:
        """What a notebook shows: the ranks' figures in GiB, under the evidence that they rest on."""
        from html import escape

        table = self.to_dataframe()
        sizes = [name for name in table.columns if "_bytes" in name or name.startswith("at_peak.")]
        table[sizes] = (table[sizes] / GIB).round(2)
        table = table.rename(columns=lambda name: name.replace("_bytes", ""))
        doubts = f" Not modelled: {' '.join(self.unmodelled)}" if self.unmodelled else ""
        note = f"{evidence(self.evidence)} Allocated memory on each {self.gpu}, in GiB.{doubts}"
        return f"<p>{escape(note)}</p>{table.to_html(na_rep='')}"

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        if stored.get("schema") not in range(1, SCHEMA + 1):
            raise InputError(f"This memtwin reads profiles of schema 1 to {SCHEMA}, not {stored.get('schema')!r}.")
        return cls(
            evidence=stored["evidence"],
            gpu=stored["gpu"],
            ranks=tuple(RankProfile.from_dict(rank) for rank in stored["ranks"]),
            versions=dict(stored["versions"]),
            unmodelled=tuple(stored["unmodelled"]),
            warnings=tuple(stored["warnings"]),
            system=stored["system"],
            largest_batch=stored.get("largest_batch"),
            script=ScriptRun(**stored["script"]) if "script" in stored else None,
        )
