"""What `nox -s validate` installs and runs on each kind of machine."""

import json
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

ROOT = Path(__file__).parents[2]
CONTAINER = [{"name": "torch", "version": "2.13.0a0+nv"}, {"name": "transformer_engine", "version": "2.18.0"}]


class Session:
    def __init__(self, posargs, venv_backend):
        self.posargs, self.venv_backend = list(posargs), venv_backend
        self.env, self.installed, self.ran, self.warnings = {}, [], [], []
        self.alone = []
        self.warn = self.warnings.append

    def install(self, *requirements, env=None):
        if "--no-deps" in requirements:
            self.alone += requirements[-1:]
        else:
            self.installed += requirements

    def run_install(self, *command, **options):
        return json.dumps(CONTAINER)

    def run(self, *command):
        self.ran.append(list(command))

    def error(self, message):
        raise SystemExit(message)


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs a session's function under a stand-in for nox, which the tests' own environment lacks."""

    def session(**options):
        return lambda function: SimpleNamespace(function=function, options=options)

    project = SimpleNamespace(load_toml=lambda path: {}, dependency_groups=lambda project, *groups: groups)
    nox = SimpleNamespace(options=SimpleNamespace(), project=project, session=session, Session=Session)
    nox.parametrize = lambda *values, **options: lambda function: function
    monkeypatch.setitem(sys.modules, "nox", nox)
    monkeypatch.chdir(tmp_path)

    def start(*posargs, name="validate", driver=False, container=False, venv_backend="uv"):
        monkeypatch.setattr(shutil, "which", lambda program: driver and program == "nvidia-smi")
        monkeypatch.delenv("NVIDIA_PYTORCH_VERSION", raising=False)
        if container:
            monkeypatch.setenv("NVIDIA_PYTORCH_VERSION", "26.08")
        defined = runpy.run_path(str(ROOT / "noxfile.py"))[name]
        start.session = Session(posargs, venv_backend)
        start.session.options = defined.options
        defined.function(start.session)
        return start.session

    return start


def test_without_a_gpu_it_runs_the_trace_and_the_recorded_runs(start):
    session = start("gpt2-124m-pp2")
    assert (session.installed, session.warnings) == (["-e", ".[trace]"], [])
    assert session.ran == [["memtwin", "validate", "--with-recorded", "gpt2-124m-pp2"]]
    assert "kernels" in session.alone
    assert "venv_params" not in session.options


@pytest.mark.parametrize("name", ["validate", "tests"])
def test_in_nvidias_container_it_keeps_the_containers_packages(start, name):
    session = start(name=name, driver=True, container=True, venv_backend="venv")
    assert (session.options["venv_backend"], session.options["venv_params"]) == ("venv", ["--system-site-packages"])
    assert session.installed[:4] == ["-e", ".[trace]", "torch==2.13.0a0+nv", "transformer-engine==2.18.0"]
    assert "kernels" not in session.alone
    assert ("--probe" in session.ran[0], session.warnings) == (False, [])


def test_with_only_a_driver_it_says_what_is_needed_and_traces(start):
    session = start(driver=True)
    assert session.installed == ["-e", ".[trace]"]
    assert session.ran[0][-2:] == ["--probe", "trace"]
    assert "NVIDIA's PyTorch container" in session.warnings[0]
    assert start(name="tests", driver=True).env["CUDA_VISIBLE_DEVICES"] == ""


def test_with_only_a_driver_the_cuda_probe_is_refused_before_any_install(start):
    with pytest.raises(SystemExit, match="CUDA toolkit"):
        start("--probe", "cuda", driver=True)
    assert start.session.installed == start.session.ran == []


def test_the_users_own_environment_is_used_as_it_is(start):
    session = start("--probe", "cuda", driver=True, venv_backend="none")
    assert (session.installed, session.ran[0][-2:]) == ([], ["--probe", "cuda"])


def test_the_recorded_runs_need_no_torch(start):
    assert start("--probe", "recorded", driver=True).installed == ["-e", "."]
