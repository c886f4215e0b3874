"""The twin against real Megatron and TE code. `nox -s random` draws more jobs, from a fresh seed."""

import pytest
import random_jobs
from random_session import Judge, worker_of

from memtwin import estimate, load_job
from memtwin.megatron.twin.modules import mlp
from memtwin.validation.cases import find_cases
from memtwin.validation.run import validate
from memtwin.validation.summary import summarize

pytestmark = pytest.mark.probe


SEEDS = range(36)
KNOWN_MISSES = {28: "the twin only approximates what fine-grained offload fetches ahead in step 1 of a pipeline"}


def in_order_of_workers():
    seeds = sorted(SEEDS, key=lambda seed: worker_of(random_jobs.draw(seed)[0]))
    marks = {seed: pytest.mark.xfail(strict=True, reason=cause) for seed, cause in KNOWN_MISSES.items()}
    return [pytest.param(seed, marks=marks.get(seed, ())) for seed in seeds]


@pytest.mark.parametrize("seed", in_order_of_workers())
def test_a_random_job_is_within_the_tolerances(tracer, seed):
    judge = Judge(tracer)
    drawn = random_jobs.draw(seed, **judge.stack)
    outcome = judge.judge(*drawn)
    if "cannot run here" in outcome.details:
        pytest.skip(outcome.details["cannot run here"])
    assert outcome == ("within", {}), random_jobs.command(*drawn)[1]


def test_a_stage_that_ends_in_one_offloading_layer_is_traced(tracer, installed):
    flags = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --global-batch-size 4"
    (case,) = find_cases(["llama3-8b-4layers-flash"])
    job = load_job(
        case.config,
        flags=f"{flags} --fine-grained-activation-offloading --offload-modules core_attn attn_proj".split(),
        world_size=2,
        megatron_version=installed,
    )
    measured = tracer.measure(job, [1])
    assert any("Chunk mismatch" in warning for warning in measured.warnings)
    assert estimate(job, [1]).ranks[0].peak_bytes == pytest.approx(measured.ranks[0].peak_bytes, rel=0.01)


@pytest.mark.parametrize("case", ["gpt2-124m", "deepseek-v3-4layers*mtp*", "mixtral-8x7b-2layers*"])
def test_parameters_are_registered_in_the_real_models_order(tracer, installed, case):
    job = find_cases([case])[0].job(versions={"megatron": installed})
    rank = job.world_size - 1
    twin, real = (profile.ranks[0].modules for profile in (estimate(job, [rank]), tracer.measure(job, [rank])))
    assert [(row.path, row.parameters) for row in twin if row.parameters] == [
        (row.path, row.parameters) for row in real if row.parameters
    ]


def test_the_report_names_the_module_type_with_a_planted_error(monkeypatch):
    def wasteful_squared_relu(tape, x):
        return tape.op(x.size, x, saves=(x, tape.storage(x.size)))

    monkeypatch.setattr(mlp, "squared_relu", wasteful_squared_relu)
    run = validate(find_cases(["nemotron4-15b-4layers"])[:1], "trace")
    module_types = summarize(run).module_types
    assert not run.passed
    # The forward peaks of the modules around it are off too, but the report puts it first.
    assert list(module_types[module_types.activation_error.abs() > 0.001].module_type) == ["MLP"]
    assert (module_types.iloc[0].module_type, module_types.iloc[0].activation_error) == ("MLP", pytest.approx(1))
