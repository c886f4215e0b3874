"""The arguments that say what mixes tokens in each layer: hybrid patterns, and the variants of attention."""

import re
from collections.abc import Iterator

from memtwin.errors import InputError, RefusedError
from memtwin.megatron.job import versions
from memtwin.megatron.job.arguments import Args, flags_on
from memtwin.megatron.job.experts import layer_pattern
from memtwin.megatron.job.job import Parallel
from memtwin.stack import Stack

_PER_LAYER = ("linear_attention_freq", "window_attn_skip_freq", "no_rope_freq")
_OF_BRIDGE = (
    "qk_layernorm_across_heads",
    "post_layernorm",
    "final_logit_softcapping",
    "global_kv_channels",
    "num_global_query_groups",
)


def derive_mixers(args: Args) -> None:
    """Adds `symbols` to `args`: the kinds of layer that the model has, as in a hybrid pattern."""
    for dest in _PER_LAYER:
        if isinstance(text := getattr(args, dest), str):
            setattr(args, dest, layer_pattern(dest, text))
    if args.hybrid_layer_pattern and args.hybrid_override_pattern:
        raise RefusedError("--hybrid-layer-pattern and --hybrid-override-pattern are both set. Keep the first.")
    args.hybrid_layer_pattern = args.hybrid_layer_pattern or args.hybrid_override_pattern
    variant = args.experimental_attention_variant
    if args.hybrid_layer_pattern:
        derive_hybrid(args)
    elif not variant and (args.is_hybrid_model or re.search("mamba|hybrid", args.spec or "")):
        name = "--is-hybrid-model" if args.is_hybrid_model else "A hybrid's --spec"
        raise InputError(f"{name} needs --hybrid-layer-pattern, such as M-M*- for Mamba, MLP and attention layers.")
    else:
        args.symbols = {"gdn": "G*", "gated_delta_net": "G*", "dsa": "D"}.get(variant, "*")


def derive_hybrid(args: Args) -> None:
    decoder, *depths = args.hybrid_layer_pattern.rstrip("/").split("/")
    if not depths and args.mtp_hybrid_override_pattern and args.mtp_num_layers:
        depths = [args.mtp_hybrid_override_pattern] * min(args.mtp_num_layers, 1000)
    args.symbols = set(decoder.replace("|", "")).union(*depths)
    if strays := sorted(args.symbols - set("M*-EG+D")):
        raise InputError(
            f"--hybrid-layer-pattern has a {strays[0]!r}. memtwin knows M (Mamba), * (attention), + (latent "
            "attention), D (sparse attention), G (Gated DeltaNet), - (MLP) and E (experts), with | between pipeline "
            "stages and / before each MTP depth. `memtwin measure --script` runs a model with other layers."
        )
    if len(set(depths)) > 1 or (args.mtp_num_layers and not depths):
        raise InputError("--hybrid-layer-pattern must end in the same layers for each MTP depth, as in M*M*/*E/*E.")
    args.hybrid_layer_pattern = "/".join([decoder, *depths])
    args.num_layers, args.mtp_num_layers = len(decoder.replace("|", "")) or None, len(depths) or None
    args.multi_latent_attention |= bool(args.symbols & set("+D"))
    # The hybrid stack has one spec, whatever these two say. A few of Megatron's checks still read them.
    args.asks_for_local, args.asks_for_grouped_gemm = args.transformer_impl == "local", args.moe_grouped_gemm
    args.transformer_impl, args.moe_grouped_gemm = "transformer_engine", True


def mixer_problems(args: Args, parallel: Parallel, stack: Stack) -> Iterator[str]:
    for dest in _PER_LAYER:
        value = getattr(args, dest)
        if value == 0 or (isinstance(value, tuple) and len(value) != args.num_layers):
            yield f"--{dest.replace('_', '-')} must be a number from 1 up, or have an entry for each of <num_layers>."
    if isinstance(args.no_rope_freq, int) and args.no_rope_freq and args.num_layers % args.no_rope_freq:
        yield "<num_layers> must be a multiple of <no_rope_freq>."
    if args.experimental_attention_variant and args.transformer_impl == "local":
        yield "<experimental_attention_variant> needs --transformer-impl transformer_engine."
    for name in flags_on(args, "qk_l2_norm", "attention_output_gate") if args.multi_latent_attention else ():
        yield f"{name} cannot be used with --multi-latent-attention. Keep one."
    if args.softmax_type != "vanilla" and args.transformer_impl != "local":
        if args.attention_backend == "flash":
            yield "--attention-backend flash has no kernel for <softmax_type>. Use fused."
        if parallel.context > 1 and set(args.cp_comm_type) != {"a2a"}:
            yield "<cp> with <softmax_type> needs --cp-comm-type a2a."
    if args.hybrid_layer_pattern:
        yield from _hybrid(args, stack)
    for symbol, problems in (("M", _mamba), ("G", _gated_delta_net), ("D", _sparse_attention)):
        if symbol in args.symbols:
            yield from problems(args, parallel)


def _hybrid(args: Args, stack: Stack) -> Iterator[str]:
    if "E" in args.symbols and not args.num_experts:
        yield "The E layers of --hybrid-layer-pattern need --num-experts."
    if "*" in args.symbols and args.multi_latent_attention:
        yield "--hybrid-layer-pattern cannot have * layers beside latent attention. Write + for them."
    if args.mtp_num_layers and args.tp_comm_overlap:
        yield "--tp-comm-overlap cannot be used with MTP in --hybrid-layer-pattern. Keep one."
    if args.defer_embedding_wgrad_compute:
        yield "Megatron fails on --defer-embedding-wgrad-compute with --hybrid-layer-pattern. Keep one."
    if args.asks_for_local and args.fine_grained_activation_offloading:
        yield "--fine-grained-activation-offloading needs --transformer-impl transformer_engine."
    if args.asks_for_local and args.qk_layernorm and args.symbols & set("+D"):
        yield "Latent attention with --qk-layernorm needs --transformer-impl transformer_engine."
    fuses_experts = args.use_transformer_engine_op_fuser and "E" in args.symbols
    if fuses_experts and not args.asks_for_grouped_gemm and versions.FUSED_EXPERTS_NEED_GROUPED_GEMM.holds(stack):
        yield "--use-transformer-engine-op-fuser with a hybrid's experts needs --moe-grouped-gemm."


def _mamba(args: Args, parallel: Parallel) -> Iterator[str]:
    groups = args.mamba_num_groups
    heads = args.mamba_num_heads or 2 * args.hidden_size // args.mamba_head_dim
    if not args.mamba_num_heads and 2 * args.hidden_size % args.mamba_head_dim:
        yield "Twice <hidden_size> must be a multiple of <mamba_head_dim>, or add --mamba-num-heads."
    elif heads % groups or heads % (parallel.tensor * parallel.context):
        yield f"--mamba-num-heads {heads} must be a multiple of <mamba_num_groups>, and of <tp> x <cp>."
    if groups % parallel.tensor:
        yield "<mamba_num_groups> must be a multiple of <tp>."
    elif groups // parallel.tensor % parallel.context and parallel.context % (groups // parallel.tensor):
        yield "<mamba_num_groups> over <tp> must be a multiple or a divisor of <cp>."
    width = 2 * heads * args.mamba_head_dim + 2 * groups * args.mamba_state_dim + heads
    yield from _quantizes(args, parallel, width, f"--mamba-num-heads {heads}")


def _quantizes(args: Args, parallel: Parallel, width: int, heads: str) -> Iterator[str]:
    if (args.fp8 or args.fp4) and (width % 16 or width // parallel.tensor % 8):
        yield (
            f"In FP8 or FP4, the width of in_proj, {width}, must be a multiple of 16, and of 8 x <tp>. Change {heads}."
        )


def _gated_delta_net(args: Args, parallel: Parallel) -> Iterator[str]:
    if args.linear_attention_freq is None and not args.hybrid_layer_pattern:
        yield "<experimental_attention_variant> needs --linear-attention-freq."
    if args.mtp_num_layers and (frequency := args.linear_attention_freq) and not args.hybrid_layer_pattern:
        ends_linear = frequency[-1] if isinstance(frequency, tuple) else args.num_layers % frequency
        if ends_linear:
            yield "<mtp_num_layers> needs attention in the last layer. Change --linear-attention-freq."
    if args.linear_num_value_heads % args.linear_num_key_heads:
        yield "<linear_num_value_heads> must be a multiple of <linear_num_key_heads>."
    if args.linear_num_key_heads % (parallel.tensor * parallel.context):
        yield "<linear_num_key_heads> must be a multiple of <tp> x <cp>."
    keys, values = args.linear_num_key_heads * args.linear_key_head_dim, args.linear_value_head_dim + 1
    width = 2 * (keys + args.linear_num_value_heads * values)
    yield from _quantizes(args, parallel, width, "<linear_num_value_heads>")
    if not args.swiglu and not args.deterministic_mode:
        yield "Megatron fails on Gated DeltaNet without --swiglu: its convolution has no other activation."
    if {"gdn", "gdn_norm_out"}.issubset(args.recomputed):
        yield "--recompute-modules gdn takes in gdn_norm_out. Keep one."


def _sparse_attention(args: Args, parallel: Parallel) -> Iterator[str]:
    name = "--experimental-attention-variant dsa"
    for need, is_met in (
        ("--multi-latent-attention", args.multi_latent_attention or args.dsa_indexer_mode != "standard"),
        ("--dsa-indexer-topk", args.dsa_indexer_topk),
        ("--dsa-indexer-n-heads", args.dsa_indexer_n_heads or args.dsa_indexer_mode != "standard"),
        ("--dsa-indexer-head-dim", args.dsa_indexer_head_dim or args.dsa_indexer_mode != "standard"),
        ("--disable-bias-linear", not args.add_bias_linear),
        ("--no-rope-fusion", not args.apply_rope_fusion),
        ("--sequence-parallel with <tp>", parallel.tensor == 1 or parallel.sequence),
        ("--cp-comm-type allgather with <cp>", parallel.context == 1 or set(args.cp_comm_type) == {"allgather"}),
    ):
        if not is_met:
            yield f"{name} needs {need}."
    if "mla_up_proj" in args.recomputed and (args.fp8 or args.fp4):
        yield f"{name} cannot recompute mla_up_proj in FP8 or FP4. Recompute other modules."
    if args.delay_wgrad_compute:
        yield f"Megatron fails on {name} with --delay-wgrad-compute. Keep one."
    trains_fp8_indexer = args.fp8 and args.fp8_param_gather and args.dsa_indexer_loss_coeff
    if trains_fp8_indexer and "core_attn" in args.recomputed and args.gradient_accumulation_fusion:
        # The second pass runs without FP8, on copies of the indexer's weights that have no gradient buffer.
        yield f"Megatron fails on {name} where it recomputes core_attn with --fp8-param-gather. Keep one."


def mixer_cautions(args: Args, stack: Stack) -> Iterator[str]:
    if names := flags_on(args, *_OF_BRIDGE):
        yield (
            f"Megatron lacks {', '.join(names)}, for which Megatron-Bridge has layers of its own. Those are modelled "
            "from its source only, and a probe without a script leaves them out."
        )
    if "D" in args.symbols and versions.SPARSE_ATTENTION_EXPANDS_KEYS.holds(stack):
        yield "The figures for sparse attention are those of Megatron 0.19, which computes it in another way."
