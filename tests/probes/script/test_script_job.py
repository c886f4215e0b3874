"""What reaches a training script of a job's file and flags."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from memtwin import MemtwinError, assess, load_job, probes
from memtwin.cli import main
from memtwin.errors import ProbeError
from memtwin.megatron.script import load_script
from memtwin.validation.cases import read_cases

SCRIPT = Path("train.py")


def test_a_files_flags_are_written_as_a_launcher_would_write_them():
    flags = {"--bf16": "true", "--swiglu": "true", "--spec": "[our.specs layer]", "--moe-router": "ours"}
    flags |= {"--our-switch": "true", "--our-other": "false", "--our-third": "true", "--vocab-size": "100"}
    overriding = ["--swiglu", "false", "--our-third", "false", "--our-value", "false"]
    job = load_script(SCRIPT, {"MODEL_ARGS": flags}, flags=overriding)
    assert " ".join(job.argv) == "--bf16 --spec our.specs layer --moe-router ours --our-switch --our-value false"
    assert job.vocab_size == 100


def test_words_that_are_no_flags_reach_the_script_as_typed():
    assert load_script(SCRIPT, arguments=["lora", "model.x=[1, 2]"]).argv == ["lora", "model.x=[1, 2]"]


def test_the_world_size_defaults_to_one_replica_and_must_hold_whole_ones():
    flags = ["--tensor-model-parallel-size=2", "--pipeline-model-parallel-size", "3"]
    assert load_script(SCRIPT, arguments=flags).world_size == 6
    with pytest.raises(MemtwinError, match="multiple of TP x CP x PP = 6"):
        load_script(SCRIPT, arguments=flags, world_size=8)


def test_a_variable_that_does_not_reach_the_script_is_named():
    job = load_script(SCRIPT, {"MODEL_ARGS": {}, "ENV_VARS": {"OUR_MODE": "1", "NVTE_FUSED_ATTN": "0"}})
    assert (job.env["NVTE_FUSED_ATTN"], "OUR_MODE" in job.warnings[0]) == ("0", True)


def test_a_case_names_its_script_from_its_own_folder_and_is_the_same_case_anywhere(tmp_path):
    cases = []
    for folder in (tmp_path / "one", tmp_path / "other"):
        (folder / "nightly").mkdir(parents=True)
        (folder / "base.yaml").write_text("SCRIPT: train.py\nBASE: gpt2-124m\n")
        (folder / "nightly" / "wide.yaml").write_text("BASE: ../base.yaml\nMODEL_ARGS:\n  --our-width: 2\n")
        cases += read_cases(folder / "nightly" / "wide.yaml")
    assert cases[0].script_job().script.resolve() == tmp_path / "one" / "train.py"
    assert cases[0].hash == cases[1].hash
    assert assess(load_job(tmp_path / "one" / "base.yaml")).verdict.answer == "unsure"


def test_a_refused_architecture_points_to_the_script():
    with pytest.raises(MemtwinError, match="measure JOB --script"):
        load_job("gpt2-124m", flags=["--decoder-num-layers", "2"])


def test_the_command_hands_its_options_and_flags_to_the_probe(monkeypatch, fork):
    def measure(job, *_, **__):
        raise ProbeError(f"{job.script.name} {job.world_size} {job.vocab_size} {job.argv}")

    monkeypatch.setattr(probes, "choose", lambda probe, target: "trace")
    monkeypatch.setattr(probes, "measure", measure)
    options = ["--script", str(fork), "--world-size", "4", "--vocab-size", "9"]
    done = CliRunner().invoke(main, ["measure", *options, "--", "lora"])
    assert (done.exit_code, done.stderr.splitlines()[-1]) == (3, "Error: fork.py 4 9 ['lora']")
