"""Module rows, from a run of every layer. They are made only when someone reads them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any
from weakref import WeakKeyDictionary

from memtwin.megatron.twin import structure
from memtwin.megatron.twin.layout import Chunk, with_keeper
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import micro_batch
from memtwin.profile import ModuleRow
from memtwin.tape.autograd import Path, Storage, Tape


def dotted(path: Path) -> str:
    """A tape's path as `named_modules()` spells it."""
    return ".".join(f"layers.{part}" if isinstance(part, int) else part for part in path[1:])


class _OwnerTape(Tape):
    def __init__(self) -> None:
        super().__init__()
        self.owners: WeakKeyDictionary[Storage, Path] = WeakKeyDictionary()
        self.peaks: dict[str, int] = {}
        self.held: Counter[str] = Counter()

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


def _chunk_rows(model: Model, chunk: Chunk, keeps: bool) -> list[tuple[str, str, int, int, int]]:
    def run(kept_groups: Mapping[str, int]) -> _OwnerTape:
        tape = _OwnerTape()
        tape.kept_groups = kept_groups
        micro_batch(tape, model, chunk, None if chunk.is_first else tape.new(model.hidden * chunk.depths_in))
        return tape

    tape = run({})
    if keeps and tape.offload_groups:
        tape = run(tape.offload_groups)

    if model.settings.cuda_graph_impl != "none":
        # A graphed layer's own `forward` is not called, so what it allocates falls to the block.
        for path in (f"decoder.layers.{number}" for number in range(chunk.layers)):
            tape.held["decoder"] += tape.held.pop(path, 0)
            del tape.peaks[path]

    def walk(module: structure.Module, parent: str) -> Iterator[tuple[str, str, int, int, int]]:
        path = f"{parent}.{module.name}".lstrip(".")
        parameters = sum(parameter.elements for parameter in module.parameters)
        yield path, module.type, parameters, tape.held[path], tape.peaks.get(path, 0)
        for child in module.children:
            yield from walk(child, path)

    return list(walk(structure.tree(model, chunk), ""))


class LazyRows(Sequence[ModuleRow]):
    def __init__(self, model: Model, chunks: Sequence[tuple[Chunk, int]]) -> None:
        self._model, self._chunks = model, chunks

    @cached_property
    def _rows(self) -> tuple[ModuleRow, ...]:
        chunks = with_keeper(self._model.settings, self._chunks)
        each = [rows for chunk, number, keeps in chunks for rows in [_chunk_rows(self._model, chunk, keeps)] * number]
        return tuple(ModuleRow(index, *row) for index, rows in enumerate(each) for row in rows)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._rows == tuple(other)

    def __repr__(self) -> str:
        return repr(self._rows)
