"""DeepEP and HybridEP: the tensors that their calls return.

Both move tokens through buffers that they take from the driver themselves. Those lie outside PyTorch's allocator,
and so outside every figure of the trace. Each peer is taken to send this rank what this rank sends to itself.
"""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from memtwin.probes import routing
from memtwin.probes.trace.runtime import always, nothing


class _Event:
    def __init__(self, *_: Any) -> None: ...

    current_stream_wait = nothing


class _Handle(NamedTuple):
    sent: int
    received: int
    tables: tuple[Any, ...]
    """Where each token went, kept for the way back."""


def _arrivals(group: Any) -> Any:
    """For each token that reaches this rank, which of its experts it is for."""
    own = routing.latest_for_this_rank()
    return own[own.any(dim=1)].repeat(group.size(), 1)


def _in_bf16(x: Any) -> None:
    if x.dtype != torch.bfloat16:
        raise RuntimeError(f"DeepEP combines tokens in bf16 only, and these are in {x.dtype}.")


class Buffer:
    """DeepEP sends a token once to each rank that has any of its experts, and leaves the sorting to Megatron."""

    num_nvl_bytes = num_rdma_bytes = 0
    _hints = SimpleNamespace(get_nvl_buffer_size_hint=always(0), get_rdma_buffer_size_hint=always(0))
    get_dispatch_config = get_combine_config = staticmethod(always(_hints))
    set_num_sms = staticmethod(nothing)

    def __init__(self, group: Any, *_: Any) -> None:
        self.group = group

    def get_dispatch_layout(self, indices: Any, experts: int, **_: Any) -> Any:
        return None, None, None, indices.new_empty((len(indices), self.group.size()), dtype=torch.bool), _Event()

    def dispatch(self, x: Any, handle: _Handle | None = None, **layout: Any) -> Any:
        if handle:
            return x.new_empty((handle.received, x.shape[1])), None, None, None, None, _Event()
        arrivals, sent_to, topk = _arrivals(self.group), layout["is_token_in_rank"], layout["topk_idx"].shape[1]
        # Each row lists its experts, and is filled up with -1.
        listed = torch.where(arrivals, torch.arange(arrivals.shape[1]), -1)
        listed = torch.nn.functional.pad(listed, (0, topk), value=-1).topk(topk).values
        indices = layout["topk_idx"].new_empty(listed.shape).copy_(listed)
        sources, send_heads = (x.new_empty(shape, dtype=torch.int32) for shape in (len(arrivals), sent_to.shape))
        handle = _Handle(len(x), len(arrivals), (sources, send_heads, sent_to))
        received, weights = x.new_empty((len(arrivals), x.shape[1])), layout["topk_weights"].new_empty(listed.shape)
        return received, indices, weights, arrivals.sum(dim=0).tolist(), handle, _Event()

    def combine(self, x: Any, handle: _Handle, topk_weights: Any = None, **_: Any) -> Any:
        _in_bf16(x)
        weights = None if topk_weights is None else topk_weights.new_empty((handle.sent, topk_weights.shape[1]))
        return x.new_empty((handle.sent, x.shape[1])), weights, _Event()


class HybridEPBuffer:
    """HybridEP hands over the tokens already sorted by expert."""

    def __init__(self, group: Any, num_local_experts: int, **_: Any) -> None:
        self.group, self.local_experts = group, num_local_experts

    def dispatch_with_permute(
        self,
        hidden: Any,
        handle: _Handle | None = None,
        probs: Any = None,
        num_permuted_tokens: Any = None,
        **options: Any,
    ) -> Any:
        if handle:
            return hidden.new_empty((handle.received, hidden.shape[1])), None, None, None, handle
        multiple = options.get("pad_multiple") or 1
        counts = (
            None if num_permuted_tokens else (_arrivals(self.group).sum(dim=0) + multiple - 1) // multiple * multiple
        )
        rows, everyone = int(num_permuted_tokens or counts.sum()), len(hidden) * self.group.size()  # type: ignore[union-attr]
        tables = (
            hidden.new_empty((len(hidden), self.group.size()), dtype=torch.int32),
            hidden.new_empty((everyone, self.local_experts), dtype=torch.bool),
            hidden.new_empty((everyone, self.local_experts), dtype=torch.int32),
        )
        handle = _Handle(len(hidden), rows, tables)
        return hidden.new_empty((rows, hidden.shape[1])), probs.new_empty(rows), None, counts, handle

    def combine_with_unpermute(self, hidden: Any, handle: _Handle, probs: Any = None, **_: Any) -> Any:
        _in_bf16(hidden)
        weights = None if probs is None else probs.new_empty((handle.sent, self.group.size() * self.local_experts))
        return hidden.new_empty((handle.sent, hidden.shape[1])), weights


def modules() -> dict[str, dict[str, Any]]:
    return {
        "deep_ep": {"Buffer": Buffer, "HybridEPBuffer": HybridEPBuffer},
        "deep_ep.utils": {"EventHandle": _Event, "EventOverlap": _Event},
    }
