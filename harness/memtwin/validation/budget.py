"""Makes the most of a limited time: which cases go first, and when no further one starts."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median

from memtwin import systems
from memtwin.parallel import parallel_label
from memtwin.probes import launch
from memtwin.profile import Profile
from memtwin.validation.cases import Case

_PATIENCE_SECONDS = 600


class Budget:
    """Counts from its making. The first case always starts, and one that has started runs to its end."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds
        self._durations: list[float] = []
        self._has_started = False

    def spent(self, seconds: float) -> None:
        """Note how long a measurement took."""
        self._durations.append(seconds)

    def allows_another(self) -> bool:
        """Whether a case of the usual length would end in time. Under `torchrun` all processes get one answer."""
        late = self._has_started and time.monotonic() + median(self._durations or [0]) > self._end
        self._has_started = True
        if launch.size() == 1:
            return not late
        objections = [Profile("late", "", ())] if late else []
        return not launch.share(launch.next_round(), objections, patience=_PATIENCE_SECONDS)


def widest_first(cases: Sequence[Case]) -> list[Case]:
    """Each next case adds the most module types and settings that those before it lack."""
    return [cases[index] for index in _cover({index: _features(case) for index, case in enumerate(cases)})]


def _cover(features: Mapping[int, frozenset[str]]) -> list[int]:
    waiting, order = dict(features), []
    covered: set[str] = set()
    while waiting:
        if all(own <= covered for own in waiting.values()):
            covered.clear()  # Everything was seen once, so a second round begins.
        best = max(waiting, key=lambda index: len(waiting[index] - covered))
        covered |= waiting.pop(best)
        order.append(best)
    return order


def _features(case: Case) -> frozenset[str]:
    """Module types by the twin's account, kinds of parallelism, and flags with the choices made in them."""
    features = {case.system}
    # What is wrong with a case is reported when its turn comes.
    with suppress(Exception):
        job = case.job()
        features |= {word.rstrip("0123456789") for word in parallel_label(job.parallel).split()}
        features |= {row.type for rank in systems.estimate(job).ranks for row in rank.modules or ()}
        features.update(systems.system_of(job).features(job))
    return frozenset(features)
