"""What a reader makes of a job's file, whatever its form."""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TextIO

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_FILE_BYTES
from memtwin.megatron.job.argv import Written


@dataclass(frozen=True, slots=True)
class Description:
    """A job as its file gives it, before the command line overrides anything and before any check."""

    flags: Sequence[Written] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    world_size: int | None = None
    megatron_version: str | None = None
    kind: Literal["written", "dumped", "shape"] = "written"
    """Flags that someone wrote, every setting as a program printed it, or a model without training settings."""
    gaps: Mapping[str, str] = field(default_factory=dict)
    """Flags that the user has to give, `--world-size` among them, each with the reason why the file does not."""
    warnings: Sequence[str] = ()


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path, limit: int = MAX_FILE_BYTES) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise InputError(f"{path} is larger than the limit of {limit // 1024:,} KiB. Is it the right file?")
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        why = error.msg.removesuffix(" at").removesuffix(" starting")
        is_cut = not text.rstrip().endswith("}") or error.pos >= len(text.rstrip())
        hint = "Is it cut off?" if is_cut else "JSON allows no comment and no comma before a closing bracket."
        raise InputError(f"{path}, line {error.lineno} is not valid JSON: {why}. {hint}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object, in braces.")
    return content
