"""The hook through which a user tells the trace what a native op allocates. Importing it does not import torch."""

import sys
from collections.abc import Callable
from typing import Any


def describe_op[F: Callable[..., Any]](name: str) -> Callable[[F], F]:
    """Under the trace, run the decorated function in place of the op that `memtwin measure` calls `name`.

    The function gets the op's arguments. It allocates what the op would, with `torch.empty` and its like, and returns
    what the op returns. Anywhere but under the trace this does nothing.
    """

    def register(rule: F) -> F:
        if unknown := sys.modules.get("memtwin.probes.trace.unknown"):
            unknown.describe(name, rule)
        return rule

    return register
