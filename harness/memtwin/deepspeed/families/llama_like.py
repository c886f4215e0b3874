"""The families whose layers are laid out as Llama's are."""

from collections.abc import Callable, Mapping
from functools import partial

from memtwin.deepspeed.tree import Model, Module, causal, embedding, group, linear, norm, rotary

_MAX_EXPERTS = 1_024
_ACTIVATIONS = {"silu": "SiLUActivation", "swish": "SiLU", "gelu": "GELUActivation"}

Part = Callable[[str, Model], Module]


def _llama_like(brand: str, attention: Part, mlp: Part, model: Model) -> Module:
    rms = partial(norm, width=model.hidden, type=f"{brand}RMSNorm")
    dense = min(model.config.count("first_k_dense_replace", 0, least=0), model.layers)
    norms = rms("input_layernorm"), rms("post_attention_layernorm")
    layers = [
        group(str(first), f"{brand}DecoderLayer", attention(brand, model), part(brand, model), *norms, repeats=count)
        for first, count, part in ((0, dense, _dense), (dense, model.layers - dense, mlp))
        if count
    ]
    return causal(
        brand,
        model,
        "model",
        embedding("embed_tokens", model.vocabulary, model.hidden),
        group("layers", "ModuleList", *layers),
        rms("norm"),
        rotary(brand, model),
    )


def _attention(brand: str, model: Model) -> Module:
    biased = brand in ("Llama", "Qwen3", "Glm") and model.config.switch("attention_bias", brand == "Glm")
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    inputs = [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)]
    return group(
        "self_attn",
        f"{brand}Attention",
        *(linear(name, model.hidden, width, biased or brand == "Qwen2") for name, width in inputs),
        linear("o_proj", queries, model.hidden, biased and brand != "Glm"),
        *(norm(name, model.head_size, "Qwen3RMSNorm") for name in ("q_norm", "k_norm") if brand == "Qwen3"),
    )


def _phi3_attention(brand: str, model: Model) -> Module:
    output = linear("o_proj", model.heads * model.head_size, model.hidden)
    fused = linear("qkv_proj", model.hidden, (model.heads + 2 * model.kv_heads) * model.head_size)
    return group("self_attn", "Phi3Attention", output, fused)


def _baichuan_attention(brand: str, model: Model) -> Module:
    packed, output = linear("W_pack", model.hidden, 3 * model.hidden), linear("o_proj", model.hidden, model.hidden)
    return group("self_attn", "BaichuanAttention", packed, output)


def _latent_attention(brand: str, model: Model) -> Module:
    count, hidden, heads = model.config.count, model.hidden, model.heads
    plain, rotary, values = count("qk_nope_head_dim", 128), count("qk_rope_head_dim", 64), count("v_head_dim", 128)
    bias, kv_rank = model.config.switch("attention_bias"), count("kv_lora_rank", 512)
    query = [linear("q_proj", hidden, heads * (plain + rotary))]
    if model.config.content.get("q_lora_rank", 1536) is not None:
        rank = count("q_lora_rank", 1536)
        query = [
            linear("q_a_proj", hidden, rank, bias),
            norm("q_a_layernorm", rank, f"{brand}RMSNorm"),
            linear("q_b_proj", rank, heads * (plain + rotary)),
        ]
    return group(
        "self_attn",
        f"{brand}Attention",
        *query,
        linear("kv_a_proj_with_mqa", hidden, kv_rank + rotary, bias),
        norm("kv_a_layernorm", kv_rank, f"{brand}RMSNorm"),
        linear("kv_b_proj", kv_rank, heads * (plain + values)),
        linear("o_proj", heads * values, hidden, bias),
    )


def _yuan_attention(brand: str, model: Model) -> Module:
    hidden, half = model.hidden, model.hidden // 2
    first = Module("conv1", "Conv2d", ((half, hidden, 2, 1), (half,)))
    second = Module("conv2", "Conv2d", ((hidden, half, 2, 1), (hidden,)))
    gate = group("lf_gate", "LocalizedFiltering", first, second, norm("output_layernorm", hidden, "YuanRMSNorm"))
    v, o, q, k = (linear(f"{letter}_proj", hidden, hidden) for letter in "voqk")
    return group("self_attn", "YuanAttention", v, o, gate, q, k)


def _activation(model: Model) -> Module:
    return Module("act_fn", _ACTIVATIONS.get(str(model.config.content.get("hidden_act")), "SiLUActivation"))


def _dense(brand: str, model: Model, name: str = "mlp", width: int = 0) -> Module:
    hidden, width = model.hidden, width or model.ffn
    bias = brand in ("Llama", "DeepseekV2") and model.config.switch("mlp_bias")
    gate, up = (linear(name, hidden, width, bias) for name in ("gate_proj", "up_proj"))
    return group(name, f"{brand}MLP", gate, up, linear("down_proj", width, hidden, bias), _activation(model))


def _chunked(brand: str, model: Model) -> Module:
    both = linear("gate_up_proj", model.hidden, 2 * model.ffn)
    return group("mlp", f"{brand}MLP", both, linear("down_proj", model.ffn, model.hidden))


def _packed(brand: str, model: Model, count: int, width: int) -> Module:
    shapes = (count, 2 * width, model.hidden), (count, model.hidden, width)
    return Module("experts", f"{brand}Experts", shapes, (_activation(model),))


def _mixtral_block(brand: str, model: Model) -> Module:
    count, hidden, ffn = model.config.count("num_local_experts", 8, most=_MAX_EXPERTS), model.hidden, model.ffn
    model.config.count("num_experts_per_tok", 2, most=count)
    gate = linear("gate", hidden, count)
    if model.transformers_5:
        router = gate._replace(type="MixtralTopKRouter")
        return group("mlp", "MixtralSparseMoeBlock", router, _packed(brand, model, count, ffn))
    weights = linear("w1", hidden, ffn), linear("w2", ffn, hidden), linear("w3", hidden, ffn)
    expert = group("0", "MixtralBlockSparseTop2MLP", *weights, _activation(model), repeats=count)
    return group("block_sparse_moe", "MixtralSparseMoeBlock", gate, group("experts", "ModuleList", expert))


def _deepseek_block(brand: str, model: Model) -> Module:
    count = model.config.count("n_routed_experts", 64, most=_MAX_EXPERTS)
    width = model.config.count("moe_intermediate_size", 1407)
    experts = group("experts", "ModuleList", _dense(brand, model, "0", width)._replace(repeats=count))
    return group(
        "mlp",
        "DeepseekV2Moe",
        _packed(brand, model, count, width) if model.transformers_5 else experts,
        Module("gate", "DeepseekV2TopkRouter", ((count, model.hidden),)),
        _dense(brand, model, "shared_experts", width * model.config.count("n_shared_experts", 2)),
    )


FAMILIES: Mapping[str, Callable[[Model], Module]] = {
    "llama": partial(_llama_like, "Llama", _attention, _dense),
    "mistral": partial(_llama_like, "Mistral", _attention, _dense),
    "qwen2": partial(_llama_like, "Qwen2", _attention, _dense),
    "qwen3": partial(_llama_like, "Qwen3", _attention, _dense),
    "mixtral": partial(_llama_like, "Mixtral", _attention, _mixtral_block),
    "phi3": partial(_llama_like, "Phi3", _phi3_attention, _chunked),
    "glm": partial(_llama_like, "Glm", _attention, _chunked),
    "deepseek_v2": partial(_llama_like, "DeepseekV2", _latent_attention, _deepseek_block),
    "baichuan": partial(_llama_like, "Baichuan", _baichuan_attention, _dense),
    "yuan": partial(_llama_like, "Yuan", _yuan_attention, _dense),
}
