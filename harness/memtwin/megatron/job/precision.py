"""What stops a job with FP8 or FP4."""

from collections.abc import Iterator

from memtwin.gpus import GPUS
from memtwin.megatron.job.arguments import Args
from memtwin.megatron.job.job import Parallel

_CAPABILITIES = {"blockwise": ((9, 0), (99, 0)), "mxfp8": ((10, 0), (12, 0)), "nvfp4": ((10, 0), (99, 0))}
"""The compute capabilities from which and below which TE runs a recipe. The others run from Ada's 8.9 on."""


def precision_problems(args: Args, parallel: Parallel) -> Iterator[str]:
    if args.fp8 and args.fp4:
        yield "--fp8-format and --fp4-format are both set. Keep one."
    if args.fp8_param_gather and not (args.fp8 and (args.use_distributed_optimizer or args.use_torch_fsdp2)):
        yield "--fp8-param-gather needs --fp8-format and --use-distributed-optimizer."
    if args.fp8_param_gather and not (args.fp8 or args.fp4 or args.skip_argument_checks):
        yield "--fp8-param-gather needs --fp8-format."
    if not (args.fp8 or args.fp4):
        return
    recipe = "nvfp4" if args.fp4 else args.fp8_recipe
    flags = "--fp4-format" if args.fp4 else f"--fp8-format with --fp8-recipe {recipe}"
    first, beyond = _CAPABILITIES.get(recipe, ((8, 9), (99, 0)))
    able = [name for name, gpu in GPUS.items() if first <= gpu.capability < beyond]
    if args.gpu not in able:
        yield f"<gpu> cannot run {flags}. That takes one of {', '.join(able)}."
    if args.tp_comm_overlap and args.transformer_impl != "local" and recipe in ("blockwise", "nvfp4"):
        yield f"Transformer Engine cannot use --tp-comm-overlap with {flags}. Keep one."
    if recipe == "delayed":
        if args.first_last_layers_bf16:
            yield "--first-last-layers-bf16 needs another --fp8-recipe than delayed."
        for module in sorted({"layernorm", "moe_act"}.intersection(args.recomputed)):
            yield f"--recompute-modules {module} needs another --fp8-recipe than delayed."
    if args.first_last_layers_bf16 and args.fp8:
        for end in ("start", "end"):
            if getattr(args, f"num_layers_at_{end}_in_bf16") > args.num_layers // parallel.pipeline:
                yield f"--num-layers-at-{end}-in-bf16 must be at most the layers of a pipeline stage."
