"""Which part of the package may import which. Imports inside functions and for type checking count too."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "harness" / "memtwin"

# A part may import those on earlier lines, and none on its own line or a later one.
LAYERS = [
    "version errors text git",
    "profile gpus stack parallel memory_viz",
    "inputs tape system_job",
    "megatron.job",
    "megatron.readers megatron.traits megatron.twin deepspeed fastertransformer",
    "megatron.load",
    "case_file megatron.script",
    "fit probes recorded",
    "systems",
    "validation",
    "history",
    "assessment measurement planning",
    "report",
    "explore",
    "cli __init__",
    "__main__",
]
LAYER_OF = {part: number for number, line in enumerate(LAYERS) for part in line.split()}

TWINS = ("tape", "megatron.twin", "deepspeed", "fastertransformer")
TORCH = ("torch", "megatron", "transformer_engine", "triton", "transformers", "deepspeed", "apex")


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def within(name, *parents):
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def part_of(module):
    """A name that is imported from `memtwin` itself and is no module belongs to `__init__`."""
    return next((part for part in LAYER_OF if within(module, part)), "__init__")


MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}
IMPORTS = {(module, name) for module, path in MODULES.items() for name in imported_by(path)}
OWN = {(module, name.removeprefix("memtwin.")) for module, name in IMPORTS if within(name, "memtwin")}
THIRD_PARTY = {
    (module, package)
    for module, name in IMPORTS
    if (package := name.partition(".")[0]) != "memtwin" and package not in sys.stdlib_module_names
}


def reached_from(*parts):
    """All that these parts import, directly or through other modules."""
    reached, waiting = set(), {module for module in MODULES if within(module, *parts)}
    while waiting:
        reached |= waiting
        names = {name for module, name in OWN if module in waiting}
        waiting = {
            module for module in MODULES if any(within(name, module.removesuffix(".__init__")) for name in names)
        }
        waiting -= reached
    return reached


def test_every_module_has_a_place():
    assert {module for module in MODULES if part_of(module) == "__init__"} == {"__init__", "megatron.__init__"}


def test_imports_point_one_way():
    edges = {(part_of(module), part_of(name)) for module, name in OWN}
    assert {(one, other) for one, other in edges if one != other and LAYER_OF[other] >= LAYER_OF[one]} == set()


def test_only_the_probes_import_torch():
    importers = {part_of(module) for module, package in THIRD_PARTY if package in TORCH}
    assert importers == {"probes"}


def test_no_twin_reaches_a_probe():
    assert [module for module in reached_from(*TWINS) if within(module, "probes")] == []


def test_no_probe_reaches_a_twin():
    """A probe takes its system's job, and none of its arithmetic."""
    jobs = {f"deepspeed.{name}" for name in ("__init__", "job", "releases", "specs", "tree")}
    jobs |= {"fastertransformer.__init__", "fastertransformer.job"}
    assert {module for module in reached_from("probes") if within(module, *TWINS)} == jobs


def test_the_twins_use_the_standard_library_alone():
    twins = reached_from("megatron.twin", "deepspeed.estimator", "fastertransformer.estimator")
    assert "tape.autograd" in twins
    # A profile imports pandas only when it is asked for a DataFrame.
    assert {(module, package) for module, package in THIRD_PARTY if module in twins} == {("profile", "pandas")}


def test_an_estimate_imports_neither_pandas_nor_the_search_nor_the_server():
    command = [sys.executable, "-X", "importtime", "-m", "memtwin", "estimate", "llama3-8b"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "memtwin.fit.savings" in imported
    assert imported & {"pandas", "memtwin.fit.cost", "http.server"} == set()


@pytest.mark.parametrize("part", ["tape", "inputs"])
def test_the_tape_and_the_inputs_know_of_no_system(part):
    assert [module for module in reached_from(part) if within(module, "megatron", *TWINS[2:])] == []


def test_the_other_systems_do_not_reach_megatron():
    assert [module for module in reached_from("deepspeed", "fastertransformer") if within(module, "megatron")] == []
