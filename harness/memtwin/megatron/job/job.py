"""A training job: the flags as the user gave them, and the settings they come to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from memtwin.errors import InputError
from memtwin.stack import Stack, stack_of

DType = Literal["fp32", "bf16", "fp16", "fp8"]


@dataclass(frozen=True, slots=True)
class Parallel:
    """The parallel sizes, and where a global rank sits among them."""

    tensor: int = 1
    context: int = 1
    data: int = 1
    pipeline: int = 1
    virtual: int = 1
    """Model chunks per pipeline stage; 1 without interleaving."""
    sequence: bool = False
    expert: int = 1
    expert_tensor: int = 1
    """Experts have a tensor-parallel size of their own, and what is left of a stage's ranks replicates them."""
    data_last: bool = False
    """Ranks count through tp-cp-pp-dp (`--use-tp-pp-dp-mapping`) and not tp-cp-dp-pp."""

    @property
    def world_size(self) -> int:
        return self.tensor * self.context * self.data * self.pipeline

    @property
    def expert_data(self) -> int:
        return self.tensor * self.context * self.data // (self.expert * self.expert_tensor)

    @property
    def stage_stride(self) -> int:
        return self.tensor * self.context * (1 if self.data_last else self.data)

    def stage_of(self, rank: int) -> int:
        return rank // self.stage_stride % self.pipeline

    def tensor_rank_of(self, rank: int) -> int:
        return rank % self.tensor

    def context_rank_of(self, rank: int) -> int:
        return rank // self.tensor % self.context

    def data_rank_of(self, rank: int) -> int:
        return rank // (self.tensor * self.context * (self.pipeline if self.data_last else 1)) % self.data

    def expert_data_rank_of(self, rank: int) -> int:
        return rank // (self.expert * self.expert_tensor * (self.pipeline if self.data_last else 1)) % self.expert_data

    def select(self, ranks: list[int] | tuple[int, ...] | None) -> list[int]:
        """The given ranks in rising order, or else the first rank of each pipeline stage."""
        if not ranks:
            return [stage * self.stage_stride for stage in range(self.pipeline)]
        for rank in ranks:
            if not 0 <= rank < self.world_size:
                raise InputError(f"--rank {rank} is not in this job: its ranks are 0 to {self.world_size - 1}.")
        return sorted(set(ranks))


@dataclass(frozen=True, slots=True)
class Settings:
    """What Megatron's `args` hold once it has parsed and validated them, under the same names."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    group_query_attention: bool
    num_query_groups: int | None
    kv_channels: int
    seq_length: int
    max_position_embeddings: int
    padded_vocab_size: int
    micro_batch_size: int
    global_batch_size: int

    transformer_impl: str
    position_embedding_type: str
    add_position_embedding: bool
    rotary_percent: float
    rotary_interleaved: bool
    untie_embeddings_and_output_weights: bool
    normalization: str
    layernorm_zero_centered_gamma: bool
    qk_layernorm: bool
    swiglu: bool
    squared_relu: bool
    add_bias_linear: bool
    add_qkv_bias: bool
    attention_dropout: float
    hidden_dropout: float
    attention_backend: str
    attention_softmax_in_fp32: bool
    apply_query_key_layer_scaling: bool
    create_attention_mask_in_dataloader: bool
    cp_comm_type: tuple[str, ...]
    deterministic_mode: bool
    window_size: str | None
    packs_sequences: bool
    """A micro-batch is one row of documents end to end. Not one of Megatron's arguments."""

    multi_latent_attention: bool
    rope_type: str | None
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_head_dim: int
    qk_pos_emb_head_dim: int
    v_head_dim: int
    mtp_num_layers: int | None
    mtp_stage: int | None
    """The pipeline stage whose last chunk holds the MTP layers. Not one of Megatron's arguments."""

    num_experts: int | None
    moe_layer_freq: int | tuple[int, ...]
    moe_ffn_hidden_size: int | None
    moe_grouped_gemm: bool
    moe_shared_expert_intermediate_size: int | None
    moe_shared_expert_gate: bool
    moe_shared_expert_overlap: bool
    moe_router_topk: int
    moe_router_group_topk: int | None
    moe_router_pre_softmax: bool
    moe_router_score_function: str
    moe_router_dtype: str | None
    moe_router_enable_expert_bias: bool
    moe_router_fusion: bool
    moe_router_load_balancing_type: tuple[str, ...]
    moe_aux_loss_coeff: tuple[float, ...]
    moe_z_loss_coeff: float | None
    moe_token_dispatcher_type: str
    moe_flex_dispatcher_backend: str
    moe_permute_fusion: bool
    moe_expert_capacity_factor: float | None
    moe_pad_expert_input_to_capacity: bool
    enable_experimental: bool
    expert_imbalance: float
    """The tokens that the busiest expert rank receives, over the mean. Not one of Megatron's arguments."""

    apply_rope_fusion: bool
    bias_dropout_fusion: bool
    bias_gelu_fusion: bool
    bias_swiglu_fusion: bool
    masked_softmax_fusion: bool
    gradient_accumulation_fusion: bool
    cross_entropy_loss_fusion: bool
    cross_entropy_fusion_impl: str

    recompute_granularity: str | None
    recompute_method: str | None
    recompute_num_layers: int | None
    recompute_modules: tuple[str, ...] | None
    distribute_saved_activations: bool

    overlap_p2p_comm: bool
    overlap_p2p_comm_warmup_flush: bool
    microbatch_group_size_per_vp_stage: int | None
    defer_embedding_wgrad_compute: bool
    wgrad_deferral_limit: int

    tp_comm_overlap: bool
    overlap_moe_expert_parallel_comm: bool
    delay_wgrad_compute: bool
    use_transformer_engine_op_fuser: bool
    cpu_offloading_num_layers: int
    fine_grained_activation_offloading: bool
    offload_modules: tuple[str, ...] | None
    min_offloaded_tensor_size: int
    cuda_graph_impl: str
    cuda_graph_modules: tuple[str, ...]
    """Empty for whole layers."""
    cuda_graph_warmup_steps: int

    params_dtype: DType
    accumulate_allreduce_grads_in_fp32: bool
    use_distributed_optimizer: bool
    num_distributed_optimizer_instances: int
    use_precision_aware_optimizer: bool
    main_grads_dtype: DType
    main_params_dtype: DType
    exp_avg_dtype: DType
    exp_avg_sq_dtype: DType
    overlap_grad_reduce: bool
    overlap_param_gather: bool
    overlap_param_gather_with_optimizer_step: bool
    ddp_bucket_size: int | None
    ddp_num_buckets: int | None
    ddp_pad_buckets_for_high_nccl_busbw: bool
    clip_grad: float
    log_num_zeros_in_grad: bool

    optimizer: str
    use_layer_wise_distributed_optimizer: bool
    muon_nesterov: bool
    muon_tp_mode: str
    optimizer_cpu_offload: bool
    optimizer_offload_fraction: float
    use_megatron_fsdp: bool
    init_model_with_meta_device: bool
    data_parallel_sharding_strategy: str
    outer_dp_sharding_strategy: str
    fsdp_double_buffer: bool
    suggested_communication_unit_size: int | None
    megatron_fsdp_main_params_dtype: str
    megatron_fsdp_main_grads_dtype: str
    megatron_fsdp_grad_comm_dtype: str

    fp8: str | None
    fp8_recipe: str
    fp8_param_gather: bool
    keep_fp8_transpose_cache: bool
    fp4: str | None
    fp8_amax_history_len: int
    first_last_layers_bf16: bool
    num_layers_at_start_in_bf16: int
    num_layers_at_end_in_bf16: int


@dataclass(frozen=True, slots=True)
class Job:
    """One training job on one kind of GPU. Build it with `load_job`."""

    flags: Mapping[str, tuple[str, ...]]
    """The user's known flags in Megatron's spelling, each with its values as text. Probes parse these anew."""
    env: Mapping[str, str]
    world_size: int
    gpu: str
    gpu_memory_bytes: int
    megatron_version: str | None
    """Whose defaults the flags mean, as `X.Y`. None: the newest known for the twin, the installed one for a probe."""
    parallel: Parallel
    settings: Settings
    layers: tuple[tuple[int, ...], ...]
    """Transformer layers in each chunk of each stage: `layers[stage][chunk]`."""
    unmodelled: tuple[str, ...]
    warnings: tuple[str, ...]
    torch_version: str | None = None
    te_version: str | None = None
    """None: those that usually go with the Megatron version."""

    @property
    def stack(self) -> Stack:
        return stack_of(self.megatron_version, self.torch_version, self.te_version)

    @property
    def micro_batches(self) -> int:
        return self.settings.global_batch_size // (self.settings.micro_batch_size * self.parallel.data)
