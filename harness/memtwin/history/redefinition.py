"""Says how a case's job changed between two runs, and what that did to its measured peak."""

from collections.abc import Iterator, Mapping
from typing import Any

from memtwin.history.records import CaseRecord
from memtwin.history.store import History

_GIB = 2**30
_MOST_CHANGES = 12


def redefinition(old: CaseRecord, new: CaseRecord, history: History) -> tuple[str, float | None]:
    """The sentence, and the change of the peak in GiB where the two can be compared."""
    sentence = "its definition changed"
    before, after = history.details(old), history.details(new)
    if before and after and (changes := list(_changes(before.case.definition, after.case.definition))):
        rest = f" and {len(changes) - _MOST_CHANGES} more" if changes[_MOST_CHANGES:] else ""
        sentence += f": {', '.join(changes[:_MOST_CHANGES])}{rest}"
    first, second = _peak(old), _peak(new)
    if first is None or second is None or old.setup != new.setup:
        return sentence, None
    change = second - first
    return f"its measured peak went from {first:.2f} to {second:.2f} GiB ({change:+.2f} GiB), and {sentence}", change


def _peak(case: CaseRecord) -> float | None:
    peaks = (measured / _GIB for key, (_, measured) in case.figures.items() if key[2] == "peak_bytes")
    return max(peaks, default=None)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for key in {**before, **after}:
        old, new = before.get(key), after.get(key)
        if isinstance(old, Mapping) or isinstance(new, Mapping):
            yield from _changes(*(side if isinstance(side, Mapping) else {} for side in (old, new)))
        elif old is None or new is None:
            yield f"{key} removed" if new is None else " ".join(filter(None, [key, _words(new), "added"]))
        elif _words(old) != _words(new):
            yield f"{key} {_words(old)} → {_words(new)}"


def _words(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
