"""Tells what a path holds, and hands it to that importer."""

from collections import defaultdict
from functools import partial
from pathlib import Path

from memtwin.errors import InputError
from memtwin.recorded import golden, tensorboard
from memtwin.recorded.logs import from_log
from memtwin.recorded.recording import Recording
from memtwin.recorded.snapshot import from_snapshot

_PICKLES = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


def find_recordings(path: Path, warnings: list[str]) -> list[Recording]:
    if path.is_dir():
        return _in_folder(path, warnings)
    if path.match(tensorboard.PATTERN):
        return [tensorboard.from_events([path])]
    if path.match(golden.PATTERN, case_sensitive=False):
        return [golden.from_golden_values(path)]
    try:
        with path.open("rb") as file:
            is_pickle = file.seekable() and file.read(2) in _PICKLES
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return [from_snapshot(path)] if is_pickle or path.suffix.lower() in (".pickle", ".pkl") else from_log(path)


def _in_folder(folder: Path, warnings: list[str]) -> list[Recording]:
    """A source that cannot be read is passed over with a warning, if another can be."""
    events = defaultdict(list)
    for path in folder.rglob(tensorboard.PATTERN):
        events[path.parent].append(path)
    files = sorted(folder.rglob(golden.PATTERN, case_sensitive=False))
    readers = [partial(golden.from_golden_values, path) for path in files]
    readers += [partial(tensorboard.from_events, paths) for paths in sorted(events.values())]
    recordings, problems = [], []
    for read in readers:
        try:
            recordings.append(read())
        except InputError as problem:
            problems.append(str(problem))
    if not recordings:
        raise InputError(
            "\n".join(problems[:10])
            or f"{folder} holds no TensorBoard events and no golden values. Name a log or a snapshot by its file."
        )
    warnings += problems
    return recordings
