"""The reader of a Hugging Face `config.json`, which gives a model's shape and nothing of its training."""

from collections.abc import Iterator, Mapping
from typing import Any

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_LAYERS
from memtwin.megatron.readers.description import Description

Setting = tuple[str, object]
"""A flag without its dashes, and its value. False or None leaves it out."""


class _Config:
    def __init__(self, config: Mapping[str, Any], origin: str) -> None:
        self.values = {str(key).strip().lower(): value for key, value in config.items()}
        self.origin = origin
        self.family = str(self.values.get("model_type")).strip().lower()
        self.gaps: dict[str, str] = {}

    def get(self, key: str, default: object = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def size(self, flag: str, *keys: str) -> Setting:
        """A size for which `transformers` would silently take that of some other model."""
        for key in keys:
            if (value := self.values.get(key)) is not None:
                return flag, value
        self.gaps[f"--{flag}"] = f"{self.origin} has no {keys[0]}"
        return flag, None

    def count(self, key: str, default: int, least: int = 0) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value < 10**9:
            raise InputError(f"{key} in {self.origin} must be a whole number from {least} up, not {value!r:.60}.")
        return value

    def holds(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            raise InputError(f"{key} in {self.origin} must be true or false, not {value!r:.60}.")
        return value


def read_hugging_face(values: Mapping[str, Any], origin: str) -> Description:
    config = _Config(values, origin)
    if config.family not in _FAMILIES:
        raise InputError(
            f"{origin} has the model_type {config.family!r:.60}. memtwin reads {', '.join(_FAMILIES)}; "
            "describe any other GPT-style model with Megatron's flags."
        )
    settings = {name: value for part in _FAMILIES[config.family] for name, value in part(config)}
    flags = [
        (f"--{name}", () if value is True else (str(value),))
        for name, value in settings.items()
        if value is not None and value is not False
    ]
    warnings = []
    if layers := config.get("num_nextn_predict_layers"):
        warnings.append(f"The model has multi-token prediction, which counts only with --mtp-num-layers {layers}.")
    return Description(flags, kind="shape", gaps=config.gaps, warnings=warnings)


def _gpt2(config: _Config) -> Iterator[Setting]:
    yield config.size("num-layers", "n_layer", "num_hidden_layers")
    yield config.size("hidden-size", "n_embd", "hidden_size")
    yield config.size("num-attention-heads", "n_head", "num_attention_heads")
    yield config.size("vocab-size", "vocab_size")
    yield "max-position-embeddings", config.get("n_positions", 1024)
    yield "ffn-hidden-size", config.get("n_inner")
    yield "attention-dropout", config.get("attn_pdrop")
    yield "hidden-dropout", config.get("resid_pdrop")
    yield "untie-embeddings-and-output-weights", not config.holds("tie_word_embeddings", True)


def _llama(config: _Config) -> Iterator[Setting]:
    yield config.size("num-layers", "num_hidden_layers")
    yield config.size("hidden-size", "hidden_size")
    yield config.size("ffn-hidden-size", "intermediate_size")
    yield config.size("num-attention-heads", "num_attention_heads")
    yield config.size("vocab-size", "vocab_size")
    if config.family != "llama" and "num_key_value_heads" not in config.values and "deepseek" not in config.family:
        config.size("num-query-groups", "num_key_value_heads")
        yield "group-query-attention", True
    elif config.get("num_key_value_heads") not in (None, config.get("num_attention_heads")):
        yield from [("group-query-attention", True), ("num-query-groups", config.get("num_key_value_heads"))]
    yield "kv-channels", config.get("head_dim")
    yield "max-position-embeddings", config.get("max_position_embeddings")
    yield from [("position-embedding-type", "rope"), ("normalization", "RMSNorm"), ("swiglu", True)]
    yield from [("attention-dropout", config.get("attention_dropout", 0)), ("hidden-dropout", 0)]
    yield "untie-embeddings-and-output-weights", not config.holds("tie_word_embeddings")
    # Megatron has biases on all linear layers, on QKV alone, or on none.
    yield "disable-bias-linear", not config.holds("mlp_bias")
    yield "add-qkv-bias", config.holds("attention_bias")
    if config.get("sliding_window") and config.holds("use_sliding_window", not config.family.startswith("qwen")):
        yield "window-size", f"{config.count('sliding_window', 0) - 1},0"


def _qwen2(config: _Config) -> Iterator[Setting]:
    yield "add-qkv-bias", config.holds("qkv_bias", True)


def _qwen3(config: _Config) -> Iterator[Setting]:
    yield "qk-layernorm", True
    yield "kv-channels", config.get("head_dim", 128 if config.family == "qwen3" else None)


def _experts(config: _Config) -> Iterator[Setting]:
    yield config.size("num-experts", "num_experts", "num_local_experts", "n_routed_experts")
    yield config.size("moe-router-topk", "num_experts_per_tok")
    if config.family != "mixtral":
        yield config.size("moe-ffn-hidden-size", "moe_intermediate_size")
        yield "moe-router-pre-softmax", not config.holds("norm_topk_prob", config.family == "deepseek_v3")


def _layer_pattern(config: _Config, first: int, step: int, phase: int, dense: object = ()) -> Iterator[Setting]:
    if not isinstance(dense, list | tuple):
        raise InputError(f"mlp_only_layers in {config.origin} must be a list of layers.")
    layers = range(min(config.count("num_hidden_layers", first + 1), MAX_LAYERS))
    listed = {layer for layer in dense if type(layer) is int}
    sparse = [1 if layer >= first and (layer + phase) % step == 0 and layer not in listed else 0 for layer in layers]
    if not all(sparse):
        leading = sparse.index(1) if any(sparse) else len(sparse)
        short = f"[0]*{leading}+[1]*{len(sparse) - leading}"
        yield "moe-layer-freq", short if all(sparse[leading:]) else str(sparse)


def _qwen_experts(config: _Config) -> Iterator[Setting]:
    step = config.count("decoder_sparse_step", 1, least=1)
    yield from _layer_pattern(config, 0, step, 1, config.get("mlp_only_layers", ()))
    if config.family == "qwen2_moe":
        yield config.size("moe-shared-expert-intermediate-size", "shared_expert_intermediate_size")
        yield "moe-shared-expert-gate", True


def _deepseek(config: _Config) -> Iterator[Setting]:
    third = config.family == "deepseek_v3"
    first = config.count("first_k_dense_replace", 3 if third else 0)
    yield from _layer_pattern(config, first, config.count("moe_layer_freq", 1, least=1), 0)
    shared = config.count("n_shared_experts", 0) * config.count("moe_intermediate_size", 0)
    yield "moe-shared-expert-intermediate-size", shared or None
    if config.count("n_group", 1) > 1:
        yield "moe-router-num-groups", config.get("n_group")
        yield "moe-router-group-topk", config.get("topk_group")
    yield "moe-router-load-balancing-type", "seq_aux_loss"
    if third:
        yield "moe-router-score-function", "sigmoid"
        yield from [("moe-router-enable-expert-bias", True), ("moe-router-dtype", "fp32")]
    yield from [("multi-latent-attention", True), ("qk-layernorm", True), ("q-lora-rank", config.get("q_lora_rank"))]
    yield from [("group-query-attention", None), ("num-query-groups", None), ("kv-channels", config.get("v_head_dim"))]
    yield config.size("kv-lora-rank", "kv_lora_rank")
    yield config.size("qk-head-dim", "qk_nope_head_dim")
    yield config.size("qk-pos-emb-head-dim", "qk_rope_head_dim")
    yield config.size("v-head-dim", "v_head_dim")


_FAMILIES = {
    "gpt2": [_gpt2],
    "llama": [_llama],
    "mistral": [_llama],
    "mixtral": [_llama, _experts],
    "qwen2": [_llama, _qwen2],
    "qwen2_moe": [_llama, _qwen2, _experts, _qwen_experts],
    "qwen3": [_llama, _qwen3],
    "qwen3_moe": [_llama, _qwen3, _experts, _qwen_experts],
    "deepseek_v2": [_llama, _experts, _deepseek],
    "deepseek_v3": [_llama, _experts, _deepseek],
}
