"""The arguments of the optimizer and of data parallelism: what Megatron derives from them, and what it refuses."""

from collections.abc import Iterator

from memtwin.job.arguments import Args
from memtwin.job.job import Parallel
from memtwin.job.versions import Version


def derive_optimizer(args: Args, version: Version) -> None:
    if args.use_megatron_fsdp:
        args.use_distributed_optimizer = True


def optimizer_problems(args: Args, parallel: Parallel, version: Version) -> Iterator[str]:
    instances = args.num_distributed_optimizer_instances
    if not args.use_distributed_optimizer and args.optimizer in ("adam", "sgd"):
        for name, is_set in (
            ("--overlap-param-gather", args.overlap_param_gather),
            ("--use-precision-aware-optimizer", args.use_precision_aware_optimizer),
            (f"--num-distributed-optimizer-instances {instances}", instances > 1),
        ):
            if is_set:
                yield f"{name} needs --use-distributed-optimizer."
    if (replicas := parallel.data * parallel.context) % instances:
        yield (
            f"--num-distributed-optimizer-instances {instances} must divide the {replicas} data- and context-parallel "
            f"ranks of --world-size {parallel.world_size}."
        )
    if args.use_precision_aware_optimizer:
        if args.optimizer != "adam":
            yield "--use-precision-aware-optimizer needs --optimizer adam."
    else:
        for dest in ("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"):
            if (dtype := getattr(args, dest)) != "fp32":
                yield f"--{dest.replace('_', '-')} {dtype} needs --use-precision-aware-optimizer."
    if args.overlap_param_gather and not args.overlap_grad_reduce:
        yield "--overlap-param-gather needs --overlap-grad-reduce."
    if args.overlap_param_gather_with_optimizer_step and not (args.overlap_param_gather and parallel.virtual > 1):
        yield "--overlap-param-gather-with-optimizer-step needs --overlap-param-gather and virtual pipeline stages."
    if args.ddp_num_buckets and args.ddp_bucket_size:
        yield "--ddp-num-buckets and --ddp-bucket-size are both set. Keep one."
