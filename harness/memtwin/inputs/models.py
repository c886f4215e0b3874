"""The built-in models, each as the sizes in its publisher's `config.json`."""

from typing import Any

_SIZES = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "max_position_embeddings"),
)


def _model(family: str, *sizes: int, **others: object) -> dict[str, Any]:
    return {"model_type": family, **dict(zip(_SIZES, sizes, strict=True)), **others}


def _gpt2(layers: int, width: int, heads: int) -> dict[str, Any]:
    return {"model_type": "gpt2", "n_layer": layers, "n_embd": width, "n_head": heads, "vocab_size": 50257}


_TIED = {"tie_word_embeddings": True}
_MIXTRAL = {"num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN3_MOE = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = {**_MLA, "first_k_dense_replace": 1, "n_shared_experts": 2, "num_experts_per_tok": 6}
_V3 = {**_MLA, "first_k_dense_replace": 3, "n_shared_experts": 1, "num_experts_per_tok": 8}

MODELS: dict[str, dict[str, Any]] = {
    "gpt2-124m": _gpt2(12, 768, 12),
    "gpt2-1.5b": _gpt2(48, 1600, 25),
    "llama2-7b": _model("llama", 32, 4096, 11008, 32, 32, 32000, 4096),
    "llama2-13b": _model("llama", 40, 5120, 13824, 40, 40, 32000, 4096),
    "llama2-70b": _model("llama", 80, 8192, 28672, 64, 8, 32000, 4096),
    "llama3-8b": _model("llama", 32, 4096, 14336, 32, 8, 128256, 8192),
    "llama3-70b": _model("llama", 80, 8192, 28672, 64, 8, 128256, 8192),
    "llama3.1-405b": _model("llama", 126, 16384, 53248, 128, 8, 128256, 131072),
    "llama3.2-1b": _model("llama", 16, 2048, 8192, 32, 8, 128256, 131072) | _TIED,
    "llama3.2-3b": _model("llama", 28, 3072, 8192, 24, 8, 128256, 131072) | _TIED,
    "mistral-7b": _model("mistral", 32, 4096, 14336, 32, 8, 32000, 32768),
    "mixtral-8x7b": _model("mixtral", 32, 4096, 14336, 32, 8, 32000, 32768) | _MIXTRAL,
    "mixtral-8x22b": _model("mixtral", 56, 6144, 16384, 48, 8, 32000, 65536) | _MIXTRAL,
    "qwen2.5-7b": _model("qwen2", 28, 3584, 18944, 28, 4, 152064, 131072),
    "qwen2.5-72b": _model("qwen2", 80, 8192, 29568, 64, 8, 152064, 131072),
    "qwen3-0.6b": _model("qwen3", 28, 1024, 3072, 16, 8, 151936, 40960) | _TIED,
    "qwen3-8b": _model("qwen3", 36, 4096, 12288, 32, 8, 151936, 40960),
    "qwen3-32b": _model("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960),
    "qwen3-30b-a3b": _model("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, moe_intermediate_size=768) | _QWEN3_MOE,
    "qwen3-235b-a22b": _model("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, 40960)
    | {**_QWEN3_MOE, "moe_intermediate_size": 1536},
    "deepseek-v2-lite": _model("deepseek_v2", 27, 2048, 10944, 16, 16, 102400, 163840)
    | {**_V2, "n_routed_experts": 64, "moe_intermediate_size": 1408, "q_lora_rank": None},
    "deepseek-v2": _model("deepseek_v2", 60, 5120, 12288, 128, 128, 102400, 163840, n_group=8, topk_group=3)
    | {**_V2, "n_routed_experts": 160, "moe_intermediate_size": 1536, "q_lora_rank": 1536},
    "deepseek-v3": _model("deepseek_v3", 61, 7168, 18432, 128, 128, 129280, 163840, n_group=8, topk_group=4)
    | {**_V3, "n_routed_experts": 256, "moe_intermediate_size": 2048, "q_lora_rank": 1536}
    | {"num_nextn_predict_layers": 1},
}
