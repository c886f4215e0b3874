"""The commands that read the history."""

from collections.abc import Iterable
from pathlib import Path

import click

reports_option = click.option(
    "--reports",
    type=click.Path(file_okay=False, path_type=Path),
    default="reports",
    show_default=True,
    metavar="DIR",
    help="The folder that `validate --out` wrote to.",
)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        click.secho(f"Warning: {warning}", err=True, fg="yellow")
