"""Seeded random jobs that Megatron accepts, small enough to trace in a second."""

import random
import re

from memtwin import MemtwinError, load_job


def random_job(seed, megatron_version=None):
    """A dense job, the flags it was made from, and one of its ranks."""
    return _accepted(_draw, seed, megatron_version)


def random_sparse_job(seed, megatron_version=None):
    """The same with experts, latent attention or multi-token prediction."""
    return _accepted(_draw_sparse, seed, megatron_version)


def random_quantized_job(seed, megatron_version=None):
    """A dense or sparse job with FP8 or FP4."""
    return _accepted(_draw_quantized, seed, megatron_version)


def random_offloading_job(seed, megatron_version=None):
    """A dense or sparse job that offloads activations."""
    return _accepted(_draw_offloading, seed, megatron_version)


def random_packed_job(seed, megatron_version=None):
    """A dense or sparse job with packed sequences or a sliding window."""
    return _accepted(_draw_packed, seed, megatron_version)


def random_overlapped_job(seed, megatron_version=None):
    """A job with tensor- or expert-parallel overlap, the op fuser or CUDA graphs, and at times FP8."""
    return _accepted(_draw_overlapped, seed, megatron_version)


def random_sharded_job(seed, megatron_version=None):
    """A job under Megatron-FSDP."""
    return _accepted(_draw_sharded, seed, megatron_version)


def random_optimized_job(seed, megatron_version=None):
    """A job with Muon, SGD, an offloaded optimizer, FP8 moments or FP8 weights."""
    return _accepted(_draw_optimized, seed, megatron_version)


def _accepted(draw, seed, megatron_version):
    rng = random.Random(seed)
    while True:
        flags, world_size, *gpu = draw(rng)
        options = {"world_size": world_size, "gpu": gpu[0] if gpu else "h100", "megatron_version": megatron_version}
        try:
            job = load_job(flags=flags.split(), environ={}, **options)
        except MemtwinError:
            continue
        if not job.unmodelled and "Megatron fails" not in str(job.warnings):
            return (
                job,
                f"--world-size {world_size}{f' --gpu {gpu[0]}' if gpu else ''} -- {flags}",
                rng.randrange(world_size),
            )


def _draw(rng):
    tensor, context, data = rng.choice([1, 1, 2, 4]), rng.choice([1, 1, 1, 2, 4]), rng.choice([1, 2, 3, 8])
    batch, length = rng.choice([1, 1, 2, 4]), rng.choice([512, 1024, 2048, 4096, 8192])
    pipeline, stages, micro_batches = _pipeline(rng)
    flags = [
        f"--tensor-model-parallel-size {tensor} --context-parallel-size {context} {pipeline}",
        f"--micro-batch-size {batch} --global-batch-size {batch * data * micro_batches}",
        f"--seq-length {length} --max-position-embeddings {length}",
        f"--cp-comm-type {rng.choice(['p2p', 'a2a', 'all_gather'])}",
        *_model(rng),
        *_training(rng),
    ]
    return " ".join(filter(None, flags)), tensor * context * data * stages


def _some(rng, chance, *flags):
    return [flag for flag in flags if rng.random() < chance]


def _pipeline(rng):
    stages = rng.choice([1, 1, 2, 2, 3, 4])
    flags, micro_batches = f"--pipeline-model-parallel-size {stages} ", rng.randint(1, max(4, 2 * stages))
    if stages == 1:
        return flags + f"--num-layers {rng.randint(1, 4)}", stages, micro_batches
    chunks, layers = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3])
    total = stages * chunks * layers
    split = rng.choice(["even", "even", "ends as layers", "uneven", "layout"])
    if split == "layout":
        counts = [rng.randint(index not in (0, stages * chunks - 1), 2) for index in range(stages * chunks)]
        flags += f"--pipeline-model-parallel-layout E{'|'.join('t' * count for count in counts)}L "
        total = sum(counts)
    elif split == "uneven":
        first, last = (chunks * rng.randint(1, 2) for _ in range(2))
        flags += f"--decoder-first-pipeline-num-layers {first} --decoder-last-pipeline-num-layers {last} "
        total = first + last + (stages - 2) * chunks * layers
    elif split == "ends as layers":
        flags += "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split "
        total -= 2
    if chunks > 1:
        group = stages + rng.choice([0, 0, 1])
        micro_batches = group * rng.randint(1, 2)
        flags += f"--microbatch-group-size-per-virtual-pipeline-stage {group} "
        flags += f"--num-virtual-stages-per-pipeline-rank {chunks} " * (split != "layout")
        flags += rng.choice(["", "", "--no-overlap-p2p-communication ", "--overlap-p2p-communication-warmup-flush "])
    if micro_batches > 1 and rng.random() < 0.15:
        flags += f"--defer-embedding-wgrad-compute --wgrad-deferral-limit {rng.choice([0, 2])} "
    return flags + f"--num-layers {total}", stages, micro_batches


def _model(rng):
    heads, channels = rng.choice([8, 12, 16, 32]), rng.choice([64, 128])
    return [
        f"--hidden-size {rng.choice([1024, 1536, 2048])} --num-attention-heads {heads} --kv-channels {channels}",
        f"--ffn-hidden-size {rng.choice([2048, 4096, 5504, 8192])} --vocab-size {rng.choice([999, 32000, 50257])}",
        rng.choice(["", f"--group-query-attention --num-query-groups {rng.choice([1, 2, 4, 8])}"]),
        rng.choice(["--bf16"] * 4 + ["--fp16", ""]),
        rng.choice(["", "--swiglu", "--swiglu", "--squared-relu --no-bias-gelu-fusion"]),
        rng.choice(["", "--normalization RMSNorm"]),
        rng.choice(["", "--position-embedding-type rope", "--position-embedding-type rope --rotary-percent 0.5"]),
        rng.choice(["", "--disable-bias-linear", "--disable-bias-linear --add-qkv-bias"]),
        rng.choice(
            ["", "", "", "--attention-backend flash", "--attention-backend unfused", "--transformer-impl local"]
        ),
        rng.choice(["", "--cross-entropy-loss-fusion", "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te"]),
        *_some(rng, 0.5, "--attention-dropout 0", "--hidden-dropout 0", "--untie-embeddings-and-output-weights"),
        *_some(rng, 0.5, "--sequence-parallel", "--no-create-attention-mask-in-dataloader"),
        *_some(rng, 0.2, "--qk-layernorm", "--no-rope-fusion", "--no-bias-dropout-fusion", "--no-bias-gelu-fusion"),
        *_some(rng, 0.2, "--no-bias-swiglu-fusion", "--no-masked-softmax-fusion", "--attention-softmax-in-fp32"),
        *_some(rng, 0.1, "--deterministic-mode", "--apply-query-key-layer-scaling", "--use-tp-pp-dp-mapping"),
    ]


def _training(rng):
    modules = " ".join(_some(rng, 0.5, "core_attn", "mlp", "layernorm")) or "core_attn"
    full = f"--recompute-method {rng.choice(['uniform', 'block'])} --recompute-num-layers {rng.randint(1, 2)}"
    full += " --distribute-saved-activations" * (rng.random() < 0.3)
    recompute = ["", "", f"selective --recompute-modules {modules}", f"full {full}"]
    moments = [rng.choice(["fp32", "bf16", "fp16"]) for _ in range(2)]
    precise = "--use-precision-aware-optimizer --exp-avg-dtype {} --exp-avg-sq-dtype {}".format(*moments)
    precise += rng.choice(["", "", " --main-params-dtype fp16"])
    distributed = [
        "--use-distributed-optimizer",
        *_some(rng, 0.3, precise, "--ddp-pad-buckets-for-high-nccl-busbw", "--num-distributed-optimizer-instances 2"),
        rng.choice(["", "--overlap-grad-reduce", "--overlap-grad-reduce --overlap-param-gather"]),
        rng.choice(["", "--ddp-bucket-size 5000000", "--ddp-num-buckets 3"]),
    ]
    choice = rng.choice(recompute)
    return [
        choice and f"--recompute-granularity {choice}",
        *(distributed if rng.random() < 0.6 else []),
        *_some(rng, 0.25, "--no-gradient-accumulation-fusion", "--grad-reduce-in-bf16", "--log-num-zeros-in-grad"),
    ]


def _draw_sparse(rng):
    flags, world_size = _draw(rng)
    layers = int(re.search(r"--num-layers (\d+)", flags)[1])
    more = _experts(rng, layers) if rng.random() < 0.85 else []
    if not more or rng.random() < 0.35:
        flags = re.sub(r"--group-query-attention --num-query-groups \d+", "", flags)
        more += _latent_attention(rng)
    if rng.random() < 0.3:
        depth = rng.choice([1, 1, 2])
        more.append(f"--mtp-num-layers {depth} --position-embedding-type rope")
        flags = re.sub(r"\|(t*)L", rng.choice([rf"|\1{'m' * depth}L", rf"\1{'m' * depth}|L"]), flags)
        flags = re.sub(r"--defer-embedding-wgrad-compute", "", flags)
    if "--recompute-modules" in flags:
        modules = _some(rng, 0.3, "core_attn", "mlp", "layernorm", "moe", "moe_act", "shared_experts", "mla_up_proj")
        more.append(f"--recompute-modules {' '.join(modules) or 'moe'}")
    return " ".join(filter(None, [flags, *more])), world_size


def _experts(rng, layers):
    pattern = str([rng.choice([0, 1, 1]) for _ in range(layers)]).replace(" ", "")
    capacity = f"--moe-expert-capacity-factor {rng.choice([0.5, 1.0, 1.25])}"
    shared = f"--moe-shared-expert-intermediate-size {rng.choice([512, 2048])}"
    dispatchers = ["allgather", "alltoall", "alltoall", "flex", "flex --moe-flex-dispatcher-backend hybridep"]
    balancing = ["aux_loss", "seq_aux_loss", "global_aux_loss"]
    return [
        f"--num-experts {rng.choice([4, 8, 24, 64])} --moe-router-topk {rng.choice([1, 2, 2, 4, 8])}",
        f"--moe-ffn-hidden-size {rng.choice([512, 1408, 4096])} --moe-layer-freq {rng.choice([1, 1, 2, pattern])}",
        f"--expert-model-parallel-size {rng.choice([1, 2, 4, 8])} --sequence-parallel",
        f"--moe-token-dispatcher-type {rng.choice(dispatchers)}",
        rng.choice(["", "--expert-tensor-parallel-size 1", "--expert-tensor-parallel-size 2"]),
        rng.choice(["--moe-grouped-gemm", "--moe-grouped-gemm", "--no-moe-grouped-gemm"]),
        rng.choice(["--disable-bias-linear"] * 3 + ["--no-bias-gelu-fusion --no-bias-swiglu-fusion"]),
        rng.choice(["", "", shared, f"{shared} --moe-shared-expert-gate", f"{shared} --moe-shared-expert-overlap"]),
        rng.choice(["", "", "", capacity, f"{capacity} --moe-pad-expert-input-to-capacity"]),
        rng.choice(["", "--moe-router-dtype fp32", "--moe-router-dtype fp32", "--moe-router-dtype fp64"]),
        rng.choice(["", "--moe-router-pre-softmax", "--moe-router-score-function sigmoid"]),
        rng.choice(
            ["", "--moe-router-load-balancing-type sinkhorn"]
            + [f"--moe-router-load-balancing-type {kind} --moe-aux-loss-coeff 0.01" for kind in balancing]
        ),
        rng.choice(["", "", f"--expert-imbalance {rng.choice([1.1, 1.5, 3])}"]),
        *_some(rng, 0.5, "--moe-permute-fusion"),
        *_some(rng, 0.2, "--moe-router-fusion", "--moe-z-loss-coeff 0.001", "--moe-router-enable-expert-bias"),
        *_some(rng, 0.2, "--moe-router-num-groups 4 --moe-router-group-topk 2", "--moe-router-force-load-balancing"),
        *_some(rng, 0.2, "--enable-experimental"),
    ]


def _latent_attention(rng):
    return [
        f"--multi-latent-attention --kv-lora-rank {rng.choice([128, 512])} --v-head-dim {rng.choice([64, 128])}",
        f"--qk-head-dim {rng.choice([64, 128])} --qk-pos-emb-head-dim 64",
        *_some(rng, 0.6, "--q-lora-rank 768", "--qk-layernorm"),
        *_some(rng, 0.2, "--rope-type rope"),
    ]


def _draw_bf16(rng):
    """A job with TE's layers in bf16, which the newer features want."""
    flags, world_size = rng.choice([_draw, _draw_sparse])(rng)
    return re.sub(r"--fp16|--transformer-impl local|--defer-embedding-wgrad-compute", "", f"{flags} --bf16"), world_size


def _draw_quantized(rng):
    flags, world_size = _draw_bf16(rng)
    recipes = [f"--fp8-format hybrid --fp8-recipe {name}" for name in ("delayed", "tensorwise", "blockwise", "mxfp8")]
    more = [rng.choice([*recipes, "--fp4-format e2m1"]), *_some(rng, 0.2, "--first-last-layers-bf16")]
    return " ".join([flags, *more]), world_size, rng.choice(["h100", "h100", "b200"])


def _draw_offloading(rng):
    flags, world_size = _draw_bf16(rng)
    names = _some(rng, 0.5, "attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act")
    features = [
        f"--cpu-offloading-num-layers {rng.randint(1, 2)}",
        f"--fine-grained-activation-offloading --offload-modules {' '.join(names)}",
        "--tp-comm-overlap",
        "--window-size 128,0",
    ]
    return " ".join([flags, *(_some(rng, 0.35, *features) or features[:1])]), world_size


def _draw_packed(rng):
    flags, world_size = _draw_bf16(rng)
    packing, window = rng.choice(["--sft", "--dataloader-inter-document-masking"]), "--window-size 128,0"
    return " ".join([flags, rng.choice([packing, packing, window, f"{packing} {window}"])]), world_size


def _draw_overlapped(rng):
    flags, world_size = _draw_bf16(rng)
    graphs = "--cuda-graph-impl transformer_engine --cuda-graph-warmup-steps 0 --te-rng-tracker --cuda-graph-scope"
    features = [
        "--tp-comm-overlap",
        "--use-transformer-engine-op-fuser",
        "--overlap-moe-expert-parallel-comm",
        "--overlap-moe-expert-parallel-comm --delay-wgrad-compute",
        f"{graphs} attn",
    ]
    more = [rng.choice(features), *_some(rng, 0.3, "--fp8-format hybrid --fp8-recipe tensorwise")]
    return " ".join([flags, *more]), world_size


def _draw_sharded(rng):
    flags, world_size = _draw_bf16(rng)
    strategy = rng.choice(["no_shard", "optim", "optim_grads", *["optim_grads_params"] * 4])
    more = [
        f"--use-megatron-fsdp --data-parallel-sharding-strategy {strategy}",
        rng.choice(["--megatron-fsdp-main-grads-dtype fp32", "--grad-reduce-in-bf16"]),
        *_some(rng, 0.5, "--suggested-communication-unit-size 30000000"),
        *_some(rng, 0.2, "--fsdp-double-buffer", "--init-model-with-meta-device"),
        *_some(rng, 0.2, "--num-distributed-optimizer-instances 2 --outer-dp-sharding-strategy optim"),
        *_some(rng, 0.2, "--fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather"),
    ]
    return " ".join([flags, *more]), world_size


def _draw_optimized(rng):
    flags, world_size = _draw_bf16(rng)
    precise = "--use-distributed-optimizer --use-precision-aware-optimizer"
    recipe = rng.choice(["delayed", "tensorwise", "blockwise", "mxfp8 --reuse-grad-buf-for-mxfp8-param-ag"])
    features = [
        "--optimizer sgd",
        "--optimizer muon",
        "--optimizer muon --use-distributed-optimizer",
        f"{precise} --optimizer-cpu-offload",
        f"{precise} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8",
        *[f"--use-distributed-optimizer --fp8-format hybrid --fp8-param-gather --fp8-recipe {recipe}"] * 2,
    ]
    return f"{flags} {rng.choice(features)}", world_size, "b200" if "mxfp8" in recipe else "h100"
