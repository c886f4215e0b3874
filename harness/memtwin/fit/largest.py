"""How long a sequence, or how large a micro-batch, fits in a given layout."""

from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from math import lcm
from typing import Any, NamedTuple

from memtwin.errors import InputError
from memtwin.fit.layouts import GLOBAL_BATCH, MICRO_BATCH, Reload, difference, with_flags
from memtwin.fit.verdict import FITS, TIGHT, Verdict, judge
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.profile import SCHEMA

SEQUENCE_STEP = 128
MOST = {"seq-length": 2**24, "micro-batch-size": 2**12}


class Largest(NamedTuple):
    setting: str
    value: int | None
    """The largest that fits. None if not even the smallest does."""
    tight_value: int | None
    """The largest that is at worst tight."""
    flags: tuple[str, ...]
    verdict: Verdict
    """These two are for `value`, or else for the smallest."""

    def to_dict(self) -> dict[str, Any]:
        """The object that `fit --largest --json` prints."""
        values = {"largest": self.value, "largest_tight": self.tight_value}
        answer = {"schema": SCHEMA, "system": "megatron", "evidence": "twin", "setting": self.setting}
        answer |= {name: value for name, value in values.items() if value}
        answer |= {"flags": list(self.flags), "peak_bytes": self.verdict.highest.allocated}
        return answer | self.verdict.to_dict() | {"unmodelled": list(self.verdict.unmodelled)}


def largest(job: Job, setting: str, reload: Reload | None = None) -> Largest:
    """The largest `seq-length` or `micro-batch-size` with which a Megatron job fits, all else being as it is."""
    setting = setting.strip("-").replace("_", "-")
    if setting not in MOST:
        raise InputError(f"The setting must be {' or '.join(MOST)}, not {setting!r:.60}.")
    load = reload or partial(with_flags, job)
    if setting == "seq-length":
        values, changed = _lengths(job), partial(_with_length, job, load)
    else:
        values, changed = range(1, MOST[setting] + 1), partial(_with_micro_batch, job, load)

    @cache
    def tried(value: int) -> tuple[Job, Verdict]:
        other = changed(value)
        return other, judge(other, twin.estimate(other))

    def is_beyond(wanted: Sequence[str], value: int) -> bool:
        try:
            return tried(value)[1].for_a_search not in wanted
        except InputError:
            return True

    def last(wanted: Sequence[str]) -> int | None:
        count = bisect_left(values, True, key=partial(is_beyond, wanted))
        return values[count - 1] if count else None

    value = last([FITS])
    best, verdict = tried(value or values[0])
    if setting == "micro-batch-size":
        # The job's own global batch has fewer micro-batches of a larger size, which never needs more memory.
        with suppress(InputError):
            own = load([MICRO_BATCH, str(value or 1), GLOBAL_BATCH, str(job.settings.global_batch_size)])
            if own.micro_batches <= best.micro_batches:
                best, verdict = own, judge(own, twin.estimate(own))
    flags = difference({name: words for name, words in job.flags.items() if name != f"--{setting}"}, best).flags
    if setting == "seq-length" and job.length_flag:
        ranks = job.parallel.context if job.length_flag.endswith("-per-gpu") else 1
        flags = (job.length_flag, str(best.settings.seq_length // ranks))
    return Largest(setting, value, last([FITS, TIGHT]), flags, verdict)


def _lengths(job: Job) -> range:
    """Learned positions are part of the model, so they bound the sequence."""
    settings, parallel = job.settings, job.parallel
    step = lcm(SEQUENCE_STEP, 2 * parallel.context * parallel.tensor)
    is_learned = settings.position_embedding_type == "learned_absolute"
    most = settings.max_position_embeddings if is_learned else MOST["seq-length"]
    return range(step, most + 1, step) or range(settings.seq_length, settings.seq_length + 1)


def _with_length(job: Job, load: Reload, length: int) -> Job:
    positions = max(length, job.settings.max_position_embeddings)
    name = "--encoder-seq-length" if "--encoder-seq-length" in job.flags else "--seq-length"
    return load([name, str(length), "--max-position-embeddings", str(positions)])


def _with_micro_batch(job: Job, load: Reload, size: int) -> Job:
    return load([MICRO_BATCH, str(size), GLOBAL_BATCH, str(size * job.parallel.data * job.micro_batches)])
