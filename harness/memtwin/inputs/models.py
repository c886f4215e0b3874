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
_V3 |= {"n_routed_experts": 256, "moe_intermediate_size": 2048, "q_lora_rank": 1536, "num_nextn_predict_layers": 1}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_GLM = {"head_dim": 128, "attention_bias": True, "n_shared_experts": 1, "num_nextn_predict_layers": 1}
_LLAMA4 = {"intermediate_size_mlp": 16384, "num_experts_per_tok": 1}
_NEMOTRON = {"mamba_num_heads": 128, "head_dim": 128}


def _experts(count: int, topk: int, width: int | None = None, **others: object) -> dict[str, Any]:
    sizes = {"num_experts": count, "num_experts_per_tok": topk}
    return sizes | ({"moe_intermediate_size": width} if width else {}) | others


def _qwen_experts(count: int, topk: int, width: int) -> dict[str, Any]:
    return _experts(count, topk, width, shared_expert_intermediate_size=width, mtp_num_hidden_layers=1)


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
    "llama4-scout": _model("llama4_text", 48, 5120, 8192, 40, 8, 202048, 262144, num_local_experts=16) | _LLAMA4,
    "llama4-maverick": _model("llama4_text", 48, 5120, 8192, 40, 8, 202048, 262144, num_local_experts=128)
    | {**_LLAMA4, "interleave_moe_layer_step": 2, "use_qk_norm": False},
    "mistral-7b": _model("mistral", 32, 4096, 14336, 32, 8, 32000, 32768),
    "mixtral-8x7b": _model("mixtral", 32, 4096, 14336, 32, 8, 32000, 32768) | _MIXTRAL,
    "mixtral-8x22b": _model("mixtral", 56, 6144, 16384, 48, 8, 32000, 65536) | _MIXTRAL,
    "qwen2.5-7b": _model("qwen2", 28, 3584, 18944, 28, 4, 152064, 131072),
    "qwen2.5-14b": _model("qwen2", 48, 5120, 13824, 40, 8, 152064, 131072),
    "qwen2.5-32b": _model("qwen2", 64, 5120, 27648, 40, 8, 152064, 131072),
    "qwen2.5-72b": _model("qwen2", 80, 8192, 29568, 64, 8, 152064, 131072),
    "qwen3-0.6b": _model("qwen3", 28, 1024, 3072, 16, 8, 151936, 40960) | _TIED,
    "qwen3-8b": _model("qwen3", 36, 4096, 12288, 32, 8, 151936, 40960),
    "qwen3-14b": _model("qwen3", 40, 5120, 17408, 40, 8, 151936, 40960),
    "qwen3-32b": _model("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960),
    "qwen3-30b-a3b": _model("qwen3_moe", 48, 2048, 6144, 32, 4, 151936, 40960, moe_intermediate_size=768) | _QWEN3_MOE,
    "qwen3-235b-a22b": _model("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, 40960)
    | {**_QWEN3_MOE, "moe_intermediate_size": 1536},
    "qwen3-next-80b-a3b": _model("qwen3_next", 48, 2048, 5120, 16, 2, 151936, 262144) | _qwen_experts(512, 10, 512),
    "qwen3.5-9b": _model("qwen3_5_text", 32, 4096, 12288, 16, 4, 248320, 262144, mtp_num_hidden_layers=1),
    "qwen3.5-27b": _model("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, 262144, mtp_num_hidden_layers=1)
    | {"linear_num_value_heads": 48},
    "qwen3.5-35b-a3b": _model("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320, 262144) | _qwen_experts(256, 8, 512),
    "qwen3.5-397b-a17b": _model("qwen3_5_moe_text", 60, 4096, 1024, 32, 2, 248320, 262144, linear_num_value_heads=64)
    | _qwen_experts(512, 10, 1024),
    "deepseek-v2-lite": _model("deepseek_v2", 27, 2048, 10944, 16, 16, 102400, 163840)
    | {**_V2, "n_routed_experts": 64, "moe_intermediate_size": 1408, "q_lora_rank": None},
    "deepseek-v2": _model("deepseek_v2", 60, 5120, 12288, 128, 128, 102400, 163840, n_group=8, topk_group=3)
    | {**_V2, "n_routed_experts": 160, "moe_intermediate_size": 1536, "q_lora_rank": 1536},
    "deepseek-v3": _model("deepseek_v3", 61, 7168, 18432, 128, 128, 129280, 163840, n_group=8, topk_group=4) | _V3,
    "deepseek-v3.2": _model("deepseek_v32", 61, 7168, 18432, 128, 128, 129280, 163840, n_group=8, topk_group=4)
    | (_V3 | _INDEXER),
    "moonlight-16b-a3b": _model("deepseek_v3", 27, 2048, 11264, 16, 16, 163840, 8192)
    | {**_V2, "n_routed_experts": 64, "moe_intermediate_size": 1408, "q_lora_rank": None},
    "kimi-k2": _model("deepseek_v3", 61, 7168, 18432, 64, 64, 163840, 131072)
    | {**_V3, "n_routed_experts": 384, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
    "glm-4.5-air": _model("glm4_moe", 46, 4096, 10944, 96, 8, 151552, 131072) | _experts(128, 8, 1408, **_GLM),
    "glm-4.5": _model("glm4_moe", 92, 5120, 12288, 96, 8, 151552, 131072, first_k_dense_replace=3, use_qk_norm=True)
    | _experts(160, 8, 1536, **_GLM),
    "glm-5": _model("glm_moe_dsa", 78, 6144, 12288, 64, 64, 154880, 202752)
    | {**_V3, **_INDEXER, "index_n_heads": 32, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256},
    "minimax-m2.5": _model("minimax_m2", 62, 3072, 1536, 48, 8, 200064, 196608, rotary_dim=64) | _experts(256, 8),
    "mimo-7b": _model("mimo", 36, 4096, 11008, 32, 8, 151680, 32768, num_nextn_predict_layers=1),
    "gpt-oss-20b": _model("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072) | _experts(32, 4),
    "gpt-oss-120b": _model("gpt_oss", 36, 2880, 2880, 64, 8, 201088, 131072) | _experts(128, 4),
    "gemma3-1b": _model("gemma3_text", 26, 1152, 6912, 4, 1, 262144, 32768, sliding_window=512),
    "gemma3-27b": _model("gemma3_text", 62, 5376, 21504, 32, 16, 262208, 131072, head_dim=128, sliding_window=1024),
    "nemotron-h-8b": _model("nemotron_h", 52, 4096, 21504, 32, 8, 131072, 8192, **_NEMOTRON)
    | {"hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-"},
    "nemotron3-nano-30b-a3b": _model("nemotron_h", 52, 2688, 1856, 32, 2, 131072, 262144, mamba_num_heads=64)
    | _experts(128, 6, 1856, moe_shared_expert_intermediate_size=3712)
    | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"},
    "nemotron3-super-120b-a12b": _model("nemotron_h", 88, 4096, 2688, 32, 2, 131072, 262144, **_NEMOTRON)
    | _experts(512, 22, 2688, moe_shared_expert_intermediate_size=5376, moe_latent_size=1024)
    | {"hybrid_override_pattern": "MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*EMEMEMEME"}
    | {"num_nextn_predict_layers": 1},
}
