"""How the versions of several stacks are named and ordered."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping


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
