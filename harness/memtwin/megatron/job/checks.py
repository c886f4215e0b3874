"""The jobs that Megatron, or Transformer Engine under it, would refuse.

Each function yields what is wrong, naming the flags and the way out; `refusal` writes out each `<name>`. Refusals that
say nothing about memory, such as a missing learning rate, are left to Megatron.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from memtwin.gpus import GPUS
from memtwin.megatron.job import versions
from memtwin.megatron.job.arguments import Args, flags_on, refusal
from memtwin.megatron.job.experts import bias_problems, expert_problems, has_dense_layers
from memtwin.megatron.job.job import Parallel
from memtwin.megatron.job.mixers import mixer_cautions, mixer_problems
from memtwin.megatron.job.optimizer import optimizer_problems
from memtwin.megatron.job.overlap import overlap_cautions, overlap_problems
from memtwin.megatron.job.precision import precision_problems
from memtwin.stack import Stack

# Megatron looks at --recompute-modules only under selective recompute, so these are not the flag's choices.
_RECOMPUTABLE = (
    *("core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts", "mla_up_proj"),
    *("gdn", "gdn_norm_out", "gdp_in_proj", "gdp_qkv", "mhc", "shortcut_pre_mlp_layernorm", "residual_stream"),
    *("dsa_simple_routing", "dsa_indexer_k", "dsa_selected_scores"),
)


def check(args: Args, parallel: Parallel, stack: Stack) -> None:
    problems = [
        *_model(args, stack),
        *_tensor_parallelism(args, parallel, stack),
        *_attention(args, parallel, stack),
        *expert_problems(args, parallel),
        *_latent_attention(args, stack),
        *mixer_problems(args, parallel, stack),
        *_batches(args, parallel),
        *_pipeline(args, parallel),
        *_recompute(args, parallel, stack),
        *optimizer_problems(args, parallel, stack),
        *precision_problems(args, parallel),
        *overlap_problems(args, parallel, stack),
        *_fine_tuning(args, parallel),
        *_crashes(args, parallel, stack),
    ]
    if problems:
        raise refusal(args, "\n".join(problems))


def cautions(args: Args, stack: Stack) -> Iterator[str]:
    """What stops a real run for reasons other than memory, or does not do what it seems to."""
    if not versions.EXPERTS_FAIL_ON_BIASES.holds(stack):
        yield from bias_problems(args)
    yield from overlap_cautions(args)
    yield from mixer_cautions(args, stack)
    te_loss = args.cross_entropy_loss_fusion and args.cross_entropy_fusion_impl == "te"
    is_unstable = stack.megatron > (0, 19) and not versions.TE_HAS_STABLE_CROSS_ENTROPY.holds(stack)
    if te_loss and (versions.TE_CROSS_ENTROPY_DISABLED.holds(stack) or is_unstable):
        yield (
            f"Megatron {versions.format_version(stack.megatron)} with Transformer Engine "
            f"{versions.format_version(stack.transformer_engine)} turns --cross-entropy-fusion-impl te away as "
            "unstable. The figures are those of a run with that refusal lifted."
        )
    if uses_torch_norm(args) and not args.no_persist_layer_norm:
        yield "Megatron runs --transformer-impl local with --normalization RMSNorm only with --no-persist-layer-norm."
    is_decreased = args.global_batch_size % (args.micro_batch_size * args.data_parallel_size)
    if is_decreased and versions.EVALUATION_CHECKS_ITS_BATCH.holds(stack):
        yield "Megatron decreases only the training batch. It needs an --eval-global-batch-size that splits evenly."
    is_other_format = args.ckpt_format not in (None, "torch_dist") or args.use_megatron_fsdp
    if is_other_format and (args.load or args.pretrained_checkpoint or args.save):
        yield "Loading and saving have peaks of their own, which are estimated only for --ckpt-format torch_dist."
    if args.dist_ckpt_optim_fully_reshardable:
        yield (
            "--dist-ckpt-optim-fully-reshardable gathers the optimizer's state as it loads and saves. "
            "The peaks of those phases leave that out."
        )
    if _recomputes_without_gradients(args):
        yield "After a frozen embedding, the layers under --recompute-granularity full get no gradients on its stage."
    if not args.group_query_attention and args.num_query_groups not in (1, args.num_attention_heads):
        yield "--num-query-groups does nothing without --group-query-attention."
    if args.recompute_granularity is None and (args.recompute_method or args.recompute_num_layers):
        yield "--recompute-method and --recompute-num-layers do nothing without --recompute-granularity full."
    reads_recipe = args.fp8 or args.fp4 or args.use_precision_aware_optimizer
    if args.fp8_recipe != "delayed" and not reads_recipe and not args.skip_argument_checks:
        yield "--fp8-recipe does nothing without --fp8-format."
    if args.recompute_granularity != "selective" and args.recompute_modules:
        yield "--recompute-modules does nothing without --recompute-granularity selective."


def uses_torch_norm(args: Args) -> bool:
    """Apex has no RMSNorm for Megatron, so local layers take torch's, which has fewer options."""
    return bool(args.transformer_impl == "local" and args.normalization == "RMSNorm")


def _query_groups(args: Args) -> int:
    return int(args.num_query_groups if args.group_query_attention else args.num_attention_heads)


def _model(args: Args, stack: Stack) -> Iterator[str]:
    if args.num_attention_heads % _query_groups(args):
        yield "<num_attention_heads> must be a multiple of <num_query_groups>."
    learned = args.position_embedding_type == "learned_absolute"
    bounded = learned or versions.POSITIONS_BOUND_EVERY_EMBEDDING.holds(stack)
    if bounded and args.max_position_embeddings < args.seq_length:
        yield "<max_position_embeddings> must be at least <seq_length>."
    if not args.add_position_embedding and args.position_embedding_type != "rope":
        yield "--no-position-embedding works only with RoPE. Use --position-embedding-type rope or none in its place."
    if args.swiglu and (others := flags_on(args, "squared_relu", "quick_geglu")):
        yield f"{others[0]} and --swiglu are both set. Keep one."
    elif args.quick_geglu and args.bias_gelu_fusion and has_dense_layers(args):
        yield "Megatron fails on --quick-geglu in a dense layer with a fused bias. Add --no-bias-gelu-fusion."
    elif args.squared_relu and args.bias_gelu_fusion:
        yield "--squared-relu has no fusion with a bias. Add --no-bias-gelu-fusion or --disable-bias-linear."
    for name, share in (("--attention-dropout", args.attention_dropout), ("--hidden-dropout", args.hidden_dropout)):
        if not 0 <= share <= 1:
            yield f"{name} must be between 0 and 1, not {share:g}."
    if args.position_embedding_type == "rope" and not 0 < args.rotary_percent <= 1:
        yield f"--rotary-percent is a fraction above 0 and up to 1, not {args.rotary_percent:g}."
    if args.deterministic_mode and args.cross_entropy_loss_fusion:
        yield "--deterministic-mode cannot be used with --cross-entropy-loss-fusion. Keep one."
    if args.mtp_num_layers and args.position_embedding_type not in ("rope", "none"):
        yield "--mtp-num-layers needs --position-embedding-type rope or none."
    if uses_torch_norm(args):
        for name in flags_on(args, "sequence_parallel", "layernorm_zero_centered_gamma"):
            yield f"--transformer-impl local cannot run --normalization RMSNorm with {name}. Use transformer_engine."


def _tensor_parallelism(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    groups = _query_groups(args)
    if args.num_attention_heads % parallel.tensor:
        yield "<num_attention_heads> must be a multiple of <tp>."
    elif groups % parallel.tensor:
        if versions.QUERY_GROUPS_NEED_ONE_RANK.holds(stack):
            yield f"--num-query-groups {groups} must be a multiple of <tp> in this version of Megatron."
        elif parallel.tensor % groups:
            yield f"--num-query-groups {groups} must be a multiple or a divisor of <tp>."
        elif (args.num_attention_heads + 2 * groups) * args.kv_channels % parallel.tensor:
            yield f"The QKV width, (<num_attention_heads> + 2 x {groups}) x <kv_channels>, must be a multiple of <tp>."
    if args.ffn_hidden_size % parallel.tensor and has_dense_layers(args):
        yield "<ffn_hidden_size> must be a multiple of <tp>."
    if args.padded_vocab_size % parallel.tensor:
        yield "<padded_vocab_size> must be a multiple of <tp>."
    if parallel.sequence and args.seq_length % (parallel.tensor * parallel.context):
        context = " x <cp>" if parallel.context > 1 else ""
        yield f"With --sequence-parallel, <seq_length> must be a multiple of <tp>{context}."


def _attention(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    backend, local = args.attention_backend, args.transformer_impl == "local"
    if backend == "local" and args.spec is None:
        yield "--attention-backend local needs --spec local. For Megatron's own layers use --transformer-impl local."
    if backend in ("flash", "fused") and args.params_dtype == "fp32" and not local:
        yield f"--attention-backend {backend} has no fp32 kernel. Add --bf16 or --fp16, or use the unfused backend."
    if backend == "fused" and args.window_size and args.attention_dropout and not local:
        yield "--attention-backend fused has no kernel for --window-size with dropout. Add --attention-dropout 0."
    if args.packs_sequences and local:
        yield "--sft and --dataloader-inter-document-masking need --transformer-impl transformer_engine."
    if parallel.context == 1:
        return

    if args.seq_length % (2 * parallel.context):
        yield "<seq_length> must be a multiple of twice <cp>."
    if local:
        yield "<cp> cannot be used with --transformer-impl local. Use transformer_engine."
    elif backend == "unfused":
        yield "<cp> cannot be used with --attention-backend unfused. Use auto, fused or flash."
    elif backend == "auto" and args.params_dtype == "fp32" and set("*+D").intersection(args.symbols):
        yield "<cp> needs fused or flash attention, which have no fp32 kernel. Add --bf16 or --fp16."
    if len(args.cp_comm_type) not in (1, args.num_layers):
        yield f"--cp-comm-type has {len(args.cp_comm_type)} values. Give one, or one for each of <num_layers>."
    if "allgather" in args.cp_comm_type and "D" not in args.symbols:
        yield "Transformer Engine does not know --cp-comm-type allgather. Write all_gather."
    gathers_packed = args.packs_sequences and "all_gather" in args.cp_comm_type and set("*+").intersection(args.symbols)
    if gathers_packed and versions.GATHERED_ATTENTION_IS_UNPACKED.holds(stack):
        yield "This version of Transformer Engine has no --cp-comm-type all_gather for packed sequences. Use p2p."
    has_ring_for_some = args.window_attn_skip_freq and len(set(args.cp_comm_type)) > 1
    if args.window_size and "p2p" in args.cp_comm_type and not has_ring_for_some:
        yield "<cp> with --window-size needs --cp-comm-type a2a or all_gather."
    if "a2a+p2p" in args.cp_comm_type and not args.hierarchical_context_parallel_sizes:
        yield "--cp-comm-type a2a+p2p needs --hierarchical-context-parallel-sizes."
    heads = max(_query_groups(args) // parallel.tensor, 1)
    if "a2a" in args.cp_comm_type and heads % parallel.context:
        name = "--num-query-groups" if args.group_query_attention else "--num-attention-heads"
        yield (
            f"--cp-comm-type a2a splits key heads among context ranks, but {name} leaves each tensor rank {heads}, not "
            "a multiple of <cp>. Use --cp-comm-type p2p."
        )


def _latent_attention(args: Args, stack: Stack) -> Iterator[str]:
    if not args.multi_latent_attention:
        return
    for name in flags_on(args, "group_query_attention", "rotary_interleaved", "attention_output_gate"):
        yield f"--multi-latent-attention cannot be used with {name}. Keep one."
    if args.transformer_impl == "local":
        yield "Megatron fails on --multi-latent-attention with --transformer-impl local. Use transformer_engine."
    uneven = args.qk_head_dim + args.qk_pos_emb_head_dim != args.v_head_dim
    if uneven and args.attention_backend == "flash" and versions.FLASH_NEEDS_EVEN_HEADS.holds(stack):
        yield "Megatron fails on --attention-backend flash where --v-head-dim differs from the keys' width. Use fused."
    if args.position_embedding_type == "yarn" and not args.hybrid_layer_pattern:
        yield "Megatron fails on --multi-latent-attention with --position-embedding-type yarn. Use --rope-type yarn."
    if args.experimental_attention_variant == "dsa" and args.qk_layernorm and not args.q_lora_rank:
        yield "<experimental_attention_variant> with --qk-layernorm needs --q-lora-rank."
    is_too_wide = args.qk_head_dim + args.qk_pos_emb_head_dim > 128 and GPUS[args.gpu].capability < (9, 0)
    if is_too_wide and args.attention_backend == "fused" and "D" not in args.symbols:
        yield "On <gpu>, --attention-backend fused takes keys of up to 128 channels, and these have more. Use auto."
    if args.tp_comm_overlap and args.qk_layernorm and not args.q_lora_rank:
        yield "Transformer Engine has no --tp-comm-overlap for latent attention's --qk-layernorm without --q-lora-rank."
    if args.apply_rope_fusion and args.rope_type == "rope":
        yield "--multi-latent-attention fuses only YaRN. Add --no-rope-fusion, or use --rope-type yarn."


def _batches(args: Args, parallel: Parallel) -> Iterator[str]:
    data = parallel.data
    count, rest = divmod(args.global_batch_size, args.micro_batch_size * data)
    if not count or (rest and not args.decrease_batch_size_if_needed):
        yield f"<global_batch_size> must be a multiple of <micro_batch_size> x DP, and <world_size> gives DP {data}."
        return
    if parallel.virtual == 1 or args.step_batch_size_schedule:
        return

    size = args.microbatch_group_size_per_vp_stage or parallel.pipeline
    group = f"--microbatch-group-size-per-virtual-pipeline-stage {size}"
    batch = f"<global_batch_size> gives each rank {count} micro-batches"
    if size < parallel.pipeline:
        yield f"{group} must be at least <pp>."
    elif count < size or 0 < count % size < parallel.pipeline:
        if size == parallel.pipeline:
            yield f"{batch}, but the interleaved schedule needs a multiple of <pp>."
        else:
            yield f"{batch}, but {group} needs one full group, and a last group of at least <pp>."


def _pipeline(args: Args, parallel: Parallel) -> Iterator[str]:
    if parallel.virtual > 1:
        if parallel.pipeline == 1:
            yield "Virtual pipeline stages need --pipeline-model-parallel-size 2 or more."
        elif parallel.pipeline == 2 and not args.overlap_p2p_comm and not args.skip_argument_checks:
            yield "Interleaving with --no-overlap-p2p-communication needs --pipeline-model-parallel-size 3 or more."
    if parallel.data_last and parallel.pipeline > 1 and parallel.expert_data != parallel.data:
        yield "--use-tp-pp-dp-mapping with pipeline stages needs <etp> x <ep> to equal <tp> x <cp>."
    if args.overlap_p2p_comm_warmup_flush and not args.overlap_p2p_comm:
        yield (
            "--overlap-p2p-communication-warmup-flush needs virtual pipeline stages, "
            "without --no-overlap-p2p-communication."
        )
    if args.defer_embedding_wgrad_compute:
        if parallel.pipeline == 1:
            yield "--defer-embedding-wgrad-compute needs --pipeline-model-parallel-size 2 or more."
        if not args.gradient_accumulation_fusion:
            yield "--defer-embedding-wgrad-compute cannot be used with --no-gradient-accumulation-fusion. Keep one."


def _recompute(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    if args.recompute_granularity == "full":
        recomputes_itself = versions.HYBRID_MTP_RECOMPUTES_ITSELF.holds(stack)
        has_mtp_checkpoint = args.mtp_num_layers and not (args.hybrid_layer_pattern and recomputes_itself)
        if args.recompute_method is None:
            yield "--recompute-granularity full needs --recompute-method uniform or block."
        if args.recompute_num_layers is None:
            yield "--recompute-granularity full needs --recompute-num-layers."
        elif args.recompute_method == "uniform" and args.recompute_num_layers == 0:
            yield "--recompute-method uniform needs --recompute-num-layers 1 or more."
        elif args.recompute_method == "uniform" and args.recompute_num_layers > 1 and has_mtp_checkpoint:
            yield "Megatron fails on --mtp-num-layers with --recompute-method uniform above --recompute-num-layers 1."
    if args.recompute_granularity == "selective":
        selective = "--recompute-activations" if args.recompute_activations else "--recompute-granularity selective"
        if args.recompute_method is not None:
            yield f"--recompute-method belongs to full recompute. Drop it, or drop {selective}."
        if args.recompute_num_layers is not None:
            yield f"--recompute-num-layers belongs to full recompute. Drop it, or drop {selective}."
        if strays := [module for module in args.recomputed if module not in _RECOMPUTABLE]:
            yield f"--recompute-modules cannot be {strays[0]!r}. Choose from {', '.join(_RECOMPUTABLE[:7])}."
        if "moe_act" in args.recomputed and not args.moe_grouped_gemm:
            yield "--recompute-modules moe_act needs experts with --moe-grouped-gemm."
        if "mla_up_proj" in args.recomputed and not args.multi_latent_attention:
            yield "--recompute-modules mla_up_proj needs --multi-latent-attention."
    if args.distribute_saved_activations:
        if parallel.tensor == 1:
            yield "--distribute-saved-activations needs --tensor-model-parallel-size 2 or more."
        if args.recompute_granularity != "full":
            yield "--distribute-saved-activations needs --recompute-granularity full."
        if args.hybrid_layer_pattern and args.micro_batch_size == 1 and not args.hidden_dropout:
            yield "Megatron fails on --distribute-saved-activations in a hybrid with <micro_batch_size> and no dropout."
        if parallel.sequence:
            yield "--distribute-saved-activations cannot be used with --sequence-parallel. Keep one."


def _recomputes_without_gradients(args: Args) -> bool:
    """A checkpoint has a backward pass only if its input needs a gradient. Bridge sees to that for LoRA alone."""
    is_frozen = any(fnmatchcase("embedding", pattern) for pattern in args.freeze_parameters or ())
    return bool(is_frozen and args.recompute_granularity == "full" and args.recompute_num_layers and not args.lora_rank)


def _fine_tuning(args: Args, parallel: Parallel) -> Iterator[str]:
    for name in ("lora_target_modules", "freeze_parameters"):
        for pattern in getattr(args, name) or ():
            if not re.fullmatch(r"[\w.]*(\*[\w.]*){0,8}", pattern, re.ASCII):
                yield (
                    f"--{name.replace('_', '-')} takes names of modules, such as linear_qkv, or their paths with up to "
                    f"eight wildcards, such as '*.layers.3.*', and not {pattern[:60]!r}."
                )
    reduces_early = args.overlap_grad_reduce and not args.use_megatron_fsdp
    if _recomputes_without_gradients(args) and reduces_early and parallel.pipeline == 1:
        yield (
            "Megatron fails on --overlap-grad-reduce where --recompute-granularity full follows a frozen embedding: "
            "the recomputed layers get no gradients. Train the embedding, or use selective recompute."
        )
    has_cut_adapters = args.lora_rank and args.lora_expert_adapters == "each" and parallel.expert_tensor > 1
    if has_cut_adapters and args.num_experts and args.moe_grouped_gemm and reduces_early and parallel.pipeline == 1:
        yield (
            "Megatron fails on --overlap-grad-reduce with <lora_expert_adapters> and <etp>: some adapters get no "
            "gradients. Use --expert-tensor-parallel-size 1."
        )
    if args.lora_rank and args.lora_rank % parallel.tensor:
        yield "<lora_rank> must be a multiple of <tp>."
    if args.host_memory is not None and args.host_memory <= 0:
        yield "<host_memory> must be more than 0 GiB."
    if not 0 <= args.lora_dropout < 1:
        yield "<lora_dropout> must be at least 0 and less than 1."


def _crashes(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    """What passes Megatron's checks, and then stops it as it builds the model or takes a step."""
    if versions.EXPERTS_FAIL_ON_BIASES.holds(stack):
        yield from bias_problems(args)
    if uses_torch_norm(args) and args.num_experts and versions.LOCAL_EXPERTS_NEED_LAYER_NORM.holds(stack):
        yield "Megatron fails on --num-experts with --transformer-impl local and --normalization RMSNorm."
    pads_in_place = args.moe_router_padding_for_quantization and args.moe_token_dispatcher_type == "alltoall"
    pads_in_place = pads_in_place and not (args.enable_experimental and args.moe_permute_fusion)
    is_sinkhorn = args.num_experts and "sinkhorn" in args.moe_router_load_balancing_type
    if pads_in_place and versions.PADDING_OVERWRITES_CHOICES.holds(stack):
        readers = ["Sinkhorn routing"] if is_sinkhorn else []
        for name in [*readers, *flags_on(args, "moe_router_fusion", "moe_expert_capacity_factor")]:
            yield f"Megatron fails on --moe-router-padding-for-quantization with {name}. Keep one."
    uneven_ends = args.decoder_first_pipeline_num_layers and args.decoder_last_pipeline_num_layers
    if uneven_ends and parallel.pipeline == 2 and parallel.virtual > 1:
        yield (
            "Megatron fails on --decoder-first-pipeline-num-layers with --decoder-last-pipeline-num-layers when two "
            "stages are interleaved. Drop one of the two: the other implies it."
        )
    if args.defer_embedding_wgrad_compute:
        if args.transformer_impl == "local":
            yield "Megatron fails on --defer-embedding-wgrad-compute with --transformer-impl local. Keep one."
        if args.lora_rank:
            yield "Megatron fails on --defer-embedding-wgrad-compute with <lora_rank>, which freezes that weight."
        if args.wgrad_deferral_limit == 1 or args.global_batch_size == args.micro_batch_size * parallel.data:
            yield (
                "Megatron fails on --defer-embedding-wgrad-compute with one micro-batch to defer. "
                "Raise --wgrad-deferral-limit or --global-batch-size."
            )
    has_no_sparse_layer = args.num_experts and isinstance(args.moe_layer_freq, tuple) and 1 not in args.moe_layer_freq
    if args.hybrid_layer_pattern:
        if args.num_experts and "E" not in args.symbols and versions.EXPERTS_NEED_A_LAYER.holds(stack):
            yield "Megatron fails on --num-experts without an E in --hybrid-layer-pattern. Drop it, or add one."
    elif has_no_sparse_layer and versions.EXPERTS_NEED_A_LAYER.holds(stack):
        yield "Megatron fails on --num-experts with a --moe-layer-freq of zeros. Drop both, or make a layer 1."
    if "mlp" in args.recomputed and args.add_bias_linear and has_dense_layers(args):
        # The checkpoint returns the bias itself, which makes the bias its own ancestor in the autograd graph.
        yield (
            "Megatron fails on --recompute-modules mlp with biases: its backward pass never ends. "
            "Add --disable-bias-linear, or recompute another module."
        )
    if args.params_dtype != "fp16":
        return
    if args.use_precision_aware_optimizer and args.clip_grad and not args.accumulate_allreduce_grads_in_fp32:
        yield (
            "Megatron fails on --fp16 gradients with --use-precision-aware-optimizer. "
            "Add --accumulate-allreduce-grads-in-fp32."
        )
    te_loss = args.cross_entropy_loss_fusion and args.cross_entropy_fusion_impl == "te"
    if te_loss and versions.TE_HAS_STABLE_CROSS_ENTROPY.holds(stack):
        yield "Megatron fails on --fp16 logits with --cross-entropy-fusion-impl te. Use native."
