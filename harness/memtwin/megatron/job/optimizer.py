"""The arguments of the optimizer and of data parallelism: what Megatron derives from them, and what it refuses."""

from collections.abc import Iterator

from memtwin.megatron.job import versions
from memtwin.megatron.job.arguments import Args, flags_on
from memtwin.megatron.job.job import Parallel
from memtwin.stack import Stack


def derive_optimizer(args: Args) -> None:
    if args.use_megatron_fsdp:
        args.use_distributed_optimizer = True
    is_distributed = args.optimizer == "dist_muon" or args.use_distributed_optimizer
    args.use_layer_wise_distributed_optimizer = is_distributed and args.optimizer not in ("adam", "sgd")
    if args.use_layer_wise_distributed_optimizer:
        args.optimizer, args.use_distributed_optimizer = args.optimizer.removeprefix("dist_"), False


def optimizer_problems(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    instances = args.num_distributed_optimizer_instances
    yield from _other_optimizers(args)
    is_wide_muon = args.use_layer_wise_distributed_optimizer and args.params_dtype == "fp32"
    if is_wide_muon and versions.DISTRIBUTED_MUON_NEEDS_BF16.holds(stack):
        yield "Megatron fails on <optimizer> with --use-distributed-optimizer in fp32. Add --bf16."
    if args.fp8_param_gather and args.fp8 and args.transformer_impl != "local" and not args.use_megatron_fsdp:
        yield from _quantized_weights(args, stack)
    if args.use_megatron_fsdp:
        yield from _fsdp(args, parallel, stack)
    if not args.use_distributed_optimizer and args.optimizer in ("adam", "sgd"):
        of_the_command_line = () if args.skip_argument_checks else ("overlap_param_gather",)
        for name in flags_on(args, *of_the_command_line, "use_precision_aware_optimizer"):
            yield f"{name} needs --use-distributed-optimizer."
        if instances > 1:
            yield "<num_distributed_optimizer_instances> needs --use-distributed-optimizer."
    if (replicas := parallel.data * parallel.context) % instances:
        yield f"<num_distributed_optimizer_instances> must divide DP x CP, which is {replicas} with <world_size>."
    if args.use_precision_aware_optimizer:
        if args.optimizer != "adam":
            yield "--use-precision-aware-optimizer needs --optimizer adam."
    else:
        for dest in ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"):
            if getattr(args, dest) != "fp32":
                yield f"<{dest}> needs --use-precision-aware-optimizer."
    if args.overlap_param_gather and not args.overlap_grad_reduce and not args.skip_argument_checks:
        yield "--overlap-param-gather needs --overlap-grad-reduce."
    if args.overlap_param_gather_with_optimizer_step and not (args.overlap_param_gather and parallel.virtual > 1):
        yield "--overlap-param-gather-with-optimizer-step needs --overlap-param-gather and virtual pipeline stages."
    if args.ddp_num_buckets and args.ddp_bucket_size:
        yield "--ddp-num-buckets and --ddp-bucket-size are both set. Keep one."


def _other_optimizers(args: Args) -> Iterator[str]:
    if args.optimizer not in ("adam", "sgd"):
        for name in flags_on(args, "fp16", "use_megatron_fsdp"):
            yield f"<optimizer> cannot be used with {name}. Keep one."
        if args.num_distributed_optimizer_instances > 1:
            yield "<optimizer> cannot be used with --num-distributed-optimizer-instances. Keep one."
        if args.overlap_param_gather and not args.use_layer_wise_distributed_optimizer:
            yield "--overlap-param-gather needs --use-distributed-optimizer."
    if args.optimizer == "sgd" and args.use_distributed_optimizer and not args.optimizer_cpu_offload:
        yield "Megatron fails on --optimizer sgd with --use-distributed-optimizer or --use-megatron-fsdp. Keep one."
    if args.optimizer_cpu_offload:
        if not args.use_precision_aware_optimizer and not args.skip_argument_checks:
            yield "--optimizer-cpu-offload needs --use-precision-aware-optimizer."
        if args.fp8_param_gather and args.fp8 and args.fp8_recipe != "delayed":
            yield "--optimizer-cpu-offload with --fp8-param-gather needs --fp8-recipe delayed."
        if not 0 <= args.optimizer_offload_fraction <= 1:
            yield f"--optimizer-offload-fraction must be from 0 to 1, not {args.optimizer_offload_fraction}."


def _quantized_weights(args: Args, stack: Stack) -> Iterator[str]:
    """The distributed optimizer can take a slice of an FP8 weight only under delayed scaling."""
    if args.fp8_recipe == "delayed":
        return
    gather = "--fp8-param-gather with <fp8_recipe>"
    is_reused = args.reuse_grad_buf_for_mxfp8_param_ag or not versions.MXFP8_GATHER_NEEDS_REUSE.holds(stack)
    if args.fp8_recipe == "mxfp8" and not is_reused:
        yield f"Transformer Engine fails on {gather}. Add --reuse-grad-buf-for-mxfp8-param-ag."
    if args.main_params_dtype != "fp32" and args.params_dtype != "fp32":
        yield f"Megatron fails on {gather} and <main_params_dtype>. Use fp32 main weights, or --fp8-recipe delayed."
    elif args.main_params_dtype == args.params_dtype == "fp32" and args.fp8_recipe == "tensorwise":
        yield f"Transformer Engine's Adam fails on {gather} in fp32, where it has no main weights. Add --bf16."


def _fsdp(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    strategy, instances = args.data_parallel_sharding_strategy, args.num_distributed_optimizer_instances
    is_wide = args.megatron_fsdp_main_grads_dtype == "fp32" and args.megatron_fsdp_grad_comm_dtype in ("fp32", "auto")
    if args.accumulate_allreduce_grads_in_fp32 and not is_wide and versions.FSDP_REFUSES_NARROW_GRADIENTS.holds(stack):
        yield (
            "--use-megatron-fsdp accumulates gradients in fp32 only with --megatron-fsdp-main-grads-dtype fp32 and no "
            "narrower --megatron-fsdp-grad-comm-dtype. Add that, or --grad-reduce-in-bf16."
        )
    if args.outer_dp_sharding_strategy == "optim" and instances > 1 and strategy != "optim_grads_params":
        yield "--outer-dp-sharding-strategy optim needs --data-parallel-sharding-strategy optim_grads_params."
    if args.init_model_with_meta_device and strategy == "no_shard":
        yield "--init-model-with-meta-device needs another --data-parallel-sharding-strategy than no_shard."
    if args.fp8_param_gather and strategy == "no_shard" and versions.FSDP_FP8_NEEDS_SHARDING.holds(stack):
        yield "Megatron fails on --fp8-param-gather with --data-parallel-sharding-strategy no_shard. Keep one."
    replicas = max(parallel.data * parallel.context, parallel.expert_data if args.num_experts else 1)
    shards = replicas // (1 if args.outer_dp_sharding_strategy == "optim" else instances)
    if args.fp16 and shards > 1 and strategy != "no_shard" and versions.FSDP_CANNOT_UNSCALE.holds(stack):
        yield "Megatron fails on --fp16 with --use-megatron-fsdp as it unscales sharded gradients. Use --bf16."
    # FP8 weights have gradients in bf16, and a layer's other parameters in their own dtype.
    is_mixed = args.fp8 and args.fp8_param_gather and args.transformer_impl != "local" and not args.bf16
    is_mixed = is_mixed and args.megatron_fsdp_main_grads_dtype == args.megatron_fsdp_grad_comm_dtype == "auto"
    if is_mixed and args.gradient_reduce_div_fusion and versions.FSDP_REFUSES_MIXED_GRADIENTS.holds(stack):
        yield (
            "--use-megatron-fsdp with --fp8-param-gather reduces gradients of two dtypes unless the model is in bf16. "
            "Add --bf16, or --no-gradient-reduce-div-fusion."
        )
    main = args.params_dtype if args.megatron_fsdp_main_params_dtype == "auto" else args.megatron_fsdp_main_params_dtype
    clips_narrow = args.clip_grad and main != "fp32" and not args.use_precision_aware_optimizer
    if clips_narrow and versions.CLIPPING_NEEDS_FP32.holds(stack):
        yield (
            "Megatron fails on <megatron_fsdp_main_params_dtype> as it clips gradients. "
            "Set it to fp32, or add --use-precision-aware-optimizer."
        )
    if args.optimizer_cpu_offload and versions.FSDP_CANNOT_OFFLOAD.holds(stack):
        yield "Megatron fails on --use-megatron-fsdp with --optimizer-cpu-offload. Keep one."
    if args.distribute_saved_activations and strategy != "no_shard":
        yield "Megatron fails on --use-megatron-fsdp with --distribute-saved-activations. Keep one."
    if parallel.pipeline > 1:
        yield "Megatron fails on --use-megatron-fsdp with --pipeline-model-parallel-size 2 or more. Keep one."
