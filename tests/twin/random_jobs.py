"""Seeded random jobs over every modelled feature, with few enough layers to trace in a second or two.

To have a feature drawn, add a row to `FEATURES`. A row need know nothing of the others: where memtwin refuses the job
with it, or does not model it, the row is passed over. Each row has its own stream of random numbers, so a new row
changes only the jobs that draw it.
"""

import random
import re
from collections.abc import Callable, Sequence
from math import lcm
from typing import NamedTuple
from unittest import mock

from memtwin import MemtwinError, load_job

REFUSED_SHARE = 0.06
"""Of the jobs, so many end with a row that memtwin refuses, to see whether Megatron refuses it too."""


class Feature(NamedTuple):
    chance: float
    choices: Sequence[str | Callable]
    """One is drawn: flags, in which `{a|b}` is either, or a function from the random numbers and the flags so far."""
    needs: str
    """A regular expression that the flags so far must contain."""


def row(chance, *choices, needs=""):
    return Feature(chance, choices, needs)


def some(flag, *values):
    """A flag with a list of values."""

    def draw(rng, _):
        return f"{flag} {' '.join([value for value in values if rng.random() < 0.4] or [rng.choice(values)])}"

    draw.__name__ = flag
    return draw


def pipeline(rng, _):
    stages, chunks, layers = rng.choice([2, 2, 3, 4]), rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 1, 2])
    total, micro_batches = stages * chunks * layers, rng.randint(1, stages + 2)
    flags, split = [f"--pipeline-model-parallel-size {stages}"], rng.choice(["", "", "ends", "uneven", "layout"])
    if split == "layout":
        counts = [rng.randint(index not in (0, stages * chunks - 1), 2) for index in range(stages * chunks)]
        counts[0] += not any(counts)
        flags.append(f"--pipeline-model-parallel-layout E{'|'.join('t' * count for count in counts)}L")
        total = sum(counts)
    elif split == "uneven":
        first, last = (chunks * rng.randint(1, 2) for _ in range(2))
        flags.append(f"--decoder-first-pipeline-num-layers {first} --decoder-last-pipeline-num-layers {last}")
        total = first + last + (stages - 2) * chunks * layers
    elif split == "ends":
        flags.append("--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split")
        total -= 2
    if chunks > 1:
        group = stages + rng.choice([0, 0, 1])
        micro_batches = group + rng.choice([0, 0, stages, group])
        flags.append(f"--microbatch-group-size-per-virtual-pipeline-stage {group}")
        if split != "layout":
            flags.append(f"--num-virtual-stages-per-pipeline-rank {chunks}")
    return " ".join([*flags, f"--num-layers {total} --micro-batches {micro_batches}"])


def prediction(rng, flags):
    depth, layout = rng.choice([1, 1, 2]), flags.get("--pipeline-model-parallel-layout", "")
    placed = re.sub(r"\|(t*)L", rng.choice([rf"|\1{'m' * depth}L", rf"\1{'m' * depth}|L"]), layout)
    more = f"--pipeline-model-parallel-layout {placed}" if layout else ""
    return f"--mtp-num-layers {depth} --position-embedding-type rope {more}"


def layers_with_experts(rng, flags):
    pattern = ",".join(rng.choice("011") for _ in range(int(flags["--num-layers"])))
    return f"--moe-layer-freq {rng.choice(['2', f'[{pattern}]'])}"


def hybrid(rng, flags):
    symbols = "MMM-" + "EE" * (EXPERTS in flags) + "G" * ("--swiglu" in flags) + ("+" if LATENT in flags else "*")
    count = int(flags["--num-layers"]) if "--pipeline-model-parallel-size" in flags else rng.randint(2, 4)
    decoder, depth = "M" + "".join(rng.choices(symbols, k=count - 1)), "/" + "".join(rng.choices(symbols, k=2))
    decoder = decoder[:-1] + "E" if EXPERTS in flags else decoder
    return f"--num-layers {count} --hybrid-layer-pattern {decoder}{depth * int(flags.get('--mtp-num-layers', 0))}"


# --micro-batches, --replicas and --gpu are not Megatron's. They decide the global batch, the world size and the GPU.
SIZES = (
    "--num-layers {1|2|2|3} --hidden-size {1024|1536|2048} --ffn-hidden-size {2048|4096|5504|8192} "
    "--num-attention-heads {8|12|16|32} --kv-channels {64|128} --vocab-size {999|32000|50257} "
    "--seq-length {512|1024|2048|4096|8192} --micro-batch-size {1|1|2|4} --micro-batches {1|2|2|3} --replicas {1|2|3|4}"
)
REQUIRED = (
    "--num-layers",
    "--hidden-size",
    "--num-attention-heads",
    "--vocab-size",
    "--seq-length",
    "--micro-batch-size",
)
EXPERTS, LATENT, FP8, FSDP = "--num-experts", "--multi-latent-attention", "--fp8-format", "--use-megatron-fsdp"
DISTRIBUTED, PRECISE = "--use-distributed-optimizer", "--use-precision-aware-optimizer"
HYBRID, VARIANT = "--hybrid-layer-pattern", "--experimental-attention-variant"
FEATURES = [
    # The GPU and the parallel sizes
    row(0.3, "--gpu {a100|b200|b200}"),
    row(0.92, *["--bf16"] * 9, "--fp16"),
    row(0.45, "--tensor-model-parallel-size {2|2|4}"),
    row(0.7, "--sequence-parallel", needs="--tensor-model-parallel-size"),
    row(0.25, "--context-parallel-size {2|2|4}"),
    row(0.7, "--cp-comm-type {a2a|all_gather}", needs="--context-parallel-size"),
    row(0.4, pipeline),
    row(0.4, "--no-overlap-p2p-communication", "--overlap-p2p-communication-warmup-flush", needs="virtual-pipeline"),
    row(0.12, "--defer-embedding-wgrad-compute --wgrad-deferral-limit {0|2}"),
    row(0.08, "--use-tp-pp-dp-mapping"),
    # The model
    row(0.65, "--swiglu", "--swiglu", "--swiglu", "--squared-relu --no-bias-gelu-fusion"),
    row(0.5, "--normalization RMSNorm"),
    row(0.7, "--position-embedding-type rope {||--rotary-percent 0.5}", "--position-embedding-type {rope|none}"),
    row(0.6, "--disable-bias-linear {||--add-qkv-bias}"),
    row(0.15, f"{LATENT} --kv-lora-rank {{128|512}} --v-head-dim {{64|128}} --qk-head-dim {{64|128}}"),
    row(0.6, "--q-lora-rank 768", needs=LATENT),
    row(0.2, "--rope-type rope --no-rope-fusion", needs=LATENT),
    row(0.5, "--group-query-attention --num-query-groups {1|2|4|8}"),
    row(0.25, "--qk-layernorm"),
    row(0.5, "--untie-embeddings-and-output-weights"),
    row(0.5, "--attention-dropout 0"),
    row(0.5, "--hidden-dropout 0"),
    row(0.12, prediction),
    # Experts
    row(
        0.42,
        "--num-experts {4|8|8|24} --moe-router-topk {2|2|4} --moe-ffn-hidden-size {512|1408|4096} --sequence-parallel "
        "{--disable-bias-linear|--disable-bias-linear|--disable-bias-linear|--expert-tensor-parallel-size 1 "
        "--no-bias-gelu-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion}",
    ),
    row(0.8, "--expert-model-parallel-size {2|4|8}", needs=EXPERTS),
    row(0.5, "--expert-tensor-parallel-size {1|1|2}", needs=EXPERTS),
    row(0.3, layers_with_experts, needs=EXPERTS),
    row(0.9, "--moe-token-dispatcher-type {allgather|alltoall|alltoall|flex|flex}", needs=EXPERTS),
    row(0.5, "--moe-flex-dispatcher-backend hybridep", needs="flex"),
    row(0.9, "--moe-grouped-gemm", "--moe-grouped-gemm", "--no-moe-grouped-gemm", needs=EXPERTS),
    row(0.5, "--moe-shared-expert-intermediate-size {512|2048}", needs=EXPERTS),
    row(0.3, "--moe-shared-expert-gate", needs="--moe-shared"),
    row(0.3, "--moe-shared-expert-overlap", needs="--moe-shared"),
    row(0.3, "--moe-expert-capacity-factor {0.5|1.0|1.25} {|--moe-pad-expert-input-to-capacity}", needs=EXPERTS),
    row(0.6, "--moe-router-dtype {fp32|fp32|fp64}", needs=EXPERTS),
    row(0.6, "--moe-router-pre-softmax", "--moe-router-score-function sigmoid", needs=EXPERTS),
    row(0.2, "--moe-router-topk 1", needs=EXPERTS),
    row(
        0.7,
        "--moe-router-load-balancing-type {sinkhorn|none}",
        *["--moe-router-load-balancing-type {aux_loss|seq_aux_loss|global_aux_loss} --moe-aux-loss-coeff 0.01"] * 2,
        needs=EXPERTS,
    ),
    row(0.3, "--expert-imbalance {1.1|1.5|3}", needs=EXPERTS),
    row(0.5, "--moe-permute-fusion", needs=EXPERTS),
    row(0.25, "--moe-router-fusion", needs=EXPERTS),
    row(0.2, "--moe-z-loss-coeff 0.001", needs=EXPERTS),
    row(0.5, "--moe-router-enable-expert-bias", needs="sigmoid"),
    row(0.2, "--moe-router-num-groups 4 --moe-router-group-topk 2", needs=EXPERTS),
    row(0.15, "--moe-router-force-load-balancing", needs=EXPERTS),
    row(0.2, "--enable-experimental", needs=EXPERTS),
    row(0.15, "--moe-latent-size {256|512}", needs=EXPERTS),
    row(0.4, "--moe-apply-probs-on-input", needs="--moe-router-topk 1"),
    row(0.5, "--use-fused-weighted-squared-relu", needs=f"--squared-relu.*{EXPERTS}"),
    row(0.3, "--quick-geglu --glu-linear-offset 1"),
    row(0.4, "--activation-func-clamp-value 7", needs="--quick-geglu"),
    row(0.4, "--mtp-use-repeated-layer", needs="--mtp-num-layers"),
    # Other mixers, and attention's variants
    row(0.15, hybrid),
    row(0.5, "--mamba-num-groups {2|4} --mamba-state-dim {64|128} --mamba-num-heads {16|32}", needs=HYBRID),
    row(0.12, f"{VARIANT} gated_delta_net --linear-attention-freq {{2|4}}", needs=f"^(?!.*{HYBRID})"),
    row(0.6, "--linear-num-key-heads {8|16} --linear-num-value-heads 16", needs="gated_delta_net|pattern \\S*G"),
    row(
        0.3,
        f"{VARIANT} dsa --dsa-indexer-n-heads {{16|32}} --dsa-indexer-head-dim 128 --dsa-indexer-topk 256 "
        "--no-rope-fusion --cp-comm-type allgather {|--dsa-indexer-loss-coeff 0.01}",
        needs=f"^(?!.*{HYBRID}).*--bf16.*{LATENT}",
    ),
    row(0.1, "--attention-output-gate"),
    row(0.08, "--softmax-type {learnable|off-by-one}"),
    row(0.05, "--qk-l2-norm"),
    row(0.08, "--no-rope-freq {1|2}"),
    row(0.05, "--position-embedding-type yarn"),
    # Kernels
    row(
        0.3,
        "--attention-backend {flash|flash|fused|unfused}",
        "--attention-backend unfused",
        "--transformer-impl local",
    ),
    row(0.12, "--window-size 128,0"),
    row(0.5, "--window-attn-skip-freq 2", needs="--window-size"),
    row(0.12, "--sft", "--dataloader-inter-document-masking"),
    row(0.5, "--cross-entropy-loss-fusion {|--cross-entropy-fusion-impl te}"),
    row(0.5, "--no-create-attention-mask-in-dataloader"),
    row(0.15, "--no-rope-fusion"),
    row(0.15, "--no-bias-dropout-fusion"),
    row(0.2, "--no-bias-gelu-fusion --no-bias-swiglu-fusion"),
    row(0.2, "--no-masked-softmax-fusion", "--attention-softmax-in-fp32", "--apply-query-key-layer-scaling"),
    row(0.1, "--deterministic-mode"),
    row(0.2, "--no-gradient-accumulation-fusion"),
    # Recompute
    row(0.2, "--recompute-granularity full --recompute-method {uniform|block} --recompute-num-layers {1|2}"),
    row(0.3, "--distribute-saved-activations", needs="granularity full"),
    row(0.3, "--recompute-granularity selective", "--recompute-activations"),
    row(0.8, some("--recompute-modules", "core_attn", "mlp", "layernorm"), needs="selective"),
    row(0.7, some("--recompute-modules", "layernorm", "moe", "moe_act", "shared_experts"), needs="experts.*selective"),
    row(0.5, "--recompute-modules mla_up_proj {|layernorm|core_attn}", needs=f"{LATENT}.*selective"),
    row(0.6, "--recompute-modules {gdn|gdn_norm_out}", needs="gated_delta_net.*selective"),
    # The optimizer and data parallelism
    row(0.6, DISTRIBUTED),
    row(0.15, "--optimizer sgd", "--optimizer muon {|--muon-nesterov} {|--muon-tp-mode blockwise}"),
    row(0.3, "--muon-no-split-qkv", needs="muon"),
    row(0.3, f"{PRECISE} --exp-avg-dtype {{fp32|bf16|fp16|fp8}} --exp-avg-sq-dtype {{fp32|bf16|fp16|fp8}}"),
    row(0.4, "--main-params-dtype fp16", "--main-grads-dtype bf16", "--fp8-recipe tensorwise", needs=PRECISE),
    row(0.05, f"{PRECISE} --optimizer-cpu-offload"),
    row(0.6, "--overlap-grad-reduce {|--overlap-param-gather}"),
    row(0.4, "--ddp-bucket-size 5000000", "--ddp-num-buckets 3"),
    row(0.2, "--ddp-pad-buckets-for-high-nccl-busbw"),
    row(0.2, "--num-distributed-optimizer-instances 2"),
    row(0.25, "--grad-reduce-in-bf16"),
    row(0.2, "--log-num-zeros-in-grad"),
    row(0.2, f"{FSDP} {{--megatron-fsdp-main-grads-dtype fp32|--grad-reduce-in-bf16}}"),
    row(0.4, "--data-parallel-sharding-strategy {no_shard|optim|optim_grads}", needs=FSDP),
    row(0.5, "--suggested-communication-unit-size 30000000", needs=FSDP),
    row(0.4, "--fsdp-double-buffer", "--init-model-with-meta-device", needs=FSDP),
    row(0.25, "--num-distributed-optimizer-instances 2 --outer-dp-sharding-strategy optim", needs=FSDP),
    row(0.15, "--megatron-fsdp-main-params-dtype bf16", "--megatron-fsdp-grad-comm-dtype bf16", needs=FSDP),
    # FP8 and FP4
    row(0.25, f"{FP8} hybrid --fp8-recipe {{delayed|tensorwise|tensorwise|blockwise|mxfp8 --gpu b200}}"),
    row(0.03, "--fp4-format e2m1 --gpu b200"),
    row(0.4, "--fp8-param-gather", needs=FP8),
    row(0.7, "--reuse-grad-buf-for-mxfp8-param-ag", needs="mxfp8.*--fp8-param-gather"),
    row(0.5, "--fp8-amax-history-len 1024", needs="delayed"),
    row(0.3, "--keep-fp8-transpose-cache", needs=f"{FSDP}.*--fp8-param-gather"),
    row(0.2, "--first-last-layers-bf16", needs="--fp[84]-format"),
    # Offload, overlap and CUDA graphs
    row(0.12, "--cpu-offloading-num-layers {1|2}"),
    row(
        0.1,
        some(
            "--fine-grained-activation-offloading --offload-modules",
            *("attn_norm", "qkv_linear", "core_attn", "core_attn attn_proj", "mlp_norm", "expert_fc1", "moe_act"),
        ),
    ),
    row(0.2, "--tp-comm-overlap"),
    row(0.08, "--use-transformer-engine-op-fuser"),
    row(0.3, "--overlap-moe-expert-parallel-comm {|--delay-wgrad-compute}", needs=EXPERTS),
    row(
        0.08,
        "--cuda-graph-impl transformer_engine --cuda-graph-warmup-steps 0 --te-rng-tracker "
        "--cuda-graph-scope {attn|attn|mlp|attn mlp}",
    ),
    row(0.3, "--moe-router-padding-for-quantization", needs=f"{EXPERTS}.*--fp8-format"),
    # Fine-tuning
    row(0.08, "--lora-rank {16|32}", needs="--bf16"),
    row(0.3, "--lora-dropout 0.1", "--lora-target-modules linear_proj linear_fc2", needs="--lora-rank"),
    row(0.3, "--lora-regather-input", needs="--sequence-parallel.*--lora-rank"),
    row(0.4, "--lora-expert-adapters each", needs=f"^(?!.*--fp8-format).*{EXPERTS}.*--lora-rank"),
    row(0.04, "--freeze-parameters {embedding|*.mlp|*.self_attention}"),
]


def by_name(text):
    """Each flag of a command line, with its values."""
    return {name: values.strip() for name, values in re.findall(r"(--[\w-]+)((?: +(?!--)\S+)*)", text)}


def as_text(flags):
    return " ".join(f"{name} {values}".strip() for name, values in flags.items())


def arguments(flags):
    """Megatron's flags as text, and the options of `load_job`."""
    flags = dict(flags)
    gpu = flags.pop("--gpu", "h100")
    replicas, micro_batches = (int(flags.pop(name, 1)) for name in ("--replicas", "--micro-batches"))
    kinds = "tensor-model", "context", "pipeline-model", "expert-model"
    tensor, context, stages, expert = (int(flags.get(f"--{kind}-parallel-size", 1)) for kind in kinds)
    stage_size = replicas * lcm(tensor * context, expert * int(flags.get("--expert-tensor-parallel-size", tensor)))
    batch = int(flags["--micro-batch-size"]) * micro_batches * stage_size // (tensor * context)
    flags |= {"--global-batch-size": batch, "--max-position-embeddings": flags["--seq-length"]}
    return as_text(flags), {"world_size": stage_size * stages, "gpu": gpu}


def load(flags, **versions):
    text, options = arguments(flags)
    return load_job(flags=text.split(), environ={}, **options, **versions)


def load_unchecked(flags, **versions):
    """The job, for a probe to try although memtwin would refuse it."""
    with mock.patch("memtwin.megatron.load.check"):
        return load(flags, **versions)


def refusal(flags, **versions):
    """Why memtwin says that Megatron cannot run the job; "" if it can; None if it is not modelled, or no job at all."""
    try:
        job = load(flags, **versions)
    except MemtwinError as error:
        try:
            load_unchecked(flags, **versions)
        except MemtwinError:
            return None
        return str(error)
    return None if job.unmodelled else "".join(each for each in job.warnings if each.startswith("Megatron fails"))


def _spell(rng, choice, flags):
    text = choice(rng, flags) if callable(choice) else re.sub(r"{(.*?)}", lambda m: rng.choice(m[1].split("|")), choice)
    return by_name(text)


def draw(seed, refused_share=0.0, **versions):
    """The flags of a job, and where its rank lies between the first, 0, and the last, 1."""
    own = random.Random(seed)
    flags, passed_over = _spell(own, SIZES, {}), []
    for chance, choices, needs in FEATURES:
        rng = random.Random(f"{seed} {getattr(choices[0], '__name__', choices[0])}")
        if rng.random() < chance and re.search(needs, as_text(flags)):
            more = _spell(rng, rng.choice(choices), flags)
            if refusal(flags | more, **versions) == "":
                flags |= more
            else:
                passed_over.append(more)
    place = own.random()
    if own.random() < refused_share:
        own.shuffle(passed_over)
        flags = next((flags | more for more in passed_over if refusal(flags | more, **versions)), flags)
    return flags, place


def command(flags, place):
    """A rank, and the arguments with which `memtwin estimate` and `memtwin measure` take the job."""
    text, options = arguments(flags)
    rank = int(place * options["world_size"])
    return rank, f"--rank {rank} --world-size {options['world_size']} --gpu {options['gpu']} -- {text}"


def random_job(seed, megatron_version=None):
    """A job that memtwin accepts, its command line, and one of its ranks."""
    flags, place = draw(seed, megatron_version=megatron_version)
    rank, text = command(flags, place)
    return load(flags, megatron_version=megatron_version), text, rank
