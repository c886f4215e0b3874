"""Applies Megatron-Bridge's own LoRA, and freezes modules, before Megatron wraps the model for data parallelism."""

import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from memtwin.megatron.job import Settings


def tune(settings: Settings, chunks: list[Any]) -> list[Any]:
    """A hook for the `pre_wrap_hooks` of a model's config."""
    frozen = [
        module
        for chunk in chunks
        for path, module in chunk.named_modules()
        if path and _matches(path, settings.freeze_parameters or ())
    ]
    if settings.lora_rank:
        lora = _bridge_lora()(
            target_modules=list(settings.lora_target_modules),
            dim=settings.lora_rank,
            dropout=settings.lora_dropout,
            share_expert_adapters=settings.lora_expert_adapters == "shared",
            sequence_parallel_input_regather=settings.lora_regather_input,
        )
        # What is frozen by name gets no adapter.
        left_alone, transform = {inner for module in frozen for inner in module.modules()}, lora.transform

        def unless_frozen(module: Any, name: str | None = None, prefix: str | None = None) -> Any:
            return module if module in left_alone else transform(module, name, prefix)

        lora.transform = unless_frozen
        return list(lora(chunks, training=True))
    for module in frozen:
        module.requires_grad_(False)
    return chunks


def _matches(path: str, patterns: Sequence[str]) -> bool:
    return path.rpartition(".")[2] in patterns or any(fnmatchcase(path, pattern) for pattern in patterns)


def _bridge_lora() -> Any:
    """Bridge's package imports every model that it knows, and so dozens of libraries that LoRA does not use."""
    if "megatron.bridge" not in sys.modules:
        spec = find_spec("megatron.bridge")
        assert spec
        package = sys.modules["megatron.bridge"] = ModuleType("megatron.bridge")
        package.__path__ = list(spec.submodule_search_locations or ())
        printing = sys.modules["megatron.bridge.utils.common_utils"] = ModuleType("common_utils")
        vars(printing)["print_rank_0"] = print
    from megatron.bridge.peft.lora import LoRA

    return LoRA
