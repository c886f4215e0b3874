import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from memtwin.errors import InputError
from memtwin.validation.cases import find_cases, read_cases

ROOT = Path(__file__).parents[2]


def names(*patterns):
    return [case.name for case in find_cases([str(pattern) for pattern in patterns])]


@pytest.fixture(scope="module")
def jobs():
    return [case.job() for case in find_cases() if case.system == "megatron"]


def test_builtin_cases_are_many_distinct_and_fully_modelled(jobs):
    assert len({repr((job.flags, job.world_size, job.gpu)) for job in jobs}) == len(jobs) >= 40
    assert [job.unmodelled for job in jobs if job.unmodelled] == []


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("params_dtype", {"bf16", "fp16", "fp32"}),
        ("transformer_impl", {"transformer_engine", "local"}),
        ("attention_backend", {"fused", "flash", "unfused"}),
        ("cp_comm_type", {("p2p",), ("a2a",), ("all_gather",)}),
        ("cross_entropy_fusion_impl", {"native", "te"}),
        ("recompute_granularity", {"full", "selective"}),
        ("recompute_method", {"uniform", "block"}),
        ("num_distributed_optimizer_instances", {1, 2}),
        *((name, {True, False}) for name in ("qk_layernorm", "squared_relu", "use_precision_aware_optimizer")),
    ],
)
def test_builtin_cases_sweep_the_settings(jobs, setting, values):
    assert values <= {getattr(job.settings, setting) for job in jobs}


def test_names_globs_and_file_stems_select_each_case_once():
    assert names("gpt2-124m-pp2") == ["gpt2-124m-pp2"]
    assert names("gpt2-1.5b") == names("gpt2-1.5b-dp8", "gpt2-1.5*") == ["gpt2-1.5b-dp8", "gpt2-1.5b-pp2-vp2"]


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match="Did you mean gpt2-124m-pp2"):
        names("gpt2-124m-pp3")


def test_files_folders_and_globs_of_files(case_file):
    folder = case_file("a.yaml").parent
    case_file("run7/model_config.yaml", TEST_TYPE="regular")
    (folder / "notes.txt").write_text("not a case")
    assert names(folder) == names(folder / "a.yaml", folder) == ["a", "run7"]
    assert names(folder / "*.yaml") == ["a"]
    assert find_cases([str(folder)])[1].job().settings.num_layers == 4


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no"):
        names(tmp_path)


def test_namesakes_are_told_apart(case_file):
    first, second = case_file("one/a.yaml"), case_file("two/a.yaml")
    assert names(first, second) == [f"a ({first})", f"a ({second})"]


def test_a_variant_overrides_the_file(case_file):
    wide = {"WORLD_SIZE": 2, "GPU": "A100", "MODEL_ARGS": {"--hidden-size": 512, "--bf16": False}}
    cases = read_cases(case_file(VARIANTS={"wide": wide, "base": {}}))
    assert [case.name for case in cases] == ["tiny-wide", "tiny-base"]
    jobs = [case.job() for case in cases]
    assert [(job.world_size, job.gpu, job.settings.hidden_size, job.settings.params_dtype) for job in jobs] == [
        (2, "a100", 512, "fp32"),
        (1, "h100", 256, "bf16"),
    ]


def test_cases_ignore_the_shell(case_file, monkeypatch):
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    assert "NVTE_FUSED_ATTN" not in read_cases(case_file())[0].job().env


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"SCHEMA": 3}, "Upgrade memtwin"),
        ({"WORLD_SIZE": "eight"}, "WORLD_SIZE is 'eight'"),
        ({"GPUS": "a100"}, "Did you mean GPU"),
        ({"GPU": "v100"}, "v100"),
        ({"VARIANT": {}}, "Did you mean VARIANTS"),
        ({"VARIANTS": ["a"]}, "VARIANTS must map"),
        ({"VARIANTS": {"a": {"--swiglu": True}}}, "variant a: --swiglu belongs under MODEL_ARGS"),
        ({"VARIANTS": {"a": {"FLAGS": {}}}}, "unknown key FLAGS"),
        ({"VARIANTS": {"a": {"MODEL_ARGS": "--swiglu"}}}, "MODEL_ARGS must be a mapping"),
    ],
)
def test_a_bad_case_is_found_and_explains_itself_when_run(case_file, keys, message):
    (case,) = find_cases([str(case_file(**keys))])
    with pytest.raises(InputError, match=message):
        case.job()


def test_yaml_merges_work_and_a_repeated_variant_is_refused(tmp_path):
    path = tmp_path / "merged.yaml"
    text = "MODEL_ARGS: {--seed: 1}\nVARIANTS:\n  no: &two {WORLD_SIZE: 2}\n  1.10: {<<: *two}\n"
    path.write_text(text)
    assert [(case.name, case.config["WORLD_SIZE"]) for case in read_cases(path)] == [
        ("merged-no", "2"),
        ("merged-1.10", "2"),
    ]
    path.write_text(f"{text}  no:\n")
    assert read_cases(path)[0].problem == f"{path}, line 5: no is given twice."


def test_a_wheel_built_from_the_sdist_has_the_cases_and_the_recorded_runs(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--directory", tmp_path, "--target"]
    subprocess.run([*build, "sdist"], cwd=ROOT, check=True, capture_output=True)
    shutil.unpack_archive(next(tmp_path.glob("*.tar.gz")), tmp_path / "source", filter="data")
    subprocess.run([*build, "wheel"], cwd=next(tmp_path.glob("source/*")), check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    code = "from memtwin.validation.cases import *\n"
    code += "print(builtin_folder(), *(case.name for case in find_cases()), sep='\\n')"
    listed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True).splitlines()
    assert listed == [str(tmp_path / "site/memtwin/builtin_cases"), *names()]

    without_torch = "import sys; sys.modules.update(torch=None, megatron=None); from memtwin.cli import main; main()"
    command = [sys.executable, "-c", without_torch, "validate", "--probe", "recorded", "--out", tmp_path / "out"]
    subprocess.run(command, cwd=tmp_path / "site", check=True, capture_output=True)
    assert (tmp_path / "out/latest/cases.csv").read_text().count("\nrecorded,") >= 370


@pytest.mark.parametrize(
    ("file", "status", "message"), [("gpt2-124m.yaml", 0, "VARIANTS"), ("deepspeed-llama.yaml", 0, "VARIANTS")]
)
def test_estimate_says_what_it_leaves_of_a_case_file(run_cli, file, status, message):
    result = run_cli("estimate", Path(__file__).parents[2] / "cases" / file)
    assert (result.exit_code, message in result.stderr) == (status, True)
