"""From a job to its estimate and its verdict."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from memtwin.profile import Profile
from memtwin.system_job import SystemJob
from memtwin.systems import AnyJob, system_of

if TYPE_CHECKING:
    from memtwin.fit.diagnosis import Diagnosis
    from memtwin.fit.routing import Routing
    from memtwin.fit.savings import Reload, Saving
    from memtwin.fit.verdict import Verdict
    from memtwin.history.calibration import Calibrated


class Assessment(NamedTuple):
    profile: Profile
    verdict: "Verdict | None"
    """None for a system that gives none."""
    savings: Sequence["Saving"]
    """What would help a job that does not fit for certain."""
    routing: "Routing | None"
    calibrated: "Calibrated | None"
    diagnosis: "Diagnosis | None" = None
    """For the job of a log that ends with an out-of-memory error."""

    def to_dict(self) -> dict[str, Any]:
        """The object that `estimate --json` prints."""
        content = (self.calibrated or self.profile).to_dict()
        if self.verdict:
            content["fit"] = self.verdict.to_dict() | {"savings": [saving.to_dict() for saving in self.savings]}
        if self.routing:
            content["routing"] = self.routing.to_dict()
        if self.diagnosis:
            content["out_of_memory"] = self.diagnosis.to_dict()
        return content


def assess(
    job: AnyJob,
    ranks: Sequence[int] | None = None,
    *,
    calibration: str | os.PathLike[str] | None = None,
    all_factors: bool = False,
    reload: "Reload | None" = None,
) -> Assessment:
    """Estimate a job, say whether it fits, and find what would help if it may not.

    `calibration` is a file that `memtwin calibrate` wrote, and `all_factors` applies even its doubtful ones.
    Savings are tried on top of the job's own flags, unless `reload` is given: it reads the job's source again with
    further flags, and so assumes anew what that leaves open.
    """
    system, calibrated = system_of(job), None
    profile = raw = system.estimate(job, ranks)
    if calibration:
        from memtwin.history.calibration import apply_calibration
        from memtwin.megatron.job import Job

        calibrated = apply_calibration(Path(calibration), raw, all_factors=all_factors)
        profile, factors = calibrated.profile, calibrated.rank_factors
        if isinstance(job, Job):
            job, load = replace(job, factors=factors), reload
            reload = load and (lambda flags: replace(load(flags), factors=factors))
    verdict = system.judge(job, raw)
    savings: Sequence[Saving] = ()
    if verdict and not verdict.has_room:
        every_stage = system.estimate(job, None) if ranks else raw
        savings = system.savings(job, every_stage, reload)
    diagnosis = None
    if not isinstance(job, SystemJob) and (run := job.failed_run) and run.failure:
        from memtwin.fit.diagnosis import diagnose
        from memtwin.fit.verdict import lacking

        if lacking(run, job) > 0:
            diagnosis = diagnose(run.failure, replace(run, gpu_memory_bytes=job.gpu_memory_bytes))
    return Assessment(profile, verdict, savings, system.routing(job, raw), calibrated, diagnosis)
