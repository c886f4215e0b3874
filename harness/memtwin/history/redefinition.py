"""Says how a case's job changed between two runs, and what that did to its measured peak."""

from memtwin.history.records import CaseRecord
from memtwin.history.store import History
from memtwin.text import GIB
from memtwin.validation.difference import changes


def redefinition(old: CaseRecord, new: CaseRecord, history: History) -> tuple[str, float | None]:
    """The sentence, and the change of the peak in GiB where the two can be compared."""
    sentence = "its definition changed"
    before, after = history.details(old), history.details(new)
    if before and after and (found := list(map(str, changes(before.case.definition, after.case.definition)))):
        sentence += f": {', '.join(found)}"
    if old.peak_bytes is None or new.peak_bytes is None or old.setup != new.setup:
        return sentence, None
    first, second = old.peak_bytes / GIB, new.peak_bytes / GIB
    change = second - first
    return f"its measured peak went from {first:.2f} to {second:.2f} GiB ({change:+.2f} GiB), and {sentence}", change
