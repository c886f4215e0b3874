"""Finds the cheapest layouts that fit. docs/fit.md states the order and the shortcuts."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from memtwin.errors import InputError
from memtwin.fit import layouts
from memtwin.fit.cost import Candidate, Cost, Split
from memtwin.fit.layouts import Change
from memtwin.fit.routing import STEP, routing
from memtwin.fit.trials import Trials
from memtwin.fit.verdict import FITS, TIGHT, Verdict
from memtwin.gpus import Cluster, cluster_of
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import Flags
from memtwin.megatron.load import read_job
from memtwin.megatron.readers.source import Source
from memtwin.profile import SCHEMA

if TYPE_CHECKING:
    from pandas import DataFrame

MOST_LISTED = 10
MOST_COST = 2
"""Times that of the first layout."""
MOST_GPUS_SUGGESTED = 16_384
REMEDIES = {
    "Adam's moments in bf16": layouts.BF16_MOMENTS,
    "gradients in bf16": "--grad-reduce-in-bf16",
    "the optimizer offloaded to the host": layouts.OFFLOAD,
}
_MOMENTS, _GRADIENTS, _OFFLOAD = REMEDIES
# Where nothing fits, these are tried in turn. Gradients alone serve a job whose moments cannot change.
_REMEDY_STEPS = ((), (_MOMENTS,), (_MOMENTS, _GRADIENTS), (_GRADIENTS,), (_OFFLOAD,), (_OFFLOAD, _GRADIENTS))
_CAUSES = {
    "bubble": "pipeline bubble",
    "uneven_stages": "waiting between stages",
    "recompute": "recompute",
    "small_matrices": "small matrices",
    "tensor_traffic": "TP traffic",
    "context_traffic": "CP traffic",
    "expert_traffic": "EP traffic",
    "pipeline_traffic": "PP traffic",
    "data_traffic": "DP traffic",
}


class Layout(NamedTuple):
    """One way to run the job."""

    job: Job
    change: Change
    """What makes that job of the model's own flags."""
    verdict: Verdict
    cost: Cost
    why: str
    """What it pays more for than the first layout does; for that one, what it pays most for."""
    survives_imbalance: float | None
    """The highest load on the busiest expert rank, over the mean and in tenths, that does not rule it out."""

    @property
    def flags(self) -> tuple[str, ...]:
        return self.change.flags

    @property
    def bubble(self) -> float:
        parallel = self.job.parallel
        return (parallel.pipeline - 1) / (parallel.virtual * self.job.micro_batches)

    @property
    def sizes(self) -> dict[str, int]:
        parallel = self.job.parallel
        sizes = {"tp": parallel.tensor, "pp": parallel.pipeline, "vp": parallel.virtual, "cp": parallel.context}
        if self.job.settings.num_experts:
            sizes |= {"ep": parallel.expert, "etp": parallel.expert_tensor}
        return sizes | {"dp": parallel.data, "micro_batch": self.job.settings.micro_batch_size}

    def to_dict(self) -> dict[str, Any]:
        figures = {"peak_bytes": self.verdict.highest.allocated, "bubble": self.bubble}
        figures |= {"survives_imbalance": self.survives_imbalance} if self.survives_imbalance else {}
        ranking = {"cost": self.cost.total, "cost_parts": self.cost._asdict(), "why": self.why}
        return {**self.change.to_dict(), "sizes": self.sizes, **figures, **ranking, **self.verdict.to_dict()}


class Search(NamedTuple):
    """The answer of `memtwin fit`."""

    layouts: Sequence[Layout]
    """Those that fit, or else those that are tight, cheapest first."""
    nearest: Layout
    """The first of those, or else the one with the most headroom among those tried."""
    remedies: Sequence[str]
    """What the layouts needed besides, such as offload."""
    fewest_gpus: int | None
    """Where no layout fits for certain: the fewest GPUs on which one does."""
    cluster: Cluster
    kept: Flags
    warnings: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """The object that `fit --json` prints."""
        job = self.nearest.job
        answer = {"schema": SCHEMA, "system": "megatron", "evidence": "twin", "gpu": job.gpu}
        answer |= {"world_size": job.world_size, "node_size": self.cluster.node_size}
        answer |= {"nvlink_domain": self.cluster.nvlink_domain, "remedies": list(self.remedies)}
        answer["layouts"] = [layout.to_dict() for layout in self.layouts]
        if not self.layouts:
            answer["nearest"] = self.nearest.to_dict()
        if self.fewest_gpus:
            answer["fewest_gpus"] = self.fewest_gpus
        return answer | {"unmodelled": list(job.unmodelled)}

    def to_dataframe(self) -> "DataFrame":
        """A row for each layout."""
        import shlex

        from pandas import DataFrame

        rows = [
            layout.sizes
            | {"fsdp": layout.job.settings.use_megatron_fsdp, "recompute": layout.job.settings.recompute_granularity}
            | {"verdict": layout.verdict.answer, "peak_bytes": layout.verdict.highest.allocated}
            | {"headroom_bytes": layout.verdict.headroom.low, "survives_imbalance": layout.survives_imbalance}
            | {"cost": layout.cost.total, "why": layout.why, "flags": shlex.join(layout.flags)}
            for layout in self.layouts
        ]
        return DataFrame(rows, index=range(1, len(rows) + 1))

    def _repr_html_(self) -> str | None:
        return self.to_dataframe().to_html() if self.layouts else None


def search(
    source: Source | None = None,
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str = "h100",
    node_size: int | None = None,
    nvlink_domain: int | None = None,
    **options: Any,
) -> Search:
    """List the layouts in which a Megatron job fits. It takes what `load_job` takes.

    The settings in `flags` stay as they are, and so do those of a file that someone wrote.
    """
    (description, flags), cluster = read_job(source, flags), cluster_of(gpu, node_size, nvlink_domain)
    world_size = description.world_size if world_size is None else world_size
    if type(world_size) is not int or world_size < 1:
        raise InputError("The job does not say how many GPUs there are. Add --world-size, as a whole number.")
    on = partial(Trials, description, flags, cluster=cluster, options={"gpu": gpu, "node_size": node_size, **options})

    tried: list[tuple[Sequence[str], Trials]] = []
    for remedies, trials in _with_remedies(on, world_size, _REMEDY_STEPS):
        tried.append((remedies, trials))
        if found := _listed(trials, (FITS,)):
            return Search(found, found[0], remedies, None, cluster, trials.kept, _warnings(trials, found[0]))
    fewest = _fewest_gpus(on, world_size, cluster.node_size)
    for remedies, trials in tried:
        if found := _listed(trials, (FITS, TIGHT)):
            return Search(found, found[0], remedies, fewest, cluster, trials.kept, _warnings(trials, found[0]))
    remedies, trials = tried[-1]
    closest = heapq.nlargest(3, filter(trials.job, trials.leanest()), key=lambda each: trials.spare(each, (TIGHT,)))
    nearest = max((_layout(trials, each, None) for each in closest), key=lambda each: each.verdict.headroom.high)
    return Search([], nearest, remedies, fewest, cluster, trials.kept, _warnings(trials, nearest))


def cheapest(trials: Trials, wanted: Sequence[str]) -> Iterator[Candidate]:
    """The best layout for each TP, CP, PP and EP, in order. A layout is estimated only once no other can be cheaper."""
    space, order = trials.space, count()

    def entry(candidate: Candidate, level: int) -> tuple[float, int, Candidate, int]:
        candidate = candidate._replace(recompute=trials.recomputes[level])
        return trials.cost(candidate).total, next(order), candidate, level

    waiting = [entry(candidate, 0) for group in space.groups() for candidate in space.schedules(group)]
    heapq.heapify(waiting)
    listed: set[tuple[int, ...]] = set()
    limit = None
    # FSDP is there to do without TP and CP, so it gets them only if it does not fit otherwise.
    sharded = next((each for each in trials.leanest() if each.fsdp and layouts.FSDP not in trials.kept), None)
    while waiting:
        cost, _, candidate, level = heapq.heappop(waiting)
        if limit and cost > limit:
            return
        sizes = candidate[:4]
        if sizes in listed or trials.spare(candidate._replace(recompute=trials.recomputes[-1]), wanted) < 0:
            continue
        if candidate.fsdp and sharded and sizes != sharded[:4] and trials.passes(sharded, wanted):
            continue
        if trials.passes(candidate, wanted):
            limit = limit or MOST_COST * cost
            listed.add(sizes)
            yield candidate
        elif level + 1 < len(trials.recomputes):
            heapq.heappush(waiting, entry(candidate, level + 1))


def _with_remedies(
    on: Callable[[int], Trials], world_size: int, steps: Sequence[Sequence[str]]
) -> Iterator[tuple[Sequence[str], Trials]]:
    for remedies in steps:
        trials = on(world_size)
        if all(trials.add(REMEDIES[name].split()) for name in remedies):
            yield remedies, trials


def _has_layout(trials: Trials, wanted: Sequence[str]) -> bool:
    return any(trials.passes(candidate, wanted) for candidate in reversed(trials.leanest()))


def _listed(trials: Trials, wanted: Sequence[str]) -> list[Layout]:
    if not _has_layout(trials, wanted):
        return []
    found: list[Layout] = []
    for candidate in islice(cheapest(trials, wanted), MOST_LISTED):
        found.append(_layout(trials, candidate, found[0].cost if found else None))
    return found


def _layout(trials: Trials, candidate: Candidate, first: Cost | None) -> Layout:
    job, profile, verdict = trials.estimate(candidate)
    # Where the user has split the layers, only the job knows how.
    stages = [sum(chunks) for chunks in job.layers]
    cost = trials.cost(candidate._replace(split=Split.of(stages, job.parallel.virtual)))
    survives = None
    if not verdict.fails_in and (uneven := routing(job, profile)):
        survives = round(uneven.fails_at - STEP, 6) if uneven.fails_at else uneven.tried
    return Layout(job, trials.change(job), verdict, cost, _why(cost, first), survives)


def _why(cost: Cost, first: Cost | None) -> str:
    excess = {name: part - (getattr(first, name) if first else 0) for name, part in cost._asdict().items()}
    cause = _CAUSES[max(excess, key=excess.__getitem__)]
    return f"more {cause}" if first else f"cheapest; mostly {cause}"


def _warnings(trials: Trials, layout: Layout) -> list[str]:
    return [*trials.warnings, *layout.job.warnings]


def _fewest_gpus(on: Callable[[int], Trials], world_size: int, node_size: int) -> int | None:
    """Doubles the nodes until a layout fits, and then goes through the counts that it passed over."""
    leanest_first = sorted(_REMEDY_STEPS, key=lambda step: (_OFFLOAD in step, len(step)), reverse=True)

    def fits(gpus: int) -> bool:
        with suppress(InputError):
            for remedies, trials in _with_remedies(on, gpus, leanest_first):
                if _has_layout(trials, (FITS,)):
                    return True
                # Fewer remedies can only help where offload is too much for the host.
                if _OFFLOAD not in remedies or not trials.cost.settings.host_memory:
                    break
        return False

    if fewer := next(filter(fits, range(world_size + 1, node_size)), None):
        return fewer
    low, high = world_size, node_size << (world_size // node_size).bit_length()
    while high <= MOST_GPUS_SUGGESTED and not fits(high):
        low, high = high, 2 * high
    if high > MOST_GPUS_SUGGESTED:
        return None
    step = max(node_size, high // 32)
    return next(filter(fits, range(low // step * step + step, high, step)), high)
