"""`nox -s validate` checks the twin against the real model. `nox --list` shows the other sessions."""

import argparse
import glob
import json
import os
import shutil
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PYTHON = "3.12"
PROJECT = nox.project.load_toml("pyproject.toml")
OLDEST_STACK = ["torch==2.11.0", "megatron-core==0.19.2", "transformer-engine==2.16.1"]
DEEPSPEED_STACKS = {
    "newest": [],
    "0.19.6": ["deepspeed==0.19.6", "transformers==5.27.1", "torch==2.16.0"],
    "0.18.9": ["deepspeed==0.18.9", "transformers==4.57.6", "torch==2.11.0"],
}
BASELINE = "reports/baseline.json"
GATED_CASES = 14
DISTRIBUTIONS = {"megatron": "megatron-core"}

# NVIDIA's PyTorch container has torch, TE and Apex built for each other. An environment there is laid over them, and
# filled by pip, since uv does not see them and would install others.
IN_CONTAINER = "NVIDIA_PYTORCH_VERSION" in os.environ
PROBE_ENVIRONMENT = {"venv_backend": "venv", "venv_params": ["--system-site-packages"]} if IN_CONTAINER else {}
CUDA_NEEDS = """\
This machine has an NVIDIA driver, but the CUDA probe also needs Transformer Engine compiled for torch.
That takes a CUDA toolkit with cuDNN's and NCCL's headers, so nox does not try. Either
- run this command inside NVIDIA's PyTorch container (nvcr.io/nvidia/pytorch), or
- in an environment that has a working Transformer Engine, run `pip install nox '.[trace]'` and then
  `nox -s validate --no-venv`"""


def install(session: nox.Session, *requirements: str, groups: tuple[str, ...] = ()) -> None:
    # uv compiles nothing, and without bytecode every probe process takes three times as long to import torch.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install(*requirements, *nox.project.dependency_groups(PROJECT, *groups))


def install_kernels(session: nox.Session) -> None:
    """The Python of Mamba's and Gated DeltaNet's kernels, which is all that the trace runs. Comes after torch."""
    uncompiled = {
        f"{package}_{switch}": "TRUE"
        for package in ("MAMBA", "CAUSAL_CONV1D")
        for switch in ("SKIP_CUDA_BUILD", "FORCE_BUILD")
    }
    kernels = nox.project.dependency_groups(PROJECT, "kernels")
    session.install("--no-deps", "--no-build-isolation", *kernels, env=uncompiled)


def install_probe(session: nox.Session, project: str, groups: tuple[str, ...] = ()) -> None:
    """Installs wheels only. What the CUDA probe needs beyond the trace must be there already."""
    if session.venv_backend != "none":
        install(session, "-e", project, *container_pins(session), groups=groups)
        if project == ".[trace]" and not IN_CONTAINER:
            install_kernels(session)


def container_pins(session: nox.Session) -> list[str]:
    """With these, pip reports a container that is too old, and does not put other builds in front of its own."""
    if not IN_CONTAINER:
        return []
    listed = session.run_install("python", "-m", "pip", "list", "--format=json", silent=True, stderr=None)
    versions = {each["name"].lower().replace("_", "-"): each["version"] for each in json.loads(listed or "[]")}
    return [f"{name}=={versions[name]}" for name in ("torch", "transformer-engine") if name in versions]


def has_only_a_driver(session: nox.Session) -> bool:
    return bool(shutil.which("nvidia-smi")) and not IN_CONTAINER and session.venv_backend != "none"


@nox.session(python=PYTHON, default=False, **PROBE_ENVIRONMENT)
def validate(session: nox.Session) -> None:
    """Hold the twin against the recorded runs and the real model. Arguments after -- go to `memtwin validate`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--probe", default="auto")
    parser.add_argument("--out", type=Path, default="reports")
    options, _ = parser.parse_known_args(session.posargs)
    arguments = ["--with-recorded", *session.posargs]
    if options.probe == "cuda" and has_only_a_driver(session):
        session.error(CUDA_NEEDS)
    if options.probe == "auto" and has_only_a_driver(session):
        session.warn(f"{CUDA_NEEDS}\nThis run takes the trace.")
        arguments += ["--probe", "trace"]
    install_probe(session, {"recorded": ".", "cpu": ".[deepspeed]"}.get(options.probe, ".[trace]"))
    earlier = set(options.out.glob("history/*.zip"))
    try:
        session.run("memtwin", "validate", *arguments)
    finally:
        if set(options.out.glob("history/*.zip")) - earlier:
            session.run("memtwin", "dashboard", "--reports", options.out)


@nox.session(python=PYTHON, default=False)
def gate(session: nox.Session) -> None:
    """Gate a sample of the cases against the committed baseline. Cases named after -- take the sample's place."""
    (run,) = (run for run in json.loads(Path(BASELINE).read_bytes())["runs"] if run["evidence"] == "trace")
    # On the baseline's own stack only a change to this project can fail the gate, and no upstream release.
    versions = {name: version for case in run["cases"] for name, version in case["versions"].items()}
    pins = [
        f"{DISTRIBUTIONS.get(name, name)}=={version.partition('+')[0]}"
        for name, version in versions.items()
        if name != "memtwin"
    ]
    install(session, "-e", ".[trace]", *pins)
    install_kernels(session)
    names = [glob.escape(case["name"]) for case in run["cases"]]
    cases = session.posargs or names[:: -(-len(names) // GATED_CASES)]
    reports = tempfile.mkdtemp(dir=session.create_tmp())
    session.run("memtwin", "validate", *cases, "--probe", "trace", "--out", reports, success_codes=[0, 1])
    session.run("memtwin", "gate", *cases, "--reports", reports, "--baseline", BASELINE)


@nox.session(python=PYTHON, default=False, reuse_venv=False)
def loop(session: nox.Session) -> None:
    """Trace two nights with an upgrade of Megatron between them, and follow the change through the gate to the page."""
    reports = tempfile.mkdtemp(dir=Path(session.create_tmp()).resolve())
    cases = ["llama3.2-1b-4layers-muon-distributed", "llama3-8b-4layers-cp2-all-gather", "gpt2-124m-pp2"]
    install(session, "-e", ".[trace]", *OLDEST_STACK, "playwright", "pytest")
    session.run("memtwin", "validate", *cases, "--probe", "trace", "--out", reports)
    session.run("memtwin", "gate", "--accept", "--reports", reports)
    session.install("--no-deps", "megatron-core==0.21.0")
    session.run("memtwin", "validate", *cases, "--probe", "trace", "--out", reports)
    session.run("pytest", "tests/harness/dashboard/whole_loop.py", env={"MEMTWIN_LOOP_REPORTS": reports})


@nox.session(python=PYTHON, default=False, reuse_venv=False)
def baseline(session: nox.Session) -> None:
    """Trace every built-in case on the newest stack and, if all pass, make that the committed baseline."""
    install(session, "-e", ".[trace]")
    install_kernels(session)
    reports = tempfile.mkdtemp(dir=session.create_tmp())
    session.run("memtwin", "validate", "--probe", "trace", "--out", reports)
    session.run("memtwin", "gate", "--accept", "--reports", reports, "--baseline", BASELINE)


@nox.session(python=PYTHON)
def lint(session: nox.Session) -> None:
    """Check style, formatting and types."""
    install(session, "-e", ".", groups=("lint",))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session(python=False, default=False)
def scripts(session: nox.Session) -> None:
    """Check the workflow and the shell scripts. Needs actionlint and shellcheck on the path."""
    session.run("actionlint")
    session.run("shellcheck", ".ci/run", "examples/validate.sbatch")


@nox.session(python=PYTHON, **PROBE_ENVIRONMENT)
def tests(session: nox.Session) -> None:
    """Run the tests on the newest torch, Megatron and TE. Arguments after -- go to pytest."""
    if has_only_a_driver(session):
        session.warn(f"{CUDA_NEEDS}\nThe tests that need a GPU are skipped.")
        session.env["CUDA_VISIBLE_DEVICES"] = ""
    install_probe(session, ".[trace]", groups=("test",))
    session.run("pytest", "--ignore=tests/benchmarks", *session.posargs)


@nox.session(python=PYTHON, default=False)
def oldest(session: nox.Session) -> None:
    """Run the probe tests on the oldest supported torch, Megatron and TE."""
    install(session, "-e", ".[trace]", *OLDEST_STACK, groups=("test",))
    install_kernels(session)
    session.run("pytest", "--ignore=tests/benchmarks", "-m", "probe and not gpu", *session.posargs)


@nox.session(python=PYTHON, default=False)
def random(session: nox.Session) -> None:
    """Hold the twin against the trace on 400 random jobs from a fresh seed. `-- --help` lists the options."""
    install(session, "-e", ".[trace]")
    install_kernels(session)
    session.install("--no-deps", "megatron-bridge==0.6.2")
    session.run("python", "tests/twin/random_session.py", *session.posargs)


@nox.session(python=PYTHON, default=False)
def ignored_flags(session: nox.Session) -> None:
    """Trace jobs with and without the flags that the twin takes to change no figure."""
    install(session, "-e", ".[trace]")
    session.run("python", "tests/twin/ignored_flags.py")


@nox.session(python=PYTHON, default=False)
def rehearse(session: nox.Session) -> None:
    """Take the CUDA probe as far as a CPU allows: every case's build, real steps, and torchrun."""
    install(session, "-e", ".[trace]", "pytest")
    install_kernels(session)
    session.run("pytest", "tests/probes", "-m", "rehearsal", *session.posargs)


@nox.session(python=PYTHON, default=False, name="own-script", venv_backend="uv")
def own_script(session: nox.Session) -> None:
    """Run whole training scripts under the trace: a fork, a checkout, and recipes of Megatron-Bridge."""
    install(session, "-e", ".[trace]", *OLDEST_STACK, "pytest", groups=("recipes",))
    install_kernels(session)
    session.install("--no-deps", "megatron-bridge==0.6.2")
    # Its wheels are for a recent glibc, and a recipe imports only their Python.
    session.install("--python-platform", "x86_64-manylinux_2_39", "nvidia-resiliency-ext==0.6.0")
    session.run("pytest", "tests/inputs/test_accounting.py")
    session.run("pytest", "tests/probes/script", "-m", "long_script", *session.posargs)


@nox.session(python=PYTHON, default=False)
def benchmarks(session: nox.Session) -> None:
    """Time the twin, the trace and a year of history."""
    install(session, "-e", ".[trace]", groups=("test",))
    session.run("pytest", "tests/benchmarks", *session.posargs)


@nox.session(python=PYTHON, default=False)
@nox.parametrize("pins", list(DEEPSPEED_STACKS.values()), ids=list(DEEPSPEED_STACKS))
def deepspeed(session: nox.Session, pins: list[str]) -> None:
    """Hold the DeepSpeed and FasterTransformer twins against the real packages. Arguments after -- go to pytest."""
    install(session, "-e", ".[deepspeed]", "pytest", *pins)
    session.run("pytest", "tests/systems", "-m", "deepspeed", *session.posargs)
