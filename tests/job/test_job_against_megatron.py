"""Holds the flag table, the defaults, the derived settings and the refusals against the installed Megatron."""

import dataclasses
import json
import random
import re
import subprocess
import sys
from importlib.metadata import version as installed_version
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import pytest

from memtwin.errors import InputError
from memtwin.megatron.job import Job
from memtwin.megatron.job.flags import defaults, flag_table
from memtwin.megatron.job.probe_flags import flags_for_probe, flags_that_the_twin_ignores
from memtwin.megatron.job.refused import REFUSED
from memtwin.megatron.job.versions import parse_version
from memtwin.megatron.load import load_job

pytestmark = pytest.mark.probe

SEEDS = range(1900)
OWN_SETTINGS = ("mtp_stage", "expert_imbalance", "packs_sequences")
SMALL = "--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32"
SMALL += " --micro-batch-size 1 --vocab-size 1000 --bf16"

# Megatron gets to these only when it builds the model and optimizer or runs a step, which the oracle cannot do.
REFUSED_LATER = re.compile(
    "gives each rank .* micro-batches|--microbatch-group-size.* must be at least|^--ffn-hidden-size|^--padded-vocab"
    "|^With --sequence-parallel|^--context-parallel-size .* (cannot be used|needs fused)|no fp32 kernel|a2a splits"
    "|^--num-distributed-optimizer-instances|^--transformer-impl local cannot|^The QKV width"
    "|uniform needs --recompute-num-layers 1|^--num-attention-heads .* --num-query-groups"
    "|^--use-precision-aware-optimizer needs --use-distributed-optimizer|^Megatron fails on"
    "|^--world-size .* --expert-tensor|^--use-tp-pp-dp-mapping|^--moe-ffn-hidden-size|^--moe-shared-expert-intermediate"
    "|^--num-experts with .* needs --sequence-parallel|^--moe-layer-freq has|^--moe-router-topk .* at most|for DeepEP"
    "|^--is-hybrid-model needs|^--qk-l2-norm cannot"
    "|flex needs --bf16|sinkhorn takes no|cannot be used with --num-distributed-optimizer-instances"
)

# (flags to choose from, how often a job has one of them)
OPTIONS = [
    (["--bf16"] * 5 + ["--fp16"], 0.9),
    (["--fp16"], 0.01),
    (["--tensor-model-parallel-size 2"] * 4 + [f"--tensor-model-parallel-size {n}" for n in (3, 4, 8)], 0.5),
    (["--context-parallel-size 2"] * 5 + ["--context-parallel-size 3", "--context-parallel-size 4"], 0.2),
    ([f"--cp-comm-type {kind}" for kind in ("p2p", "a2a", "all_gather", "p2p a2a")], 0.2),
    ([f"--group-query-attention --num-query-groups {n}" for n in (1, 2, 4, 4, 3, 8)], 0.4),
    (["--group-query-attention"], 0.02),
    (["--swiglu", "--swiglu", "--squared-relu", "--squared-relu --no-bias-gelu-fusion"], 0.5),
    (["--squared-relu"], 0.01),
    (["--ffn-hidden-size 384", "--kv-channels 24", "--hidden-size 200", "--hidden-size 100", "--seq-length 130"], 0.3),
    ([f"--position-embedding-type {kind}" for kind in ("rope", "rope", "none", "learned_absolute")], 0.6),
    (["--use-rotary-position-embeddings", "--no-position-embedding", "--max-position-embeddings 64"], 0.1),
    (["--make-vocab-size-divisible-by 7", "--padded-vocab-size 1536", "--vocab-size 1024"], 0.4),
    (["--transformer-impl local", "--normalization RMSNorm", "--rotary-percent 0.5", "--hidden-dropout 0"], 0.5),
    ([f"--attention-backend {name}" for name in ("flash", "fused", "unfused", "auto")], 0.3),
    (["--recompute-activations", "--recompute-granularity selective"], 0.2),
    ([f"--recompute-modules {names}" for names in ("mlp", "core_attn layernorm", "moe_act", "mla_up_proj", "x")], 0.1),
    (
        [f"--recompute-granularity full --recompute-method {m} --recompute-num-layers 2" for m in ("block", "uniform")],
        0.2,
    ),
    (["--recompute-granularity full", "--recompute-method block", "--recompute-num-layers 0"], 0.06),
    (["--use-distributed-optimizer"], 0.75),
    (["--overlap-grad-reduce", "--overlap-grad-reduce --overlap-param-gather"] * 5 + ["--overlap-param-gather"], 0.4),
    (["--use-precision-aware-optimizer"], 0.25),
    (["--main-grads-dtype bf16", "--main-params-dtype fp16", "--exp-avg-dtype fp8", "--exp-avg-sq-dtype bf16"], 0.1),
    (["--ddp-bucket-size 1000", "--ddp-num-buckets 2"] * 3 + ["--ddp-num-buckets 2 --ddp-bucket-size 9"], 0.15),
    (["--num-distributed-optimizer-instances 2", "--expert-model-parallel-size 2", "--clip-grad 0"], 0.06),
    (["--global-batch-size 96"] * 8 + ["--global-batch-size 100", "--global-batch-size 6"], 0.9),
    (["--overlap-param-gather-with-optimizer-step --ckpt-format torch"], 0.04),
]
SPARSE_OPTIONS = [
    (["--num-experts 8 --disable-bias-linear --sequence-parallel"] * 9 + ["--num-experts 6"], 1),
    (["--expert-model-parallel-size 2", "--expert-model-parallel-size 4", "--expert-tensor-parallel-size 1"], 0.5),
    ([f"--moe-layer-freq {text}" for text in ("2", "[0]*2+[1]*10", "([0,1]*6)", "[1]*5")], 0.3),
    ([f"--moe-token-dispatcher-type {kind}" for kind in ("allgather", "alltoall", "flex")], 0.5),
    ([f"--moe-router-topk {n}" for n in (1, 4)] + ["--moe-router-num-groups 4 --moe-router-group-topk 2"], 0.4),
    (["--moe-router-score-function sigmoid", "--moe-router-load-balancing-type sinkhorn"], 0.4),
    (["--moe-shared-expert-intermediate-size 96", "--moe-ffn-hidden-size 96", "--moe-expert-capacity-factor 1"], 0.6),
    (["--multi-latent-attention", "--multi-latent-attention --q-lora-rank 64 --rope-type rope"], 0.3),
    (["--mtp-num-layers 1"], 0.2),
]
RECIPE_OPTIONS = [
    (
        [f"--fp8-format hybrid --fp8-recipe {name}" for name in ("delayed", "tensorwise", "blockwise")]
        + ["--fp8-format hybrid --fp8-param-gather", "--fp8-format e4m3 --first-last-layers-bf16"],
        0.3,
    ),
    (["--optimizer sgd", "--optimizer muon", "--optimizer dist_muon", "--optimizer-cpu-offload"], 0.3),
    (["--cpu-offloading-num-layers 2", "--cpu-offloading-num-layers 12", "--tp-comm-overlap"], 0.3),
    (
        [
            f"--use-megatron-fsdp --ckpt-format fsdp_dtensor {more}"
            for more in ("", "--grad-reduce-in-bf16", "--megatron-fsdp-main-grads-dtype fp32")
        ],
        0.2,
    ),
]
"""The switches of these features are left out of the others' pool, where they would have most jobs refused."""
RECIPE_SWITCHES = re.compile(
    "fsdp|offload|cuda-graph|tp-comm|fp8|fp4|sft|inter-document|op-fuser|overlap-moe|delay-wgrad|meta-device|muon|cpu|last-layers"
    "|is-hybrid|async-save"
)
PIPELINES = [
    "",
    "--num-layers-per-virtual-pipeline-stage {n}",
    "--num-virtual-stages-per-pipeline-rank {n}",
    "--decoder-first-pipeline-num-layers {a}",
    "--decoder-last-pipeline-num-layers {b} --num-virtual-stages-per-pipeline-rank {n}",
    "--decoder-first-pipeline-num-layers {a} --decoder-last-pipeline-num-layers {b}",
    "--num-layers 11 --account-for-embedding-in-pipeline-split --num-virtual-stages-per-pipeline-rank {n}",
    "--num-layers 11 --account-for-loss-in-pipeline-split",
    "--num-layers 10 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split "
    "--num-layers-per-virtual-pipeline-stage {n}",
    "--pipeline-model-parallel-layout {layout}",
]
LAYOUTS = [
    "Et*3|(tt|)*2t*5,L",
    "E|(t*2|)*6L",
    "Et*12L",
    "Et*7|t*5L",
    "Et*7|t*4L",
    "tEt*5|t*6L",
    "Et*12|mL",
    "Et*12||L|",
]


class Trial(NamedTuple):
    argv: list[str]
    job: Job | None
    error: str
    megatron: dict


def random_job(seed):
    """(argv, world size): a job near the valid ones, so that those refused mostly are for a single reason."""
    rng = random.Random(seed)
    words = ["--num-layers 12 --hidden-size 192 --num-attention-heads 8 --seq-length 128"]
    words += ["--max-position-embeddings 256 --vocab-size 1001", f"--micro-batch-size {rng.choice([1, 2])}"]
    words += [rng.choice(options) for options, share in OPTIONS if rng.random() < share]
    sparse = 1000 <= seed < 1500
    words += [rng.choice(options) for options, share in RECIPE_OPTIONS if seed >= 1500 and rng.random() < share]
    words += [rng.choice(options) for options, share in SPARSE_OPTIONS if sparse and rng.random() < share]
    words.append(f"--pipeline-model-parallel-size {rng.choice([1, 2, 2, 3, 4, 4])}")
    for split in rng.choices(PIPELINES, weights=[10] + [1] * (len(PIPELINES) - 1), k=2 if rng.random() < 0.1 else 1):
        a, b = rng.choices([2, 3, 4, 6], k=2)
        words.append(split.format(n=rng.choice([1, 2, 3]), a=a, b=b, layout=rng.choice(LAYOUTS)))
    chosen = " ".join(options[0] for options, _ in OPTIONS) + " ".join(PIPELINES)
    switches = [name for name, flag in flag_table().items() if flag.effect != "unmodelled" and flag.is_switch]
    switches = [name for name in switches if sparse or not flag_table()[name].gates]
    # Megatron looks for TE for the first of these, and folds the second into other settings after `args` is final.
    switches = [name for name in switches if name not in ("--moe-permute-fusion", "--moe-layer-recompute")]
    switches = [name for name in switches if not RECIPE_SWITCHES.search(name)]
    # memtwin reads these only where their feature is on.
    switches = [name for name in switches if not re.search("dsa-indexer|repeated-layer", name)]
    series = parse_version(installed_version("megatron-core"))
    switches = [name for name in switches if flag_table()[name].versions.covers(series)]
    words += [name for name in switches if name not in chosen.split() and rng.random() < 0.03]

    argv = " ".join(words).split()
    given = dict(pairwise(argv))
    world_size = rng.choice([1, 2, 4])
    for kind in ("tensor-model", "pipeline-model", "context"):
        world_size *= int(given.get(f"--{kind}-parallel-size", 1))
    return argv, world_size + (rng.random() < 0.02)


def try_job(argv, world_size, version):
    try:
        return load_job(flags=argv, world_size=world_size, megatron_version=version, environ={}), ""
    except InputError as error:
        return None, str(error)


@pytest.fixture(scope="module")
def version():
    return installed_version("megatron-core")


@pytest.fixture(scope="module")
def oracle(version, tmp_path_factory):
    """Megatron's flags, and its answers: to the random jobs, to their probe flags, and to jobs of other versions."""
    questions = {("given", seed): random_job(seed) for seed in SEEDS}
    for seed in SEEDS[::4]:
        if job := try_job(*questions["given", seed], version)[0]:
            ignored = [word for words in flags_that_the_twin_ignores(job, version) for word in words]
            questions["probe", seed] = [*ignored, *flags_for_probe(job, version)], job.world_size
    for other in ("0.17", "0.19", "0.21"):
        flags = f"{SMALL} --vocab-size 1024 --tokenizer-type NullTokenizer --num-experts 4 --disable-bias-linear"
        job = load_job(flags=flags.split(), megatron_version=other, environ={})
        questions["version", other] = flags_for_probe(job, version), 1

    folder = tmp_path_factory.mktemp("oracle")
    (folder / "questions.json").write_text(json.dumps(list(questions.values())))
    script = Path(__file__).with_name("megatron_oracle.py")
    command = [sys.executable, script, folder / "questions.json", folder / "answers.json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads((folder / "answers.json").read_text())
    return result["flags"], dict(zip(questions, result["answers"], strict=True))


@pytest.fixture(scope="module")
def parser(oracle):
    return oracle[0]


@pytest.fixture(scope="module")
def answers(oracle):
    return oracle[1]


@pytest.fixture(scope="module")
def trials(answers, version):
    jobs = {seed: random_job(seed) for seed in SEEDS}
    return [Trial(argv, *try_job(argv, size, version), answers["given", seed]) for seed, (argv, size) in jobs.items()]


def as_json(value):
    return json.loads(json.dumps(value))


def as_list(value):
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def builds_every_layer(answer):
    """Megatron lets some impossible uneven splits through, and then builds another model than the one asked for."""
    counts = [count for stage in answer["layers"] for count in stage]
    return min(counts) >= 0 and sum(counts) == answer["args"]["num_layers"]


def test_every_flag_of_megatron_is_classed(parser):
    assert sorted(parser.keys() - flag_table().keys() - REFUSED.keys()) == []


def test_the_table_knows_which_flags_this_version_has(parser, version):
    flags = {flag for flag in flag_table().values() if flag.dest}
    wrong = [flag.name for flag in flags if flag.versions.covers(parse_version(version)) != (flag.name in parser)]
    assert wrong == []


def test_kinds_destinations_and_defaults_are_megatrons(parser, version):
    wrong = []
    for name, real in parser.items():
        flag = flag_table().get(name)
        if not flag or not flag.dest or flag.kind == "any":
            continue
        if real["nargs"] == 0:
            kinds = {"on" if real["const"] else "off"}
        elif real["type"] in ("int", "float"):
            kinds = {real["type"] + (real["nargs"] or "")}
        else:
            kinds = {"str" + (real["nargs"] or ""), "layout", "expr", "pair"}
        ours, theirs = as_list(defaults(parse_version(version))[flag.dest]), as_list(real["default"])
        same_default = ours == theirs or (flag.is_switch and (ours, theirs) == ([False], []))
        has_choices = not flag.choices or set(flag.choices) >= set(real["choices"])
        if not (flag.dest == real["dest"] and flag.kind in kinds and same_default and has_choices):
            wrong.append((flag, real))
    assert wrong == []


def test_random_jobs_are_a_mix_of_valid_and_refused(trials):
    assert 0.15 < sum(trial.job is not None for trial in trials) / len(trials) < 0.8


def test_what_megatron_refuses_is_refused(trials):
    """The batch of evaluation says nothing about a training step's memory, so a warning stands for that refusal."""
    missed = [
        (" ".join(argv), megatron["refusal"])
        for argv, job, _, megatron in trials
        if job and "refusal" in megatron
        if not ("eval_global_batch_size" in megatron["refusal"] and "--eval-global-batch-size" in str(job.warnings))
    ]
    assert missed == []


def test_what_megatron_accepts_is_accepted(trials):
    needless = [
        (" ".join(trial.argv), problem)
        for trial in trials
        if "refusal" not in trial.megatron and builds_every_layer(trial.megatron)
        for problem in trial.error.splitlines()
        if not REFUSED_LATER.search(problem)
    ]
    assert needless == []


def test_refusals_name_a_flag_of_the_job(trials):
    for trial in trials:
        if trial.error:
            assert set(re.findall(r"--[\w-]+", trial.error)) & {*trial.argv, "--world-size"}, trial.error


def test_settings_layers_and_sizes_are_megatrons(trials):
    for argv, job, _, megatron in trials:
        if job and "refusal" not in megatron:
            args, settings = megatron["args"], as_json(dataclasses.asdict(job.settings))
            for name in [*OWN_SETTINGS, *(flag.dest for flag in flag_table().values() if flag.dest not in args)]:
                settings.pop(name, None)
            args = args | {
                name: as_list(args[name]) for name in ("moe_router_load_balancing_type", "moe_aux_loss_coeff")
            }
            # Since 0.21, Megatron trades this for the layer-wise optimizer only when it builds the optimizer.
            args["use_distributed_optimizer"] &= args["optimizer"] in ("adam", "sgd")
            if args["optimizer"] == "dist_muon":
                args["optimizer"] = "muon"
            # The others are in Megatron's own types, or under another name in one of its versions.
            names = [
                name
                for name in settings
                if not re.match(
                    "ckpt|eval|no_load|no_save|cuda_graph|quick_geglu|reuse_grad|megatron_fsdp|use_layer|offload_", name
                )
            ]
            assert {name: (settings[name], args[name]) for name in names if settings[name] != args[name]} == {}, argv
            assert as_json(job.layers) == megatron["layers"], argv
            assert job.micro_batches == megatron["micro_batches"], argv
            assert (job.parallel.data, job.parallel.virtual, job.parallel.sequence) == (
                args["data_parallel_size"],
                args["virtual_pipeline_model_parallel_size"] or 1,
                args["sequence_parallel"],
            ), argv


def test_a_probes_flags_mean_what_the_users_did(answers):
    seeds = [seed for kind, seed in answers if kind == "probe"]
    assert len(seeds) > 50
    for seed in seeds:
        probe, given = answers["probe", seed], answers["given", seed]
        if "eval_global_batch_size" in given.get("refusal", ""):
            assert "refusal" not in probe, random_job(seed)
            continue
        added = {name for name, value in probe["args"].items() if value != given["args"][name]}
        # A probe goes through the phases of a checkpoint itself, so Megatron does not get their flags.
        added -= {"finetune", "no_load_optim", "no_save_optim", "dist_ckpt_optim_fully_reshardable"}
        assert added <= {"no_persist_layer_norm", "eval_global_batch_size"}, random_job(seed)


@pytest.mark.parametrize(
    ("other", "grouped", "dispatcher", "vocabulary"),
    [("0.17", False, "allgather", 1152), ("0.19", False, "allgather", 1024), ("0.21", True, "alltoall", 1024)],
)
def test_a_probe_runs_with_the_defaults_of_the_jobs_version(answers, other, grouped, dispatcher, vocabulary):
    args = answers["version", other]["args"]
    got = args["moe_grouped_gemm"], args["moe_token_dispatcher_type"], args["padded_vocab_size"]
    assert got == (grouped, dispatcher, vocabulary)
