"""What the page is told about a state. Nothing here opens a file."""

import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from memtwin import text
from memtwin.errors import InputError
from memtwin.explore.controls import CONTROLS, Refusal, State, blamed, shown_value, state_of, words_of
from memtwin.fit import layouts
from memtwin.fit.largest import MOST, largest
from memtwin.fit.routing import routing
from memtwin.fit.savings import savings
from memtwin.fit.search import Search, search
from memtwin.fit.verdict import judge
from memtwin.gpus import GPUS
from memtwin.inputs.models import MODELS
from memtwin.megatron import traits, twin
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import Flags, collect
from memtwin.megatron.load import load_job
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.launch import overridden
from memtwin.megatron.readers.source import read_pasted, read_source
from memtwin.megatron.twin.course import course, micro_batches_shown
from memtwin.parallel import parallel_label
from memtwin.report.layouts import largest_sentence, layout_rows, shortfall
from memtwin.report.modules import module_report
from memtwin.report.verdict import routing_report, verdict_report
from memtwin.text import GIB, Table

GIVEN, PASTED, FIRST_MODEL = "given", "pasted", "llama3-8b"
Answer = dict[str, Any]

_pasted = lru_cache(maxsize=4)(read_pasted)


class Explorer:
    """Answers for the job that the command was given, and for the states that the page makes of it or of others."""

    def __init__(
        self,
        name: str,
        given: Description,
        flags: Sequence[str],
        world_size: int | None = None,
        gpu: str = "h100",
        gpu_memory: float | None = None,
        nvlink_domain: int | None = None,
        **options: Any,
    ) -> None:
        """`name` is that of the command's JOB, if it has one, and `given` is what that holds."""
        self.name, self.given, self.options, self.nvlink_domain = name, _sealed(given, flags), options, nvlink_domain
        model = name if name in MODELS and given == read_source(MODELS[name]) else GIVEN
        self.first = {"model": model if name or flags else FIRST_MODEL, "gpu": gpu, "flags": shlex.join(flags)}
        self.first |= {"gpus": str(world_size or ""), "memory": str(gpu_memory or "")}
        # The page shows a refusal, where it can be mended.
        with suppress(InputError):
            self.first = self._changed(self.first, flags)
        self._search = lru_cache(maxsize=32)(self._uncached_search)
        self.questions: Mapping[str, Callable[[State], Answer]] = {
            "start": self._start,
            "verdict": self._verdict,
            "modules": self._modules,
            "advice": self._advice,
            "layouts": self._layouts,
        }

    def answer(self, question: str, state: State) -> Answer:
        try:
            return self.questions[question](state)
        except InputError as error:
            return {"refusal": str(error), "controls": blamed(error, state)}

    def _start(self, _: State) -> Answer:
        models = {GIVEN: self.name or "Only flags"} if self.first["model"] == GIVEN else {}
        controls = [
            {"name": each.name, "label": each.label, "group": each.group, "text": each.is_text}
            | {"options": list(each.options), "flag": each.flag}
            for each in CONTROLS
        ]
        models |= {PASTED: "Pasted text"} | {name: name for name in MODELS}
        return {"state": self.first, "models": models, "gpus": list(GPUS), "controls": controls}

    def _verdict(self, state: State) -> Answer:
        job = self._job(state)
        profile = twin.estimate(job)
        verdict = judge(job, profile)
        *notes, sentence = str(list(verdict_report(job, verdict, []))[-1]).splitlines()
        stages = [
            {"parts": rank.at_peak, "peak": rank.peak_bytes, "phase": rank.peak_at and rank.peak_at.phase}
            | {"module": rank.peak_at and rank.peak_at.module, "needed": need.total}
            for rank, need in zip(profile.ranks, verdict.needs, strict=True)
        ]
        stage, change = _stage(state, job, verdict.fullest.rank), layouts.difference(self._model_flags(state), job)
        return {
            "verdict": verdict.answer,
            "sentence": sentence.partition(f": {verdict.answer}. ")[2] or sentence,
            "notes": [note for note in notes if "`memtwin fit`" not in note],
            "about": list(traits.describe(job, profile)),
            "warnings": list(dict.fromkeys(job.warnings)),
            "gpus": f"{job.world_size:,} x {job.gpu}",
            "parallel": parallel_label(job.parallel),
            "capacity": verdict.capacity,
            "headroom": verdict.headroom,
            "peak": verdict.highest.allocated,
            "stages": stages,
            "fullest": job.parallel.stage_of(verdict.fullest.rank),
            "stage": stage,
            "course": course(job, stage),
            "micro_batches": [micro_batches_shown(job), job.micro_batches],
            "values": {control.name: shown_value(control, job) for control in CONTROLS}
            | {"gpus": str(job.world_size), "memory": text.in_unit(job.gpu_memory_bytes, GIB)},
            "settings": {name: " ".join(words) or "on" for name, words in job.flags.items()},
            "flags": shlex.join(change.flags),
            "remove": change.remove,
            "all_flags": shlex.join(layouts.difference({}, job).flags),
        }

    def _modules(self, state: State) -> Answer:
        job = self._job(state)
        profile = twin.estimate(job)
        stage = _stage(state, job, judge(job, profile).fullest.rank)
        *tables, note = module_report(replace(profile, ranks=[profile.ranks[stage]]))
        return {"tables": [table._asdict() for table in tables if isinstance(table, Table)], "note": note}

    def _advice(self, state: State) -> Answer:
        job, words = self._job(state), words_of(state)
        state = {**state, "gpus": str(job.world_size)}
        profile, reload = twin.estimate(job), partial(self._job, state)
        found = [
            saving.to_dict() | {"state": self._changed(state, [*words, *saving.change.overrides])}
            for saving in savings(job, profile, reload)
        ]
        notes = [largest_sentence(largest(job, setting, reload)) for setting in MOST]
        if uneven := routing(job, profile):
            notes.append(routing_report(uneven))
        return {"savings": found, "notes": notes}

    def _layouts(self, state: State) -> Answer:
        """Whatever lays the job out is searched, and all else is kept."""
        layout_controls = [each.name for each in CONTROLS if each.flag in layouts.SEARCHED] + ["recompute", "sp"]
        free = {name: value for name, value in state.items() if name not in (*layout_controls, "stage")}
        if free.get("sharding") == "FSDP":
            free["sharding"] = "Optimizer"
        if not free.get("gpus"):
            free["gpus"] = str(self._job(state).world_size)
        words = [*words_of(free), *(f"{name}=null" for name in layouts.SEARCHED)]
        found = self._search(frozenset(free.items()), tuple(words))
        rows = [
            {"cells": row | {"Why": layout.why}, "state": self._changed(free, [*words, *layout.change.overrides])}
            for row, layout in zip(layout_rows(found), found.layouts, strict=True)
        ]
        batch = found.nearest.job.settings.global_batch_size
        return {"rows": rows, "notes": list(shortfall(found)), "fewest_gpus": found.fewest_gpus, "batch": batch}

    def _uncached_search(self, items: Iterable[tuple[str, str]], words: Sequence[str]) -> Search:
        state = dict(items)
        return search(self._source(state), flags=words, nvlink_domain=self.nvlink_domain, **self._options(state))

    def _source(self, state: State) -> Description:
        model = state.get("model", "")
        if model == PASTED:
            try:
                return _pasted(state.get("text", ""))
            except InputError as error:
                raise Refusal("text", str(error)) from None
        if model == self.first["model"] == GIVEN:
            return self.given
        if model not in MODELS:
            raise Refusal("model", "This server does not have that model. Choose another, or paste the job.")
        # By its name it could be taken for a file.
        return read_source(MODELS[model])

    def _model_flags(self, state: State) -> Flags:
        return collect(self._source(state).flags, [])

    def _options(self, state: State) -> dict[str, Any]:
        sizes = {"world_size": _number(state, "gpus", int), "gpu_memory": _number(state, "memory", float)}
        return {"gpu": state.get("gpu") or "h100", **sizes, **self.options}

    def _job(self, state: State, further: Sequence[str] = ()) -> Job:
        return load_job(self._source(state), flags=[*words_of(state), *further], **self._options(state))

    def _changed(self, state: State, words: Sequence[str]) -> dict[str, str]:
        """The state with the same model and GPUs, and these flags in place of its own."""
        job = load_job(self._source(state), flags=words, **self._options(state))
        kept = {name: state[name] for name in ("model", "text", "gpu", "gpus", "memory") if name in state}
        return kept | state_of(words, job, self._model_flags(state))


def _sealed(given: Description, flags: Sequence[str]) -> Description:
    """With the models that the command names, and no way to open one that a request names."""
    if not (launch := given.launch):
        return given
    with suppress(InputError):
        launch = launch._replace(models=(overridden(given, flags)[0].launch or launch).models)
    return given._replace(launch=launch._replace(path=None))


def _number[N](state: State, name: str, kind: Callable[[str], N]) -> N | None:
    value = state.get(name, "").strip()
    try:
        return kind(value) if value else None
    except ValueError:
        raise Refusal(name, f"{value!r:.40} is not a {'whole ' if kind is int else ''}number.") from None


def _stage(state: State, job: Job, fullest_rank: int) -> int:
    """The chosen one, while the job has it."""
    chosen = _number(state, "stage", int)
    if chosen is not None and 0 <= chosen < job.parallel.pipeline:
        return chosen
    return job.parallel.stage_of(fullest_rank)
