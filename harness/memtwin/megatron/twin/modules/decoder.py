"""A chunk's layers in a row, with full recompute and the final norm."""

from collections.abc import Sequence
from functools import partial
from itertools import batched

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, module_list
from memtwin.megatron.twin.modules.basic import norm
from memtwin.megatron.twin.modules.offload import layers_with_offload
from memtwin.tape.autograd import Tape, Tensor
from memtwin.tape.folding import in_turn
from memtwin.tape.recompute import checkpoint


def decoder(model: Model, layers: list[Module], has_final_norm: bool = False, is_first: bool = False) -> Module:
    is_hybrid = model.settings.hybrid_layer_pattern is not None
    final_norm = "final_norm" if is_hybrid else "final_layernorm"

    def forward(tape: Tape, self: Module, hidden: Tensor, mask: Tensor | None) -> Tensor:
        is_view = is_first and model.batch == 1 and not model.settings.hidden_dropout
        if model.settings.distribute_saved_activations and is_view:
            # A view cannot be split in place, so the embedding's output stays whole beside its share.
            hidden = tape.copy(hidden)
        layers = list(self.children["layers"].children.values())
        recomputed, width = _full_recompute(model, len(layers))
        if model.settings.cpu_offloading_num_layers and not is_hybrid:
            calls = [partial(_call, each, tape, number, mask=mask) for number, each in enumerate(layers)]
            hidden = layers_with_offload(tape, model, calls, hidden)
        else:
            blocks = list(batched(layers[:recomputed], width))
            hidden = in_turn(partial(_recomputed, model), width, blocks, tape, 0, hidden, mask)
            hidden = in_turn(_call, 1, layers[recomputed:], tape, recomputed, hidden, mask)
        # Expert-parallel overlap runs the final norm with the last layer's experts, and forgets it if there are none.
        is_forgotten = model.runs_in_nodes and layers and "router" not in layers[-1].children.get("mlp", self).children
        if has_final_norm and not is_forgotten:
            hidden = self.call(tape, final_norm, hidden)
        elif not layers and not is_first:
            # A decoder with nothing to do must not hand its input on as its output.
            hidden = tape.copy(hidden)
        return hidden

    children = {"layers": module_list(layers)}
    if has_final_norm:
        # It is TE's in every dense model.
        children[final_norm] = norm(model, model.settings.hidden_size, model.uses_te or not model.experts)
    return Module("HybridStack" if is_hybrid else "TransformerBlock", forward, (), children)


def _full_recompute(model: Model, layers: int) -> tuple[int, int]:
    """How many of so many layers are recomputed, and how many make one checkpoint."""
    settings, number = model.settings, model.settings.recompute_num_layers or 0
    if settings.recompute_granularity != "full":
        return 0, 1
    return (layers, number) if settings.recompute_method == "uniform" else (min(number, layers), 1)


def _recomputed(
    model: Model, layers: Sequence[Module], tape: Tape, first: int, hidden: Tensor, mask: Tensor | None
) -> Tensor:
    run = partial(in_turn, _call, 1, layers, tape, first)
    return checkpoint(tape, run, hidden, mask, split_over=model.checkpoint_ranks)


def _call(layer: Module, tape: Tape, number: int, hidden: Tensor, mask: Tensor | None) -> Tensor:
    return tape.call(number, layer.forward, layer, hidden, mask)
