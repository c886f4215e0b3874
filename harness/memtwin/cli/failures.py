"""Turns whatever ends a command early into a message and an exit status. Only a failed check exits with 1."""

import codecs
import io
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import click

from memtwin.errors import InputError, MemtwinError
from memtwin.report.terminal import fitted
from memtwin.text import printable

_DEFECT, _INTERRUPTED, _CLOSED_PIPE = 4, 130, 141
_IN_ASCII = {"→": "->", "─": "-"}


def _plain(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return "".join(_IN_ASCII.get(each, "?") for each in error.object[error.start : error.end]), error.end


codecs.register_error("memtwin", _plain)


@contextmanager
def reported(as_json: bool) -> Iterator[None]:
    # Python has None for a stream that the shell closed. Output then fails as on a full disk, and messages are dropped.
    sys.stdout = sys.stdout or os.fdopen(os.open(os.devnull, os.O_RDONLY), "w")
    sys.stderr = sys.stderr or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="memtwin")
    try:
        yield
    except click.exceptions.Exit:
        raise
    except click.ClickException as error:
        vars(error)["message"] = printable(error.message)
        with suppress(OSError):
            error.show()
        _end(InputError.exit_status, error.format_message(), as_json, shown=True)
    except MemtwinError as error:
        _end(error.exit_status, str(error), as_json)
    except KeyboardInterrupt:
        _end(_INTERRUPTED, "Interrupted.", as_json)
    except BrokenPipeError:
        _end(_CLOSED_PIPE, "", as_json=False, shown=True)
    except OSError as error:
        _end(InputError.exit_status, f"{error.filename or 'Cannot go on'}: {error.strerror or error}.", as_json)
    except Exception as error:
        with suppress(OSError):
            sys.excepthook(type(error), error, error.__traceback__)
        _end(_DEFECT, f"This is a defect in memtwin. {type(error).__name__}: {error}", as_json)


def _end(status: int, message: str, as_json: bool, *, shown: bool = False) -> NoReturn:
    with suppress(OSError):
        if not shown:
            click.echo(fitted(message if status == _INTERRUPTED else f"Error: {message}", err=True), err=True)
        if as_json:
            click.echo(json.dumps({"error": message, "exit_status": status}))
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    raise click.exceptions.Exit(status)
