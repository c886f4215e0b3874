"""The top-k router. Its tensors are small, so it is one op with a list of what its steps save."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, matrix, vector
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES
from memtwin.megatron.twin.modules.linear import use_cublas
from memtwin.megatron.twin.routing import Experts
from memtwin.tape.autograd import Storage, Tape, Tensor


def gives_indices(model: Model) -> bool:
    settings = model.settings
    to_deep_ep = (settings.moe_token_dispatcher_type, settings.moe_flex_dispatcher_backend) == ("flex", "deepep")
    return (
        _fuses(model)
        and to_deep_ep
        and model.rules.router_gives_indices
        and settings.moe_expert_capacity_factor is None
    )


def _fuses(model: Model) -> bool:
    return model.settings.moe_router_fusion and model.settings.moe_router_load_balancing_type != ("sinkhorn",)


def router(model: Model, experts: Experts) -> Module:
    weight = matrix(experts.total, model.settings.hidden_size)
    own = (weight, vector(experts.total)) if model.settings.add_bias_linear else (weight,)
    return Module("TopKRouter", partial(_route, model, experts), own)


def _route(
    model: Model, experts: Experts, tape: Tape, self: Module, hidden: Tensor, routing_map: list[Storage]
) -> Tensor:
    """Each token's probability for every expert. Its choices go into `routing_map`."""
    settings, size, cells = model.settings, hidden.size, experts.tokens * experts.total
    # Gradients are taken in the router's dtype, and in fp64, for which TE has no GEMM, the logits too.
    widened = size // model.item * experts.score_item * (experts.score_item != model.item)
    if experts.score_item == 8:
        use_cublas(tape, model)
        tape.scratch(widened)
    else:
        tape.keep("te", model.rules.te_workspace)

    def backward(_: list[Any], saved: list[Any]) -> Sequence[Any]:
        del saved[1:]
        _wide_grad = tape.storage(widened)
        tape.scratch(widened)
        return (tape.storage(size),)

    choices = tape.storage(INDEX_BYTES * experts.tokens * experts.topk if gives_indices(model) else cells)
    saves: list[Any] = [hidden, *map(tape.storage, _saved(model, experts))] if tape.recording else []
    routing_map.append(choices)
    drops = settings.moe_expert_capacity_factor is not None
    if drops or _fuses(model) or settings.moe_router_load_balancing_type == ("sinkhorn",):
        saves.append(choices)
    return tape.op(cells * experts.score_item, hidden, weights=self.parameters, saves=saves, backward=backward)


def _saved(model: Model, experts: Experts) -> Iterator[int]:
    settings, tokens = model.settings, experts.tokens
    cells, chosen, softmax = (
        tokens * experts.total,
        tokens * experts.topk,
        settings.moe_router_score_function == "softmax",
    )
    if settings.moe_z_loss_coeff is not None:
        yield from (cells * experts.score_item, tokens * experts.score_item)

    if settings.moe_router_load_balancing_type == ("sinkhorn",):
        yield cells * (experts.score_item if experts.topk == 1 else 4)
    elif _fuses(model):
        # The scores, and the mask that capacity goes on to replace.
        yield from (4 * cells, cells * (settings.moe_expert_capacity_factor is not None))
    else:
        yield INDEX_BYTES * chosen
        yield 4 * (chosen if softmax and not settings.moe_router_pre_softmax else cells)
        if not softmax and experts.topk > 1:
            yield from (4 * chosen, 4 * tokens)
        if settings.moe_router_group_topk and not settings.moe_router_enable_expert_bias:
            yield cells
        if settings.deterministic_mode:
            yield INDEX_BYTES * tokens

    pairs = zip(settings.moe_router_load_balancing_type, settings.moe_aux_loss_coeff, strict=True)
    if losses := [kind for kind, weight in pairs if weight > 0 and kind.endswith("aux_loss")]:
        # The losses score the logits afresh. Each keeps its token counts and its value.
        yield from (4 * cells, 4 * tokens * (not softmax and not settings.moe_router_fusion))
        for kind in losses:
            yield from (INDEX_BYTES * experts.total * (model.batch if kind == "seq_aux_loss" else 1), 4)
