"""The settings that the twin reads. Each is declared here and nowhere else, with its flag, default and Bridge name."""
# ruff: noqa: RUF009

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Self

DType = Literal["fp32", "bf16", "fp16", "fp8"]


def flag(default: object = None, **attributes: str | int) -> Any:
    """A field that a flag sets. The head of flags.txt lists the attributes, and these stand for its columns:

    `name` is the flag, where that is not the field's name with hyphens. `kind` follows from the field's type, and a
    switch stores the opposite of its default. `effect` is "modelled" unless given.
    """
    return field(metadata={"default": default, **attributes})


_own = partial(flag, since="999.0", probe="no")
"""memtwin's own flags, which no version of Megatron has."""
_phase = partial(flag, probe="no")
_lora = partial(_own, gates="lora_rank")
_moe = partial(flag, gates="num_experts")
_PATTERNS = "hybrid_layer_pattern,hybrid_override_pattern"
_mla = partial(flag, gates=f"multi_latent_attention,{_PATTERNS}")
_mamba = partial(flag, gates=_PATTERNS)
_variant = partial(flag, gates=f"experimental_attention_variant,{_PATTERNS}")
_fsdp = partial(flag, gates="use_megatron_fsdp")
_fp8 = partial(flag, gates="fp8,fp4")
_offload = partial(flag, gates="fine_grained_activation_offloading,cpu_offloading_num_layers")
_graph = partial(flag, gates="cuda_graph_impl,enable_cuda_graph,external_cuda_graph")


# Generating the usual methods for so many fields would take longer than all the rest of a job's imports.
@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class Settings:
    """What Megatron's `args` hold once it has parsed and validated them, under the same names.

    A field without a flag is worked out from the others, in derive.py.
    """

    num_layers: int = flag()
    hidden_size: int = flag()
    ffn_hidden_size: int = flag()
    num_attention_heads: int = flag()
    group_query_attention: bool = flag()
    num_query_groups: int | None = flag(1)
    kv_channels: int = flag()
    seq_length: int = flag(bridge="sequence_length")
    max_position_embeddings: int = flag()
    padded_vocab_size: int = flag()
    micro_batch_size: int = flag()
    global_batch_size: int = flag()

    transformer_impl: str = flag(
        "transformer_engine",
        choices="local,transformer_engine,inference_optimized",
        modelled="local,transformer_engine",
    )
    position_embedding_type: str = flag(
        "learned_absolute",
        choices="learned_absolute,rope,yarn,mrope,relative,none",
        modelled="learned_absolute,rope,yarn,none",
    )
    add_position_embedding: bool = flag(True, name="--no-position-embedding", effect="neutral")
    rotary_percent: float = flag(1.0)
    rotary_interleaved: bool = flag(effect="neutral")
    untie_embeddings_and_output_weights: bool = flag()
    normalization: str = flag("LayerNorm", choices="LayerNorm,RMSNorm")
    layernorm_zero_centered_gamma: bool = flag(name="--apply-layernorm-1p", effect="neutral")
    qk_layernorm: bool = flag()
    qk_l2_norm: bool = flag()
    no_rope_freq: int | tuple[int, ...] | None = flag(kind="expr")
    attention_output_gate: bool = flag()
    softmax_type: str = flag("vanilla", choices="vanilla,off-by-one,learnable")
    swiglu: bool = flag()
    quick_geglu: bool = flag()
    activation_func_clamp_value: float | None = flag()
    squared_relu: bool = flag()
    add_bias_linear: bool = flag(True, name="--disable-bias-linear")
    add_qkv_bias: bool = flag()
    attention_dropout: float = flag(0.1)
    hidden_dropout: float = flag(0.1)
    attention_backend: str = flag("auto", choices="flash,fused,unfused,local,auto")
    attention_softmax_in_fp32: bool = flag()
    apply_query_key_layer_scaling: bool = flag()
    create_attention_mask_in_dataloader: bool = flag(
        True, name="--no-create-attention-mask-in-dataloader", bridge="create_attention_mask"
    )
    cp_comm_type: tuple[str, ...] = flag(
        ("p2p",), choices="p2p,a2a,all_gather,allgather,a2a+p2p", modelled="p2p,a2a,all_gather,allgather"
    )
    deterministic_mode: bool = flag()
    window_size: str | None = flag(kind="pair")
    window_attn_skip_freq: int | tuple[int, ...] | None = flag(kind="expr", gates="window_size")
    packs_sequences: bool
    """A micro-batch is one row of documents end to end. Not one of Megatron's arguments."""

    qk_layernorm_across_heads: bool = _own()
    """As in MiniMax-M2."""
    post_layernorm: bool = _own()
    """As in Gemma, a norm follows each block too."""
    final_logit_softcapping: float | None = _own()
    global_kv_channels: int | None = _own(bridge="global_head_dim")
    num_global_query_groups: int | None = _own(bridge="num_global_key_value_heads")
    """Gemma 4's layers without a window have heads of their own."""

    hybrid_layer_pattern: str | None = flag(kind="layout")
    mamba_state_dim: int = _mamba(128)
    mamba_head_dim: int = _mamba(64)
    mamba_num_groups: int = _mamba(8)
    mamba_num_heads: int | None = _mamba()

    experimental_attention_variant: str | None = flag(modelled="gdn,gated_delta_net,dsa")
    linear_attention_freq: int | tuple[int, ...] | None = _variant(kind="expr")
    linear_conv_kernel_dim: int = _variant(4)
    linear_key_head_dim: int = _variant(128)
    linear_value_head_dim: int = _variant(128)
    linear_num_key_heads: int = _variant(16)
    linear_num_value_heads: int = _variant(32)
    dsa_indexer_n_heads: int | None = _variant()
    dsa_indexer_head_dim: int | None = _variant()
    dsa_indexer_topk: int | None = _variant()
    dsa_indexer_loss_coeff: float | None = _variant()
    dsa_indexer_rotate_activation: bool = _variant(
        True, name="--no-dsa-indexer-rotate-activation", alias="--disable-dsa-indexer-rotate-activation", since="0.19"
    )
    dsa_kernel_backend: str | None = _variant(since="0.19", modelled="none")

    multi_latent_attention: bool = flag()
    rope_type: str | None = _mla(choices="rope,yarn")
    q_lora_rank: int | None = _mla()
    kv_lora_rank: int = _mla(32)
    qk_head_dim: int = _mla(128)
    qk_pos_emb_head_dim: int = _mla(64)
    v_head_dim: int = _mla(128)
    mtp_num_layers: int | None = flag(least=0)
    mtp_use_repeated_layer: bool = flag(gates=f"mtp_num_layers,{_PATTERNS}")
    mtp_stage: int | None
    """The pipeline stage whose last chunk holds the MTP layers. Not one of Megatron's arguments."""

    num_experts: int | None = flag(bridge="num_moe_experts", least=0)
    moe_layer_freq: int | tuple[int, ...] = _moe(1, kind="expr")
    moe_ffn_hidden_size: int | None = _moe()
    moe_latent_size: int | None = _moe()
    moe_apply_probs_on_input: bool = _moe()
    use_fused_weighted_squared_relu: bool = _moe()
    moe_grouped_gemm: bool = _moe(True, kind="on")
    moe_shared_expert_intermediate_size: int | None = _moe()
    moe_shared_expert_gate: bool = _moe()
    moe_shared_expert_overlap: bool = _moe()
    moe_router_topk: int = _moe(2)
    moe_router_num_groups: int | None = _moe()
    moe_router_group_topk: int | None = _moe()
    moe_router_pre_softmax: bool = _moe()
    moe_router_score_function: str = _moe("softmax", choices="softmax,sigmoid,sqrtsoftplus", modelled="softmax,sigmoid")
    moe_router_dtype: str | None = _moe(choices="fp32,fp64")
    moe_router_enable_expert_bias: bool = _moe()
    moe_router_fusion: bool = _moe()
    moe_router_load_balancing_type: tuple[str, ...] = _moe(
        ("aux_loss",),
        choices="aux_loss,seq_aux_loss,global_aux_loss,sinkhorn,quantile_balancing,none",
        modelled="aux_loss,seq_aux_loss,global_aux_loss,sinkhorn,none",
    )
    moe_aux_loss_coeff: tuple[float, ...] = _moe((0.0,))
    moe_z_loss_coeff: float | None = _moe()
    moe_token_dispatcher_type: str = _moe("alltoall", choices="allgather,alltoall,flex")
    moe_flex_dispatcher_backend: str = _moe(
        "deepep", choices="deepep,deepepv2,hybridep,ncclep", modelled="deepep,hybridep"
    )
    moe_permute_fusion: bool = _moe()
    moe_expert_capacity_factor: float | None = _moe()
    moe_pad_expert_input_to_capacity: bool = _moe()
    moe_router_padding_for_quantization: bool = _moe()
    moe_expert_rank_capacity_factor: float | None = _moe(since="0.18")
    moe_paged_stash: bool = _moe(since="0.18")
    moe_paged_stash_buffer_size_factor_cuda: float = _moe(1.1, since="0.18")
    moe_paged_stash_buffer_size_factor_cpu: float = _moe(0.0, since="0.18")
    moe_deepep_num_sms: int | None = _moe(probe="no")
    enable_experimental: bool = flag()
    expert_imbalance: float = _moe(1.0, since="999.0", probe="no")
    """The tokens that the busiest expert rank receives, over the mean. Not one of Megatron's arguments."""

    apply_rope_fusion: bool = flag(True, name="--no-rope-fusion")
    bias_dropout_fusion: bool = flag(True, name="--no-bias-dropout-fusion")
    bias_gelu_fusion: bool = flag(True, name="--no-bias-gelu-fusion")
    bias_swiglu_fusion: bool = flag(True, name="--no-bias-swiglu-fusion")
    masked_softmax_fusion: bool = flag(True, name="--no-masked-softmax-fusion")
    gradient_accumulation_fusion: bool = flag(True, name="--no-gradient-accumulation-fusion")
    cross_entropy_loss_fusion: bool = flag()
    cross_entropy_fusion_impl: str = flag("native", choices="native,te,liger", modelled="native,te")

    recompute_granularity: str | None = flag(choices="full,selective")
    recompute_method: str | None = flag(choices="uniform,block")
    recompute_num_layers: int | None = flag(least=0)
    recompute_modules: tuple[str, ...] | None = flag(
        modelled="core_attn,layernorm,mlp,moe,moe_act,shared_experts,mla_up_proj,gdn,gdn_norm_out"
    )
    distribute_saved_activations: bool = flag()

    overlap_p2p_comm: bool = flag(True, name="--no-overlap-p2p-communication")
    overlap_p2p_comm_warmup_flush: bool = flag(name="--overlap-p2p-communication-warmup-flush")
    microbatch_group_size_per_vp_stage: int | None = flag(
        name="--microbatch-group-size-per-virtual-pipeline-stage", follows="pipeline_model_parallel_size"
    )
    defer_embedding_wgrad_compute: bool = flag()
    wgrad_deferral_limit: int = flag(0, least=0)

    tp_comm_overlap: bool = flag()
    overlap_moe_expert_parallel_comm: bool = flag()
    delay_wgrad_compute: bool = flag()
    use_transformer_engine_op_fuser: bool = flag(since="0.18")
    cpu_offloading_num_layers: int = flag(0, least=0)
    fine_grained_activation_offloading: bool = flag()
    offload_modules: tuple[str, ...] | None = _offload(
        modelled="attn_norm,qkv_linear,core_attn,attn_proj,mlp_norm,expert_fc1,moe_act"
    )
    min_offloaded_tensor_size: int = _offload(1048576, least=0)
    delay_offload_until_cuda_graph: bool = _offload(since="0.19")
    cuda_graph_impl: str = flag("none", choices="none,local,transformer_engine,full_iteration")
    cuda_graph_modules: tuple[str, ...] = _graph(since="0.18")
    """Empty for whole layers."""
    cuda_graph_warmup_steps: int = _graph(3, least=0)

    params_dtype: DType
    accumulate_allreduce_grads_in_fp32: bool = flag(bridge="grad_reduce_in_fp32")
    use_distributed_optimizer: bool = flag()
    num_distributed_optimizer_instances: int = flag(1)
    use_precision_aware_optimizer: bool = flag()
    main_grads_dtype: DType = flag("fp32", choices="fp32,bf16")
    main_params_dtype: DType = flag("fp32", choices="fp32,fp16")
    exp_avg_dtype: DType = flag("fp32", choices="fp32,fp16,bf16,fp8")
    exp_avg_sq_dtype: DType = flag("fp32", choices="fp32,fp16,bf16,fp8")
    overlap_grad_reduce: bool = flag()
    overlap_param_gather: bool = flag(effect="neutral")
    overlap_param_gather_with_optimizer_step: bool = flag()
    ddp_bucket_size: int | None = flag(bridge="bucket_size")
    ddp_num_buckets: int | None = flag(bridge="num_buckets")
    ddp_pad_buckets_for_high_nccl_busbw: bool = flag(bridge="pad_buckets_for_high_nccl_busbw")
    clip_grad: float = flag(1.0, effect="neutral")
    log_num_zeros_in_grad: bool = flag()

    optimizer: str = flag(
        "adam", choices="adam,sgd,muon,dist_muon,lion,soap,adaptive_muon", modelled="adam,sgd,muon,dist_muon"
    )
    use_layer_wise_distributed_optimizer: bool
    muon_nesterov: bool = flag(gates="optimizer", since="0.18", alias="--muon-use-nesterov")
    muon_split_qkv: bool = flag(True, name="--muon-no-split-qkv", gates="optimizer")
    muon_tp_mode: str = flag("duplicated", gates="optimizer", modelled="blockwise,duplicated,distributed")
    optimizer_cpu_offload: bool = flag()
    optimizer_offload_fraction: float = flag(1.0, gates="optimizer_cpu_offload")
    use_megatron_fsdp: bool = flag(alias="--use-custom-fsdp")
    init_model_with_meta_device: bool = flag()
    data_parallel_sharding_strategy: str = _fsdp(
        "optim_grads_params", choices="no_shard,optim,optim_grads,optim_grads_params"
    )
    outer_dp_sharding_strategy: str = _fsdp("no_shard", choices="no_shard,optim")
    fsdp_double_buffer: bool = _fsdp()
    suggested_communication_unit_size: int | None = _fsdp()
    megatron_fsdp_main_params_dtype: str = _fsdp("fp32", choices="fp32,bf16,fp16,auto")
    megatron_fsdp_main_grads_dtype: str = _fsdp("auto", choices="fp32,bf16,fp16,auto")
    megatron_fsdp_grad_comm_dtype: str = _fsdp("auto", choices="fp32,bf16,fp16,auto")

    fp8: str | None = flag(name="--fp8-format", choices="e4m3,hybrid")
    fp8_recipe: str = flag(
        "delayed", choices="tensorwise,delayed,mxfp8,blockwise,custom", modelled="tensorwise,delayed,mxfp8,blockwise"
    )
    """Even without FP8 it decides who keeps the main weights of the precision-aware optimizer."""
    fp8_param_gather: bool = flag()
    keep_fp8_transpose_cache: bool = _fp8()
    fp4: str | None = flag(name="--fp4-format", choices="e2m1")
    fp8_amax_history_len: int = _fp8(1)
    first_last_layers_bf16: bool = _fp8()
    num_layers_at_start_in_bf16: int = _fp8(1, least=0)
    num_layers_at_end_in_bf16: int = _fp8(1, least=0)

    load: str | None = _phase(kind="any")
    pretrained_checkpoint: str | None = _phase(kind="any")
    finetune: bool = _phase()
    no_load_optim: bool = _phase()
    save: str | None = _phase(kind="any")
    no_save_optim: bool = _phase()
    async_save: bool = _phase()
    ckpt_format: str | None = _phase(kind="any")
    eval_iters: str | None = _phase(kind="any")
    eval_interval: str | None = _phase(kind="any")
    """These two are text, since only whether they are given matters, and whether the first is 0."""
    eval_micro_batch_size: int | None = _phase()
    pin_cpu_params: bool = flag(True, name="--no-pin-cpu-params", gates="optimizer_cpu_offload")
    pin_cpu_grads: bool = flag(True, name="--no-pin-cpu-grads", gates="optimizer_cpu_offload")
    host_memory: float | None = _own(effect="neutral")
    """A node's, in GiB."""

    lora_rank: int | None = _own()
    lora_target_modules: tuple[str, ...] = _lora(("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"))
    lora_dropout: float = _lora(0.0)
    lora_expert_adapters: str = _lora("shared", choices="shared,each")
    lora_regather_input: bool = _lora()
    freeze_parameters: tuple[str, ...] | None = _own()

    def __init__(self, **values: object) -> None:
        if len(values) != len(self.__dataclass_fields__):
            raise TypeError(f"Settings lack or do not have {values.keys() ^ self.__dataclass_fields__.keys()}.")
        object.__setattr__(self, "__dict__", values)

    @classmethod
    def of(cls, args: object) -> Self:
        settings, values = cls.__new__(cls), vars(args)
        object.__setattr__(settings, "__dict__", {name: values[name] for name in cls.__dataclass_fields__})
        return settings

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
