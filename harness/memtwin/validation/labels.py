"""How reports name a job's parallel setting, and the versions of several stacks."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from memtwin.systems import AnyJob, system_of

SETTING_COLUMNS = ("tp", "pp", "cp", "ep", "dp", "recompute", "precision")


def setting_of(job: AnyJob) -> dict[str, int | str]:
    """The values of `SETTING_COLUMNS`."""
    sizes, labels = job.parallel, system_of(job).labels(job)
    values = sizes.tensor, sizes.pipeline, sizes.context, sizes.expert, sizes.data
    words = labels.get("recompute") or "none", str(labels["precision"])
    return dict(zip(SETTING_COLUMNS, (*values, *words), strict=True))


def setting_label(sizes: str, recompute: str | None) -> str:
    """Such as `TP2 SP DP4 full recompute`."""
    return f"{sizes} {recompute} recompute" if recompute else sizes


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
