"""Runs the probe and the twin on each case. Whatever goes wrong with one case stays in its result."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from queue import SimpleQueue

from memtwin import systems
from memtwin.analysis.compare import Comparison, compare
from memtwin.analysis.labels import parallel_label
from memtwin.cases import Case
from memtwin.errors import MemtwinError, ProbeError
from memtwin.job import GPUS
from memtwin.profile import Profile


@dataclass(slots=True)
class CaseResult:
    """What came of one case, as far as it got."""

    case: Case
    job: systems.AnyJob | None = None
    measured: Profile | None = None
    estimate: Profile | None = None
    comparison: Comparison | None = None
    error: str | None = None
    """Why there is no comparison."""
    probe_failed: bool = False
    seconds: float = 0.0

    @property
    def passed(self) -> bool:
        return self.comparison is not None and self.comparison.passed

    @property
    def status(self) -> str:
        return "error" if self.error else "pass" if self.passed else "fail"

    @property
    def parallel(self) -> str | None:
        return parallel_label(self.job.parallel) if self.job else None

    @property
    def warnings(self) -> list[str]:
        sources = (source.warnings for source in (self.job, self.measured, self.estimate) if source)
        return list(dict.fromkeys(warning for warnings in sources for warning in warnings))


@dataclass(frozen=True, slots=True)
class Run:
    """One validation: its results in the order of the cases."""

    evidence: str
    results: Sequence[CaseResult]
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results)

    @property
    def probe_never_ran(self) -> bool:
        return any(result.probe_failed for result in self.results) and not self._measurements

    @property
    def gpus(self) -> list[str]:
        return sorted({profile.gpu for profile in self._measurements})

    @property
    def versions(self) -> Mapping[str, str]:
        return {name: version for profile in self._measurements for name, version in profile.versions.items()}

    @property
    def _measurements(self) -> list[Profile]:
        return [result.measured for result in self.results if result.measured]


def validate(
    cases: Sequence[Case],
    probe: str = "auto",
    *,
    time_limit: float = 600,
    finished: Mapping[str, Profile] | None = None,
    on_result: Callable[[CaseResult], None] = lambda result: None,
) -> Run:
    """Measure, estimate and compare every case, on as many probers as the machine has room for.

    A case whose name is in `finished` takes its measurement from there. `on_result` is called in the caller's thread
    as each case ends. Raises ProbeError if the probe cannot start.
    """
    evidence, _ = systems.choose_for_all(probe, (case.system for case in cases))
    run = Run(evidence, [CaseResult(case, measured=(finished or {}).get(case.name)) for case in cases])
    idle: SimpleQueue[systems.Probers] = SimpleQueue()

    def work(result: CaseResult) -> CaseResult:
        prober = idle.get()
        try:
            _run_case(result, prober)
        finally:
            idle.put(prober)
        return result

    slots = min(systems.slots(evidence, cases[0].system), len(cases)) if cases else 1
    with ExitStack() as stack:
        for slot in range(slots):
            idle.put(stack.enter_context(systems.Probers(evidence, slot, time_limit)))
        pool = ThreadPoolExecutor(slots)
        # On Ctrl-C no further case starts, and closing the probers ends those that run.
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        for future in as_completed([pool.submit(work, result) for result in run.results]):
            on_result(future.result())
    return run


def compare_stored(case: Case, measured: Profile) -> CaseResult:
    """Hold today's twin against a measurement that is at hand. Needs neither torch nor a GPU."""
    result = CaseResult(case, measured=measured)
    _run_case(result, None)
    return result


def _run_case(result: CaseResult, prober: systems.Probers | None) -> None:
    case, start = result.case, time.monotonic()
    step = "case"
    try:
        if result.measured is None:
            assert prober
            result.job = case.job()
            step = "probe"
            result.measured = prober.measure(result.job)
        step, measured = "twin", result.measured
        job = case.job(gpu=measured.gpu if measured.gpu in GPUS else None, versions=measured.versions)
        result.job = result.job or job
        estimate = systems.estimate(job, [rank.rank for rank in measured.ranks])
        result.estimate, result.comparison = estimate, compare(estimate, measured)
    except MemtwinError as error:
        result.error, result.probe_failed = str(error), isinstance(error, ProbeError)
    except Exception as error:  # A defect, but one that must not cost the other cases their results.
        result.error = f"The {step} crashed with {type(error).__name__}: {error}"
    result.seconds = time.monotonic() - start
