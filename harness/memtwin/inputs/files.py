"""A user's file as text or as JSON. yaml_document.py reads YAML."""

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_FILE_BYTES


class JsonError(InputError, ValueError):
    """Also a ValueError, as json's own is, so that the reader of a stored format can say how to mend the file."""


def name_of(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


@contextmanager
def open_binary(path: Path) -> Iterator[io.BufferedReader]:
    """Unpacked, if it is a gzip file. `-` is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as raw:
            file: Any = io.BufferedReader(raw)
            yield io.BufferedReader(gzip.GzipFile(fileobj=file)) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise InputError(f"{name_of(path)} is a gzip file that is cut off or damaged. Try `zcat` on it.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name_of(path)}: {error.strerror}.") from None


def as_text(file: io.BufferedReader) -> TextIO:
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with open_binary(path) as file:
        yield as_text(file)


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path} is larger than {limit // 1024:,} KiB, which is the limit. Is it the right file?")
    return text


def read_json(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    return parse_json(read_text(path, limit), str(path))


def parse_json(text: str, origin: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        why = error.msg.removesuffix(" at").removesuffix(" starting")
        is_cut = not text.rstrip().endswith("}") or error.pos >= len(text.rstrip())
        hint = "Is it cut off?" if is_cut else "JSON allows no comment and no comma before a closing bracket."
        raise JsonError(f"{origin}, line {error.lineno} is not valid JSON: {why}. {hint}") from None
    except (RecursionError, ValueError):
        raise JsonError(f"{origin} is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(content, dict):
        raise JsonError(f"{origin} must hold one JSON object, in braces.")
    return content
