import pytest
from click.testing import CliRunner

from memtwin import load_job
from memtwin.cli import main


@pytest.fixture
def write(tmp_path):
    def write(content, name="job.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def read(write):
    return lambda content, flags="", **options: load_job(write(content), flags=flags.split(), environ={}, **options)


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = CliRunner(env={"COLUMNS": "80"}, catch_exceptions=False)
    return lambda *args: runner.invoke(main, [str(arg) for arg in args], prog_name="memtwin")
