"""What loading and saving a checkpoint add to a rank's state, in Megatron's default format."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from memtwin.megatron.job import Settings
from memtwin.megatron.twin.layout import Chunks
from memtwin.megatron.twin.model import ITEM_BYTES, Model
from memtwin.megatron.twin.module import Module, Parameter
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.state.optimizers import keeps_main_weights, size_of
from memtwin.megatron.twin.state.planner import State
from memtwin.tape.autograd import rounded


class Load(NamedTuple):
    weights: int
    optimizer: int
    merged: int
    """Weights that a checkpoint holds in parts, joined again. Megatron joins them on the host if the GPU is full."""


def is_modelled(settings: Settings) -> bool:
    return settings.ckpt_format in (None, "torch_dist") and not settings.use_megatron_fsdp


def load(trees: Trees, chunks: Chunks, state: State) -> Load:
    model, settings = trees.model, trees.model.settings
    resumes = settings.load and not (settings.finetune or settings.no_load_optim)
    # Without the distributed optimizer, the fp32 tensors of each weight are in the same parts as the weight.
    in_parts = 0
    if resumes and not settings.use_distributed_optimizer:
        in_parts = 4 * ((2 if settings.optimizer == "adam" else 1) + (model.item < 4))
        in_parts //= model.parallel.data if settings.use_layer_wise_distributed_optimizer else 1
    merged = _total(trees, chunks, lambda each, split: split * (model.item + in_parts * each.requires_grad))
    # FP8 weights are read into copies in the model's dtype.
    weights = _total(trees, chunks, lambda each, _: each.is_fp8 * model.item) if settings.fp8_param_gather else 0
    return Load(weights, _loading_optimizer(model, state) if resumes else 0, merged)


def save(trees: Trees, chunks: Chunks, state: State) -> tuple[int, int]:
    """What it adds to the weights and to the optimizer. TE dequantizes a blockwise FP8 weight to cut it."""
    model, settings, weights = trees.model, trees.model.settings, 0
    if settings.fp8_param_gather and settings.fp8_recipe == "blockwise":
        weights = _total(trees, chunks, lambda each, split: split * each.is_fp8 * model.item)
    return weights, 0 if settings.no_save_optim else _narrow_states(model) * size_of(state.pieces, 4)


def _narrow_states(model: Model) -> int:
    """How many of Adam's tensors for each weight are widened to fp32 for a state dict."""
    settings = model.settings
    dtypes = [settings.exp_avg_dtype, settings.exp_avg_sq_dtype, settings.main_params_dtype]
    is_narrow = settings.use_precision_aware_optimizer and not settings.optimizer_cpu_offload
    return sum(ITEM_BYTES[dtype] < 4 for dtype in dtypes) if is_narrow else 0


def _loading_optimizer(model: Model, state: State) -> int:
    """The state dict to fill holds the optimizer's state, and TE's Adam allocates that anew as it takes it in."""
    moments, floats = state.optimizer.moments, size_of(state.pieces, 4)
    if model.settings.optimizer_cpu_offload or not keeps_main_weights(model):
        muon = {piece: count for piece, count in state.pieces.items() if piece.uses_muon}
        taken_as_it_is = size_of(muon, 4) if model.settings.optimizer == "muon" else 0
        return 2 * moments - taken_as_it_is + _narrow_states(model) * floats
    # Megatron and TE each make the widened copies, and torch first casts every state to its weight's dtype.
    settings = model.settings
    dtypes = settings.exp_avg_dtype, settings.exp_avg_sq_dtype, settings.main_params_dtype
    wide = moments - sum(size_of(state.pieces, ITEM_BYTES[dtype]) for dtype in dtypes if dtype != "fp32")
    casts = len(dtypes) * size_of(state.pieces, model.item)
    return 2 * _narrow_states(model) * floats + max(moments + casts, wide + moments)


def _total(trees: Trees, chunks: Chunks, item: Callable[[Parameter, bool], int]) -> int:
    """Bytes over all parameters. `item` gives those of an element, from the parameter and whether it is in parts."""
    in_parts = {"in_proj", "conv1d"} | ({"linear_fc1"} if trees.model.gating > 1 else set())

    def sizes(module: Module, is_split: bool) -> Iterator[int]:
        # A layer's own norm comes before its weight, and is whole.
        first = next((index for index, each in enumerate(module.parameters) if len(each.shape) > 1), 0)
        for index, each in enumerate(module.parameters):
            yield rounded(each.elements * item(each, is_split and index >= first))
        for (child, split), like in groupby(
            (child, name in in_parts or (is_split and name in ("to_wrap", "adapter", "linear_out")))
            for name, child in module.children.items()
        ):
            yield sum(sizes(child, split)) * len(list(like))

    return sum(sum(sizes(trees[chunk], False)) * number for chunk, number in chunks)
