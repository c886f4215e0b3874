"""A way round a fault in Megatron's fine-grained offload, which stops step 2 of some jobs with "Chunk mismatch"."""

from typing import Any

from megatron.core.pipeline_parallel.fine_grained_activation_offload import ChunkOffloadHandler

_WARNING = (
    "Megatron's fine-grained offload loses its place where a stage ends in a chunk of one layer, and can then fail "
    'with "Chunk mismatch". The probe kept its place for it.'
)


def keep_place(warnings: list[str]) -> None:
    """Megatron takes a chunk with nothing on the host for finished, even where it only kept its groups on the GPU."""
    seems_finished = ChunkOffloadHandler.finish_all_groups

    def is_finished(handler: Any, name: str) -> bool:
        finished = handler.find_next_group(name) is None
        if not finished and seems_finished(handler, name) and _WARNING not in warnings:
            warnings.append(_WARNING)
        return finished

    ChunkOffloadHandler.finish_all_groups = is_finished
