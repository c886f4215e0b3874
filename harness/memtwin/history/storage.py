"""What the stored formats have in common: writes that cannot be seen half done, and a version."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from memtwin.errors import InputError

MAX_JSON_BYTES = 256 * 2**20
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)
"""What reading JSON raises where it is broken, or sound but of another shape."""


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole. A reader sees the old one or the new, never a part."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def write_text(path: Path, content: str) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace"))


def check_schema(stored: Mapping[str, Any], known: int, path: Path) -> None:
    """Raises InputError for a newer format, which is not damage and so must not be skipped."""
    if int(stored["schema"]) > known:
        raise InputError(f"{path} has format {stored['schema']}, and this memtwin reads {known}. Upgrade memtwin.")
