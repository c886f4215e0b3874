"""Chooses and opens the probes of a validation, whose cases may be of several systems."""

from collections.abc import Iterable
from contextlib import ExitStack

from memtwin import probes
from memtwin.errors import MemtwinError
from memtwin.probes.targets import TARGETS
from memtwin.profile import Profile
from memtwin.systems import DEFAULT, SYSTEMS, AnyJob, system_name


def choose_for_all(probe: str, systems: Iterable[str]) -> tuple[str, dict[str, str]]:
    """The one probe of a run, and the systems that it leaves out, each with the reason.

    The first system in the table that can be measured decides what `auto` comes to.
    """
    wanted = set(systems)
    chosen, problems = None, dict[str, MemtwinError]()
    for system in [system for system in SYSTEMS if system in wanted] or [DEFAULT]:
        try:
            chosen = probes.choose(chosen or probe, TARGETS[system])
        except MemtwinError as problem:
            problems[system] = problem
    if chosen is None:
        raise next(iter(problems.values()))
    return chosen, {system: str(problem) for system, problem in problems.items()}


class Probers(ExitStack):
    """Measures jobs of any system one after another. Use one per thread, each with its own `slot`."""

    def __init__(self, probe: str, slot: int, time_limit: float) -> None:
        super().__init__()
        self._options = probe, slot, time_limit
        self._open: dict[str, probes.Prober] = {}

    def measure(self, job: AnyJob) -> Profile:
        system = system_name(job)
        if system not in self._open:
            self._open[system] = self.enter_context(probes.Prober(*self._options, TARGETS[system]))
        return self._open[system].measure(job)
