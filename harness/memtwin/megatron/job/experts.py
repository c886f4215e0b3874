"""The arguments of a mixture of experts: what Megatron derives from them, and what it refuses."""

import ast
from collections.abc import Iterator
from typing import Any

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_LAYERS
from memtwin.megatron.job.arguments import Args, refusal
from memtwin.megatron.job.job import Parallel

MAX_EXPERTS = 16_384


def derive_experts(args: Args) -> None:
    args.num_experts = args.num_experts or None
    if not args.num_experts:
        return
    if args.num_experts > MAX_EXPERTS:
        raise refusal(args, f"<num_experts> is beyond the limit of {MAX_EXPERTS:,}.")
    args.moe_ffn_hidden_size = args.moe_ffn_hidden_size or args.ffn_hidden_size
    if args.moe_expert_capacity_factor is not None and args.moe_expert_capacity_factor < 0:
        args.moe_expert_capacity_factor = None
    args.moe_router_padding_for_quantization |= args.moe_router_padding_for_fp8
    if isinstance(args.moe_layer_freq, str):
        args.moe_layer_freq = layer_pattern("moe_layer_freq", args.moe_layer_freq)


def layer_pattern(dest: str, text: str) -> Any:
    """Megatron passes this text to `eval`. Only lists, their sums and their repetitions are read here."""
    try:
        return _evaluate(ast.parse(text, mode="eval").body)
    except (SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        raise InputError(
            f"--{dest.replace('_', '-')} must be a number, or a list of up to {MAX_LAYERS:,} zeros and ones such as "
            "[0]*3+[1]*58."
        ) from None


def _evaluate(node: ast.expr) -> Any:
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.List) and set(items := tuple(map(_evaluate, node.elts))) <= {0, 1}:
        return items
    if isinstance(node, ast.BinOp):
        left, right = _evaluate(node.left), _evaluate(node.right)
        if isinstance(node.op, ast.Add) and len(left) + len(right) <= MAX_LAYERS:
            return left + right
        part, times = (left, right) if isinstance(left, tuple) else (right, left)
        if isinstance(node.op, ast.Mult) and max(len(part), 1) * times <= MAX_LAYERS:
            return part * times
    raise ValueError


def has_dense_layers(args: Args) -> bool:
    if args.hybrid_layer_pattern:
        return "-" in args.symbols
    pattern = args.moe_layer_freq
    return not args.num_experts or (0 in pattern if isinstance(pattern, tuple) else pattern > 1)


def expert_problems(args: Args, parallel: Parallel) -> Iterator[str]:
    if args.num_experts:
        yield from _sizes(args, parallel)
        yield from _router(args)
        yield from _dispatcher(args, parallel)
    elif parallel.expert > 1:
        yield "<ep> needs --num-experts."


def _sizes(args: Args, parallel: Parallel) -> Iterator[str]:
    if args.num_experts % parallel.expert:
        yield "<num_experts> must be a multiple of <ep>."
    if args.moe_ffn_hidden_size % parallel.expert_tensor:
        yield "<moe_ffn_hidden_size> must be a multiple of <etp>, whose default is --tensor-model-parallel-size."
    if (args.moe_shared_expert_intermediate_size or 0) % parallel.tensor:
        yield "<moe_shared_expert_intermediate_size> must be a multiple of <tp>."
    if args.add_bias_linear and parallel.expert_tensor > 1:
        yield "--num-experts with biases needs --expert-tensor-parallel-size 1. Add that, or --disable-bias-linear."
    pattern = args.moe_layer_freq
    if isinstance(pattern, tuple) and len(pattern) != args.num_layers:
        yield f"--moe-layer-freq has {len(pattern)} entries, but --num-layers is {args.num_layers}."
    if args.moe_latent_size and args.moe_shared_expert_overlap and args.moe_shared_expert_intermediate_size:
        yield "Megatron fails on --moe-latent-size with --moe-shared-expert-overlap. Keep one."
    if args.moe_apply_probs_on_input and args.moe_router_topk > 1:
        yield "Megatron fails on --moe-apply-probs-on-input with <moe_router_topk>. It needs 1."
    if pattern == 0:
        yield "--moe-layer-freq must be at least 1, not 0."
    if parallel.tensor > 1 and not parallel.sequence:
        yield "--num-experts with <tp> needs --sequence-parallel."
    if args.use_distributed_optimizer and parallel.expert_data % args.num_distributed_optimizer_instances:
        yield f"<num_distributed_optimizer_instances> must divide the expert data-parallel size {parallel.expert_data}."
    if args.expert_imbalance < 1:
        yield f"--expert-imbalance is the busiest rank's load over the mean: 1 or more, not {args.expert_imbalance:g}."


def _router(args: Args) -> Iterator[str]:
    topk, balancing = args.moe_router_topk, args.moe_router_load_balancing_type
    if topk > args.num_experts:
        yield "<moe_router_topk> must be at most <num_experts>."
    softmax = args.moe_router_score_function == "softmax"
    if topk == 1 and softmax and not args.moe_router_pre_softmax and balancing != ("sinkhorn",):
        yield "--moe-router-topk 1 with softmax scores needs --moe-router-pre-softmax."
    if args.moe_router_enable_expert_bias and softmax:
        yield "--moe-router-enable-expert-bias needs --moe-router-score-function sigmoid."
    if len(balancing) != len(args.moe_aux_loss_coeff):
        yield "--moe-aux-loss-coeff needs one value for each of --moe-router-load-balancing-type."
    if "sinkhorn" in balancing and (any(args.moe_aux_loss_coeff) or args.moe_expert_capacity_factor is not None):
        yield "--moe-router-load-balancing-type sinkhorn takes no --moe-aux-loss-coeff or --moe-expert-capacity-factor."
    if args.moe_router_fusion and args.moe_router_dtype == "fp64":
        yield "--moe-router-fusion has no kernel for --moe-router-dtype fp64. Use fp32."
    if chosen := args.moe_router_group_topk:
        groups = args.moe_router_num_groups
        if not groups or args.num_experts % groups or chosen > groups:
            yield "<moe_router_group_topk> needs --moe-router-num-groups to be no less, and to divide <num_experts>."
        elif topk // chosen > args.num_experts // groups:
            yield "<moe_router_group_topk> leaves fewer experts than <moe_router_topk>."


def _dispatcher(args: Args, parallel: Parallel) -> Iterator[str]:
    kind, backend = args.moe_token_dispatcher_type, args.moe_flex_dispatcher_backend
    if args.moe_enable_deepep and (kind, backend) != ("flex", "deepep"):
        yield "--moe-enable-deepep needs --moe-token-dispatcher-type flex, and no other --moe-flex-dispatcher-backend."
    if kind == "flex" and backend == "deepep":
        if parallel.expert * parallel.expert_tensor == 1:
            yield "--moe-token-dispatcher-type flex needs --expert-model-parallel-size 2 or more for DeepEP."
        if args.moe_pad_expert_input_to_capacity:
            yield "DeepEP cannot do --moe-pad-expert-input-to-capacity. Use --moe-token-dispatcher-type alltoall."
    if kind == "flex" and args.params_dtype != "bf16":
        yield "--moe-token-dispatcher-type flex needs --bf16."
    if args.moe_pad_expert_input_to_capacity and args.moe_expert_capacity_factor is None:
        yield "--moe-pad-expert-input-to-capacity needs --moe-expert-capacity-factor."
    if args.moe_shared_expert_intermediate_size and args.moe_shared_expert_overlap:
        if kind == "allgather":
            yield "--moe-shared-expert-overlap needs --moe-token-dispatcher-type alltoall or flex."
        if "shared_experts" in args.recomputed:
            yield "--recompute-modules shared_experts cannot be used with --moe-shared-expert-overlap. Keep one."
    if args.moe_router_padding_for_quantization and (kind == "allgather" or not (args.fp8 or args.fp4)):
        yield "--moe-router-padding-for-quantization needs FP8 or FP4, and the alltoall or the flex dispatcher."
    if args.moe_expert_rank_capacity_factor is not None:
        if kind != "flex" or backend not in ("hybridep", "ncclep"):
            yield "--moe-expert-rank-capacity-factor needs --moe-flex-dispatcher-backend hybridep."
        if args.moe_expert_rank_capacity_factor <= 0:
            yield "<moe_expert_rank_capacity_factor> must be more than 0."
    if args.moe_paged_stash and args.moe_expert_rank_capacity_factor is None:
        yield "--moe-paged-stash needs --moe-expert-rank-capacity-factor."
    if args.moe_paged_stash and {"expert_fc1", "moe_act"}.intersection(args.offload_modules or ()):
        yield "--moe-paged-stash cannot be used with --offload-modules expert_fc1 or moe_act. Keep one."
    if args.moe_layer_recompute and args.recompute_granularity == "full":
        yield "--moe-layer-recompute cannot be used with --recompute-granularity full. Keep one."


def bias_problems(args: Args) -> Iterator[str]:
    """Megatron has biases on by default, and accepts them here only to stop in the first step."""
    if not (args.num_experts and args.add_bias_linear):
        return
    way_out = "Add --disable-bias-linear"
    if args.moe_shared_expert_intermediate_size:
        yield f"Megatron fails on --moe-shared-expert-intermediate-size with biases. {way_out}."
    if args.bias_swiglu_fusion if args.swiglu else args.bias_gelu_fusion and not args.quick_geglu:
        fusion = "--no-bias-swiglu-fusion" if args.swiglu else "--no-bias-gelu-fusion"
        yield f"Megatron fails on --num-experts with biases and a fused activation. {way_out} or {fusion}."
    if args.moe_grouped_gemm and args.bias_dropout_fusion and args.transformer_impl != "local":
        yield f"Megatron fails on --num-experts with biases and grouped GEMM. {way_out} or --no-bias-dropout-fusion."
