"""Figures for each module, from a tape that notes which module made each storage."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from memtwin.tape.autograd import Path, Storage, Tape


def dotted(path: Path) -> str:
    """A tape's path as `named_modules()` spells it."""
    return ".".join([f"layers.{part}" if isinstance(part, int) else part for part in path[1:]])


class OwnerTape(Tape):
    def __init__(self) -> None:
        super().__init__()
        self.owners: WeakKeyDictionary[Storage, Path] = WeakKeyDictionary()
        self.peaks: dict[str, int] = {}
        """How far each module's forward pass rises above where it starts."""
        self.held: Counter[str] = Counter()
        """What each module made that is still alive when the model's forward pass ends."""

    def storage(self, size: int) -> Storage:
        storage = super().storage(size)
        self.owners[storage] = self.path
        return storage

    def remember(self, *storages: Storage, with_graph: bool = False) -> None:
        self.left_over += storages

    def call_at[T](self, path: Path, module: Callable[..., T], *args: Any) -> T:
        start, name = len(self.log), dotted(path)
        output = super().call_at(path, module, *args)
        self.peaks[name] = max(self.peaks.get(name, 0), *accumulate(self.log[start:], initial=0))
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
