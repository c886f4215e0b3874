"""Recordings from the folders of Megatron-LM's functional tests: a model_config.yaml and its golden values."""

import math
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from memtwin.errors import InputError
from memtwin.gpus import GPUS
from memtwin.inputs.files import read_json
from memtwin.megatron.readers.log import Report
from memtwin.megatron.readers.source import read_source
from memtwin.profile import RankProfile
from memtwin.recorded.recording import Recording, Setting, series_figures

PATTERN = "golden_values*.json"
MAX_BYTES = 64 * 2**20


def from_golden_values(path: Path) -> Recording:
    """The file's name says where the run was, as in golden_values_dev_dgx_h100.json."""
    metrics = read_json(path, MAX_BYTES)
    allocated, peaks = (_series(metrics, name, path) for name in ("mem-allocated-bytes", "mem-max-allocated-bytes"))
    if not peaks:
        raise InputError(f"{path} has no mem-max-allocated-bytes: the test ran without --log-memory-to-tensorboard.")
    words = re.split(r"[\W_]+", path.stem.lower())
    return Recording(
        path.resolve().parent.name + ("-lts" if "lts" in words else ""),
        partial(last_rank_figures, {step: Report(allocated.get(step), peak) for step, peak in peaks.items()}),
        read_source(path.with_name("model_config.yaml")),
        gpu=next((word for word in words if word in GPUS), None),
    )


def last_rank_figures(series: Mapping[int, Report], setting: Setting, warnings: list[str]) -> list[RankProfile]:
    """Golden values come from TensorBoard, which the last rank writes."""
    if setting.rank is None and setting.world_size is None:
        raise InputError("These figures are the last rank's, and do not say how many there were. Add --world-size.")
    rank = setting.rank if setting.rank is not None else (setting.world_size or 1) - 1
    return [series_figures(rank, series, setting.fp16, warnings)]


def _series(metrics: Mapping[str, object], name: str, path: Path) -> dict[int, int]:
    """Values are keyed by step, or in older files listed: the first step, then each multiple of the interval."""
    metric = metrics.get(name, {"values": {}})
    try:
        if not isinstance(metric, dict):
            raise TypeError
        values = metric["values"]
        if isinstance(values, list):
            start, interval = int(metric["start_step"]), int(metric["step_interval"])
            later = range((max(start, 1) // interval + 1) * interval, 2**62, interval)
            values = dict(zip([max(start, 1), *later[: len(values)]], values, strict=False))
        sizes = {int(step): float(size) for step, size in values.items()}
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{name} in {path} must hold `values`: a number of bytes for each step.") from None
    return {step: round(size) for step, size in sizes.items() if 0 < size < math.inf}
