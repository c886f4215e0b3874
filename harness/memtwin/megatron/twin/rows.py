"""A stage's module rows, from a run of every layer."""

from collections.abc import Iterator, Mapping

from memtwin.megatron.twin.layout import Chunk, Chunks, with_keeper
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees, micro_batch
from memtwin.megatron.twin.modules.offload import Offloading
from memtwin.profile import ModuleRow
from memtwin.tape.rows import OwnerTape


def module_rows(model: Model, chunks: Chunks) -> Iterator[ModuleRow]:
    trees, first = Trees(model), 0
    for chunk, number, keeps in with_keeper(model.settings, chunks):
        tape = _run(trees, chunk, {})
        if keeps and (groups := tape.state(Offloading).groups):
            tape = _run(trees, chunk, groups)
        rows = [
            (path, module.type, sum(each.elements for each in module.parameters), tape.held[path])
            for path, module in trees[chunk].named_modules()
        ]
        for index in range(first, first + number):
            yield from (ModuleRow(index, *row, tape.peaks.get(row[0], 0)) for row in rows)
        first += number


def _run(trees: Trees, chunk: Chunk, kept_groups: Mapping[str, int]) -> OwnerTape:
    tape, model = OwnerTape(), trees.model
    tape.state(Offloading).kept_groups = kept_groups
    micro_batch(tape, trees, chunk, None if chunk.is_first else tape.new(model.hidden * chunk.depths_in))
    if model.settings.cuda_graph_impl != "none":
        # A graphed layer's own `forward` is not called, so what it allocates falls to the block.
        for path in (f"decoder.layers.{number}" for number in range(len(chunk.layers))):
            tape.held["decoder"] += tape.held.pop(path, 0)
            del tape.peaks[path]
    return tape
