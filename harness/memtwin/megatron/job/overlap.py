"""The arguments that hide communication, offload activations or capture CUDA graphs."""

from collections.abc import Iterator

from memtwin.megatron.job import versions
from memtwin.megatron.job.arguments import Args, flags_on
from memtwin.megatron.job.experts import has_dense_layers
from memtwin.megatron.job.job import Parallel
from memtwin.stack import Stack


def derive_graphs(args: Args) -> None:
    """Bring the earlier spellings to `cuda_graph_impl` and `cuda_graph_modules`."""
    if args.enable_cuda_graph or args.external_cuda_graph:
        args.cuda_graph_impl = "local" if args.enable_cuda_graph else "transformer_engine"
    modules = args.cuda_graph_scope_deprecated or args.cuda_graph_modules or ()
    if "full_iteration" in modules:
        args.cuda_graph_impl = "full_iteration"
    args.cuda_graph_modules = tuple(module for module in modules if not module.startswith("full"))


def overlap_problems(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    if args.tp_comm_overlap and not parallel.sequence:
        yield "--tp-comm-overlap needs --sequence-parallel and --tensor-model-parallel-size 2 or more."
    yield from _expert_overlap(args, parallel)
    yield from _offload(args, parallel, stack)
    yield from _op_fuser(args, parallel, stack)
    yield from _graphs(args)
    if args.transformer_impl == "local":
        for name in flags_on(args, "use_transformer_engine_op_fuser", "fine_grained_activation_offloading"):
            yield f"{name} needs --transformer-impl transformer_engine."


def _expert_overlap(args: Args, parallel: Parallel) -> Iterator[str]:
    name = "--overlap-moe-expert-parallel-comm"
    if not args.overlap_moe_expert_parallel_comm:
        if args.delay_wgrad_compute:
            yield f"--delay-wgrad-compute needs {name}."
        return
    for need, is_met in (
        ("--expert-model-parallel-size 2 or more", parallel.expert > 1),
        ("--moe-token-dispatcher-type alltoall or flex", args.moe_token_dispatcher_type != "allgather"),
        ("virtual pipeline stages where there is a pipeline", parallel.pipeline == 1 or parallel.virtual > 1),
        ("--bf16 or --fp16", args.params_dtype != "fp32"),
    ):
        if not is_met:
            yield f"{name} needs {need}."
    if (
        args.delay_wgrad_compute
        and args.tp_comm_overlap
        and args.tp_comm_bulk_wgrad
        and not args.multi_latent_attention
    ):
        yield "Transformer Engine cannot use --delay-wgrad-compute with --tp-comm-overlap. Keep one."
    if args.delay_wgrad_compute and args.transformer_impl == "local":
        yield "--delay-wgrad-compute needs --transformer-impl transformer_engine."
    if args.delay_wgrad_compute and args.lora_rank:
        yield "Megatron fails on --delay-wgrad-compute with <lora_rank>: adapters cannot delay it. Keep one."
    if args.hybrid_layer_pattern:
        yield f"Megatron fails on {name} with --hybrid-layer-pattern, for which it has no schedule. Keep one."
    frequency = args.moe_layer_freq
    ends_dense = not frequency[-1] if isinstance(frequency, tuple) else frequency and (args.num_layers - 1) % frequency
    if ends_dense and (args.overlap_grad_reduce or args.mtp_num_layers):
        yield f"Megatron fails on {name} where the last layer is dense. Change --moe-layer-freq."
    if args.mtp_use_repeated_layer and (args.mtp_num_layers or 0) > 1:
        yield f"{name} cannot be used with --mtp-use-repeated-layer and <mtp_num_layers>. Keep one."
    if args.packs_sequences and args.mtp_num_layers:
        yield f"Megatron fails on {name} with --mtp-num-layers and packed sequences. Keep one."
    for other in flags_on(args, "moe_shared_expert_overlap", "fsdp_double_buffer"):
        yield f"{name} cannot be used with {other}. Keep one."
    if "moe" in (args.recompute_modules or ()):
        yield f"{name} cannot be used with --recompute-modules moe. Keep one."


def _offload(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    if layers := args.cpu_offloading_num_layers:
        if layers >= args.num_layers:
            yield "<cpu_offloading_num_layers> must be below <num_layers>."
        for other, is_set in (
            ("--pipeline-model-parallel-size", parallel.pipeline > 1),
            ("--recompute-granularity", args.recompute_granularity),
            ("--fine-grained-activation-offloading", args.fine_grained_activation_offloading),
            ("--cuda-graph-impl", args.cuda_graph_impl in ("local", "transformer_engine")),
        ):
            if is_set:
                yield f"<cpu_offloading_num_layers> cannot be used with {other}. Keep one."
    if not args.fine_grained_activation_offloading:
        return
    modules = args.offload_modules or ()
    if not modules:
        yield "--fine-grained-activation-offloading needs --offload-modules."
    if args.cuda_graph_impl != "none" and not args.cuda_graph_warmup_steps:
        yield "--fine-grained-activation-offloading with CUDA graphs needs --cuda-graph-warmup-steps 1 or more."
    if "attn_proj" in modules and "core_attn" not in modules:
        yield "--offload-modules attn_proj needs core_attn too, which saves the same tensor."
    always_rotates = args.position_embedding_type == "rope" and not args.no_rope_freq
    has_own_keys = args.multi_latent_attention or args.qk_layernorm or always_rotates
    if "core_attn" in modules and not has_own_keys and versions.OFFLOAD_REFUSES_VIEWS.holds(stack):
        yield "Megatron fails on --offload-modules core_attn without RoPE or --qk-layernorm. Offload other modules."
    is_delayed = args.fp8 and args.fp8_recipe == "delayed"
    if "expert_fc1" in modules and is_delayed and args.num_experts and args.moe_grouped_gemm:
        yield "--offload-modules expert_fc1 needs another --fp8-recipe than delayed."
    if "moe" in args.recomputed and {"expert_fc1", "moe_act"}.intersection(modules):
        yield "--offload-modules expert_fc1 and moe_act cannot be used with --recompute-modules moe. Keep one."


def _op_fuser(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    name = "--use-transformer-engine-op-fuser"
    if not args.use_transformer_engine_op_fuser:
        return
    if not (args.num_experts or args.hybrid_layer_pattern):
        for other in flags_on(args, "squared_relu", "quick_geglu"):
            yield f"{name} has no {other}. Keep one."
    if args.num_experts and args.moe_grouped_gemm:
        if parallel.expert_tensor > 1:
            yield f"{name} with grouped experts needs --expert-tensor-parallel-size 1."
        if not (args.swiglu or args.quick_geglu or (args.squared_relu and args.use_fused_weighted_squared_relu)):
            yield f"{name} with grouped experts needs --swiglu."
        is_gated = (args.swiglu or args.quick_geglu) and not args.squared_relu
        if "moe_act" in args.recomputed and is_gated and versions.FUSED_GLU_CANNOT_RECOMPUTE.holds(stack):
            yield f"{name} cannot recompute a gated moe_act. Keep one."
        if args.add_bias_linear and args.deterministic_mode:
            yield f"{name} has no kernel for the biases of grouped experts under --deterministic-mode. Keep one."


def _graphs(args: Args) -> Iterator[str]:
    if args.cuda_graph_impl == "none":
        return
    name, scopes = f"--cuda-graph-impl {args.cuda_graph_impl}", set(args.cuda_graph_modules)
    for module, scope, kind in (("core_attn", "attn", "attention"), ("mlp", "mlp", "hidden"), ("moe", "moe", "hidden")):
        if module in args.recomputed and scope in (scopes or [scope]) and getattr(args, f"{kind}_dropout"):
            yield f"{name} cannot recompute {module} with dropout. Add --{kind}-dropout 0."
    if args.cuda_graph_impl == "full_iteration":
        return
    is_unbounded = args.packs_sequences and not args.cuda_graph_thd_max_packed_sequences
    if is_unbounded and args.cuda_graph_impl == "transformer_engine" and "attn" in (scopes or ["attn"]):
        yield f"Megatron fails on {name} around attention with packed sequences. Change --cuda-graph-scope."
    elif args.packs_sequences and args.micro_batch_size > 1 and args.cuda_graph_impl == "transformer_engine":
        yield f"Megatron fails on {name} with packed sequences and <micro_batch_size>. Use 1."
    if args.recompute_granularity == "full":
        yield f"{name} cannot be used with --recompute-granularity full. Use selective."
    if scopes & {"moe", "moe_router"} and not args.num_experts:
        yield "--cuda-graph-scope moe and moe_router need --num-experts."
    elif "moe" in scopes and not args.moe_pad_expert_input_to_capacity:
        yield "--cuda-graph-scope moe needs --moe-expert-capacity-factor and --moe-pad-expert-input-to-capacity."
    if "mlp" in scopes and not has_dense_layers(args):
        yield "--cuda-graph-scope mlp needs a dense layer. Drop it, or change --moe-layer-freq."


def overlap_cautions(args: Args) -> Iterator[str]:
    """Labels for figures that are incomplete, or that no GPU has confirmed."""
    if args.chunked_optimizer_state_offload:
        yield (
            "memtwin leaves the optimizer's state on the GPU under --chunked-optimizer-state-offload, so the job needs "
            "less GPU memory than estimated, and more host memory."
        )
    if args.moe_paged_stash:
        yield "The buffers of --moe-paged-stash are modelled from the source only."
    if args.tp_comm_overlap:
        yield "The buffers of --tp-comm-overlap lie outside the allocator. Their size is modelled from the source only."
    if args.cuda_graph_impl != "none":
        yield (
            "CUDA graphs keep their activations in a private pool, which counts as reserved and not as allocated. "
            "Its size is modelled from the source only. A replayed graph runs no module's code, so the modules inside "
            "it have no forward peak."
        )
