"""What a script's rank would get from its peers, where those are absent."""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from memtwin.probes import hooks, peers
from memtwin.probes.loop import Loop
from memtwin.probes.recorder import unwrapped
from memtwin.probes.script.layout import Layout


def install(loop: Loop, layout: Layout) -> None:
    if peers.are_absent():
        hooks.wrap("megatron.core.pipeline_parallel.schedules", "forward_step", as_first_tensor_rank)
        hooks.wrap("megatron.core.tensor_parallel.data", "broadcast_data", _own_data)
        loop.preparations += [_prepare_model, partial(_announce_shapes, layout)]


def as_first_tensor_rank(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only that rank loads data, and it sends the others the same. This lasts until the model is called."""
    _set_tensor_rank(0 if peers.are_absent() else None)
    try:
        return function(*args, **kwargs)
    finally:
        _set_tensor_rank(None)


def _set_tensor_rank(rank: int | None) -> None:
    from megatron.core import parallel_state

    parallel_state.set_tensor_model_parallel_rank(rank)


def _as_itself(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _set_tensor_rank(None)
    return forward(*args, **kwargs)


def _own_data(_broadcast: Any, keys: Sequence[str], data: Any, *_: Any, **__: Any) -> dict[str, Any]:
    return {key: data[key].cuda() for key in keys}


def _prepare_model(model: Sequence[Any], _optimizer: Any) -> None:
    for chunk in map(unwrapped, model):
        chunk.forward = partial(_as_itself, chunk.forward)
        for module in chunk.modules():
            if hasattr(module, "vocab_start_index"):
                # Mock tokens are small numbers. Outside this rank's part they would embed as zeros, and overflow.
                module.vocab_start_index, module.vocab_end_index = 0, module.num_embeddings_per_partition


def _announce_shapes(layout: Layout, model: Sequence[Any], _optimizer: Any) -> None:
    from megatron.core.transformer.multi_token_prediction import get_mtp_ranks

    from memtwin.probes import stage_shapes

    chunks = [unwrapped(chunk) for chunk in model]
    config = chunks[0].config
    stages = list(range(config.pipeline_model_parallel_size))
    sizes = vars(config) | layout.settings | {"mtp_num_layers": config.mtp_num_layers or 0}
    mtp_stage = min(get_mtp_ranks(stages, config) or stages[-1:])
    stage_shapes.announce(SimpleNamespace(**sizes), chunks, mtp_stage, sizes.get("packs_sequences", False))
