"""`nox -s validate` checks the twin against the real model. `nox --list` shows the other sessions."""

import argparse
import shutil

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PYTHON = "3.12"
PROJECT = nox.project.load_toml("pyproject.toml")
OLDEST_STACK = ["torch==2.11.0", "megatron-core==0.19.2", "transformer-engine==2.16.1"]


def install(session: nox.Session, *requirements: str, groups: tuple[str, ...] = ()) -> None:
    # uv compiles nothing, and without bytecode every probe process takes three times as long to import torch.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    session.install(*requirements, *nox.project.dependency_groups(PROJECT, *groups))


def probe_extra(probe: str = "auto") -> str:
    return "cuda" if probe == "cuda" or (probe == "auto" and shutil.which("nvidia-smi")) else "trace"


@nox.session(python=PYTHON, default=False)
def validate(session: nox.Session) -> None:
    """Hold the twin against the real model. Arguments after -- go to `memtwin validate`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--probe", default="auto")
    options, _ = parser.parse_known_args(session.posargs)
    install(session, "-e", f".[{probe_extra(options.probe)}]")
    session.run("memtwin", "validate", *session.posargs)


@nox.session(python=PYTHON)
def lint(session: nox.Session) -> None:
    """Check style, formatting and types."""
    install(session, "-e", ".", groups=("lint",))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session(python=PYTHON)
def tests(session: nox.Session) -> None:
    """Run the tests on the newest torch, Megatron and TE. Arguments after -- go to pytest."""
    install(session, "-e", f".[{probe_extra()}]", groups=("test",))
    session.run("pytest", "--ignore=tests/benchmarks", *session.posargs)


@nox.session(python=PYTHON, default=False)
def oldest(session: nox.Session) -> None:
    """Run the probe tests on the oldest supported torch, Megatron and TE."""
    install(session, "-e", ".[trace]", *OLDEST_STACK, groups=("test",))
    session.run("pytest", "--ignore=tests/benchmarks", "-m", "probe and not gpu", *session.posargs)


@nox.session(python=PYTHON, default=False)
def benchmarks(session: nox.Session) -> None:
    """Time the twin and the trace."""
    install(session, "-e", ".[trace]", groups=("test",))
    session.run("pytest", "tests/benchmarks", *session.posargs)
