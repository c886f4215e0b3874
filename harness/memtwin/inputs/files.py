"""A user's file as text or as JSON. yaml_document.py reads YAML."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_FILE_BYTES


class JsonError(InputError, ValueError):
    """Also a ValueError, as json's own is, so that the reader of a stored format can say how to mend the file."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path, limit: int = MAX_FILE_BYTES) -> str:
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path} is larger than {limit // 1024:,} KiB, which is the limit. Is it the right file?")
    return text


def read_json(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    text = read_text(path, limit)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        why = error.msg.removesuffix(" at").removesuffix(" starting")
        is_cut = not text.rstrip().endswith("}") or error.pos >= len(text.rstrip())
        hint = "Is it cut off?" if is_cut else "JSON allows no comment and no comma before a closing bracket."
        raise JsonError(f"{path}, line {error.lineno} is not valid JSON: {why}. {hint}") from None
    except (RecursionError, ValueError):
        raise JsonError(f"{path} is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(content, dict):
        raise JsonError(f"{path} must hold one JSON object, in braces.")
    return content
