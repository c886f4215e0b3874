import threading
from dataclasses import replace

import pytest

from memtwin.errors import ProbeError
from memtwin.profile import RankProfile
from memtwin.validation.cases import find_cases
from memtwin.validation.run import validate
from memtwin.validation.summary import summarize

MIB = 2**20


def run_folder(path, **options):
    return validate(find_cases([str(path.parent)]), "trace", **options)


def test_each_way_to_fail_costs_no_other_case_its_result(sides, profile, case_file):
    for layers, name in enumerate(["good", "timed-out", "probe-defect", "twin-defect", "too-large"], start=1):
        path = case_file(f"{name}.yaml", {"--num-layers": layers})
    case_file("refused.yaml", {"--tensor-model-parallel-size": 3}, WORLD_SIZE=3)
    path.with_name("broken.yaml").write_text("MODEL_ARGS: [")

    def measure(job):
        match job.settings.num_layers:
            case 2:
                raise ProbeError("Rank 0 ran past the time limit.")
            case 3:
                raise OSError("no more processes")
            case 5:
                return replace(profile("trace"), ranks=[RankProfile(0, 0, out_of_memory_in_step=1)])
        return profile("trace")

    sides.measure = measure
    sides.estimate = lambda job: {}["rule"] if job.settings.num_layers == 4 else profile("twin")
    finished = []
    run = run_folder(path, on_result=finished.append)

    results = {result.case.name: result for result in run.results}
    assert len(finished) == len(results) == 7
    assert [name for name, result in results.items() if result.passed] == ["good"]
    assert "broken.yaml" in results["broken"].error
    assert "--tensor-model-parallel-size" in results["refused"].error
    assert "time limit" in results["timed-out"].error
    assert results["probe-defect"].error == "The probe crashed with OSError: no more processes"
    assert results["twin-defect"].error == "The twin crashed with KeyError: 'rule'"
    assert results["twin-defect"].measured == profile("trace")
    assert "out of memory" in results["too-large"].comparison.failures[0].problem
    assert not run.passed
    assert not run.probe_never_ran
    assert set(summarize(run).checks.query("not passed")["case"]) == results.keys() - {"good"}


def test_every_slot_is_used_and_closed(sides, profile, case_file):
    both = threading.Barrier(2, timeout=30)

    def measure(job):
        both.wait()
        return profile("trace")

    sides.measure = measure
    assert run_folder(case_file(VARIANTS={name: {} for name in "abcd"})).passed
    assert sides.open_slots == set()


@pytest.mark.parametrize(("used", "given"), [("h200", "h200"), ("NVIDIA L40S", "a100")])
def test_the_twin_gets_the_probes_version_gpu_and_ranks(sides, profile, case_file, used, given):
    sides.measure = lambda job: replace(profile("cuda", (0, 1)), gpu=used)
    run_folder(case_file(WORLD_SIZE=2, GPU="a100"))
    ((job, ranks),) = sides.estimated
    assert (job.megatron_version, job.gpu, ranks) == ("0.19", given, [0, 1])


def test_summary_puts_the_worst_first_and_lets_nothing_cancel(sides, profile, case_file):
    def estimate(job):
        kept = {1: 100, 2: 103, 4: 97, 8: 106}[job.world_size] * MIB
        # The norm's error is the larger as a percentage, but within the slack.
        modules = {"decoder.layers.0.mlp": {"activation_bytes": kept}, "decoder.layers.0.norm": {"activation_bytes": 0}}
        return profile("twin", modules=modules)

    sides.estimate = estimate
    variants = {f"dp{size}": {"WORLD_SIZE": size} for size in (1, 2, 8)}
    variants["tp2"] = {"WORLD_SIZE": 4, "MODEL_ARGS": {"--tensor-model-parallel-size": 2}}
    summary = summarize(run_folder(case_file(VARIANTS=variants)))

    worst = summary.module_types.iloc[0]
    assert (worst.module_type, worst.cases, worst.passed, worst.activation_case) == ("MLP", 4, False, "tiny-dp8")
    assert worst.activation_error == pytest.approx(0.02)
    assert summary.module_types.passed.tolist() == [False, True, True, True, True]
    assert summary.module_types.set_index("module_type").cases["ModuleList"] == 0
    assert summary.parallel.parallel.tolist() == ["DP8", "DP2", "TP2 DP2", "1 GPU"]
    assert summary.ranks.case.tolist() == ["tiny-dp8", "tiny-dp2", "tiny-tp2", "tiny-dp1"]
    assert summary.ranks.activation_module_type.tolist() == ["MLP", "MLP", "MLP", "Norm"]
    crossed = summary.module_types_by_parallel.query("not passed")
    assert crossed.activation_error.tolist() == pytest.approx([0.02, 0.01, -0.01])
