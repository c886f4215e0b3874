"""`memtwin explore`: a job in, a what-if page out."""

import sys
import webbrowser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import Any

import click

from memtwin.cli import options
from memtwin.explore.answers import Explorer
from memtwin.explore.server import Server
from memtwin.megatron.readers.source import read_source


@click.command(cls=options.JobCommand)
@options.source_argument
@options.world_size_option
@options.gpu_option()
@options.gpu_memory_option
@options.cluster_options
@options.megatron_options
@options.stack_options
@options.imbalance_option
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="0 takes a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the page's address.")
def explore(
    source: Path | None,
    flags: Sequence[str],
    vocab_size: int | None,
    expert_imbalance: float | None,
    port: int,
    no_browser: bool,
    **given: Any,
) -> None:
    """Serve a page, to this machine only, on which to try out a Megatron job's settings.

    JOB is as for `estimate`. Without one, choose a model or paste a job on the page.
    """
    name = str(source) if isinstance(source, Path) else "The given job" if source else ""
    explorer = Explorer(name, read_source(source), options.with_options(flags, vocab_size, expert_imbalance), **given)
    # A verdict should not wait long for its turn beside a search.
    sys.setswitchinterval(0.0005)
    with Server(explorer, port) as server, suppress(KeyboardInterrupt):
        click.echo(f"The page is at {server.address} until you press Ctrl+C.")
        if not no_browser:
            # A browser in the terminal returns only when it is closed.
            Thread(target=webbrowser.open, args=[server.address], daemon=True).start()
        server.serve_forever()
