"""A recording from TensorBoard's event files, in which Megatron leaves its arguments too."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from memtwin.errors import InputError
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.fields import Fields, describe_fields
from memtwin.megatron.readers.log import Report
from memtwin.profile import RankProfile
from memtwin.recorded.events import read_events
from memtwin.recorded.golden import last_rank_figures
from memtwin.recorded.recording import Recording, Setting

PATTERN = "*tfevents*"
_WANTED = re.compile(rb"mem-(?:max-)?allocated-(?:giga)?bytes|mem-max-reserved-|/text_summary")
_COUNTER = re.compile(r"(?:memory/)?mem-(allocated|max-allocated|max-reserved)-(giga)?bytes")


def from_events(paths: Sequence[Path]) -> Recording:
    """Each start of a job opens a file, with a peak counter of its own. The first that has figures is read."""
    for path in sorted(paths):
        if recording := _from_file(path, others=len(paths) - 1):
            return recording
    raise InputError(
        f"The event files in {paths[0].parent} have no mem-max-allocated-bytes. "
        "Megatron writes that with --log-memory-to-tensorboard."
    )


def _from_file(path: Path, others: int) -> Recording | None:
    notes: list[str] = []
    fields: Fields = {}
    counters: defaultdict[str, dict[int, int]] = defaultdict(dict)
    started, from_bridge = math.inf, False
    for time, step, tag, content in read_events(path, _WANTED, notes):
        if isinstance(content, str):
            fields.setdefault(tag.removesuffix("/text_summary"), content.strip().lower())
        elif (counter := _COUNTER.fullmatch(tag)) and 0 < content < math.inf:
            counters[counter[1]].setdefault(step, round(content * (1e9 if counter[2] else 1)))
            started, from_bridge = min(started, time), bool(counter[2])
    series = {
        step: Report(counters["allocated"].get(step), peak, counters["max-reserved"].get(step))
        for step, peak in counters["max-allocated"].items()
    }
    if not series:
        return None
    if others:
        notes.append(f"Of {others + 1} event files, the earliest with figures is read. Name another to import that.")

    def figures(setting: Setting, warnings: list[str]) -> list[RankProfile]:
        warnings += notes
        if from_bridge and setting.rank is None:
            warnings.append(
                "Later versions of Megatron-Bridge write the highest figures of any pipeline stage, not the last "
                "rank's. With a pipeline, name the fullest stage's rank with --rank."
            )
        return last_rank_figures(series, setting, warnings)

    date = datetime.fromtimestamp(started, UTC) if 0 < started < 2**33 else None
    return Recording(path.resolve().parent.name, figures, _description(fields), date=date)


def _description(fields: Fields) -> Description:
    if "hidden_size" not in fields:
        return Description()
    return describe_fields(fields, "The events' list of arguments")._replace(gaps={})
