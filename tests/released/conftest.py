"""Holds today's memtwin to the first release, commit 92099e6, through its public interface alone.

surface.yaml says what that release offered. Take nothing out of it to make a test pass: users rely on it.

That release wrote everything in stored/ but the case files, which it ran. Never write those files anew or edit them.
Its `trace` and `cpu` runs are of stored/cases. The figures of its `recorded` runs, and those in inputs/, are made up.
"""

import io
import os
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from subprocess import CompletedProcess

import pytest

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Each test works in a copy of the inputs and the stored files."""
    for name in ("inputs", "stored"):
        shutil.copytree(HERE / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def stack(tmp_path, monkeypatch):
    """The folder of a torch that fails on import. It hides any real one from the probes, so all machines are alike."""
    packages = tmp_path / "packages"
    packages.mkdir()
    for name in ("torch", "megatron", "transformer_engine", "triton", "transformers", "deepspeed"):
        (packages / f"{name}.py").write_text("raise ImportError\n")
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    return packages


@pytest.fixture
def run(monkeypatch):
    """Runs `python -m memtwin` in this process, and checks that it exits with one of `statuses`."""

    def run(command, statuses=(0,)):
        monkeypatch.setattr(sys, "argv", ["memtwin", *shlex.split(command)])
        status = 0
        with redirect_stdout(io.StringIO()) as stdout, redirect_stderr(io.StringIO()) as stderr:
            try:
                runpy.run_module("memtwin", run_name="__main__")
            except SystemExit as ending:
                status = ending.code or 0
        assert status in statuses, f"memtwin {command} exited with {status}: {stderr.getvalue()}"
        return CompletedProcess(command, status, stdout.getvalue(), stderr.getvalue())

    return run
