"""A rank's weights, gradient buffers and Adam state, and what building and stepping them takes."""

from collections import Counter
from math import lcm
from typing import NamedTuple

from memtwin.twin import structure
from memtwin.twin.buckets import ParameterList, Run, shard
from memtwin.twin.layout import Chunk
from memtwin.twin.model import ITEM_BYTES, Model
from memtwin.twin.modules.layer import Kind
from memtwin.twin.structure import Parameter
from memtwin.twin.tape import rounded

Chunks = tuple[tuple[Chunk, int], ...]


class State(NamedTuple):
    parameters: int
    weights: int
    gradients: int
    optimizer: int
    """Once the first step is over."""
    optimizer_before_first_step: int
    main_gradients: int
    """fp32 copies of 16-bit gradients. They last from the optimizer's step to the start of the next."""
    step_scratch: int
    zero_count_scratch: int
    build_peak: int
    build_gradients: int
    """The part of `build_peak` that is gradient buffers; the rest is weights."""


class _Buffers(NamedTuple):
    elements: int
    loose_weights: int
    """Bytes of the parameters as the constructors allocate them."""
    weights: int
    gradients: int
    build_excess: int
    """How far building them rises above where it ends."""
    pieces: Counter[Parameter]
    """What this rank's optimizer holds state for."""


def _bytes(pieces: Counter[Parameter], item: int) -> int:
    return sum(rounded(piece.elements * item) * count for piece, count in pieces.items())


class Planner:
    """Works out the state of ranks that share a model and a place in their data-parallel group."""

    def __init__(self, model: Model, replica: int, expert_replica: int) -> None:
        settings, parallel = model.settings, model.parallel
        self.model = model
        instances = settings.num_distributed_optimizer_instances
        self._groups = [(parallel.data * parallel.context // instances, replica)]
        if settings.num_experts:
            self._groups.append((parallel.expert_data // instances, expert_replica))
        self._gradient_item = 4 if settings.accumulate_allreduce_grads_in_fp32 else model.item
        self._layers: dict[Kind, tuple[Parameter, ...]] = {}
        self._states: dict[Chunks, State] = {}
        self._known: dict[tuple[Chunk, int | None], _Buffers] = {}

    def state(self, chunks: Chunks) -> State:
        if chunks not in self._states:
            self._states[chunks] = self._state(chunks)
        return self._states[chunks]

    def _state(self, chunks: Chunks) -> State:
        buffers = [(self._buffers(chunk, None), number) for chunk, number in chunks]
        elements = sum(each.elements * number for each, number in buffers)
        if chunks[0][0].is_first and (size := self._bucket_size(elements)):
            # Only the first chunk of the first stage has more than one bucket: no other waits on its reduction.
            buffers[0] = self._buffers(chunks[0][0], size), 1
        pieces = Counter[Parameter]()
        level = sum(each.loose_weights * number for each, number in buffers)
        gradients, build = 0, (0, 0)
        for each, number in buffers:
            for piece, count in each.pieces.items():
                pieces[piece] += count * number
            level += number * (each.gradients + each.weights - each.loose_weights)
            gradients += number * each.gradients
            build = max(build, (level + each.build_excess, gradients))
        weights = level - gradients
        return State(elements, weights, gradients, *self._adam(pieces), self._zero_count(pieces, chunks), *build)

    def _bucket_size(self, elements: int) -> int | None:
        settings, parallel = self.model.settings, self.model.parallel
        if not settings.overlap_grad_reduce or settings.overlap_param_gather_with_optimizer_step:
            return None
        if settings.ddp_num_buckets:
            return elements // settings.ddp_num_buckets
        return settings.ddp_bucket_size or max(40_000_000, 1_000_000 * parallel.data * parallel.context)

    def _parameters(self, chunk: Chunk) -> list[Run]:
        """In the order of the backward pass, in which buffers are filled."""
        model = self.model
        for kind, _ in chunk.runs:
            if kind not in self._layers:
                self._layers[kind] = structure.layer(model, kind).all_parameters()[::-1]
        head, tail = (
            [parameter for module in modules for parameter in module.all_parameters()][::-1]
            for modules in (structure.after_layers(model, chunk), structure.before_layers(model, chunk))
        )
        return [(head, 1), *((self._layers[kind], count) for kind, count in chunk.runs[::-1]), (tail, 1)]

    def _buffers(self, chunk: Chunk, bucket_size: int | None) -> _Buffers:
        if (chunk, bucket_size) in self._known:
            return self._known[chunk, bucket_size]
        model, settings, runs = self.model, self.model.settings, self._parameters(chunk)
        elements = loose = weights = gradients = excess = 0
        held = Counter[Parameter]()
        for is_expert, (shards, replica) in enumerate(self._groups):
            parameters = ParameterList(([each for each in part if each.is_expert == is_expert], n) for part, n in runs)
            pieces = parameters.tally(0, parameters.count)
            padded = own_elements = sum(piece.elements * count for piece, count in pieces.items())
            own_weights = own_loose = _bytes(pieces, model.item)
            if settings.use_distributed_optimizer:
                alignment = lcm(shards, 2**16 if settings.ddp_pad_buckets_for_high_nccl_busbw else 128)
                padded, pieces = shard(parameters, bucket_size, alignment, shards, replica % shards)
                own_weights = rounded(padded * model.item)
            own_gradients = rounded(padded * self._gradient_item)
            # Each group's buffers are allocated whole before its parameters move in.
            moving = own_loose * settings.use_distributed_optimizer
            excess = max(excess - (own_gradients + own_weights - own_loose), moving)
            elements, loose = elements + own_elements, loose + own_loose
            weights, gradients = weights + own_weights, gradients + own_gradients
            held.update(pieces)
        buffers = self._known[chunk, bucket_size] = _Buffers(elements, loose, weights, gradients, excess, held)
        return buffers

    def _adam(self, pieces: Counter[Parameter]) -> tuple[int, int, int, int]:
        """The state after and before the first step, the gradients' fp32 copies, and the step's scratch."""
        settings, floats = self.model.settings, _bytes(pieces, 4)
        if not settings.use_precision_aware_optimizer:
            main = floats if self.model.item < 4 else 0
            return main + 2 * floats, main, floats if self._gradient_item < 4 else 0, 0
        moments = [settings.exp_avg_dtype, settings.exp_avg_sq_dtype]
        # An fp32 main copy of a bf16 weight needs only the 16 bits that the weight lacks.
        only_remainders = settings.params_dtype == "bf16" and settings.main_params_dtype == "fp32"
        state = _bytes(pieces, 2 if only_remainders else ITEM_BYTES[settings.main_params_dtype])
        state += sum(_bytes(pieces, ITEM_BYTES[dtype]) for dtype in moments)
        narrow = [dtype for dtype in (*moments, settings.main_params_dtype) if dtype != "fp32"]
        scales = len(narrow) * rounded(4) * pieces.total()
        # The step widens a whole group's narrow state to fp32, but has a kernel for two bf16 moments.
        widened = narrow[2:] if moments == ["bf16", "bf16"] else narrow
        scratch = 0
        for is_expert in (False, True):
            group = Counter({each: n for each, n in pieces.items() if each.is_matrix and each.is_expert == is_expert})
            cast = rounded(2 * max((piece.elements for piece in group), default=0)) * ("bf16" in widened)
            scratch = max(scratch, len(widened) * _bytes(group, 4) + cast)
        return state + scales, 0, 0, scratch

    def _zero_count(self, pieces: Counter[Parameter], chunks: Chunks) -> int:
        """Counting a gradient's zeros takes a bool and an int64 per element. A tied copy is not counted."""
        if not self.model.settings.log_num_zeros_in_grad:
            return 0
        counted = [piece for piece in pieces if chunks[0][0].is_first or not piece.is_tied_across_stages]
        largest = max((piece.elements for piece in counted), default=0)
        return rounded(largest) + rounded(8 * largest)
