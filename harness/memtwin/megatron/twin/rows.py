"""A stage's module rows, from a run of every layer."""

from collections.abc import Iterator

from memtwin.megatron.twin.layout import Chunk, Chunks, with_keeper
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.gpt import Trees, micro_batch
from memtwin.megatron.twin.modules.graphs import is_graphed
from memtwin.megatron.twin.modules.offload import Offloading
from memtwin.megatron.twin.state.fsdp import Sharding
from memtwin.megatron.twin.step.sharded_tape import ShardedTape
from memtwin.profile import ModuleRow
from memtwin.tape.autograd import rounded
from memtwin.tape.rows import OwnerTape


class _ShardedOwnerTape(ShardedTape, OwnerTape):
    pass


def module_rows(model: Model, chunks: Chunks) -> Iterator[ModuleRow]:
    trees, first = Trees(model), 0
    for chunk, number, keeps in with_keeper(model.settings, chunks):
        tape = _run(trees, chunk)
        if tape.graph_holders or (keeps and tape.state(Offloading).groups):
            tape = _run(trees, chunk, tape, keeps)
        rows = [
            (path, module.type, sum(each.elements for each in module.parameters), tape.held[path])
            for path, module in trees[chunk].named_modules()
        ]
        for index in range(first, first + number):
            yield from (ModuleRow(index, *row, tape.peaks.get(row[0], 0)) for row in rows)
        first += number


def _run(trees: Trees, chunk: Chunk, earlier: OwnerTape | None = None, keeps: bool = False) -> OwnerTape:
    """The first forward pass of a step. What it finds from the step before is taken from an `earlier` run."""
    model = trees.model
    tape = _ShardedOwnerTape(Sharding(model, trees[chunk])) if model.settings.use_megatron_fsdp else OwnerTape()
    if isinstance(tape, ShardedTape):
        tape.prefetch()
    if earlier:
        tape.state(Offloading).kept_groups = earlier.state(Offloading).groups if keeps else {}
        for checkpoint, holder in earlier.graph_holders.items():
            inputs = 0 if chunk.is_first else chunk.depths_in
            if checkpoint is not None:
                # The checkpoint around a whole MTP layer has the embeddings as a second input.
                inputs = 2 if "mtp" in holder and model.settings.recompute_granularity == "full" else 1
            # The gradient of a graph's input is that graph's buffer.
            copies = 1 if checkpoint is None and is_graphed(model, "attn") else 2
            # The first checkpoint's input is the chunk's, which the graph of a later layer holds for longer.
            is_shared = checkpoint == 0 and None in earlier.graph_holders
            tape.released_with_graph[holder] = (copies * inputs - is_shared) * rounded(model.hidden)
    micro_batch(tape, trees, chunk, None if chunk.is_first else tape.new(model.hidden * chunk.depths_in))
    if model.settings.cuda_graph_impl != "none":
        # A graphed layer's own `forward` is not called, so what it allocates falls to its parent.
        for path, module in trees[chunk].named_modules():
            if module.is_fsdp_unit and None in (tape.peaks.get(f"{path}.{name}", 0) for name in module.children):
                parent = path.rpartition(".")[0].removesuffix(".layers")
                tape.held[parent] += tape.held.pop(path, 0)
                tape.peaks[path] = None
    return tape
