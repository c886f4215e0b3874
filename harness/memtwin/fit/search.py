"""Finds the layouts that fit. docs/fit.md states the order and the shortcuts."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from memtwin.errors import InputError
from memtwin.fit import layouts
from memtwin.fit.layouts import Change, Layout, Space
from memtwin.fit.verdict import FITS, TIGHT, Verdict, judge
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import Flags, mentioned, split_argv
from memtwin.megatron.load import load_job, merge_flags
from memtwin.megatron.readers.description import Description
from memtwin.profile import SCHEMA

MOST_LISTED = 10
# Settings that only one kind of layout can have. A dumped job loses them with its layout.
_OF_A_LAYOUT = (
    *("--microbatch-group-size-per-virtual-pipeline-stage", "--overlap-p2p-communication-warmup-flush"),
    *("--overlap-param-gather-with-optimizer-step", "--defer-embedding-wgrad-compute"),
    "--distribute-saved-activations",
)


class Found(NamedTuple):
    change: Change
    job: Job
    verdict: Verdict

    @property
    def bubble(self) -> float:
        parallel = self.job.parallel
        return (parallel.pipeline - 1) / (parallel.virtual * self.job.micro_batches)

    def to_dict(self) -> dict[str, Any]:
        peak = self.verdict.highest.allocated
        return {**self.change.to_dict(), "peak_bytes": peak, "bubble": self.bubble, **self.verdict.to_dict()}


class Outcome(NamedTuple):
    layouts: Sequence[Found]
    """Those that fit, or else those that are tight."""
    nearest: Found
    """The layout with the most headroom among those tried."""
    kept: Flags
    warnings: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """The object that `fit --json` prints."""
        job = self.nearest.job
        answer = {"schema": SCHEMA, "system": "megatron", "evidence": "twin", "gpu": job.gpu}
        answer |= {"world_size": job.world_size, "layouts": [found.to_dict() for found in self.layouts]}
        if not self.layouts:
            answer["nearest"] = self.nearest.to_dict()
        return answer | {"unmodelled": list(job.unmodelled)}


def search(description: Description, flags: Sequence[str], world_size: int, **options: Any) -> Outcome:
    """`options` are those of `load_job`. The user's flags stay as they are, and so do a file's that someone wrote."""
    searcher = _Searcher(description, flags, world_size, options)
    found = searcher.best((FITS,)) or searcher.best((FITS, TIGHT))
    tried = [trial for trial in searcher.trials.values() if trial]
    if not tried:
        raise searcher.refusal or InputError(
            f"The parallel sizes that the job fixes do not divide --world-size {world_size}. Change one of them."
        )
    nearest = searcher.whole(max(tried, key=lambda trial: trial.verdict.headroom.high))
    kept = {name: words for name, words in searcher.space.given.items() if name in searcher.space.fixed}
    return Outcome(found, nearest, kept, [*searcher.warnings, *(found[0] if found else nearest).job.warnings])


class _Searcher:
    def __init__(
        self, description: Description, flags: Sequence[str], world_size: int, options: dict[str, Any]
    ) -> None:
        own = split_argv(flags)
        self.warnings = list(description.warnings)
        # A model's assumed micro-batch size and global batch are for the search to choose.
        assumed = (layouts.MICRO_BATCH, layouts.GLOBAL_BATCH) if description.kind == "shape" else ()
        opened = [(name, ("null",)) for name in assumed]
        given = merge_flags(description, [*opened, *own], world_size, self.warnings)
        self.names = mentioned(own)
        self.remove: list[str] = []
        if description.kind == "dumped":
            self.remove = [name for name in (*layouts.SEARCHED, *_OF_A_LAYOUT) if name in given.keys() - self.names]
            given = {name: words for name, words in given.items() if name not in self.remove}
        self.space = Space(given, given.keys() & layouts.SEARCHED, world_size)
        self.base = Description(list(given.items()), description.env, world_size, description.megatron_version)
        self.options = options
        self.trials: dict[Layout, Found | None] = {}
        self.refusal: InputError | None = None
        self._state_too_large: set[Layout] = set()

    def best(self, wanted: Sequence[str]) -> list[Found]:
        """The best layout for each TP, CP and PP, looking only at those that could still make the list."""
        space = self.space
        hopes = [
            Layout(recompute, *shape, space.chunk_counts(shape[2])[-1], experts[0], space.micro_batches()[0])
            for shape in space.shapes()
            if (experts := space.expert_sizes(shape[2]))
            for recompute in range(len(space.recomputes))
        ]
        listed: list[Layout] = []
        shapes = set()
        for hope in sorted(hopes, key=space.order):
            if len(listed) == MOST_LISTED and space.order(listed[-1]) <= space.order(hope):
                break
            if hope.shape in shapes:
                continue
            if layout := self._best_like(hope, wanted):
                listed = sorted([*listed, layout], key=space.order)[:MOST_LISTED]
                shapes.add(hope.shape)
        return [trial for layout in listed if (trial := self.trials[layout])]

    def _best_like(self, hope: Layout, wanted: Sequence[str]) -> Layout | None:
        space = self.space

        def passes(layout: Layout) -> bool:
            trial = self._try(layout)
            return trial is not None and trial.verdict.as_modelled in wanted

        ladder = space.expert_sizes(hope.pipeline)
        # Expert TP shards the state further but gathers more tokens, so the leanest is with or without it.
        leanest = list(dict.fromkeys([max(ladder, key=lambda sizes: (sizes[0], -sizes[1])), ladder[-1]]))
        # Interleaving holds more micro-batches at a time, so what is too large without it stays so.
        plain = [hope._replace(chunks=1, experts=sizes) for sizes in leanest]
        if not any(map(passes, plain)) and not self._only_refused(plain):
            return None
        schedules = sorted(
            (hope._replace(chunks=count) for count in space.chunk_counts(hope.pipeline)), key=space.order
        )
        for schedule in schedules:
            lean = next((sizes for sizes in leanest if passes(schedule._replace(experts=sizes))), None)
            if lean is None:
                continue
            steps = [schedule._replace(experts=sizes) for sizes in ladder[: ladder.index(lean) + 1]]
            best = steps[bisect_left(steps, True, hi=len(steps) - 1, key=passes)]
            for size in space.micro_batches()[1:]:
                larger = best._replace(micro_batch=size)
                if space.order(larger) > space.order(best) or not passes(larger):
                    break
                best = larger
            return best
        return None

    def _only_refused(self, tried: Sequence[Layout]) -> bool:
        return not any(self.trials.get(layout) or _state_of(layout) in self._state_too_large for layout in tried)

    def _try(self, layout: Layout) -> Found | None:
        if layout not in self.trials and _state_of(layout) not in self._state_too_large:
            self.trials[layout] = trial = self._estimate(layout)
            if trial and trial.verdict.fails_in == "resident state":
                self._state_too_large.add(_state_of(layout))
        return self.trials.get(layout)

    def _estimate(self, layout: Layout) -> Found | None:
        flags = self.space.flags(layout)
        adds_sequence = layout.tensor > 1 and "--sequence-parallel" not in self.names
        for attempt in [[*flags, "--sequence-parallel"], flags] if adds_sequence else [flags]:
            try:
                job = load_job(self.base, flags=attempt, **self.options)
            except InputError as refusal:
                if attempt is flags:
                    self.refusal = self.refusal or refusal
                continue
            change = Change(tuple(attempt), tuple(name for name in self.remove if name not in attempt))
            # The first stage holds the most micro-batches: most layouts need no look at the others.
            trial = Found(change, job, judge(job, twin.estimate(job, [0])))
            return trial if trial.verdict.fails_in else self.whole(trial)
        return None

    @staticmethod
    def whole(trial: Found) -> Found:
        job = trial.job
        if len(trial.verdict.needs) == job.parallel.pipeline:
            return trial
        return trial._replace(verdict=judge(job, twin.estimate(job)))


def _state_of(layout: Layout) -> Layout:
    """Recompute leaves the resident state as it is."""
    return layout._replace(recompute=0)
