"""Tells what a path holds, and hands it to that importer."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from memtwin.errors import InputError
from memtwin.inputs.files import as_text, open_binary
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
    with open_binary(path) as file:
        if file.peek(2)[:2] in _PICKLES or path.suffix.lower() in (".pickle", ".pkl"):
            return [from_snapshot(file, path)]
        return from_log(as_text(file), path)


def _in_folder(folder: Path, warnings: list[str]) -> list[Recording]:
    """A source that cannot be read is passed over with a warning, if another can be."""
    events = defaultdict(list)
    for path in folder.rglob(tensorboard.PATTERN):
        events[path.parent].append(path)
    files = sorted(folder.rglob(golden.PATTERN, case_sensitive=False))
    readers = {path: partial(golden.from_golden_values, path) for path in files}
    readers |= {paths[0]: partial(tensorboard.from_events, paths) for paths in sorted(events.values())}
    recordings, problems = {}, []
    for path, read in readers.items():
        try:
            recordings[path] = read()
        except InputError as problem:
            problems.append(str(problem))
    if not recordings:
        raise InputError(
            "\n".join(problems[:10])
            or f"{folder} holds no TensorBoard events and no golden values. Name a log or a snapshot by its file."
        )
    warnings += problems
    if others := _passed_over(folder, {path.parent for path in readers}):
        warnings.append(
            f"These folders are passed over, since no events or golden values were found in them: {', '.join(others)}."
        )
    return _told_apart(recordings, folder)


def _passed_over(folder: Path, used: set[Path]) -> list[str]:
    """Those that hold files and are no part of a run's folder, links to folders, and those that cannot be listed."""
    found: list[Path] = []
    above = {parent for path in used for parent in path.parents}
    for place, folders, files in folder.walk(on_error=lambda error: found.append(Path(error.filename))):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found.extend(place / name for name in files if (place / name).is_dir())
        is_part = place in above or not used.isdisjoint(place.parents)
        if place not in used and ("model_config.yaml" in files or (files and not is_part)):
            found.append(place)
    return sorted(str(path.relative_to(folder)) for path in found)


def _told_apart(recordings: Mapping[Path, Recording], folder: Path) -> list[Recording]:
    """Runs of one name in different folders go by their paths."""
    places = defaultdict(set)
    for path, recording in recordings.items():
        places[recording.name].add(path.parent)
    named = []
    for path, recording in recordings.items():
        within = path.parent.relative_to(folder).parent / recording.name
        named.append(replace(recording, name=within.as_posix()) if len(places[recording.name]) > 1 else recording)
    return named
