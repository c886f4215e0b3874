"""What the stored formats have in common: writes that cannot be seen half done, and a version."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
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


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """A folder that takes the place of `path` once it is whole. Of several writers at once, one's files remain."""
    path = path.resolve()
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        (new := scratch / "new").mkdir(parents=True)
        yield new
        while not _renamed(new, path):
            with suppress(FileNotFoundError):  # Another writer was quicker.
                path.rename(scratch / uuid.uuid4().hex)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _renamed(folder: Path, target: Path) -> bool:
    """A folder cannot replace one that holds files."""
    try:
        folder.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def write_text(path: Path, content: str) -> None:
    with replacing(path) as file:
        file.write(content.encode(errors="backslashreplace"))


def check_schema(stored: Mapping[str, Any], known: int, path: Path) -> None:
    """Raises InputError for a newer format, which is not damage and so must not be skipped."""
    if int(stored["schema"]) > known:
        raise InputError(f"{path} has format {stored['schema']}, and this memtwin reads {known}. Upgrade memtwin.")
