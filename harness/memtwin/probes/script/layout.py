"""What a run finds out about its job. Only the script knows this, since it may set anything in code."""

from dataclasses import dataclass, field
from typing import Any

_SIZES = {
    "tensor": "tensor_model_parallel_size",
    "context": "context_parallel_size",
    "pipeline": "pipeline_model_parallel_size",
    "virtual": "virtual_pipeline_model_parallel_size",
    "expert": "expert_model_parallel_size",
    "expert_tensor": "expert_tensor_parallel_size",
}
_SETTINGS = (
    "num_layers hidden_size seq_length tp_comm_overlap fp8 cuda_graph_impl moe_router_topk "
    "moe_token_dispatcher_type moe_flex_dispatcher_backend ffn_hidden_size recompute_granularity"
)
"""The verdict and the reports need these, which Megatron-LM and Megatron-Bridge name alike."""


@dataclass
class Layout:
    scratch: str
    """A folder that the script may write to, and that goes when it ends."""
    parallel: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    flags: list[str] = field(default_factory=list)
    """A Bridge recipe as Megatron's flags, where memtwin can read it."""
    replaced: list[str] = field(default_factory=list)

    def read(self, source: Any, world_size: int, data_last: bool, **settings: Any) -> None:
        sizes = {name: getattr(source, setting) or 1 for name, setting in _SIZES.items()}
        data = world_size // (sizes["tensor"] * sizes["context"] * sizes["pipeline"])
        self.parallel = sizes | {"data": data, "sequence": source.sequence_parallel, "data_last": data_last}
        self.settings = {name: getattr(source, name) for name in _SETTINGS.split() if hasattr(source, name)} | settings
        self.settings["params_dtype"] = "bf16" if source.bf16 else "fp16" if source.fp16 else "fp32"

    def note(self, replaced: str) -> None:
        if replaced not in self.replaced:
            self.replaced.append(replaced)
