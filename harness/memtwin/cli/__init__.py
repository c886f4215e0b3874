"""The command line: parse, call, print."""

import atexit
import gc
from collections import UserDict
from importlib import import_module
from itertools import takewhile
from typing import Any

import click

from memtwin.cli.failures import reported
from memtwin.version import __version__

_SETTINGS = {"help_option_names": ["-h", "--help"], "show_default": True}
_COMMANDS = {
    "estimate": "profile.estimate",
    "measure": "measure.measure",
    "fit": "fit.fit",
    "explore": "explore.explore",
    "diff": "diff.diff",
    "flags": "flags.flags",
    "import": "recorded.import_run",
    "validate": "validate.validate_cases",
    "recompare": "validate.recompare",
    "gate": "reports.gate",
    "calibrate": "reports.calibrate",
    "dashboard": "reports.dashboard",
}


class _LazyCommands(UserDict[str, Any]):
    """Imports a command's module when the command is called, so that none pays for another's imports."""

    def __getitem__(self, name: str) -> Any:
        module, function = self.data[name].split(".")
        return getattr(import_module(f"{__name__}.{module}"), function)


class _Group(click.Group):
    """Turns memtwin's errors into a message on standard error and an exit status."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Imports and a history's figures are many objects and few cycles, so the usual search for cycles is wasted.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
        return super().__call__(*args, **kwargs)

    def make_context(self, info_name: str | None, args: list[str], *more: Any, **extra: Any) -> click.Context:
        as_json = "--json" in takewhile("--".__ne__, args)
        with reported(as_json):
            return super().make_context(info_name, args, *more, obj=as_json, **extra)

    def invoke(self, ctx: click.Context) -> Any:
        with reported(as_json=ctx.obj):
            return super().invoke(ctx)


@click.group(cls=_Group, commands=_LazyCommands(_COMMANDS), context_settings=_SETTINGS)
@click.version_option(__version__, message="memtwin %(version)s")
def main() -> None:
    """Predict each GPU's memory in a Megatron-Core training job, and check the prediction against the real model.

    Exit status: 0 an answer ("does not fit" included), 1 a check failed, 2 bad input or a file that cannot be
    written, 3 a probe could not run, 4 a defect in memtwin.
    """
