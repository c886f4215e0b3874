"""What a job comes to, what is refused, what is unmodelled, and what a probe is given."""

import pytest

from memtwin.errors import InputError, ProbeError
from memtwin.megatron.job.flags import defaults, flag_table
from memtwin.megatron.job.probe_flags import flags_for_probe
from memtwin.megatron.load import load_job

SHAPE = (
    "--num-layers 12 --hidden-size 512 --num-attention-heads 8 --seq-length 1024 --max-position-embeddings 1024 "
    "--micro-batch-size 1 --global-batch-size 16 --bf16"
)
TP = "--tensor-model-parallel-size"
PP = "--pipeline-model-parallel-size"
CP = "--context-parallel-size"
CHUNKS = "--num-virtual-stages-per-pipeline-rank"
PER_CHUNK = "--num-layers-per-virtual-pipeline-stage"
FIRST = "--decoder-first-pipeline-num-layers"
LAST = "--decoder-last-pipeline-num-layers"
LAYOUT = "--pipeline-model-parallel-layout"
GROUP = "--microbatch-group-size-per-virtual-pipeline-stage"
ENDS = "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"


def job(flags="", version=None, vocabulary="--vocab-size 1024", **options):
    return load_job(flags=f"{SHAPE} {vocabulary} {flags}".split(), megatron_version=version, environ={}, **options)


def test_the_world_is_one_replica_unless_given():
    assert job(f"{TP} 2 {PP} 3 {CP} 2").world_size == 12
    large = job(f"{TP} 2 {PP} 3", world_size=24)
    assert (large.parallel.data, large.micro_batches) == (4, 4)
    with pytest.raises(InputError, match=f"--world-size 8 must be a multiple of {TP} 2 .* {PP} 3"):
        job(f"{TP} 2 {PP} 3", world_size=8)


@pytest.mark.parametrize(
    ("vocabulary", "version", "padded"),
    [
        (f"--vocab-size 50257 {TP} 4", None, 50688),
        ("--vocab-size 1001 --make-vocab-size-divisible-by 1", None, 1001),
        ("--tokenizer-type GPT2BPETokenizer", None, 50304),
        ("--vocab-size 10 --padded-vocab-size 2000", None, 2000),
        ("--vocab-size 1024 --tokenizer-type NullTokenizer", "0.17", 1152),
        ("--vocab-size 1024 --tokenizer-type NullTokenizer", "0.18", 1024),
        ("--vocab-size 1024 --tokenizer-type Llama2Tokenizer", "0.17", 1024),
    ],
)
def test_padded_vocabulary(vocabulary, version, padded):
    assert job(version=version, vocabulary=vocabulary).settings.padded_vocab_size == padded


def test_missing_sizes_are_named():
    with pytest.raises(InputError, match="Add --vocab-size"):
        job(vocabulary="--tokenizer-type HuggingFaceTokenizer")
    with pytest.raises(InputError, match="lacks --hidden-size, --num-attention-heads, --seq-length"):
        load_job(flags=["--num-layers", "2"])


@pytest.mark.parametrize(
    ("flags", "layers"),
    [
        ("", ((12,),)),
        (f"{PP} 2 {PER_CHUNK} 2", ((2, 2, 2), (2, 2, 2))),
        (f"{PP} 2 {PER_CHUNK} 6", ((6,), (6,))),
        (f"{PP} 4 {FIRST} 1 {LAST} 3", ((1,), (4,), (4,), (3,))),
        (f"{PP} 2 {LAST} 4 {CHUNKS} 2", ((4, 4), (2, 2))),
        (f"{PP} 2 {ENDS} {PER_CHUNK} 1 --num-layers 4", ((0, 1, 1), (1, 1, 0))),
        (f"{PP} 2 {LAYOUT} E|t*5|t*7|L", ((0, 7), (5, 0))),
    ],
)
def test_layers_of_each_chunk(flags, layers):
    loaded = job(flags)
    assert (loaded.layers, loaded.parallel.virtual) == (layers, len(layers[0]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{TP} 3", f"--num-attention-heads 8 must be a multiple of {TP} 3"),
        (f"{TP} 0", f"{TP} must be at least 1"),
        (f"{TP} 4 --ffn-hidden-size 1022", "--ffn-hidden-size 1022"),
        (f"{TP} 4 --padded-vocab-size 1022", "--padded-vocab-size 1022"),
        (f"{TP} 4 --sequence-parallel --seq-length 1022", "--seq-length 1022"),
        ("--group-query-attention --num-query-groups 3", "--num-query-groups 3"),
        (f"{PP} 5", f"--num-layers 12 must be a multiple of {PP} 5"),
        (f"{PP} 4 {FIRST} 2", "10 layers for 3 other stages"),
        (f"{PP} 2 {FIRST} 2 {PER_CHUNK} 2", f"Interleave uneven stages with {CHUNKS}"),
        (f"{PP} 2 {LAYOUT} Et*5|t*5L", "10 t layers"),
        (f"{PP} 2 {LAYOUT} Et*6|x", "stray 'x'"),
        (f"{PP} 2 {LAYOUT} E(t*999999)*999", "expands beyond the limit"),
        ("--num-layers 1000000000", "beyond the limit"),
        (f"{PP} 3 {CHUNKS} 2", f"16 micro-batches, but the interleaved schedule needs a multiple of {PP} 3"),
        (f"{PP} 2 {CHUNKS} 2 {GROUP} 5", f"{GROUP} 5 needs"),
        (f"{PP} 2 {CHUNKS} 2 {GROUP} 1", f"{GROUP} 1 must be at least"),
        ("--micro-batch-size 3", "--global-batch-size 16 must be a multiple of --micro-batch-size 3"),
        (f"{CP} 2 --transformer-impl local", "--transformer-impl local"),
        (f"{CP} 2 --attention-backend unfused", "--attention-backend unfused"),
        (f"{CP} 2 --cp-comm-type allgather", "Write all_gather"),
        (f"{CP} 2 --cp-comm-type a2a --group-query-attention", "--num-query-groups leaves each tensor rank 1"),
        ("--bf16 false --attention-backend flash", "no fp32 kernel"),
        ("--attention-backend local", "needs --spec local"),
        (f"{TP} 2 --sequence-parallel --transformer-impl local --normalization RMSNorm", "with --sequence-parallel"),
        ("--recompute-granularity full", "(?s)needs --recompute-method.*needs --recompute-num-layers"),
        ("--recompute-granularity full --recompute-method uniform --recompute-num-layers 0", "1 or more"),
        ("--use-precision-aware-optimizer", "needs --use-distributed-optimizer"),
        ("--use-distributed-optimizer --num-distributed-optimizer-instances 2", "must divide DP x CP, which is 1"),
        ("--hidden-dropout 10", "--hidden-dropout must be between 0 and 1"),
        ("--hybrid-layer-pattern M*K*", "--hybrid-layer-pattern"),
        ("--spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec", "--hybrid-layer-pattern"),
        ("--decoder-num-layers 12", "T5"),
        ("--position-embedding-type relative", "T5"),
        ("--tokenizer-type BertWordPieceLowerCase", "BERT"),
        ("--vision-pretraining", "vision"),
        ("--retro-project-dir x", "Retro"),
    ],
)
def test_refusals_name_the_flags(flags, message):
    with pytest.raises(InputError, match=message):
        job(flags)


@pytest.mark.parametrize(
    ("flags", "last_to_refuse", "first_to_accept"),
    [
        (f"{TP} 4 --group-query-attention --num-query-groups 2", "0.15", "0.16"),
        ("--position-embedding-type rope --seq-length 2048", "0.20", "0.21"),
    ],
)
def test_checks_follow_the_version(flags, last_to_refuse, first_to_accept):
    assert job(flags, first_to_accept).warnings == ()
    with pytest.raises(InputError):
        job(flags, last_to_refuse)


@pytest.mark.parametrize(
    ("flags", "version", "message"),
    [
        ("--cross-entropy-loss-fusion --cross-entropy-fusion-impl te", "0.19", "refusal lifted"),
        ("--transformer-impl local --normalization RMSNorm", None, "--no-persist-layer-norm"),
        ("--micro-batch-size 3 --decrease-batch-size-if-needed", "0.19", "needs an --eval-global-batch-size"),
        ("--num-query-groups 2", None, "without --group-query-attention"),
        ("--recompute-method block", None, "without --recompute-granularity full"),
        ("--recompute-modules mlp", None, "without --recompute-granularity selective"),
        ("--rmsnorm-impl liger", "0.20", "came with Megatron 0.21"),
    ],
)
def test_warnings(flags, version, message):
    (warning,) = job(flags, version).warnings
    assert message in warning


@pytest.mark.parametrize(
    ("flags", "unmodelled"),
    [
        ("--moe-grouped-gemm --moe-router-topk 4 --expert-tensor-parallel-size 1 --fp8-recipe mxfp8", ""),
        ("--num-experts 0 --mtp-num-layers 0 --cuda-graph-impl none --hybrid-attention-ratio 0.0", ""),
        ("--cp-comm-type a2a+p2p --cross-entropy-fusion-impl liger", ""),
        (
            "--moe-router-topk 4 --num-experts 8 --disable-bias-linear --moe-input-jitter-eps 0.1",
            "--moe-input-jitter-eps",
        ),
        ("--fp8-format hybrid --fp8-recipe custom", "--fp8-recipe"),
        ("--sft --attention-backend unfused", "--sft"),
        ("--optimizer lion --position-embedding-type mrope", "--optimizer --position-embedding-type"),
        ("--transformer-impl inference_optimized --spec my.module spec", "--transformer-impl --spec"),
        (
            f"{CP} 4 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2",
            "--cp-comm-type --hierarchical-context-parallel-sizes",
        ),
    ],
)
def test_a_flag_is_unmodelled_only_when_it_takes_effect(flags, unmodelled):
    assert job(flags).unmodelled == tuple(unmodelled.split())


def test_every_gate_in_the_table_is_an_ungated_argument():
    flags = flag_table().values()
    assert {gate for flag in flags for gate in flag.gates} <= {flag.dest for flag in flags if not flag.gates}
    assert all(flag.default == defaults((0, 21))[flag.dest] for flag in flags if flag.dest)


def test_a_probe_gets_the_users_flags_that_bear_on_memory_and_no_others():
    kept = "--swiglu --clip-grad 0 --log-num-zeros-in-grad --no-create-attention-mask-in-dataloader --window-size 8,0"
    dropped = (
        "--lr 1e-4 --train-iters 9 --save x --data-path a b --tokenizer-type Llama2Tokenizer --log-interval 1 "
        "--use-mcore-models --rampup-batch-size 1 1 9 --a-forks-flag --spec my.module spec --te-precision-config-file f"
    )
    assert flags_for_probe(job(f"{dropped} {kept}"), "0.21") == f"{SHAPE} {kept} --vocab-size 1024".split()


@pytest.mark.parametrize(
    ("flags", "version", "installed", "tail"),
    [
        (
            "--num-experts 4 --disable-bias-linear",
            "0.19",
            "0.21",
            "--no-moe-grouped-gemm --moe-token-dispatcher-type allgather",
        ),
        (
            "--num-experts 4 --disable-bias-linear",
            "0.21",
            "0.19",
            "--moe-grouped-gemm --moe-token-dispatcher-type alltoall",
        ),
        ("--num-experts 4 --disable-bias-linear", None, "0.19", ""),
        (
            "--num-experts 4 --disable-bias-linear --moe-token-dispatcher-type alltoall --no-moe-grouped-gemm",
            "0.21",
            "0.19",
            "",
        ),
        ("", "0.14", "0.21", ""),
        (
            "--use-custom-fsdp",
            "0.13",
            "0.21",
            "--megatron-fsdp-main-grads-dtype fp32 --data-parallel-sharding-strategy no_shard "
            "--ckpt-format fsdp_dtensor",
        ),
        ("--transformer-impl local --normalization RMSNorm", None, "0.21", "--no-persist-layer-norm"),
    ],
)
def test_a_probe_gets_what_the_installed_version_needs_spelled_out(flags, version, installed, tail):
    argv = flags_for_probe(job(flags, version), installed)
    assert argv[argv.index("--vocab-size") + 2 :] == tail.split()
    assert "--no-moe-grouped-gemm" not in argv or installed == "0.21"


def test_a_probe_cannot_run_a_feature_that_is_newer_than_its_megatron():
    with pytest.raises(ProbeError, match=r"--rmsnorm-impl needs Megatron 0\.21"):
        flags_for_probe(job("--rmsnorm-impl liger"), "0.19")
    assert "--rmsnorm-impl" not in flags_for_probe(job("--rmsnorm-impl te"), "0.19")
