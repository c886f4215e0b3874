"""What can come of a case. docs/validation.md explains each."""

from collections.abc import Iterable
from enum import StrEnum


class Status(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"
    UNEXPECTED_PASS = "unexpected pass"
    EXPECTED_FAILURE = "expected failure"
    SKIPPED = "skipped"
    NOT_RUN = "not run"
    REFUSED = "refused"


FAILING = (Status.FAIL, Status.ERROR, Status.UNEXPECTED_PASS)
"""Any of these fails a run."""
UNJUDGED = (Status.SKIPPED, Status.NOT_RUN, Status.REFUSED)
"""Neither a pass nor a failure."""


def nothing_judged(statuses: Iterable[Status]) -> bool:
    """Whether there are cases, and all were skipped or not run. Such a run proves nothing, and so fails."""
    found = set(statuses)
    return bool(found) and found.issubset(UNJUDGED)
