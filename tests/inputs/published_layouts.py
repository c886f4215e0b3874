"""Holds the search against the layouts that NVIDIA publishes. Run as a script, it prints every row and the totals.

Its arguments are flags that every job gets.
"""

import csv
import gc
import re
import sys
from collections import Counter
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from memtwin.fit.search import cheapest
from memtwin.fit.trials import Trials
from memtwin.fit.verdict import FITS
from memtwin.gpus import cluster_of
from memtwin.inputs.models import MODELS
from memtwin.megatron.readers.source import read_source

TABLE = Path(__file__).resolve().parents[3] / "shared" / "recipes" / "published.csv"
# The cost model's constants were chosen on these models' rows alone.
CHOSEN_ON = ("llama3-8b", "llama3-70b", "llama3.1-405b", "qwen3-30b-a3b", "qwen3-235b-a22b", "deepseek-v3")
PRECISIONS = {
    "mx": "--fp8-format e4m3 --fp8-recipe mxfp8",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
    "fp8": "--fp8-format hybrid --fp8-recipe tensorwise",
    "fp4": "--fp4-format e2m1",
}


class Row(NamedTuple):
    model: str
    gpu: str
    gpus: int
    flags: str
    sizes: tuple[int, int, int, int]
    """TP, CP, PP and EP."""


def first(cell):
    """A cell such as `4 (8)` has a second run in brackets."""
    return cell.partition("(")[0].strip()


def plain(name):
    return re.sub(r"[^a-z0-9]", "", first(name).lower())


def rows(further):
    """Those that name a built-in model and a whole layout."""
    with TABLE.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            model = next((name for name in MODELS if plain(name).startswith(plain(row["model"]))), None)
            if not model or not row["pp"]:
                continue
            flags = [f"--seq-length {row['seq']} --global-batch-size {row['gbs']}", *further]
            flags += [words for key, words in PRECISIONS.items() if key in first(row["precision"]).lower()][:1]
            if row["task"] == "lora":
                flags.append("--lora-rank 32")
            sizes = tuple(int(first(row[name]) or 1) for name in ("tp", "cp", "pp", "ep"))
            yield Row(model, row["gpu"].lower(), int(row["gpus"]), " ".join(flags), sizes)


@cache
def first_three(model, gpu, gpus, flags):
    trials = Trials(read_source(model), flags.split(), gpus, cluster_of(gpu), {"gpu": gpu, "environ": {}})
    return [candidate[:4] for candidate in islice(cheapest(trials, (FITS,)), 3)]


def is_found(row):
    return row.sizes in first_three(*row[:4])


if __name__ == "__main__":
    found, total = Counter(), Counter()
    gc.set_threshold(100_000)
    for row in rows(sys.argv[1:]):
        print("found " if is_found(row) else "missed", *row, first_three(*row[:4]))
        for group in ("all", "chosen on" if row.model in CHOSEN_ON else "left out", row.model):
            found[group] += is_found(row)
            total[group] += 1
    for group, count in total.items():
        print(f"{group}: {found[group]} of {count} ({found[group] / count:.0%})")
