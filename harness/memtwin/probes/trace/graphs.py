"""CUDA graphs. Capture runs the code, so it allocates as on a GPU, and a replay allocates nothing.

What a capture releases stays in the graphs' private pool, which the model of the allocator treats as a stream's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from memtwin.probes import hooks
from memtwin.probes.trace import values
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.runtime import always, nothing
from memtwin.probes.trace.tensors import uncharged

PRIVATE_POOL = -1


class Graph:
    __init__ = replay = reset = register_generator_state = nothing
    pool = always(PRIVATE_POOL)


def install(tracer: Tracer) -> None:
    capturing: list[Graph] = []

    @contextmanager
    def capture(graph: Graph, *_: Any, **__: Any) -> Iterator[None]:
        capturing.append(graph)
        stream = tracer.stream
        tracer.stream = tracer.ledger.stream = PRIVATE_POOL
        try:
            yield
        finally:
            tracer.stream = tracer.ledger.stream = stream
            capturing.pop()

    torch.cuda.CUDAGraph, torch.cuda.graph, torch.cuda.graph_pool_handle = Graph, capture, always(PRIVATE_POOL)
    torch.cuda.is_current_stream_capturing = lambda: bool(capturing)
    torch._C._cuda_beginAllocateCurrentThreadToPool = torch._C._cuda_endAllocateToPool = nothing


def _weak(value: Any) -> Any:
    """TE's tensor over an address that it does not own."""
    if isinstance(value, torch.Tensor):
        # Counts of tokens keep their contents, since the part of a layer that follows its graph reads them.
        is_count = not value.is_floating_point() and values.known(value) is not None
        return value if is_count or not values.is_meta(value) else uncharged(value.shape, value.dtype)
    if isinstance(value, dict):
        return {name: _weak(item) for name, item in value.items()}
    return type(value)(map(_weak, value)) if isinstance(value, list | tuple) else value


def install_in_libraries() -> None:
    for name in ("transformer_engine.pytorch.graph", "megatron.core.transformer.cuda_graphs"):
        hooks.replace(name, make_weak_ref=_weak)
    # Megatron would find this out by drawing a number on the GPU.
    hooks.replace("megatron.core.tensor_parallel.random", _CUDAGRAPH_NEEDS_GENERATOR_REGISTRATION=False)
