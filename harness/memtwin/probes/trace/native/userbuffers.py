"""TE's buffers for overlapping tensor-parallel communication. They come from the driver, and are never charged."""

import math
from typing import Any

import torch

from memtwin.probes.trace.runtime import Stream, always, nothing
from memtwin.probes.trace.tensors import uncharged


class CommOverlap:
    copy_into_buffer = nothing
    with_cublasmp = is_atomic_gemm = is_p2p_overlap = always(False)

    def __init__(self, shape: Any, dtype: Any, helper: Any, ranks: int, *_: Any, **__: Any) -> None:
        self._shape, self._dtype, self._ranks = shape, dtype, ranks

    def is_fp8_ubuf(self) -> bool:
        return self._dtype == torch.uint8

    def get_buffer(self, local_chunk: bool = False, shape: Any = None) -> Any:
        rows, channels = math.prod(self._shape[:-1]), self._shape[-1]
        return uncharged(shape or (rows // (self._ranks if local_chunk else 1), channels), self._dtype)

    def get_communication_stream(self) -> tuple[Stream, Stream]:
        return Stream(), Stream()


class CommOverlapP2P(CommOverlap):
    is_p2p_overlap = always(True)


MEMBERS: dict[str, Any] = {
    "CommOverlap": CommOverlap,
    "CommOverlapP2P": CommOverlapP2P,
    "CommOverlapHelper": nothing,
    "bulk_overlap_ag_with_external_gemm": nothing,
    "device_supports_multicast": always(True),
    "get_stream_priority_range": always((0, -5)),
    "ubuf_built_with_mpi": always(False),
}
