"""TE's linear layers under FP8 and FP4: they save a quantized copy of their input, and cache one of their weight."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Parameter
from memtwin.megatron.twin.modules.basic import norm_statistics
from memtwin.megatron.twin.modules.schedule_nodes import delay
from memtwin.megatron.twin.precision import Recipe
from memtwin.tape.autograd import Storage, Tape, Tensor, rounded


class Shape(NamedTuple):
    splits: Sequence[int]
    """The input's rows on this rank, for each of the layer's matrices."""
    gathers: int = 1
    """Ranks whose rows are gathered before the product."""
    scatters: int = 1
    """Ranks that the product's rows are then dealt to."""


class HeldByFuser(list[object]):
    """What TE's op fuser releases only when the backward passes of all its ops are done."""


def amax_histories(tape: Tape, model: Model, products: int, is_stashed: bool) -> None:
    """Delayed scaling keeps one for three tensors of each product's forward pass, and two of its backward pass.

    A module that is to be recomputed stashes a copy of the former, with their scales.
    """
    if model.recipe and model.recipe.name == "delayed":
        history = 4 * model.settings.fp8_amax_history_len * products
        tape.cached += rounded(3 * history) + rounded(2 * history)
        if is_stashed:
            tape.remember(tape.storage(3 * history), tape.floats(3 * products))


def quantized_linear(
    tape: Tape,
    model: Model,
    recipe: Recipe,
    weight: Parameter,
    x: Tensor,
    shape: Shape,
    weight_gradients: Callable[[], Sequence[Any]],
    has_norm: bool = False,
    saves_original: bool = False,
) -> Tensor:
    """With `saves_original` it saves `x`, which something else keeps anyway, and quantizes it again in backward."""
    (splits, gathers, scatters), (width, channels) = shape, weight.shape
    size, product = x.size, x.size // channels * width * gathers
    weights = len(splits) * (not model.settings.fp8_param_gather)
    # The second copy serves the input's gradient.
    cache = recipe.both if has_norm or x.edge.requires_grad else recipe.copy
    tape.cached += weights * cache(width, channels, is_weight=True) * recipe.caches_weights
    # Without a cache, each pass quantizes the weights anew, and saves the copy that backward needs.
    is_whole, in_fuser = recipe.saves_both_copies, not (recipe.caches_weights or recipe.saves_both_copies)
    each = recipe.both(width, channels, is_weight=True) if is_whole else recipe.copy(channels, width, is_weight=True)
    saved_weights = tape.storage(weights * each * (not recipe.caches_weights))
    _used_now = tape.storage(saved_weights.bytes if in_fuser and tape.recording and not recipe.one_copy else 0)
    amax_histories(tape, model, len(splits), is_stashed=not tape.recording)
    # The pass that makes the cache returns it, and so autograd makes up a gradient of zeros for it.
    makes_cache = tape.logs_workspaces and recipe.caches_weights and not tape.is_in_backward

    def by_rows(times: int = 1) -> Storage:
        return tape.storage(sum(recipe.copy(rows * times, channels) for rows in splits))

    def by_columns(times: int = 1) -> Storage:
        return tape.storage(sum(recipe.copy(channels, rows * times) for rows in splits))

    def backward(_: list[Any], saved: list[Any]) -> Sequence[Any]:
        _zeros = tape.storage(weights * weight.elements * model.item if makes_cache else 0)
        if not weight.requires_grad:
            _grad = tape.storage(sum(recipe.copy(rows * gathers, width) for rows in splits))
            _all_tokens = tape.storage(size * gathers * (gathers > 1 and not overlaps))
            _for_norm = tape.storage(size * has_norm)
            return (tape.storage(size),)
        if in_fuser:
            tape.state(HeldByFuser).append(saved[-1])
        grad = _quantized_gradient(tape, recipe, shape, width, overlaps)
        again = [by_rows() if keeps_rows else by_columns()] if saves_original else []
        if saves_original and transposes and not keeps_rows:
            again.append(by_rows())
        gathered = (
            [by_rows(gathers) if recipe.is_per_tensor else by_columns(gathers)] if gathers > 1 and not overlaps else []
        )
        if recipe.name == "blockwise" and gathered:
            # The ranks' transposed parts are put in order in a second copy.
            gathered.append(tape.storage(size // model.item * gathers))
        input_grads = [tape.storage(size * gathers * (gathers > 1 and not overlaps)), tape.storage(size)]
        if transposes and gathers > 1:
            gathered.append(by_columns(gathers))
        weight_grads = weight_gradients()
        if not delay(tape, model, grad, again or gathered or saved[0]) and not saves_original:
            # TE empties its quantized copy, whoever else holds it.
            saved[0].resize(0)
        del saved[0], again, gathered
        return tape.storage(size) if has_norm else input_grads[-1], *weight_grads

    transposes, overlaps = recipe.is_per_tensor and not recipe.one_copy, model.tp_comm_overlap
    statistics = norm_statistics(tape, model, size, channels) if has_norm else None
    rows = by_rows()
    # Where one scale covers the tensor, ranks can gather only its rows, so those are saved.
    keeps_rows = recipe.one_copy or (recipe.is_per_tensor and gathers > 1)
    columns = None if keeps_rows or saves_original or not (tape.recording and weight.requires_grad) else by_columns()
    if has_norm and recipe.name != "delayed":
        tape.scratch(size)
    gathered = by_rows(gathers) if gathers > 1 and not overlaps else None
    if recipe.name == "blockwise" and has_norm and recipe.caches_weights and not tape.recording:
        # Bringing the cache up to date without gradients drops its second copy.
        tape.release_from_last_step(weights * recipe.copy(channels, width, is_weight=True))
    output = tape.storage(product)
    del gathered
    result = Tensor(output if scatters == 1 else tape.storage(product // scatters), product // scatters)
    also_rows = recipe.name == "nvfp4" and gathers > 1 and has_norm and weight.requires_grad and not in_fuser
    for_weight = x if saves_original else columns or rows
    tape.record(
        (result,),
        (x,),
        (has_norm and x, statistics, also_rows and rows, saved_weights),
        backward,
        (weight,),
        (for_weight,),
    )
    return result


def _quantized_gradient(tape: Tape, recipe: Recipe, shape: Shape, width: int, overlaps: bool) -> Storage:
    """Both copies of the product's gradient. Where the product was dealt out, each rank quantizes its own part."""
    splits, gathers, scatters = shape
    if scatters == 1:
        return tape.storage(sum(recipe.both(rows * gathers, width) for rows in splits))
    own = splits[0] // scatters
    part = tape.storage(recipe.copy(own, width) if recipe.is_per_tensor else recipe.both(own, width))
    if overlaps:
        # Of the gathered gradient only a transpose is allocated, where one is needed.
        return tape.storage(splits[0] * width) if recipe.is_per_tensor and not recipe.one_copy else part
    whole = tape.storage(recipe.both(splits[0], width))
    tape.scratch(splits[0] * width * (recipe.name == "blockwise"))
    return whole
