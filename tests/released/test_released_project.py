"""The first release's extras, its `memtwin` script and its nox sessions."""

import ast
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

from released_surface import SURFACE

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]


def test_the_extras_remain():
    assert PROJECT["name"] == "memtwin"
    assert set(SURFACE["extras"]) - set(PROJECT["optional-dependencies"]) == set()


def test_the_script_leads_to_a_function():
    assert callable(EntryPoint("memtwin", PROJECT["scripts"]["memtwin"], "console_scripts").load())


def test_the_nox_sessions_remain():
    """nox is not installed where it runs the tests, so this reads the noxfile's decorators."""
    sessions = set()
    for function in ast.parse((ROOT / "noxfile.py").read_bytes()).body:
        for decorator in getattr(function, "decorator_list", []):
            if ast.unparse(decorator).startswith("nox.session"):
                names = [option.value.value for option in getattr(decorator, "keywords", []) if option.arg == "name"]
                sessions.update(names or [function.name])
    assert set(SURFACE["nox sessions"]) - sessions == set()
