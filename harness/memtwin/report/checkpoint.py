"""The report on a checkpoint: each rank's weights."""

from collections.abc import Iterator

from memtwin import text
from memtwin.profile import Profile
from memtwin.text import Block, Table


def checkpoint_report(profile: Profile) -> Iterator[Block]:
    yield "Evidence: recorded (the shapes in a checkpoint; nothing ran)."
    rows = [
        {
            "Stage": str(rank.stage),
            "Rank": str(rank.rank),
            "Parameters": text.elements(rank.parameters),
            "Weights": text.size(rank.resident_bytes),
            "Bytes": f"{rank.resident_bytes:,}",
        }
        for rank in profile.ranks
    ]
    yield Table("Weights on each GPU", rows)
    yield "`memtwin estimate --system fastertransformer` adds the KV cache and the buffers."
