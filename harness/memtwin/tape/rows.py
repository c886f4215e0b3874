"""Figures for each module, from a tape that notes which module made each storage."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from memtwin.tape.autograd import Path, Span, Storage, Tape, Tensor


def dotted(path: Path) -> str:
    """A tape's path as `named_modules()` spells it."""
    return ".".join([f"layers.{part}" if isinstance(part, int) else part for part in path[1:]])


class OwnerTape(Tape):
    def __init__(self) -> None:
        super().__init__()
        self.owners: WeakKeyDictionary[Storage, Path] = WeakKeyDictionary()
        self.peaks: dict[str, int | None] = {}
        """How far each module's forward pass rises above where it starts; None if it is only run aside."""
        self._in_checkpoint: list[Storage] = []
        self.graph_holders: dict[int | None, Path] = {}
        """The last module that remembers a tensor with its graph: in each checkpoint, and outside any."""
        self.released_with_graph: dict[Path, int] = {}
        """Bytes that such a graph still holds from the step before, until its holder remembers the next."""
        self.held: Counter[str] = Counter()
        """What each module made that is still alive when the model's forward pass ends."""

    def storage(self, size: int) -> Storage:
        storage = super().storage(size)
        self.owners[storage] = self.path
        return storage

    def remember(self, *storages: Storage, with_graph: bool = False) -> None:
        self.left_over += storages
        # They take the place of those of the pass before.
        self.release_from_last_step(sum(storage.bytes for storage in storages))
        if with_graph:
            # No op is noted during a checkpoint, so their number tells one from the next.
            self.graph_holders[None if self.recording else len(self.nodes)] = self.path
            self.release_from_last_step(self.released_with_graph.pop(self.path, 0))

    def hold_through_checkpoint(self, storage: Storage) -> None:
        self._in_checkpoint.append(storage)

    def record(self, *op: Any, **options: Any) -> None:
        if self.recording:
            self._in_checkpoint.clear()
        super().record(*op, **options)

    def release_from_last_step(self, size: int) -> None:
        self.log.append(-size)

    def run_aside(self, function: Callable[[Tensor], Tensor], size: int) -> tuple[Span, dict[Hashable, int]]:
        peaks, self.peaks = self.peaks, {}
        found = super().run_aside(function, size)
        self.peaks = peaks | dict.fromkeys(self.peaks)
        return found

    def call_at[T](self, path: Path, module: Callable[..., T], *args: Any) -> T:
        start, name = len(self.log), dotted(path)
        output = super().call_at(path, module, *args)
        self.peaks[name] = max(self.peaks.get(name) or 0, *accumulate(self.log[start:], initial=0))
        if not self.path:
            for storage, owner in self.owners.items():
                if owner:
                    self.held[dotted(owner)] += storage.bytes
        return output


class LazyRows[Row](Sequence[Row]):
    """Rows take a run of every layer, so they are made only when someone reads them."""

    def __init__(self, make: Callable[..., Iterable[Row]], *args: Any) -> None:
        self._make, self._args = make, args

    @cached_property
    def _rows(self) -> tuple[Row, ...]:
        return tuple(self._make(*self._args))

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._rows == tuple(other)

    def __repr__(self) -> str:
        return repr(self._rows)
