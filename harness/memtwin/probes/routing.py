"""Fixes where tokens go, so that a run with random weights and data has a known load on every expert.

The routers run in full, and their choices are then overwritten in place from the host, which allocates nothing.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch

_latest: list[Any] = []


def steer(chunks: Sequence[Any], imbalance: float, alone: bool) -> None:
    """The busiest expert rank is this one where it runs alone, and else the first."""
    from megatron.core import parallel_state
    from megatron.core.transformer.moe.router import TopKRouter

    for router in (module for chunk in chunks for module in chunk.modules() if isinstance(module, TopKRouter)):
        busiest = parallel_state.get_expert_model_parallel_rank() if alone else 0
        router.routing = partial(_steered, router.routing, router.config, imbalance, busiest)


def _steered(routing: Any, config: Any, imbalance: float, busiest: int, logits: Any, *args: Any, **kwargs: Any) -> Any:
    probs, choices = routing(logits, *args, **kwargs)
    sizes = len(probs), config.num_moe_experts, config.moe_router_topk, config.expert_model_parallel_size
    chosen, indices = routes(
        *sizes, busiest, imbalance, config.moe_expert_capacity_factor, config.moe_pad_expert_input_to_capacity
    )
    choices.data.copy_(chosen if choices.dtype == torch.bool else indices)
    # DeepEP finds a token's experts from where its probabilities are not zero.
    probs.data.copy_(chosen)
    _latest[:] = [chosen.chunk(config.expert_model_parallel_size, dim=1)[busiest]]
    return probs, choices


def latest_for_this_rank() -> Any:
    """The part of the latest routing that names this rank's own experts."""
    return _latest[0]


@cache
def routes(
    tokens: int,
    experts: int,
    topk: int,
    ranks: int,
    busiest: int,
    imbalance: float,
    capacity_factor: float | None,
    pads: bool,
) -> tuple[Any, Any]:
    """Which token goes to which expert, as a mask and, before any is dropped, as each token's `topk` experts."""
    local, total = experts // ranks, tokens * topk
    favoured = min(math.ceil(total * imbalance / ranks), total, tokens * local)
    order = torch.arange(experts).roll(-busiest * local)
    loads = torch.cat([_spread(favoured, local), _spread(total - favoured, experts - local)])
    # Tokens are dealt round and round, so none meets an expert twice and each meets `topk`.
    slots = order.repeat_interleave(loads)
    place_in_queue = torch.arange(total) - (loads.cumsum(0) - loads).repeat_interleave(loads)
    capacity = total if capacity_factor is None else math.ceil(total / experts * capacity_factor)
    chosen = torch.zeros(tokens, experts, dtype=torch.bool)
    if pads:
        chosen[:capacity] = True
    else:
        # What is kept is dealt anew, so that each rank gets as many different tokens as it can.
        kept = slots[place_in_queue < capacity]
        chosen[torch.arange(len(kept)) % tokens, kept] = True
    return chosen, slots.view(topk, tokens).T.contiguous()


def _spread(load: int, experts: int) -> Any:
    return (load + torch.arange(experts - 1, -1, -1)) // max(experts, 1)
