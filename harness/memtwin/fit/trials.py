"""Turns candidates into jobs, and says whether they fit, with as few estimates as it can."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from memtwin.errors import InputError
from memtwin.fit import layouts
from memtwin.fit.cost import WHOLE_LAYERS, Candidate, CostModel
from memtwin.fit.layouts import Change
from memtwin.fit.space import Space, recompute_flags
from memtwin.fit.verdict import (
    TIGHT,
    USUAL_IMBALANCE,
    Band,
    Verdict,
    calibrated,
    judge,
    may_route_unevenly,
    outside_allocator,
    reserved_band,
    with_imbalance,
)
from memtwin.gpus import Cluster
from memtwin.megatron import twin
from memtwin.megatron.job import Job, Settings
from memtwin.megatron.job.argv import collect, mentioned, split_argv
from memtwin.megatron.load import load_job, logged_job, merge_flags, not_understood
from memtwin.megatron.readers.description import Description
from memtwin.profile import Profile

# Settings that only one kind of layout can have. A dumped job loses them with its layout.
_OF_A_LAYOUT = (
    *("--microbatch-group-size-per-virtual-pipeline-stage", "--overlap-p2p-communication-warmup-flush"),
    *("--overlap-param-gather-with-optimizer-step", "--defer-embedding-wgrad-compute"),
    "--distribute-saved-activations",
)
# Each step recomputes these as well as those before.
_RECOMPUTE_STEPS = (("layernorm", "moe_act", "core_attn"), ("mla_up_proj",), ("mlp",), ("moe",))
# Activations grow with the micro-batch, all but a small part.
_SURE_SHARE = 0.95


class Estimate(NamedTuple):
    job: Job
    profile: Profile
    verdict: Verdict


class _FirstStage(NamedTuple):
    job: Job
    resident: int
    parts: Mapping[str, int]
    """What it holds at a peak of activations. Another peak says nothing of them, and leaves this empty."""
    in_embedding: bool
    """The peak is that of the embedding's gradient, which no micro-batch changes."""
    outside: Band

    @classmethod
    def of(cls, job: Job) -> Self:
        rank = twin.estimate(job, [0], quick=True).ranks[0]
        assert rank.peak_at and rank.at_peak
        parts = rank.at_peak if rank.peak_at.phase in ("forward", "backward") else {}
        return cls(
            job, rank.resident_bytes or 0, parts, "embedding" in (rank.peak_at.module or ""), outside_allocator(job)
        )


class Trials:
    """One job on one number of GPUs. It raises `InputError` if Megatron would take no layout at all."""

    def __init__(
        self, source: Description, flags: Sequence[str], world_size: int, cluster: Cluster, options: dict[str, Any]
    ) -> None:
        own, self.options = split_argv(flags), options
        self.names, self.warnings = mentioned(own), list(source.warnings)
        # A model's assumed micro-batch size and global batch are for the search to choose.
        assumed = (layouts.MICRO_BATCH, layouts.GLOBAL_BATCH) if source.kind == "shape" else ()
        given = merge_flags(source, [*((name, ("null",)) for name in assumed), *own], world_size, self.warnings)
        if source.kind == "dumped":
            opened = {*layouts.SEARCHED, *_OF_A_LAYOUT} - self.names
            given = {name: words for name, words in given.items() if name not in opened}
        self.model_flags = collect(source.flags or own, [])
        self.kept = {name: words for name, words in given.items() if name in layouts.SEARCHED}
        self.base = Description(
            list(given.items()),
            source.env,
            world_size,
            source.megatron_version,
            ignores_shell=source.ignores_shell,
            unknown=not_understood(source, own),
            places=source.places,
        )
        self.failed_run = logged_job(source, own, world_size, **options) if source.failure else None
        turned_off = {name for name, words in own if words == ("false",)}
        self.space = Space(given, turned_off, world_size, cluster)
        self.further: list[str] = []
        self._estimates: dict[Candidate, Estimate] = {}
        self._first_stages: dict[tuple[Candidate, bool], _FirstStage | None] = {}
        self._jobs: dict[Candidate, Job | None] = {}
        self._refusal: InputError | None = None

        self._first, job = self._any_layout()
        if source.kind == "shape":
            for name in _usual(job.settings):
                self.add(name.split())
        self.cost = CostModel(job, cluster)
        self.space.set_model(job.settings.num_layers, self.cost.head)
        self.recomputes = list(self._recomputes(job))

    def add(self, flags: Sequence[str]) -> bool:
        """Give every layout these flags, before any estimate. False if they are there, overruled or refused."""
        changed = {name for name, words in split_argv(flags) if self.space.given.get(name) != words}
        if not changed or changed & self.names or not self._takes(flags):
            return False
        self.further += flags
        self._jobs = {}
        return True

    def job(self, candidate: Candidate) -> Job | None:
        """None if Megatron would refuse it."""
        if candidate not in self._jobs:
            self._jobs[candidate] = self._load(candidate, ())
        return self._jobs[candidate]

    def change(self, job: Job) -> Change:
        """What makes this job of the model's own flags."""
        return layouts.difference(self.model_flags, job)

    def leanest(self) -> list[Candidate]:
        """For each TP, CP and PP, the layouts that need least. More expert TP shards more, but gathers more tokens."""
        groups = [group for group in self.space.groups() if group == self._widest(group)]
        return [each._replace(recompute=self.recomputes[-1]) for group in groups for each in self.space.plainest(group)]

    def passes(self, candidate: Candidate, wanted: Sequence[str]) -> bool:
        if self.spare(candidate, wanted) < 0 or not (job := self.job(candidate)):
            return False
        if candidate.pipeline > 2:
            # The first two stages hold the most micro-batches: most layouts need no look at the others.
            early = twin.estimate(_at_worst(job, wanted), [0, job.parallel.stage_stride], quick=True)
            if judge(job, early, allow_for_routing=False).as_modelled not in wanted:
                return False
        return self.estimate(candidate).verdict.for_a_search in wanted

    def estimate(self, candidate: Candidate) -> Estimate:
        if candidate not in self._estimates:
            job = self.job(candidate)
            assert job
            job = replace(job, failed_run=self.failed_run) if self.failed_run else job
            profile = twin.estimate(job)
            self._estimates[candidate] = Estimate(job, profile, judge(job, profile))
        return self._estimates[candidate]

    def spare(self, candidate: Candidate, wanted: Sequence[str]) -> float:
        """The most room that its first stage can have left, from plainer layouts that many candidates share.

        The state is the same for any schedule and recompute, and the activations are the same for any EP.
        """
        group = self.space.group_of(candidate)
        widest = self._widest(group)
        share = min(1, candidate.split.first / max(group.split.first, 1))
        for each in (widest, group):
            if not (plain := self._first_stage(each, wanted)):
                return -math.inf
            state = share * self._state(each, plain)
            if (spare := _spare(plain, state, wanted)) < 0:
                return spare
        like = self._first_stage(
            (widest if group.expert > 1 else group)._replace(recompute=candidate.recompute), wanted
        )
        if not (like and plain and plain.parts):
            return spare
        growth = self.space.in_flight(candidate) / self.space.in_flight(group)
        if like.in_embedding:
            growth = min(growth, 1)
        return _spare(plain, state + _SURE_SHARE * share * growth * like.parts.get("activations", 0), wanted)

    def _state(self, group: Candidate, stage: _FirstStage) -> float:
        parts, is_stand_in = stage.parts, group.fsdp and layouts.FSDP not in self.kept
        if not parts:
            return 0 if is_stand_in else stage.resident
        state: float = sum(parts.values()) - parts["activations"]
        if is_stand_in:
            state -= (parts["weights"] + parts["gradients"]) * (1 - group.tensor / self.space.world_size)
        return state

    def _first_stage(self, group: Candidate, wanted: Sequence[str]) -> _FirstStage | None:
        """Of the group's plainest layout that Megatron takes; where there is a choice, without the slow FSDP."""
        key = group._replace(fsdp=False), TIGHT in wanted
        if key not in self._first_stages:
            job = next(filter(None, map(self.job, self.space.plainest(key[0]))), None)
            self._first_stages[key] = _FirstStage.of(_at_worst(job, wanted)) if job else None
        return self._first_stages[key]

    def _widest(self, group: Candidate) -> Candidate:
        ladder = self.space.expert_sizes(group.pipeline)
        return group._replace(expert=max(size for size, tensor in ladder if tensor == group.expert_tensor))

    def _load(self, candidate: Candidate, more: Sequence[str]) -> Job | None:
        flags = [*self.space.flags(candidate), *self.further, *more]
        adds_sequence = candidate.tensor > 1 and "--sequence-parallel" not in self.names
        for attempt in [[*flags, "--sequence-parallel"], flags] if adds_sequence else [flags]:
            try:
                return load_job(self.base, flags=attempt, **self.options)
            except InputError as refusal:
                if attempt is flags:
                    self._refusal = self._refusal or refusal
        return None

    def _any_layout(self) -> tuple[Candidate, Job]:
        for group in self.space.groups():
            for candidate in self.space.plainest(group):
                if job := self.job(candidate):
                    return candidate, job
        raise self._refusal or InputError(
            f"The parallel sizes that the job fixes do not divide --world-size {self.space.world_size}. "
            "Change one of them."
        )

    def _takes(self, flags: Sequence[str]) -> bool:
        before, after = self.job(self._first), self._load(self._first, flags)
        return bool(before and after and after.unmodelled == before.unmodelled)

    def _recomputes(self, job: Job) -> Iterator[tuple[str, ...]]:
        """From the least to the most."""
        settings, cost = job.settings, self.cost
        if self.space.fixes_recompute:
            selective = (settings.recompute_modules or ("core_attn",)) if settings.recompute_granularity else ()
            yield (WHOLE_LAYERS,) if settings.recompute_granularity == "full" else selective
            return
        stores_scores = settings.attention_backend == "unfused" or settings.params_dtype == "fp32"
        saves = {
            "core_attn": stores_scores or settings.transformer_impl == "local",
            "layernorm": cost.routed or settings.multi_latent_attention or settings.transformer_impl == "local",
            "moe_act": cost.routed,
        }
        modules: tuple[str, ...] = ()
        yield modules
        for step in _RECOMPUTE_STEPS:
            useful = [name for name in step if saves.get(name, cost.elements[name])]
            if more := [name for name in useful if self._takes(recompute_flags([name]))]:
                modules += tuple(more)
                yield modules
        if self._takes(recompute_flags([WHOLE_LAYERS])):
            yield (WHOLE_LAYERS,)


def _at_worst(job: Job, wanted: Sequence[str]) -> Job:
    """A job fits for certain only if it does so with routing as uneven as usual."""
    return with_imbalance(job, USUAL_IMBALANCE) if TIGHT not in wanted and may_route_unevenly(job) else job


def _spare(stage: _FirstStage, allocated: float, wanted: Sequence[str]) -> int:
    reserved, outside = reserved_band(stage.job, 0, calibrated(stage.job, "peak_bytes", allocated)), stage.outside
    needed = reserved.low + outside.low if TIGHT in wanted else reserved.high + outside.high
    return stage.job.gpu_memory_bytes - needed


def _usual(settings: Settings) -> Iterator[str]:
    """These save memory and time, and train the same model. One that comes without training settings gets them."""
    yield "--cross-entropy-loss-fusion"
    yield "--no-create-attention-mask-in-dataloader"
    if settings.num_experts:
        yield "--moe-permute-fusion"
    if settings.fp8:
        yield "--fp8-param-gather" + (" --reuse-grad-buf-for-mxfp8-param-ag" if settings.fp8_recipe == "mxfp8" else "")
