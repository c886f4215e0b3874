"""What each optimizer keeps for the pieces of parameters that fall to a rank, and what its step takes."""

from typing import NamedTuple

from memtwin.megatron.twin.model import ITEM_BYTES, Model
from memtwin.megatron.twin.module import Parameter
from memtwin.megatron.twin.state.buckets import Pieces
from memtwin.tape.autograd import rounded


class Needs(NamedTuple):
    main: int
    """Copies of the weights that are made as the optimizer is built."""
    moments: int
    """What the first step adds."""
    main_gradients: int
    """fp32 copies of 16-bit gradients. They last from the optimizer's step to the start of the next."""
    scratch: int = 0
    after_scratch: int = 0
    """The part of `moments` that the first step adds only once the scratch is gone: Muon runs before Adam."""


def size_of(pieces: Pieces, item: int) -> int:
    return sum([rounded(piece.elements * item) * count for piece, count in pieces.items()])


def add(total: Pieces, more: Pieces, times: int = 1) -> None:
    for piece, count in more.items():
        total[piece] = total.get(piece, 0) + count * times


def keeps_main_weights(model: Model) -> bool:
    """Only with delayed scaling, or narrow main weights, does precision-aware Adam keep those itself."""
    settings = model.settings
    is_narrow = settings.main_params_dtype != "fp32"
    return settings.use_precision_aware_optimizer and (is_narrow or settings.fp8_recipe == "delayed")


def needs(model: Model, pieces: Pieces, gradient_item: int) -> Needs:
    """Where Megatron's own wrappers hold the optimizer."""
    settings, floats = model.settings, size_of(pieces, 4)
    main, copies = floats * (model.item < 4), floats * (gradient_item < 4)
    if settings.optimizer_cpu_offload:
        # Whole pieces leave until the fraction is reached, so up to one piece more may leave than is counted here.
        stays = 1 - settings.optimizer_offload_fraction
        if not settings.use_precision_aware_optimizer:
            # Only Megatron-Bridge allows this. The main weights and their gradients are then Megatron's, and stay.
            return Needs(main, rounded(int(2 * floats * stays)), copies)
        return Needs(*(rounded(int(size * stays)) for size in (main, 2 * floats, copies)))
    state, scratch = moments(model, pieces)
    if not keeps_main_weights(model):
        adams = {each: count for each, count in pieces.items() if settings.optimizer == "muon" and not each.uses_muon}
        return Needs(main, state, copies, scratch, 2 * size_of(adams, 4) + _made_later(model, pieces, scratch))
    if settings.main_params_dtype != "fp32":
        state, scratch = _narrow_adam(model, pieces, settings.main_params_dtype)
    elif settings.params_dtype == "bf16":
        # An fp32 main copy of a bf16 weight needs only the 16 bits that the weight lacks.
        state += sum(rounded(each.elements * (4 if each.is_fp8 else 2)) * count for each, count in pieces.items())
    else:
        state += floats
    return Needs(0, state, 0, scratch, _made_later(model, pieces, scratch))


def _made_later(model: Model, pieces: Pieces, scratch: int) -> int:
    """Experts have an optimizer of their own, which in step 1 makes its state once the first is done."""
    experts = {each: count for each, count in pieces.items() if each.is_expert}
    settings = model.settings
    scratch_is_own = settings.use_precision_aware_optimizer or settings.optimizer == "muon"
    if len(experts) in (0, len(pieces)) or not scratch_is_own or settings.use_megatron_fsdp:
        return 0
    own = needs(model, experts, 4)
    return min(own.moments - own.after_scratch, scratch - own.scratch)


def moments(model: Model, pieces: Pieces) -> tuple[int, int]:
    """The optimizer's own state, and its step's scratch."""
    settings = model.settings
    if settings.optimizer == "sgd":
        return size_of(pieces, 4), 0
    if settings.optimizer == "muon":
        # Muon has one moment, and leaves the vocabulary's tables and vectors to Adam.
        own = {piece: count for piece, count in pieces.items() if piece.uses_muon}
        return 2 * size_of(pieces, 4) - size_of(own, 4), _orthogonalizing(model, own)
    state, scratch = 2 * size_of(pieces, 4), 0
    if settings.use_precision_aware_optimizer:
        state, scratch = _narrow_adam(model, pieces)
    if settings.fp8_param_gather and settings.fp8_recipe != "mxfp8":
        # New FP8 weights are made from copies in the model's dtype, all at once.
        quantized = {piece: count for piece, count in pieces.items() if piece.is_fp8}
        # Where one scale covers a weight and products need its transpose, the cast of each piece makes one.
        transposes = model.recipe and model.recipe.is_per_tensor and not model.recipe.one_copy
        transpose = rounded(max((piece.elements for piece in quantized), default=0)) if transposes else 0
        scratch = max(scratch, size_of(quantized, model.item) * (model.item < 4) + transpose)
    return state, scratch


def _narrow_adam(model: Model, pieces: Pieces, *main: str) -> tuple[int, int]:
    dtypes = [model.settings.exp_avg_dtype, model.settings.exp_avg_sq_dtype, *main]
    narrow = [dtype for dtype in dtypes if dtype != "fp32"]
    scales = len(narrow) * rounded(4) * sum(pieces.values())
    # The step widens a whole group's narrow state to fp32, but has a kernel for two bf16 moments.
    widened = narrow[2:] if dtypes[:2] == ["bf16", "bf16"] else narrow
    scratch = 0
    # Matrices have weight decay, and so an optimizer group of their own.
    for is_expert in (False, True):
        group = {each: n for each, n in pieces.items() if len(each.shape) > 1 and each.is_expert == is_expert}
        sizes = [0, *(piece.elements for piece in group)]
        cast = rounded(2 * max(sizes)) * ("bf16" in widened)
        if main and len(widened) == 1:
            # Step 1 makes each main weight through a 16-bit and a 32-bit copy, which outweigh one widened state.
            cast = rounded(2 * sizes[-1])
        scratch = max(scratch, len(widened) * size_of(group, 4) + cast)
    if model.settings.use_megatron_fsdp:
        # One optimizer then has both groups, and widens the second before it lets go of the first.
        matrices = {each: count for each, count in pieces.items() if len(each.shape) > 1}
        scratch = max(scratch, len(widened) * size_of(matrices, 4))
    # An FP8 tensor has a scale of its own as well, and before Blackwell a transpose.
    transposes = size_of(pieces, 1) * (not model.rules.fp8_in_any_layout) if "fp8" in dtypes else 0
    extra = dtypes.count("fp8") * (transposes + rounded(4) * sum(pieces.values()))
    return sum(size_of(pieces, ITEM_BYTES[dtype]) for dtype in dtypes) + scales + extra, scratch


def _orthogonalizing(model: Model, matrices: Pieces) -> int:
    """Muon takes one matrix at a time, while the update of the one before is still held.

    It needs most as it normalizes the matrix, as it iterates, or as it scales the fp32 result twice. Tensor
    ranks that do not work on their own blocks first gather the whole matrix, as a list and then as one tensor.
    """
    settings, parallel = model.settings, model.parallel

    def one(matrix: Parameter) -> int:
        ranks = parallel.expert_tensor if matrix.is_expert else parallel.tensor
        whole, gathered, side = matrix.elements, 0, min(matrix.shape)
        if settings.muon_tp_mode == "duplicated" and not matrix.is_whole:
            whole *= ranks
            gathered, side = 8 * whole, min(settings.hidden_size, whole // settings.hidden_size)
        # Newton-Schulz has the matrix twice in bf16, two squares of its shorter side, and cuBLAS's workspace.
        iterating = (
            4 * whole + 4 * side**2 + (0 if model.rules.cublas_workspace_lasts else model.rules.cublas_workspace)
        )
        return max(12 * matrix.elements, gathered + max(6 * whole, iterating))

    def scratch(matrix: Parameter) -> int:
        size, columns, most, done = 4 * matrix.elements, matrix.shape[-1], 0, 0
        for rows in matrix.parts:
            # Each part is copied out, and its result kept until all are joined.
            copies = 4 * rows * columns if model.rules.muon_copies_part_by_part else size
            most = max(most, copies + done + one(matrix._replace(elements=rows * columns, shape=(rows, columns))))
            done += 4 * rows * columns
        return (most or one(matrix)) + size * settings.muon_nesterov

    is_dealt = settings.use_layer_wise_distributed_optimizer and parallel.data * parallel.context > 1
    if not is_dealt and not settings.num_experts:
        # They are listed last first, and like layers only once.
        listed = list(matrices)
        pairs = zip(listed, [*listed[1:], *listed[:1]], strict=True)
        return max((scratch(matrix) + 4 * before.elements for matrix, before in pairs), default=0)
    sizes = sorted((each.elements for each, count in matrices.items() for _ in range(min(count, 2))), reverse=True)
    return max(map(scratch, matrices), default=0) + 4 * sum(sizes[1:2])


def zero_count(model: Model, pieces: Pieces, is_first: bool) -> int:
    """Counting a gradient's zeros takes a bool and an int64 per element. A tied copy is not counted."""
    if not model.settings.log_num_zeros_in_grad:
        return 0
    largest = max((piece.elements for piece in pieces if is_first or not piece.is_tied_across_stages), default=0)
    return rounded(largest) + rounded(8 * largest)
