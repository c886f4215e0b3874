"""The shapes that a lone rank's pipeline neighbours would announce.

Where MTP has a stage of its own, stages tell each other what they are about to send, because from there on the
hidden states of every prediction depth travel together.
"""

from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import Any

from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.pipeline_parallel import p2p_communication, schedules


def announce(args: Any, chunks: Sequence[Any], mtp_stage: int, is_packed: bool) -> None:
    stage, config = parallel_state.get_pipeline_model_parallel_rank(), chunks[0].config
    length = args.seq_length // args.context_parallel_size
    length //= args.tensor_model_parallel_size if args.sequence_parallel else 1
    batch = args.micro_batch_size
    if is_packed:
        length, batch = length * batch, 1
    group = config.microbatch_group_size_per_vp_stage or 1
    turns = [turn for _, turn in schedules.get_schedule_table(get_num_microbatches(), len(chunks), group)]

    def shapes(wide_turn: int | None) -> Iterator[list[int]]:
        for turn in cycle(turns):
            depths = 1 + args.mtp_num_layers * (turn == wide_turn)
            yield [length * depths, batch, args.hidden_size]

    # Only last chunks are affected. Their turn comes last in the forward direction, and first in the backward.
    inputs = shapes(len(chunks) - 1 if stage > mtp_stage else None)
    gradients = shapes(0 if mtp_stage <= stage < args.pipeline_model_parallel_size - 1 else None)

    def communicate_shapes(_self: Any, _next: Any, _previous: Any, wants_input: bool, wants_gradient: bool) -> Any:
        return next(inputs) if wants_input else [0, 0, 0], next(gradients) if wants_gradient else [0, 0, 0]

    p2p_communication.P2PCommunicator._communicate_shapes = communicate_shapes
