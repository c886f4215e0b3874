"""The names that results are grouped by."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from memtwin.megatron.job.job import Parallel


def parallel_label(parallel: Parallel) -> str:
    """Such as `TP2 SP PP4 VP2`: the sizes above 1. VP counts the chunks of an interleaved stage."""
    sizes = {"CP": parallel.context, "PP": parallel.pipeline, "VP": parallel.virtual, "DP": parallel.data}
    sizes |= {"EP": parallel.expert, "ETP": parallel.expert_tensor * (parallel.expert > 1)}
    words = [f"TP{parallel.tensor}", *["SP"] * parallel.sequence] if parallel.tensor > 1 else []
    return " ".join(words + [f"{name}{size}" for name, size in sizes.items() if size > 1]) or "1 GPU"


def version_labels(stacks: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Each package's version or, where the stacks differ in it, a range such as `0.13 to 0.20`."""
    found = defaultdict(set)
    for stack in stacks:
        for name, version in stack.items():
            found[name].add(version)
    ordered = {name: sorted(versions, key=version_order) for name, versions in found.items()}
    return {name: f"{each[0]} to {each[-1]}" if len(each) > 1 else each[0] for name, each in ordered.items()}


def version_order(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
