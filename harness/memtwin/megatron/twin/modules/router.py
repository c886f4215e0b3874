"""The top-k router: logits, the choice of experts, their capacity, and the losses that balance them."""

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, vector, whole_matrix
from memtwin.megatron.twin.modules.basic import cast
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES
from memtwin.megatron.twin.modules.linear import use_cublas
from memtwin.megatron.twin.routing import Experts
from memtwin.tape.autograd import Storage, Tape, Tensor, pass_on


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
    weight = whole_matrix(experts.total, model.settings.hidden_size)
    own = (weight, vector(experts.total)) if model.settings.add_bias_linear else (weight,)
    return Module("TopKRouter", partial(_route, model, experts), own)


def _route(
    model: Model, experts: Experts, tape: Tape, self: Module, hidden: Tensor, routing_map: list[Storage]
) -> Tensor:
    """Each token's probability for every expert. Its choices go into `routing_map`."""
    settings, logits = model.settings, _logits(tape, model, experts, self, hidden)
    if settings.moe_z_loss_coeff is not None and tape.recording:
        log_sums = tape.storage(experts.tokens * experts.score_item)
        logits = _with_loss(tape, logits, tape.op(4, logits, saves=(logits, log_sums)))
    if settings.moe_router_load_balancing_type == ("sinkhorn",):
        probs, choices = _sinkhorn(tape, experts, logits)
    else:
        probs, choices = (_fused_topk if _fuses(model) else _topk)(tape, model, experts, logits)
    if settings.moe_expert_capacity_factor is not None:
        probs, choices = _within_capacity(tape, model, experts, probs, settings.moe_expert_capacity_factor)
    routing_map.append(choices)
    return _with_balancing_losses(tape, model, experts, logits, probs) if tape.recording else probs


def _logits(tape: Tape, model: Model, experts: Experts, router: Module, hidden: Tensor) -> Tensor:
    # Gradients are taken in the router's dtype, and in fp64, for which TE has no GEMM, the logits too.
    size, is_wide, weight = hidden.size, experts.score_item != model.item, router.parameters[0]
    widened = size // model.item * experts.score_item if is_wide else 0

    def backward(*_: list[Any]) -> Sequence[Any]:
        if experts.score_item < 8:
            _wide_grad = tape.storage(widened)
            tape.scratch(widened)
            return (tape.storage(size),)
        grad, _wide_input = tape.storage(size), tape.storage(widened)
        use_cublas(tape, model)
        return (grad,)

    _wide = [tape.storage(each) for each in (widened, 8 * weight.elements) if experts.score_item == 8]
    logits_size = experts.tokens * experts.total * experts.score_item
    logits = tape.op(logits_size, hidden, weights=router.parameters, saves=(hidden,), backward=backward)
    if experts.score_item == 8:
        use_cublas(tape, model)
    else:
        tape.keep("te", model.rules.te_workspace)
    return logits


def _with_loss(tape: Tape, x: Tensor, loss: Tensor) -> Tensor:
    carrying = Tensor(x.storage, x.size)
    tape.record((carrying,), (x, loss), (loss,), pass_on)
    return carrying


def _scores(tape: Tape, x: Tensor, item: int) -> Tensor:
    """A softmax or a sigmoid in fp32. Both save their result."""
    x = cast(tape, x, item, 4)
    scores = tape.new(x.size)
    tape.record((scores,), (x,), (scores.storage,), None)
    return scores


def _normalized(tape: Tape, experts: Experts, scores: Tensor) -> Tensor:
    return tape.op(scores.size, scores, saves=(scores, tape.floats(experts.tokens)))


def _mask(tape: Tape, experts: Experts) -> Storage:
    """The chosen cells, by way of zeros like the logits, their copy in int32, and a scatter out of place."""
    cells = experts.tokens * experts.total
    tape.scratch(cells * max(experts.score_item, 4), 4 * cells)
    return tape.storage(cells)


def _topk(tape: Tape, model: Model, experts: Experts, logits: Tensor) -> tuple[Tensor, Storage]:
    settings, item = model.settings, experts.score_item
    cells, chosen = experts.tokens * experts.total, experts.tokens * experts.topk
    is_softmax = settings.moe_router_score_function == "softmax"
    scores_last = is_softmax and not settings.moe_router_pre_softmax
    scores = logits if scores_last else _scores(tape, logits, item)
    # Biased scores only choose, so what comes of them is not saved beyond this function.
    biased = tape.floats(cells) if settings.moe_router_enable_expert_bias else None
    other_groups = _other_groups(tape, model, experts, scores.size // cells)
    indices = tape.storage(INDEX_BYTES * chosen)
    best = probs = tape.op(scores.size // cells * chosen, scores, saves=(indices, not biased and other_groups))
    if scores_last:
        probs = _scores(tape, best, item)
    elif not is_softmax:
        scores, probs = best, _normalized(tape, experts, best) if experts.topk > 1 else best
    else:
        del best
    _best_biased = biased and tape.floats(chosen)
    probs = cast(tape, probs, 4, item)
    if settings.deterministic_mode:
        rows = tape.storage(INDEX_BYTES * experts.tokens)
        spread = tape.op(logits.size, probs, saves=(indices, rows))
        _ones = tape.storage(logits.size)
        tape.scratch(chosen * item)
        return spread, tape.storage(cells)
    tape.scratch(logits.size, logits.size)
    spread = tape.op(logits.size, probs, saves=(indices,))
    return spread, _mask(tape, experts)


def _other_groups(tape: Tape, model: Model, experts: Experts, item: int) -> Storage | None:
    """The mask of the experts outside a token's best groups, where it is saved."""
    settings, tokens, cells = model.settings, experts.tokens, experts.tokens * experts.total
    if not (settings.moe_router_group_topk and settings.moe_router_num_groups):
        return None
    by_group, best_groups = tokens * settings.moe_router_num_groups * item, tokens * settings.moe_router_group_topk
    # The groups' scores, the best of them and their mask; that mask for every expert, and the masked scores.
    spread = cells * item if experts.total > settings.moe_router_num_groups else 0
    held = by_group, INDEX_BYTES * best_groups, by_group, spread, cells * item
    best = (item + INDEX_BYTES) * tokens * experts.topk
    mask = tape.storage(cells) if tape.recording else None
    # Which experts gave each group its score is saved for as long as those scores live.
    _in_groups = mask and tape.storage(
        INDEX_BYTES * by_group // item * (experts.topk // settings.moe_router_group_topk)
    )
    tape.scratch(*held, best if mask else max(best, cells))
    return mask


def _fused_topk(tape: Tape, model: Model, experts: Experts, logits: Tensor) -> tuple[Tensor, Storage]:
    cells = experts.tokens * experts.total
    choices = tape.storage(INDEX_BYTES * experts.tokens * experts.topk if gives_indices(model) else cells)
    return tape.op(logits.size, logits, saves=(choices, tape.floats(cells))), choices


def _sinkhorn(tape: Tape, experts: Experts, logits: Tensor) -> tuple[Tensor, Storage]:
    cells, item = experts.tokens * experts.total, experts.score_item
    # The logits in fp32, their exponentials, and those scaled by column and then by row.
    tape.scratch(0 if item == 4 else 4 * cells, 4 * cells, 4 * cells, 4 * cells, 4 * experts.tokens)
    _balanced, _best = tape.floats(cells), tape.storage((4 + INDEX_BYTES) * experts.tokens * experts.topk)
    scores = _scores(tape, logits, 4) if experts.topk == 1 else cast(tape, _scores(tape, logits, item), 4, item)
    choices = _mask(tape, experts)
    return tape.op(logits.size, scores, saves=(choices,)), choices


def _within_capacity(
    tape: Tape, model: Model, experts: Experts, probs: Tensor, factor: float
) -> tuple[Tensor, Storage]:
    cells, capacity = experts.tokens * experts.total, ceil(experts.tokens * experts.topk / experts.total * factor)
    if capacity <= experts.tokens:
        _best = tape.storage((experts.score_item + INDEX_BYTES) * capacity * experts.total)
        tape.scratch(probs.size, probs.size)
    has_room = tape.storage(cells)
    choices = has_room if model.settings.moe_pad_expert_input_to_capacity else tape.storage(cells)
    return tape.op(probs.size, probs, saves=(choices,)), choices


def _with_balancing_losses(tape: Tape, model: Model, experts: Experts, logits: Tensor, probs: Tensor) -> Tensor:
    """The losses score the logits afresh. Each keeps its token counts and its value."""
    settings, cells = model.settings, experts.tokens * experts.total
    pairs = zip(settings.moe_router_load_balancing_type, settings.moe_aux_loss_coeff, strict=True)
    kinds = [kind for kind, weight in pairs if weight > 0 and kind.endswith("aux_loss")]
    if not kinds:
        return probs
    if settings.moe_router_fusion:
        scores, _choices = tape.op(4 * cells, logits, saves=(tape.floats(cells),)), tape.storage(cells)
    else:
        scores = _scores(tape, logits, experts.score_item)
        if settings.moe_router_score_function != "softmax":
            scores = _normalized(tape, experts, scores)
        _best = tape.storage((4 + INDEX_BYTES) * experts.tokens * experts.topk)
        _choices = _mask(tape, experts)
    for kind in kinds:
        counts = tape.storage(INDEX_BYTES * experts.total * (model.batch if kind == "seq_aux_loss" else 1))
        probs = _with_loss(tape, probs, tape.op(4, scores, saves=(counts,)))
    return probs
