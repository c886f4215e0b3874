"""What holds for every estimate, with no probe to compare against."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
from random_jobs import random_job

import memtwin
from memtwin import estimate
from memtwin.validation.cases import find_cases

PACKAGE = Path(memtwin.__file__).parent


def test_the_figures_of_a_rank_are_consistent():
    for seed in range(100):
        job, text, rank = random_job(seed)
        (figures,) = estimate(job, [rank]).ranks
        assert min(figures.at_peak.values()) >= 0, text
        assert sum(row.parameters for row in figures.modules) == figures.parameters, text
        assert figures.resident_bytes <= figures.first_step_peak_bytes, text


def test_every_built_in_case_is_modelled_and_fits_80_gb():
    if not (cases := find_cases()):
        pytest.skip("needs the built-in cases")
    for case in cases:
        profile = estimate(case.job())
        assert not profile.unmodelled, case.name
        assert max(rank.peak_bytes for rank in profile.ranks) < 76 * 2**30, case.name


def test_llama_3_8b_has_its_published_size():
    (case,) = find_cases(["llama3-8b-4layers-flash"])
    job = memtwin.load_job(case.config, flags=["--num-layers", "32"], environ={})
    assert estimate(job).ranks[0].parameters == 8_030_261_248


def imports_of(folder):
    nodes = [node for path in (PACKAGE / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    assert nodes, f"{folder} has moved"
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names}


def test_the_twin_and_the_probes_share_no_arithmetic():
    assert not [name for name in imports_of("probes") if name.startswith("memtwin.megatron.twin")]
    assert not [name for name in imports_of("megatron/twin") if name.startswith("memtwin.probes")]


def test_the_twin_needs_the_standard_library_only():
    assert {name.split(".")[0] for name in imports_of("megatron/twin")} <= {"memtwin", *sys.stdlib_module_names}


def test_an_estimate_imports_neither_torch_nor_pandas():
    case = Path(__file__).parents[2] / "cases" / "gpt2-124m.yaml"
    command = [sys.executable, "-X", "importtime", "-m", "memtwin", "estimate", case]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "memtwin.tape.autograd" in imported
    assert not imported & {"torch", "pandas"}
