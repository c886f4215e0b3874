"""The command line: parse, call, print. Each command imports what it needs when it runs."""

from typing import Any

import click

from memtwin.cli.fit import fit
from memtwin.cli.profile import estimate, measure
from memtwin.cli.recorded import import_run
from memtwin.cli.reports import calibrate, dashboard, gate
from memtwin.cli.validate import recompare, validate
from memtwin.errors import MemtwinError

_COMMANDS = [
    estimate,
    measure,
    fit,
    import_run,
    validate,
    recompare,
    gate,
    calibrate,
    dashboard,
]


class _Commands(click.Group):
    """Turns memtwin's errors into a message on standard error and an exit status."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MemtwinError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(error.exit_status)
        except KeyboardInterrupt:
            # Click would exit with 1, which here says that a validation failed.
            click.echo("Interrupted.", err=True)
            ctx.exit(130)


@click.group(cls=_Commands, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="memtwin", message="memtwin %(version)s")
def main() -> None:
    """Predict each GPU's memory in a Megatron-Core training job, and check the prediction against the real model.

    Exit status: 0 an answer ("does not fit" included), 1 a validation or the gate failed, 2 bad input, 3 a probe could
    not run.
    """
