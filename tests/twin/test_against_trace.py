"""The twin against real Megatron and TE code. MEMTWIN_SEEDS=START:STOP draws other or more jobs."""

import os

import pytest
from random_jobs import random_job, random_sparse_job

from memtwin import compare, estimate
from memtwin.analysis.summary import summarize
from memtwin.analysis.validate import validate
from memtwin.cases import find_cases
from memtwin.twin.modules import mlp

pytestmark = pytest.mark.probe

SEEDS = range(*map(int, os.environ.get("MEMTWIN_SEEDS", "0:20").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", [random_job, random_sparse_job])
def test_a_random_job_is_within_the_tolerances(tracer, installed, draw, seed):
    job, text, rank = draw(seed, installed)
    assert compare(estimate(job, [rank]), tracer.measure(job, [rank])).failures == [], f"--rank {rank} {text}"


def test_the_report_names_the_module_type_with_a_planted_error(monkeypatch):
    def forgetful_squared_relu(tape, x):
        return tape.op(x.size, x)

    monkeypatch.setattr(mlp, "squared_relu", forgetful_squared_relu)
    run = validate(find_cases(["nemotron4-15b-4layers"])[:1], "trace")
    module_types = summarize(run).module_types
    assert not run.passed
    assert list(module_types[~module_types.passed].module_type) == ["MLP"]
    assert module_types.iloc[0].activation_error == pytest.approx(-0.5)
