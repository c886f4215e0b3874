"""The first release's Python interface. Its docs showed no import but `import memtwin`."""

import inspect
import json
from pathlib import Path

import pytest
from released_surface import SURFACE, attributes, lacking, lost

import memtwin

PYTHON = SURFACE["python"]
CONFIG = "golden/model_config.yaml"
FLAGS = """
    --tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 2 --pipeline-model-parallel-size 2
    --num-layers 12 --num-layers-per-virtual-pipeline-stage 3 --global-batch-size 16 --disable-bias-linear
    --num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --moe-layer-freq 2
    --recompute-granularity selective --recompute-modules core_attn --group-query-attention --num-query-groups 4
"""


def stored_trace():
    return json.loads(Path("measure.json").read_bytes())


@pytest.fixture
def job():
    return memtwin.load_job(
        source=CONFIG,
        system="megatron",
        flags=FLAGS.split(),
        world_size=16,
        gpu="a100",
        gpu_memory=40,
        megatron_version="0.21",
        environ={"NVTE_FUSED_ATTN": "1"},
    )


def test_the_public_names_remain():
    for name in PYTHON["names"]:
        assert name in memtwin.__all__
        assert callable(getattr(memtwin, name)), name
    assert isinstance(memtwin.__version__, str)


@pytest.mark.parametrize("name", PYTHON["signatures"])
def test_a_function_takes_its_arguments_by_position_and_by_name(name):
    required, defaults = PYTHON["signatures"][name]["required"], PYTHON["signatures"][name]["defaults"]
    signature = inspect.signature(getattr(memtwin, name))
    arguments = {parameter: parameter for parameter in [*required, *defaults]}
    assert signature.bind(*arguments).arguments == arguments
    assert signature.bind(**arguments).arguments == arguments
    fewest = signature.bind(*required)
    fewest.apply_defaults()
    assert {parameter: fewest.arguments[parameter] for parameter in defaults} == defaults


def test_a_job_keeps_its_attributes(job):
    assert isinstance(job, memtwin.Job)
    assert lacking(PYTHON["Job"], [job], attributes, "job") == []
    assert job.layers == ((3, 3), (3, 3))
    assert job.flags["--num-layers"] == ("12",)
    assert job.env["NVTE_FUSED_ATTN"] == "1"


def test_parallel_keeps_its_methods(job):
    assert {method: getattr(job.parallel, method)(13) for method in PYTHON["rank 13"]} == PYTHON["rank 13"]
    assert job.parallel.select(None) == [0, 8]


def test_a_job_comes_from_a_path_a_mapping_or_flags_alone():
    job = memtwin.load_job(Path(CONFIG))
    flags = [word for flag, values in job.flags.items() for word in (flag, *values)]
    assert (job.world_size, job.gpu, job.megatron_version) == (1, "h100", None)
    assert memtwin.load_job(flags=flags).settings == job.settings
    assert memtwin.load_job({"MODEL_ARGS": dict(job.flags)}).settings == job.settings


def test_the_built_in_models_and_the_versions_of_megatron_are_still_known():
    for model in SURFACE["models"]:
        assert memtwin.load_job(model).settings.num_layers > 0
    for version in SURFACE["megatron versions"]:
        assert memtwin.load_job(CONFIG, megatron_version=version).megatron_version == version


@pytest.mark.parametrize(
    ("system", "source", "flags"),
    [
        ("deepspeed", "llama.json", "--deepspeed ds_config.json --seq-length 128"),
        ("fastertransformer", "gpt2.json", "--tensor-para-size 2"),
    ],
)
def test_a_job_of_another_system_keeps_its_attributes(system, source, flags):
    job = memtwin.load_job(
        source, system=system, flags=flags.split(), world_size=2, gpu="a100", gpu_memory=40, environ={}
    )
    assert lacking(PYTHON["job of another system"], [job], attributes, "job") == []
    assert memtwin.estimate(job).system == system


def test_a_profile_keeps_its_attributes():
    estimate = memtwin.estimate(memtwin.load_job(CONFIG, world_size=2), [1])
    assert isinstance(estimate, memtwin.Profile)
    assert [rank.rank for rank in estimate.ranks] == [1]
    assert lacking(PYTHON["Profile"], [estimate], attributes, "estimate") == []
    assert lacking(SURFACE["shapes"]["estimate"], [estimate.to_dict()]) == []
    assert lacking(SURFACE["shapes"]["rank"], [estimate.ranks[0].to_dict()]) == []

    trace = memtwin.Profile.from_dict(stored=stored_trace())
    assert lacking(PYTHON["Profile"], [trace], attributes, "trace") == []
    assert lacking(PYTHON["Profile of a trace"], [trace], attributes, "trace") == []


def test_a_program_can_make_a_profile():
    fields = {"evidence": "cuda", "gpu": "h200", "ranks": [], "versions": {"torch": "2.11"}}
    assert memtwin.Profile("cuda", "h200", []).system == "megatron"
    fields |= {"unmodelled": ["--spec"], "warnings": ["Mine."], "system": "fastertransformer", "largest_batch": 3}
    assert lost(fields, memtwin.Profile(**fields).to_dict()) == []
    assert lost(fields, memtwin.Profile(*fields.values()).to_dict()) == []


def test_a_comparison_keeps_its_attributes():
    doubled = stored_trace()
    doubled["ranks"][0]["peak_bytes"] *= 2
    comparison = memtwin.compare(memtwin.estimate(memtwin.load_job(CONFIG)), memtwin.Profile.from_dict(doubled))
    assert lacking(PYTHON["comparison"], [comparison], attributes, "comparison") == []


def test_bad_input_and_a_probe_that_cannot_run_raise_memtwin_error():
    with pytest.raises(memtwin.MemtwinError) as bad_input:
        memtwin.load_job("no-such-file.yaml")
    with pytest.raises(memtwin.MemtwinError) as no_probe:
        memtwin.measure(memtwin.load_job(CONFIG), "trace", [0], 30)
    assert (bad_input.value.exit_status, no_probe.value.exit_status) == (2, 3)
