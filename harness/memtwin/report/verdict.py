"""The end of an estimate: whether the job fits, and what would help."""

from collections.abc import Iterator, Sequence

from memtwin import text
from memtwin.fit.routing import Routing
from memtwin.fit.savings import Saving
from memtwin.fit.verdict import DOES_NOT_FIT, FITS, TIGHT, USUAL_IMBALANCE, Band, HostNeed, Verdict
from memtwin.systems import DEFAULT, AnyJob
from memtwin.text import GIB, Block, Table

_FAILURES = {
    "resident state": "even before any activations, the resident state alone is too large",
    "load": "it runs out of memory as it loads its checkpoint",
    "evaluation": "it trains, and runs out of memory in evaluation",
    "save": "it trains, and runs out of memory as it saves a checkpoint",
    "request": "the weights and the buffers of this request are too large",
    "step 1": "it runs out of memory in step 1",
    "step 2": "it passes step 1 and runs out of memory in step 2",
}
_PHASES = {
    "build": " as the model is built",
    "load": " as the checkpoint is loaded",
    "capture": " as CUDA graphs are captured",
    "evaluation": " in evaluation",
    "save": " as a checkpoint is saved",
}


def verdict_report(job: AnyJob, verdict: Verdict, savings: Sequence[Saving]) -> Iterator[Block]:
    need = verdict.fullest
    rows = {
        "Allocated at the peak": Band(need.allocated, max(need.allocated, need.uneven or 0)),
        "Reserved: that, with the allocator's cache": need.reserved,
        "Outside the allocator: CUDA and NCCL": need.outside,
        "Needed in all": need.total,
        "Capacity": Band(verdict.capacity, verdict.capacity),
    }
    yield Table(
        f"The fullest GPU (rank {need.rank}), in GiB",
        [{"": name, "From": _gib(band.low), "To": _gib(band.high)} for name, band in rows.items()],
        left=[""],
    )
    if savings:
        yield savings_table("The single changes that lower the highest peak most", savings)
    yield "\n".join(_closing(job, verdict))


def _closing(job: AnyJob, verdict: Verdict) -> Iterator[str]:
    answer, highest = verdict.as_modelled, verdict.highest
    when = _PHASES.get(highest.phase, "")
    yield f"The highest peak is {text.size(highest.allocated)} allocated, on rank {highest.rank}{when}."
    if verdict.host:
        yield _host_line(verdict.host)
    if len({job.parallel.stage_of(need.rank) for need in verdict.needs}) < job.parallel.pipeline:
        yield "The verdict is on the chosen ranks only: another pipeline stage may need more."
    if answer == TIGHT and not verdict.expandable_segments:
        yield "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True keeps the allocator's cache small."
    if answer != FITS and job.system == DEFAULT:
        yield "`memtwin fit` searches the layouts for one with room."
    least, most = verdict.headroom
    detail = {
        FITS: f"{_gib(least)} to {_gib(most)} GiB of headroom",
        TIGHT: f"between {_gib(most)} GiB of headroom and {_gib(-least)} GiB too little",
        DOES_NOT_FIT: f"{_FAILURES.get(verdict.fails_in or '')}; {_gib(-most)} to {_gib(-least)} GiB too little",
    }[answer]
    if verdict.host and verdict.host.answer == answer != FITS and verdict.headroom.high >= 0:
        detail = "the GPUs may have room, but a node's host memory is " + (
            "nearly full" if answer == TIGHT else "too small"
        )
    elif answer == TIGHT and verdict.fullest.uneven:
        detail += f", with routing from balanced to {USUAL_IMBALANCE:g} times the mean"
    gpu = f"{job.gpu} ({text.size(verdict.capacity)})"
    if verdict.unmodelled:
        yield f"NOT MODELLED, so the figures may be wrong: {', '.join(verdict.doubts)}"
        yield f"Verdict for {gpu}: unsure. Without that: {detail}."
    else:
        yield f"Verdict for {gpu}: {answer}. {detail[0].upper()}{detail[1:]}."


def _host_line(host: HostNeed) -> str:
    parts = ", ".join(f"{text.size(size)} for {name}" for name, size in host.parts.items())
    line = f"The fullest node needs host memory: {parts}." if parts else "No feature of this job takes host memory."
    if "ZeRO-Offload" in host.parts:
        line += " That leaves out each process's copy of the model as it loads, and the rounding of pinned buffers."
    if host.capacity is None:
        return f"{line} --host-memory GIB makes that part of the verdict."
    return f"{line} It has {text.size(host.capacity)}."


def routing_report(routing: Routing) -> str:
    taken = f"The busiest expert rank is taken to get {routing.imbalance:g} times the mean load"
    taken += ", as far as there are tokens to give"
    line = taken if routing.imbalance > 1 else "Routing is taken as balanced"
    if routing.peak_range:
        balanced, usual = map(text.size, routing.peak_range)
        line = (
            f"The highest peak is {balanced} with balanced routing, and {usual} when the busiest expert rank gets "
            f"{USUAL_IMBALANCE:g} times the mean, as is usual in a trained model"
        )
    if routing.bytes_per_step:
        added = text.size(routing.bytes_per_step)
        line += f"; each further 10% of the mean load on the busiest rank adds {added} to the highest peak"
    else:
        line += "; a further 10% of load on the busiest rank leaves the highest peak as it is"
    line += " (--expert-imbalance)."
    if routing.fails_at:
        return f"{line} The job stops fitting at an imbalance of {routing.fails_at:g}."
    if routing.tried > routing.imbalance:
        return f"{line} No imbalance up to {routing.tried:g} rules the job out."
    return line


def savings_table(title: str, savings: Sequence[Saving]) -> Table:
    rows = [{"Saves GiB": _gib(each.bytes), "Then": each.verdict, "Change": _in_words(each)} for each in savings]
    return Table(title, rows, left=["Then", "Change"])


def _in_words(saving: Saving) -> str:
    change = saving.change
    removal = f"remove {' '.join(change.remove)}" if change.remove else ""
    return "; ".join(filter(None, [" ".join(change.flags), removal, saving.cost]))


def _gib(size: int) -> str:
    return text.in_unit(size, GIB)
