"""How many tokens reach one rank's experts."""

from math import ceil
from typing import NamedTuple, Self

from memtwin.megatron.job import Parallel, Settings


class Experts(NamedTuple):
    total: int
    local: int
    """Experts on this rank."""
    width: int
    """This rank's share of an expert's inner channels."""
    tokens: int
    """Tokens that this rank routes."""
    topk: int
    score_item: int
    """Bytes of a router's score."""
    senders: int
    """Ranks whose tokens can come here: the expert ranks times their tensor ranks."""
    sent: int
    """Rows that this rank sends, a token counting once for each expert that it goes to."""
    splits: tuple[int, ...]
    """Rows that each local expert works on."""
    rows: int
    distinct: int
    """Different tokens among those rows, at their most."""

    @classmethod
    def of(cls, settings: Settings, parallel: Parallel, item: int, alignment: int = 1) -> Self:
        """A quantized product needs a multiple of `alignment` rows."""
        count, topk = settings.num_experts or 0, settings.moe_router_topk
        local, senders = count // parallel.expert, parallel.expert * parallel.expert_tensor
        tokens = settings.micro_batch_size * settings.seq_length // (parallel.context * parallel.tensor)
        choices = tokens * topk
        # No rank can get more than every choice, nor an expert more than every token.
        here = min(ceil(choices * settings.expert_imbalance / parallel.expert), choices, tokens * local)
        own, others = shares(here, local), shares(choices - here, count - local)
        if settings.moe_expert_capacity_factor is not None:
            pads, sharers = settings.moe_pad_expert_input_to_capacity, count
            if pads and settings.moe_token_dispatcher_type == "flex":
                # For HybridEP, Megatron counts each tensor rank's part of an expert as an expert.
                sharers *= parallel.expert_tensor
            capacity = ceil(choices / sharers * settings.moe_expert_capacity_factor)
            own, others = ([capacity if pads else min(split, capacity) for split in splits] for splits in (own, others))
        if settings.moe_router_padding_for_quantization and settings.moe_token_dispatcher_type == "alltoall":
            # Each sender routes further tokens to each expert, with no weight.
            own, others = ([-(-split // alignment) * alignment for split in splits] for splits in (own, others))
        return cls(
            total=count,
            local=local,
            width=(settings.moe_ffn_hidden_size or 0) // parallel.expert_tensor,
            tokens=tokens,
            topk=topk,
            score_item={"fp32": 4, "fp64": 8}.get(settings.moe_router_dtype or "", item),
            senders=senders,
            sent=sum(own) + sum(others),
            splits=tuple(senders * split for split in own),
            rows=senders * sum(own),
            distinct=senders * min(sum(own), tokens),
        )


def shares(total: int, parts: int) -> list[int]:
    each, more = divmod(total, parts or 1)
    return [each + 1] * more + [each] * (parts - more)
