"""The values that Megatron works out from its arguments before it builds anything."""

from collections.abc import Sequence
from math import lcm

from memtwin.errors import InputError, RefusedError
from memtwin.inputs.limits import MAX_LAYERS, MAX_MTP_LAYERS, MAX_UNLIKE_LAYERS, MAX_WORLD_SIZE
from memtwin.megatron.job.arguments import Args, refusal
from memtwin.megatron.job.experts import derive_experts
from memtwin.megatron.job.flags import Flag, flags_by_dest
from memtwin.megatron.job.job import Parallel
from memtwin.megatron.job.mixers import derive_mixers
from memtwin.megatron.job.optimizer import derive_optimizer
from memtwin.megatron.job.overlap import derive_graphs
from memtwin.megatron.job.versions import NULL_TOKENIZER_ADDS_ONE, Version

GPT2_VOCAB_SIZE = 50257
# With these, layers differ from one another, or the twin runs each by itself.
_UNFOLDED = {"moe_layer_freq", "hybrid_layer_pattern", "hybrid_override_pattern", "linear_attention_freq"}
_UNFOLDED |= {"window_attn_skip_freq", "no_rope_freq", "use_megatron_fsdp", "cuda_graph_impl"}
_UNFOLDED |= {"cpu_offloading_num_layers", "fine_grained_activation_offloading", "overlap_moe_expert_parallel_comm"}


def derive(args: Args, given: Sequence[Flag], world_size: int | None, version: Version) -> None:
    """Fill in `args` as Megatron's validation does, and add `world_size` and `data_parallel_size`."""
    derive_mixers(args)
    _require_sizes(args, given)
    _derive_parallel_sizes(args, world_size)
    _derive_model(args)
    _derive_precision(args)
    derive_experts(args)
    derive_graphs(args)

    if args.padded_vocab_size is None:
        multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
        args.padded_vocab_size = -(-vocabulary(args, version) // multiple) * multiple
    if args.global_batch_size is None:
        args.global_batch_size = args.micro_batch_size * args.data_parallel_size
    if args.recompute_activations:
        args.recompute_granularity = "selective"
    if args.moe_layer_recompute and args.recompute_granularity != "full":
        args.recompute_granularity = "selective"
        args.recompute_modules = tuple(dict.fromkeys((*(args.recompute_modules or ["core_attn"]), "moe")))
    args.recomputed = (args.recompute_modules or ["core_attn"]) if args.recompute_granularity == "selective" else ()
    derive_optimizer(args)


def parallel_sizes(args: Args, chunks: int) -> Parallel:
    return Parallel(
        tensor=args.tensor_model_parallel_size,
        context=args.context_parallel_size,
        data=args.data_parallel_size,
        pipeline=args.pipeline_model_parallel_size,
        virtual=chunks,
        sequence=args.sequence_parallel,
        expert=args.expert_model_parallel_size,
        expert_tensor=args.expert_tensor_parallel_size,
        data_last=args.use_tp_pp_dp_mapping,
    )


def vocabulary(args: Args, version: Version) -> int:
    """The number of tokens that the job's tokenizer has."""
    if args.vocab_size is not None:
        adds_one = args.tokenizer_type == "NullTokenizer" and NULL_TOKENIZER_ADDS_ONE.covers(version)
        return int(args.vocab_size + adds_one)
    if args.padded_vocab_size is not None:
        return int(args.padded_vocab_size)
    if args.tokenizer_type == "GPT2BPETokenizer":
        return GPT2_VOCAB_SIZE
    raise InputError("The size of the vocabulary is not known: memtwin opens no tokenizer files. Add --vocab-size.")


def _require_sizes(args: Args, given: Sequence[Flag]) -> None:
    values = vars(args)
    for flag in given:
        if flag.kind == "int" and values[flag.dest] < flag.least and flag.effect != "unmodelled":
            raise InputError(f"{flag.name} must be at least {flag.least}, not {values[flag.dest]}.")
    if args.num_layers and args.encoder_num_layers:
        raise RefusedError("--num-layers and --encoder-num-layers are both set. Keep one.")
    if args.seq_length and args.encoder_seq_length:
        raise RefusedError("--seq-length and --encoder-seq-length are both set. Keep one.")
    args.num_layers = args.num_layers or args.encoder_num_layers
    args.seq_length = args.seq_length or args.encoder_seq_length
    shape = ("num_layers", "hidden_size", "num_attention_heads", "seq_length", "max_position_embeddings")
    if missing := [flags_by_dest()[dest].name for dest in (*shape, "micro_batch_size") if values[dest] is None]:
        raise InputError(f"The job lacks {', '.join(missing)}. Add {'them' if len(missing) > 1 else 'it'}.")
    if args.num_layers > MAX_LAYERS:
        raise refusal(args, f"<num_layers> is beyond the limit of {MAX_LAYERS:,}.")
    if (args.mtp_num_layers or 0) > MAX_MTP_LAYERS:
        raise refusal(args, f"<mtp_num_layers> is beyond the limit of {MAX_MTP_LAYERS}.")
    if args.num_layers > MAX_UNLIKE_LAYERS and (names := [flag.name for flag in given if flag.dest in _UNFOLDED]):
        raise refusal(args, f"<num_layers> is beyond the limit of {MAX_UNLIKE_LAYERS:,} for a job with {names[0]}.")


def _derive_parallel_sizes(args: Args, world_size: int | None) -> None:
    tensor, context = args.tensor_model_parallel_size, args.context_parallel_size
    pipeline = args.pipeline_model_parallel_size
    replica = tensor * context * pipeline
    args.expert_tensor_parallel_size = args.expert_tensor_parallel_size or tensor
    experts = args.expert_tensor_parallel_size * args.expert_model_parallel_size * pipeline
    if replica > MAX_WORLD_SIZE:
        raise refusal(args, f"<tp> x <cp> x <pp> is beyond the limit of {MAX_WORLD_SIZE:,} GPUs.")
    args.world_size = lcm(replica, experts) if world_size is None else world_size
    if type(args.world_size) is not int or not 1 <= args.world_size <= MAX_WORLD_SIZE:
        raise InputError(f"--world-size must be a whole number from 1 to {MAX_WORLD_SIZE:,}, not {world_size!r}.")
    for sizes, product in (("<tp> x <cp> x <pp>", replica), ("<etp> x <ep> x <pp>", experts)):
        if args.world_size % product:
            raise refusal(args, f"<world_size> must be a multiple of {sizes} = {product}. Change one of the four.")
    args.data_parallel_size = args.world_size // replica
    if tensor == 1:
        args.sequence_parallel = False


def _derive_model(args: Args) -> None:
    if args.ffn_hidden_size is None:
        # SwiGLU has three matrices where GELU has two, so Megatron takes two thirds of the width.
        args.ffn_hidden_size = 8 * args.hidden_size // 3 // 64 * 64 if args.swiglu else 4 * args.hidden_size
        if not args.ffn_hidden_size:
            raise refusal(args, "<hidden_size> is too small for --swiglu. Add --ffn-hidden-size.")
    if args.kv_channels is None:
        if args.hidden_size % args.num_attention_heads:
            raise refusal(args, "<hidden_size> must be a multiple of <num_attention_heads>, or add --kv-channels.")
        args.kv_channels = args.hidden_size // args.num_attention_heads
    if args.squared_relu:
        # Megatron looks at this one first.
        args.quick_geglu = False
    if args.add_bias_linear:
        args.add_qkv_bias = True
    else:
        args.bias_gelu_fusion = False
    if args.use_rotary_position_embeddings:
        args.position_embedding_type = "rope"
    if args.position_embedding_type != "rope":
        args.apply_rope_fusion = False
    if args.apply_query_key_layer_scaling:
        args.attention_softmax_in_fp32 = True
    args.packs_sequences = args.dataloader_inter_document_masking or args.sft
    if args.packs_sequences:
        args.create_attention_mask_in_dataloader = False


def _derive_precision(args: Args) -> None:
    if args.bf16 and args.fp16:
        raise RefusedError("--bf16 and --fp16 are both set. Keep one.")
    args.params_dtype = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
    if args.bf16:
        if args.accumulate_allreduce_grads_in_fp32 and args.main_grads_dtype != "fp32":
            raise refusal(args, "--accumulate-allreduce-grads-in-fp32 contradicts <main_grads_dtype>. Keep one.")
        args.accumulate_allreduce_grads_in_fp32 = args.main_grads_dtype == "fp32" and not args.grad_reduce_in_bf16
