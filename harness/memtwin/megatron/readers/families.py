"""The families of Hugging Face models, each as the Megatron flags that Megatron-Bridge gives it.

In a family's flags, `{key}` is a value of config.json, and a job without it is refused. `{key?}` may be absent,
`{a|b}` is the first of two, and `{!key}` is a switch's opposite. `{=name}` is worked out by a function in
hugging_face.py. A later flag replaces an earlier one, and `false` takes it away.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Family(NamedTuple):
    flags: str
    defaults: Mapping[str, object] = {}
    """What `transformers` takes for a key that is absent."""
    only: Mapping[str, tuple[object, ...]] = {}
    """The values of a key that these flags stand for. Any other makes the verdict unsure."""
    harmless: str = ""
    """Keys that change no tensor's size in this family."""
    unsure: str = ""
    """What its layers have that the twin leaves out."""


def _family(*parts: Family | str, **defaults: object) -> Family:
    rows = [Family(part) if isinstance(part, str) else part for part in parts]
    return Family(
        " ".join(row.flags for row in rows),
        {key: value for row in rows for key, value in row.defaults.items()} | defaults,
        {key: values for row in rows for key, values in row.only.items()},
        " ".join(row.harmless for row in rows),
        "".join(row.unsure for row in rows),
    )


HARMLESS = r"""
    _.* .*_token_(id|index) .*_eps(ilon)? .*_version .*init.*_(range|std) (torch_)?dtype model_type name_or_path
    use_cache cache_implementation attn_implementation gradient_checkpointing pretraining_tp tokenizer_class
    unsloth_fixed is_llama_config transformers.js_config use_mrope rope_theta rope_scaling rope_parameters
    rope_interleaved? rope_local_base_freq original_max_position_embeddings output_(attentions|hidden_states|scores)
    output_router_logits return_dict.* id2label label2id problem_type finetuning_task task_specific_params torchscript
    chunk_size_feed_forward use_bfloat16 tf_legacy_loss prefix do_sample temperature top_[kp] typical_p early_stopping
    (max|min)_length num_beam.* num_return_sequences .*_penalty .*no_repeat_ngram_size bad_words_ids .*suppress_tokens
    remove_invalid_values cross_attention_hidden_size is_decoder num_logits_to_keep
"""
"""Patterns of keys that change no tensor's size in any family."""
ONLY: Mapping[str, tuple[object, ...]] = dict.fromkeys(
    ("add_cross_attention", "is_encoder_decoder", "tie_encoder_decoder", "use_bidirectional_attention"), (False,)
) | {"pruned_heads": ({},)}
REFUSED = {"deepseek_v4": "DeepSeek-V4, whose compressed attention and hyper-connections memtwin does not model"}

_GPT2 = Family(
    """--num-layers {n_layer|num_hidden_layers} --hidden-size {n_embd|hidden_size}
    --num-attention-heads {n_head|num_attention_heads} --vocab-size {vocab_size} --max-position-embeddings {n_positions}
    --ffn-hidden-size {n_inner?} --attention-dropout {attn_pdrop?} --hidden-dropout {resid_pdrop?}
    --untie-embeddings-and-output-weights {!tie_word_embeddings}""",
    {"n_positions": 1024, "tie_word_embeddings": True},
    {"activation_function": ("gelu_new", "gelu", "gelu_pytorch_tanh"), "reorder_and_upcast_attn": (False,)},
    "n_ctx n_special predict_special_tokens embd_pdrop summary_.* scale_attn_.*",
)
# Megatron has biases on all linear layers, on QKV alone, or on none.
_DECODER = Family(
    """--num-layers {num_hidden_layers} --hidden-size {hidden_size} --ffn-hidden-size {intermediate_size}
    --num-attention-heads {num_attention_heads} --vocab-size {vocab_size} --num-query-groups {=query_groups}
    --kv-channels {head_dim?} --max-position-embeddings {max_position_embeddings?} --position-embedding-type rope
    --rotary-percent {=rotary_percent} --normalization RMSNorm --swiglu --attention-dropout {attention_dropout}
    --hidden-dropout {hidden_dropout} --untie-embeddings-and-output-weights {!tie_word_embeddings}
    --disable-bias-linear {!mlp_bias} --add-qkv-bias {attention_bias?} --window-size {=window}
    --window-attn-skip-freq {=windowed_layers}""",
    {"attention_dropout": 0, "hidden_dropout": 0},
    {"hidden_act": ("silu", "swish"), "layer_types": ("full_attention", "sliding_attention")},
)
_LLAMA = _family(_DECODER, num_key_value_heads=None)
_EXPERTS = Family(
    """--num-experts {num_experts|num_local_experts|n_routed_experts}
    --moe-router-topk {num_experts_per_tok|top_k_experts}""",
    only={"router_jitter_noise": (0,), "ep_size": (1,)},
    harmless="router_aux_loss_coef aux_loss_alpha seq_aux routed_scaling_factor experts_per_token",
)
_NARROW_EXPERTS = _family(
    _EXPERTS, "--moe-ffn-hidden-size {moe_intermediate_size} --moe-router-pre-softmax {!norm_topk_prob}"
)
_SIGMOID = Family(
    "--moe-router-score-function sigmoid --moe-router-enable-expert-bias",
    {"norm_topk_prob": True},
    {"scoring_func": ("sigmoid",), "use_routing_bias": (True,)},
)

_QWEN = _family(_DECODER, Family("", harmless="max_window_layers"), use_sliding_window=False)
_QWEN2 = _family(_QWEN, "--add-qkv-bias {qkv_bias}", qkv_bias=True)
_QWEN3 = _family(_QWEN, "--qk-layernorm")
_QWEN_EXPERTS = _family(_NARROW_EXPERTS, "--moe-layer-freq {=expert_layers}")
_GATED_SHARED = "--moe-shared-expert-intermediate-size {shared_expert_intermediate_size} --moe-shared-expert-gate"
_DELTA_NET = Family(
    """--apply-layernorm-1p --attention-output-gate --experimental-attention-variant gated_delta_net
    --linear-attention-freq {=linear_layers} --linear-conv-kernel-dim {linear_conv_kernel_dim?}
    --linear-key-head-dim {linear_key_head_dim?} --linear-value-head-dim {linear_value_head_dim?}
    --linear-num-key-heads {linear_num_key_heads?} --linear-num-value-heads {linear_num_value_heads?}""",
    {"head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": True},
    {
        "layer_types": ("full_attention", "linear_attention"),
        "attn_output_gate": (True,),
        "mtp_use_dedicated_embeddings": (False,),
    },
    "mamba_ssm_dtype mlp_only_layers",
)
_DELTA_NET_EXPERTS = _family(
    _QWEN3,
    _QWEN_EXPERTS,
    _GATED_SHARED,
    _DELTA_NET,
    "--ffn-hidden-size {intermediate_size?} --moe-router-load-balancing-type global_aux_loss",
)

_GROUPED = Family(
    """--moe-shared-expert-intermediate-size {=shared_width} --moe-router-num-groups {=router_groups}
    --moe-router-group-topk {=chosen_groups} --moe-router-load-balancing-type seq_aux_loss""",
    harmless="topk_method topk_group auto_map",
)
_DEEPSEEK_EXPERTS = _family(_NARROW_EXPERTS, _GROUPED, "--moe-layer-freq {=expert_layers}")
_LATENT = Family(
    """--multi-latent-attention --qk-layernorm --num-query-groups false --kv-channels {v_head_dim?}
    --q-lora-rank {q_lora_rank?} --kv-lora-rank {kv_lora_rank} --qk-head-dim {qk_nope_head_dim}
    --qk-pos-emb-head-dim {qk_rope_head_dim} --v-head-dim {v_head_dim} --rotary-percent false""",
    harmless="num_key_value_heads head_dim qk_head_dim partial_rotary_factor",
)
_DEEPSEEK_V3 = _family(
    _DECODER, _DEEPSEEK_EXPERTS, _SIGMOID, "--moe-router-dtype fp32", _LATENT, first_k_dense_replace=3
)
_INDEXER = Family(
    """--experimental-attention-variant dsa --dsa-indexer-n-heads {index_n_heads}
    --dsa-indexer-head-dim {index_head_dim} --dsa-indexer-topk {index_topk} --dsa-indexer-topk-freq {index_topk_freq?}
    --dsa-indexer-skip-topk-offset {index_skip_topk_offset?} --dsa-indexer-loss-coeff 0.001
    --dsa-indexer-use-sparse-loss --no-rope-fusion --cp-comm-type allgather""",
    only={"layer_types": ("indexed_attention", "deepseek_sparse_attention"), "indexer_types": ("full",)},
    harmless="indexer_rope_interleave",
)
_GLM = _family(_DECODER, head_dim=128, attention_bias=True, partial_rotary_factor=0.5)

_SQUARED_RELU = Family("--swiglu false --squared-relu", only={"hidden_act": ("relu2",), "mlp_hidden_act": ("relu2",)})
_MAMBA = Family(
    """--num-layers {=hybrid_layers} --hybrid-layer-pattern {=hybrid_pattern} --position-embedding-type none
    --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec --rotary-percent false
    --kv-channels {head_dim|attention_head_dim} --mamba-num-heads {mamba_num_heads} --mamba-head-dim {mamba_head_dim}
    --mamba-num-groups {mamba_n_groups|n_groups|mamba_num_groups} --mamba-state-dim {ssm_state_size|mamba_state_dim}
    --mtp-hybrid-override-pattern {=mtp_pattern} --mtp-use-repeated-layer {=repeats_mtp} --num-experts {=hybrid_experts}
    --moe-shared-expert-intermediate-size {moe_shared_expert_intermediate_size?} --moe-latent-size {moe_latent_size?}
    --moe-router-dtype fp32""",
    {"attention_head_dim": 128, "n_groups": 8, "ssm_state_size": 128, "mamba_head_dim": 64},
    dict.fromkeys(("use_bias", "mamba_proj_bias", "residual_in_fp32"), (False,))
    | {"conv_kernel": (4,), "use_conv_bias": (True,), "mamba_hidden_act": ("silu",), "n_shared_experts": (1,)},
    """num_hidden_layers expand chunk_size time_step_.* rescale_prenorm_residual use_mamba_kernels mamba_ssm_cache_dtype
    partial_rotary_factor moe_shared_expert_overlap num_query_groups""",
)
_GPT_OSS = Family(
    """--position-embedding-type yarn --disable-bias-linear false --add-qkv-bias false --softmax-type learnable
    --swiglu false --quick-geglu --activation-func-clamp-value {swiglu_limit} --glu-linear-offset 1.0
    --no-bias-dropout-fusion --moe-ffn-hidden-size {intermediate_size} --expert-tensor-parallel-size 1
    --moe-router-load-balancing-type none""",
    {"head_dim": 64, "swiglu_limit": 7.0, "sliding_window": 128, "sliding_window_pattern": 2},
    {"attention_bias": (True,)},
    "initial_context_length swiglu_alpha",
)
_MINIMAX = Family(
    "--qk-layernorm --qk-layernorm-across-heads --moe-ffn-hidden-size {intermediate_size}",
    {"head_dim": 128},
    {"use_qk_norm": (True,), "qk_norm_type": ("per_layer",), "shared_intermediate_size": (0,), "attn_type_list": (1,)},
    "auto_map use_mtp mtp_transformer_layers mlp_intermediate_size shared_moe_mode layernorm_.*_beta",
)
_LLAMA4 = Family(
    """--ffn-hidden-size {intermediate_size_mlp} --moe-ffn-hidden-size {intermediate_size}
    --moe-shared-expert-intermediate-size {intermediate_size} --moe-layer-freq {=expert_layers}
    --moe-router-score-function sigmoid --moe-apply-probs-on-input --qk-l2-norm {use_qk_norm}
    --no-rope-freq {=layers_without_rope} --rotary-interleaved""",
    {"head_dim": 128, "use_qk_norm": True},
    {"layer_types": ("full_attention", "chunked_attention")},
    "attention_chunk_size attn_temperature_tuning attn_scale floor_scale for_llm_compressor",
)
# No flag of Megatron's gates GELU. Unfused SwiGLU has the same tensors.
_GEMMA = Family(
    "--no-bias-swiglu-fusion --apply-layernorm-1p",
    {"head_dim": 256, "tie_word_embeddings": True},
    dict.fromkeys(("hidden_act", "hidden_activation"), ("gelu", "gelu_pytorch_tanh")),
    "query_pre_attn_scalar sliding_window_size",
)
_GEMMA2 = _family(
    _DECODER,
    _GEMMA,
    """--post-layernorm --final-logit-softcapping {final_logit_softcapping?}
    --attn-logit-softcapping {attn_logit_softcapping?}""",
    sliding_window=4096,
)
_GEMMA3 = _family(_GEMMA2, "--qk-layernorm", sliding_window_pattern=6)
_GEMMA4 = Family(
    """--apply-layernorm-1p false --global-kv-channels {=global_channels} --num-global-query-groups {=global_groups}
    --num-experts {=enabled_experts} --moe-ffn-hidden-size {moe_intermediate_size|expert_intermediate_size}
    --moe-shared-expert-intermediate-size {intermediate_size} --moe-router-pre-softmax --moe-router-dtype fp32""",
    {"sliding_window": 512, "hidden_size_per_layer_input": 256},
    {"hidden_size_per_layer_input": (0,), "num_kv_shared_layers": (0,), "use_double_wide_mlp": (False,)}
    | {"use_bidirectional_attention": (False, "vision")},
    "vocab_size_per_layer_input",
    "Gemma 4's norms of values and around its experts",
)

FAMILIES = {
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "llama4_text": _family(_DECODER, _EXPERTS, _LLAMA4),
    "mistral": _DECODER,
    "mixtral": _family(_DECODER, _EXPERTS),
    "qwen2": _QWEN2,
    "qwen2_moe": _family(_QWEN2, _QWEN_EXPERTS, _GATED_SHARED),
    "qwen3": _family(_QWEN3, head_dim=128),
    "qwen3_moe": _family(_QWEN3, _QWEN_EXPERTS),
    "qwen3_next": _family(_DELTA_NET_EXPERTS, "--moe-router-dtype fp32"),
    "qwen3_5_text": _family(_QWEN3, _DELTA_NET),
    "qwen3_5_moe_text": _DELTA_NET_EXPERTS,
    "qwen3_vl_moe_text": _family(_QWEN3, _QWEN_EXPERTS, norm_topk_prob=True),
    "mimo": _family(_QWEN2, Family("", harmless="auto_map attention_bias")),
    "deepseek_v2": _family(_DECODER, _DEEPSEEK_EXPERTS, _LATENT, Family("", only={"scoring_func": ("softmax",)})),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _family(_DEEPSEEK_V3, _INDEXER),
    "glm": _GLM,
    "glm4": _family(_GLM, "--post-layernorm"),
    "glm4_moe": _family(
        _DECODER,
        _DEEPSEEK_EXPERTS,
        _SIGMOID,
        "--moe-router-dtype fp32 --qk-layernorm {use_qk_norm?}",
        first_k_dense_replace=1,
        partial_rotary_factor=0.5,
    ),
    "glm4_moe_lite": _family(_DEEPSEEK_V3, first_k_dense_replace=1),
    "glm_moe_dsa": _family(_DEEPSEEK_V3, _INDEXER, "--no-dsa-indexer-rotate-activation"),
    "minimax_m2": _family(_DECODER, _EXPERTS, _SIGMOID, _MINIMAX),
    "gpt_oss": _family(_DECODER, _EXPERTS, _GPT_OSS),
    "nemotron": _family(
        _LLAMA, _SQUARED_RELU, "--normalization LayerNorm --apply-layernorm-1p", partial_rotary_factor=0.5
    ),
    "nemotron_h": _family(_DECODER, _SQUARED_RELU, _NARROW_EXPERTS, _GROUPED, _SIGMOID, _MAMBA),
    "gemma": _family(_DECODER, _GEMMA),
    "gemma2": _family(_GEMMA2, sliding_window_pattern=2, final_logit_softcapping=30.0, attn_logit_softcapping=50.0),
    # Its publisher's configs leave out the sizes that are the defaults.
    "gemma3_text": _family(_GEMMA3, num_attention_heads=8, num_key_value_heads=4, vocab_size=262208),
    "gemma4_text": _family(_GEMMA3, _EXPERTS, _GEMMA4),
}
_ALIKE = {
    "deepseek_v3": "kimi_k2",
    "qwen2": "qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text",
    "qwen3": "qwen3_vl_text",
    "glm4_moe": "glm4v_moe_text",
}
FAMILIES |= {name: FAMILIES[family] for family, names in _ALIKE.items() for name in names.split()}
