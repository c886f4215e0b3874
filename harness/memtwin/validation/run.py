"""Runs the probe and the twin on each case. Whatever goes wrong with one case stays in its result."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any

from memtwin import probes
from memtwin.errors import CannotRunHere, InputError, MemtwinError, ProbeError
from memtwin.gpus import GPUS
from memtwin.megatron import script
from memtwin.parallel import parallel_label
from memtwin.probes.targets import TARGETS
from memtwin.profile import Profile
from memtwin.systems import SYSTEMS, AnyJob, System, system_of
from memtwin.text import figure, limit, percent
from memtwin.validation.budget import Budget, widest_first
from memtwin.validation.cases import Case
from memtwin.validation.compare import Check, Comparison, compare_within, tolerance_of
from memtwin.validation.kinds import kind_of
from memtwin.validation.labels import setting_label, version_labels
from memtwin.validation.probers import Probers, choose_for_all
from memtwin.validation.status import FAILING, Status, nothing_judged


@dataclass(slots=True)
class CaseResult:
    """What came of one case, as far as it got."""

    case: Case
    job: AnyJob | None = None
    measured: Profile | None = None
    estimate: Profile | None = None
    comparison: Comparison | None = None
    error: str | None = None
    """What went wrong, so that there is no comparison."""
    probe_failed: bool = False
    seconds: float = 0.0
    skipped: str | None = None
    """Why this machine cannot run the case."""
    not_run: str | None = None
    """Why the case was not started."""

    @property
    def status(self) -> Status:
        if self.case.refusal:
            return Status.REFUSED
        if self.skipped:
            return Status.SKIPPED
        if self.not_run:
            return Status.NOT_RUN
        if self.error or not self.comparison:
            return Status.ERROR
        expected = self.case.recorded and self.case.recorded.expected_failure
        if not expected:
            return Status.PASS if self.comparison.passed else Status.FAIL
        if self.comparison.passed:
            return Status.UNEXPECTED_PASS
        failures = self.comparison.failures
        has_peak = any(check.quantity == "peak_bytes" for check in self.comparison.checks)
        peak = "peak_bytes" if has_peak else "first_step_peak_bytes"
        known = all(
            check.quantity.endswith("_bytes") and expected.covers(check.error or 0, check.quantity == peak)
            for check in failures
        )
        return Status.EXPECTED_FAILURE if known else Status.FAIL

    @property
    def passed(self) -> bool:
        return self.status == Status.PASS

    @property
    def reason(self) -> str | None:
        """Why the case was skipped or not run, or how it stands to the failure that is expected of it."""
        expected = self.case.recorded and self.case.recorded.expected_failure
        if not expected or not self.comparison:
            return self.case.refusal or self.skipped or self.not_run
        if self.status == Status.EXPECTED_FAILURE:
            return expected.cause
        if self.status == Status.UNEXPECTED_PASS:
            return "It is within tolerance now. Take it out of memtwin/recorded/expected_failures.toml."
        peak, others = ("{:+g}% to {:+g}%".format(*limits) for limits in (expected.percent, expected.others))
        return f"It is expected to fail only by {peak} of its peak, and {others} of other figures."

    def __str__(self) -> str:
        """Its status, and why."""
        failures = [
            f"rank {check.rank}, {figure(check.module_type, check.quantity)}: "
            + (check.problem or f"error {percent(check.error)}, past {limit(check.tolerance or 0)}")
            for check in (self.comparison.failures if self.comparison else ())
        ]
        return "\n".join(filter(None, [f"{self.case.name}: {self.status}", self.error, self.reason, *failures]))

    @property
    def parallel(self) -> str | None:
        return setting_label(parallel_label(self.job.parallel), self.labels.get("recompute")) if self.job else None

    @property
    def labels(self) -> Mapping[str, str | None]:
        return system_of(self.job).labels(self.job) if self.job else {}

    @property
    def lacking_bytes(self) -> int | None:
        """The least that the GPU lacks, where a probe's figures show that the job does not fit it."""
        job, measured = self.job, self.measured
        if not (job and measured and self.comparison) or measured.evidence == "recorded" or job.gpu != measured.gpu:
            return None
        verdict = system_of(job).judge(job, measured)
        lacking = -verdict.headroom.high if verdict else measured.highest_peak_bytes - job.gpu_memory_bytes
        return lacking if lacking > 0 else None

    @property
    def guessed(self) -> Sequence[str]:
        """The ops of its script that the trace does not know."""
        return self.measured.unmodelled if self.measured and self.measured.script else ()

    @property
    def warnings(self) -> list[str]:
        sources = (source.warnings for source in (self.job, self.measured, self.estimate) if source)
        hints = [self.comparison.hint] if self.comparison and self.comparison.hint else []
        hints += [f"The trace guessed what {op} allocates." for op in self.guessed]
        return list(dict.fromkeys([*hints, *(warning for warnings in sources for warning in warnings)]))


@dataclass(frozen=True, slots=True)
class Run:
    """One validation: its results in the order of the cases."""

    evidence: str
    results: Sequence[CaseResult]
    started: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def passed(self) -> bool:
        return not self.nothing_judged and not any(result.status in FAILING for result in self.results)

    @property
    def nothing_judged(self) -> bool:
        return nothing_judged(result.status for result in self.results)

    @property
    def probe_never_ran(self) -> bool:
        return any(result.probe_failed for result in self.results) and not self._measurements

    @property
    def gpus(self) -> list[str]:
        return sorted({profile.gpu for profile in self._measurements})

    @property
    def versions(self) -> Mapping[str, str]:
        return version_labels(profile.versions for profile in self._measurements)

    @property
    def systems(self) -> list[System[Any]]:
        names = {result.case.system for result in self.results}
        return [row() for name, row in SYSTEMS.items() if name in names]

    @property
    def _measurements(self) -> list[Profile]:
        return [result.measured for result in self.results if result.measured]


def validate(
    cases: Sequence[Case],
    probe: str = "auto",
    *,
    time_limit: float = 600,
    finished: Mapping[str, Profile] | None = None,
    budget: Budget | None = None,
    on_result: Callable[[CaseResult], None] = lambda result: None,
) -> Run:
    """Measure, estimate and compare every case, on as many probers as the machine has room for.

    A case whose name is in `finished` takes its measurement from there. `on_result` is called in the caller's thread
    as each case ends. Under a `budget` the widest cases go first. Raises ProbeError if the probe cannot start.
    """
    evidence, lacking = choose_for_all(probe, (case.system for case in cases))
    results = {
        case.name: CaseResult(case, measured=(finished or {}).get(case.name), skipped=lacking.get(case.system))
        for case in cases
    }
    run = Run(evidence, list(results.values()))
    runnable = [case for case in cases if case.system not in lacking and not case.refusal]
    idle: SimpleQueue[Probers] = SimpleQueue()

    def work(result: CaseResult) -> CaseResult:
        measuring = result.measured is None
        if budget and measuring and not budget.allows_another():
            result.not_run = f"The budget of {budget.seconds:g} s left no time for it."
            return result
        prober = idle.get()
        try:
            _run_case(result, prober)
        finally:
            idle.put(prober)
        if budget and measuring and (result.measured or result.probe_failed):
            budget.spent(result.seconds)
        return result

    for result in (result for result in run.results if result.skipped or result.case.refusal):
        on_result(result)
    slots = min(probes.slots(evidence, TARGETS[runnable[0].system]), len(runnable)) if runnable else 1
    order = widest_first(runnable) if budget else runnable
    with ExitStack() as stack:
        for slot in range(slots):
            idle.put(stack.enter_context(Probers(evidence, slot, time_limit)))
        pool = ThreadPoolExecutor(slots)
        # On Ctrl-C no further case starts, and closing the probers ends those that run.
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        for future in as_completed([pool.submit(work, results[case.name]) for case in order]):
            on_result(future.result())
    return run


def validate_recorded(cases: Iterable[Case]) -> Run:
    """Compare today's twin with recorded runs that ship with memtwin."""
    return Run("recorded", [compare_stored(case, case.recorded.measured) for case in cases if case.recorded])


def compare_stored(case: Case, measured: Profile) -> CaseResult:
    """Compare today's twin with a measurement that is at hand. Needs neither torch nor a GPU."""
    result = CaseResult(case, measured=measured)
    _run_case(result, None)
    return result


def _run_case(result: CaseResult, prober: Probers | None) -> None:
    case, start = result.case, time.monotonic()
    step = "case"
    try:
        if result.measured is None:
            assert prober
            job = case.script_job() if case.script else case.job()
            step, result.job = "probe", None if case.script else job
            result.measured = prober.measure(job)
        step, measured = "twin", result.measured
        if case.script:
            _judge_script(result, measured)
        else:
            _judge(result, measured)
    except CannotRunHere as error:
        result.skipped = str(error)
    except MemtwinError as error:
        result.error, result.probe_failed = str(error), isinstance(error, ProbeError)
    except Exception as error:  # A defect, but one that must not cost the other cases their results.
        result.error = f"The {step} crashed with {type(error).__name__}: {error}"
    result.seconds = time.monotonic() - start


def compare_case(case: Case, estimate: Profile, measured: Profile) -> Comparison:
    """Under the tolerances of the evidence, but for those that the case sets itself."""
    comparison = compare_within(estimate, measured, tolerance_of(measured))
    own = ((check, case.tolerance_for(check.quantity)) for check in comparison.checks)
    checks = (check if tolerance is None else replace(check, tolerance=tolerance) for check, tolerance in own)
    return replace(comparison, checks=tuple(checks))


def _judge(result: CaseResult, measured: Profile) -> None:
    case = result.case
    job = result.job = _job_as_measured(case, measured)
    estimate = system_of(job).estimate(job, [rank.rank for rank in measured.ranks])
    if case.recorded:
        # There are no measured modules to set the twin's beside, and they would be most of the time and the file.
        estimate = replace(estimate, ranks=[replace(rank, modules=None) for rank in estimate.ranks])
        if case.recorded.whole_device and (verdict := system_of(job).judge(job, estimate)):
            ranks = zip(estimate.ranks, verdict.needs, strict=True)
            estimate = replace(estimate, ranks=[replace(rank, peak_bytes=need.total.low) for rank, need in ranks])
        result.comparison = _compare_recorded(job, estimate, measured)
    else:
        _require_room(job, estimate, measured)
        result.comparison = compare_case(case, estimate, measured)
    result.estimate = estimate


def _judge_script(result: CaseResult, measured: Profile) -> None:
    """A fork differs from the twin by design, so only a case with tolerances of its own is held against the twin."""
    case = result.case
    job = case.script_job(measured.gpu if measured.gpu in GPUS else None)
    result.job = script.job_as_run(job, measured)
    if case.tolerances:
        twin = script.twin_job(job, measured)
        result.estimate = system_of(twin).estimate(twin, [rank.rank for rank in measured.ranks])
        result.comparison = compare_case(case, result.estimate, measured)
        return
    problem = None if all(rank.peak_bytes for rank in measured.ranks) else "the script ran out of memory"
    checks = [Check(rank.rank, "peak_bytes", None, rank.peak_bytes, problem=problem) for rank in measured.ranks]
    result.comparison = Comparison(measured.evidence, checks)


def _job_as_measured(case: Case, measured: Profile) -> AnyJob:
    """The case's job on the stack and the GPU that really ran it."""
    own = case.job(versions=measured.versions)
    if measured.gpu == own.gpu:
        return own
    if measured.gpu not in GPUS:
        unknown = f"memtwin does not know the GPU {measured.gpu}, so the estimate is for {own.gpu}."
        return replace(own, warnings=(*own.warnings, unknown))
    try:
        return case.job(gpu=measured.gpu, versions=measured.versions)
    except InputError as error:
        raise CannotRunHere(str(error)) from error


def _require_room(job: AnyJob, estimate: Profile, measured: Profile) -> None:
    """Running out of memory counts against the twin only if the twin said that the job fits this GPU."""
    ran_out = any(rank.out_of_memory_in_step is not None for rank in measured.ranks)
    if ran_out and measured.evidence == "cuda" and job.gpu == measured.gpu:
        verdict = system_of(job).judge(job, estimate)
        if verdict and not verdict.has_room:
            answer = verdict.as_modelled
            raise CannotRunHere(f"The job ran out of memory on this {job.gpu}, where the twin's verdict is '{answer}'.")


def _compare_recorded(job: AnyJob, estimate: Profile, measured: Profile) -> Comparison:
    """A run that ran out of memory is judged by the peak that it did report, and by the twin's verdict."""
    comparison = compare_within(estimate, measured, kind_of(job).tolerance)
    checks = list(comparison.checks)
    for rank in measured.ranks:
        step = rank.out_of_memory_in_step
        if step is not None and (foreseen := system_of(job).judge(job, estimate)):
            expected = {"resident state": 1, "step 1": 1, "step 2": 2}.get(foreseen.fails_in or "")
            wrong = foreseen.has_room or expected not in (None, min(step, 2))
            said = foreseen.as_modelled + (f" in {foreseen.fails_in}" if foreseen.fails_in else "")
            problem = f"the run ran out of memory in step {step}, and the twin's verdict is '{said}'" if wrong else None
            checks.append(Check(rank.rank, "out_of_memory_in_step", expected, min(step, 2), 0.0, problem=problem))
    return replace(comparison, checks=tuple(checks))
