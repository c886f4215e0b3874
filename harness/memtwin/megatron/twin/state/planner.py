"""A rank's weights, gradient buffers and optimizer state, and what building and stepping them takes."""

from collections.abc import Iterator
from itertools import groupby
from math import lcm
from typing import NamedTuple

from memtwin.megatron.twin.layout import Chunk, Chunks
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.state import layerwise, optimizers
from memtwin.megatron.twin.state.buckets import ParameterList, Pieces, Run, bucket_size, shard
from memtwin.megatron.twin.state.optimizers import Needs, add, size_of
from memtwin.tape.autograd import rounded


class State(NamedTuple):
    parameters: int
    trainable: int
    weights: int
    gradients: int
    optimizer: Needs
    zero_count_scratch: int
    build_peak: int
    build_gradients: int
    """The part of `build_peak` that is gradient buffers; the rest is weights."""
    pieces: Pieces
    """What this rank's optimizer holds state for."""
    prefetched: int = 0
    """Weights that the optimizer's step gathers for the next forward pass."""


class _Buffers(NamedTuple):
    elements: int
    trainable: int
    loose_weights: int
    """Bytes of the parameters as the constructors allocate them."""
    weights: int
    gradients: int
    build_excess: int
    """How far building them rises above where it ends."""
    pieces: Pieces
    """What this rank's optimizer holds state for."""


def loose_bytes(model: Model, parameters: Pieces) -> int:
    """Parameters in storages of their own."""
    if not (model.recipe and model.settings.fp8_param_gather):
        return size_of(parameters, model.item)
    return sum(
        count
        * (
            model.recipe.both(each.shape[0], each.shape[1], True)
            if each.is_fp8
            else rounded(each.elements * model.item)
        )
        for each, count in parameters.items()
    )


def beside_buffer(model: Model, parameters: Pieces) -> int:
    """What FP8 weights keep when their rows move to a buffer: their scales, and their second copy."""
    quantized = {each: count for each, count in parameters.items() if each.is_fp8}
    return loose_bytes(model, quantized) - size_of(quantized, 1)


class Planner:
    """Works out the state of ranks that share a model and a place in their data-parallel group."""

    def __init__(self, trees: Trees, replica: int, expert_replica: int) -> None:
        self.trees, self.model = trees, (model := trees.model)
        settings, parallel = model.settings, model.parallel
        instances = settings.num_distributed_optimizer_instances
        self._groups = [(parallel.data * parallel.context // instances, replica)]
        if settings.num_experts:
            self._groups.append((parallel.expert_data // instances, expert_replica))
        self._deals_matrices = settings.use_layer_wise_distributed_optimizer and model.rules.muon_has_buffers
        self._is_sharded = settings.use_distributed_optimizer or self._deals_matrices
        self._gradient_item = 4 if settings.accumulate_allreduce_grads_in_fp32 else model.item
        self._layers: dict[Module, list[Parameter]] = {}
        self._states: dict[Chunks, State] = {}
        self._known: dict[tuple[Chunk, int | None], _Buffers] = {}

    def state(self, chunks: Chunks) -> State:
        if chunks not in self._states:
            self._states[chunks] = self._state(chunks)
        return self._states[chunks]

    def _state(self, chunks: Chunks) -> State:
        model, is_first = self.model, chunks[0][0].is_first
        buffers = [(self._buffers(chunk, None), number) for chunk, number in chunks]
        elements = sum(each.elements * number for each, number in buffers)
        if is_first and (size := bucket_size(model, elements)):
            # Only the first chunk of the first stage has more than one bucket: no other waits on its reduction.
            buffers[0] = self._buffers(chunks[0][0], size), 1
        pieces = Pieces()
        level = sum(each.loose_weights * number for each, number in buffers)
        gradients, build = 0, (0, 0)
        for each, number in buffers:
            add(pieces, each.pieces, number)
            level += number * (each.gradients + each.weights - each.loose_weights)
            gradients += number * each.gradients
            build = max(build, (level + each.build_excess, gradients))
        gathering = 0
        if model.settings.use_layer_wise_distributed_optimizer and not self._is_sharded:
            pieces, gathering = self._by_turns(pieces)
        needs = optimizers.needs(model, pieces, self._gradient_item)
        needs = needs._replace(scratch=max(needs.scratch, gathering))
        trainable = sum(each.trainable * number for each, number in buffers)
        return State(
            elements,
            trainable,
            level - gradients,
            gradients,
            needs,
            optimizers.zero_count(model, pieces, is_first),
            *build,
            pieces,
        )

    def _by_turns(self, parameters: Pieces) -> tuple[Pieces, int]:
        """This rank's parameters, and the flat copy through which each group's new weights are gathered."""
        own, gathering = Pieces(), 0
        for is_expert, (ranks, replica) in enumerate(self._groups):
            group = {each: count for each, count in parameters.items() if each.is_expert == is_expert}
            add(own, layerwise.by_turns(group, ranks, replica))
            gathering = max(gathering, size_of(group, self.model.item) * (ranks > 1))
        return own, gathering

    def _runs(self, module: Module) -> Iterator[Run]:
        """Its parameters, last first, which is the order in which buffers are filled."""
        for child, like in groupby(reversed(list(module.children.values()))):
            count = len(list(like))
            if child.is_fsdp_unit or count > 1:
                if child not in self._layers:
                    self._layers[child] = child.all_parameters()[::-1]
                yield self._layers[child], count
            elif child.children:
                yield from self._runs(child)
            elif child.parameters:
                yield list(reversed(child.parameters)), 1

    def _buffers(self, chunk: Chunk, size: int | None) -> _Buffers:
        """Experts have buffers of their own. So have FP8 weights, and the matrices that Muon deals out.

        Frozen parameters stay where they are, in none.
        """
        if (chunk, size) in self._known:
            return self._known[chunk, size]
        runs, deals = list(self._runs(self.trees[chunk])), self._deals_matrices
        groups: dict[tuple[bool, bool, bool, bool], list[Run]] = {}
        # Like layers have one list of parameters, which is sorted into buffers once.
        shares: dict[int, dict[tuple[bool, bool, bool, bool], list[Parameter]]] = {}
        for part, times in runs:
            if id(part) not in shares:
                share = shares[id(part)] = {}
                for kind, alike in groupby(
                    part, lambda each: (each.requires_grad, each.is_expert, each.is_fp8, deals and each.uses_muon)
                ):
                    share.setdefault(kind, []).extend(alike)
            for kind, parameters in shares[id(part)].items():
                groups.setdefault(kind, []).append((parameters, times))
        elements = trainable = loose = weights = gradients = excess = 0
        held = Pieces()
        for kind in sorted(groups):
            own = self._buffer(ParameterList(groups[kind]), size, *kind)
            excess = max(excess - (own.gradients + own.weights - own.loose_weights), own.build_excess)
            elements, trainable, loose = elements + own.elements, trainable + own.trainable, loose + own.loose_weights
            weights, gradients = weights + own.weights, gradients + own.gradients
            add(held, own.pieces)
        buffers = self._known[chunk, size] = _Buffers(elements, trainable, loose, weights, gradients, excess, held)
        return buffers

    def _buffer(
        self, parameters: ParameterList, size: int | None, trains: bool, is_expert: bool, is_fp8: bool, whole: bool
    ) -> _Buffers:
        model, (ranks, replica) = self.model, self._groups[is_expert]
        pieces = parameters.tally(0, parameters.count, {})
        elements, loose = sum(piece.elements * count for piece, count in pieces.items()), loose_bytes(model, pieces)
        if not trains:
            return _Buffers(elements, 0, loose, loose, 0, 0, {})
        if not self._is_sharded:
            return _Buffers(elements, elements, loose, loose, rounded(elements * self._gradient_item), 0, pieces)
        alignment = lcm(ranks, 2**16 if model.settings.ddp_pad_buckets_for_high_nccl_busbw else 128)
        if whole:
            matrices = [each for part, times in parameters.runs for each in part * times]
            padded, own = layerwise.padded(matrices, size, alignment, ranks, replica % ranks)
        else:
            padded, own = shard(parameters, size, alignment, ranks, replica % ranks)
        weights, staying = rounded(padded * model.item), 0
        if is_fp8 and model.settings.fp8_recipe == "mxfp8":
            # Its weights stay where they are, and are gathered in 16 bits through the gradients' buffer.
            weights = staying = loose
        elif is_fp8:
            staying = beside_buffer(model, pieces)
            weights = rounded(padded) + staying
        # A buffer is allocated whole before its parameters move in.
        return _Buffers(elements, elements, loose, weights, rounded(padded * self._gradient_item), loose - staying, own)
