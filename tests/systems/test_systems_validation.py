"""The cases of DeepSpeed and FasterTransformer in `validate`, with the twin's own figures for a probe."""

from dataclasses import replace

import pytest

from memtwin import estimate, probes
from memtwin.errors import InputError
from memtwin.probes import machine
from memtwin.validation.cases import Case, find_cases, read_cases


@pytest.fixture
def installed(monkeypatch):
    """The packages that this machine seems to have. It has no GPU."""
    packages = {"torch", "transformers", "deepspeed"}
    monkeypatch.setattr(machine, "find_spec", lambda name: name in packages or None)
    monkeypatch.setattr(machine, "gpu_count", lambda: 0)
    return packages


@pytest.mark.parametrize(("factor", "status"), [(1.004, 0), (1.006, 1)])
def test_resident_bytes_are_judged_and_kept_in_the_history(command, installed, monkeypatch, factor, status):
    def measure(self, job):
        twin = estimate(job)
        ranks = [replace(rank, resident_bytes=round(rank.resident_bytes * factor)) for rank in twin.ranks]
        return replace(twin, evidence="cpu", ranks=ranks)

    monkeypatch.setattr(probes.Prober, "measure", measure)
    result = command("validate", "deepspeed-llama-tied", "fastertransformer-bloom")
    assert result.exit_code == status
    assert "resident bytes within 0.5%" in result.stdout
    assert command("recompare").exit_code == status
    assert command("dashboard").exit_code == 0


def test_a_run_says_which_cases_it_leaves_out(command, installed, monkeypatch):
    installed.remove("deepspeed")
    monkeypatch.setattr(probes.Prober, "measure", lambda self, job: replace(estimate(job), evidence="cpu"))
    result = command("validate", "deepspeed-bloom", "fastertransformer")
    assert result.exit_code == 0
    assert "Left out 1 deepspeed case. The probe needs deepspeed" in result.stderr
    assert command("validate", "deepspeed-bloom").exit_code == 3
    assert "Use --probe cpu" in command("validate", "deepspeed-bloom", "--probe", "trace").stderr


def test_a_stored_case_needs_no_file():
    cases = [case for case in find_cases() if case.system != "megatron"]
    assert {case.system for case in cases} == {"deepspeed", "fastertransformer"}
    for case in cases:
        assert estimate(Case(case.name, case.definition).job()) == estimate(case.job())


@pytest.mark.parametrize(
    ("text", "words"), [("SYSTEM: deepsped", "system must be"), ("HF_CONFIG: &a {again: [*a]}", "beyond the limit")]
)
def test_a_bad_case_says_why(tmp_path, text, words):
    (path := tmp_path / "case.yaml").write_text(f"MODEL_ARGS: {{}}\n{text}")
    with pytest.raises(InputError, match=words):
        read_cases(path)[0].job()
