"""Jobs from launch scripts. Those in scripts/ were written for these tests, in the styles that are in use."""

from pathlib import Path

import pytest

from memtwin import find_largest, load_job
from memtwin.errors import InputError
from memtwin.megatron.readers.source import read_pasted, read_source

SCRIPTS = Path(__file__).with_name("scripts")
SHAPE = "--num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 128 --max-position-embeddings 128"
TRAIN = f"pretrain_gpt.py {SHAPE} --vocab-size 1000 --micro-batch-size 1"


def script(*lines):
    return "\n".join(["#!/bin/bash", *lines])


def test_optional_arguments_and_quoted_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = load_job(SCRIPTS / "llama_fp8.txt", environ={})
    settings = job.settings
    assert (job.world_size, settings.fp8, settings.fp8_param_gather, settings.padded_vocab_size) == (
        8,
        "hybrid",
        True,
        128256,
    )
    assert (job.unmodelled, job.warnings) == ((), ())
    assert not [*tmp_path.iterdir(), *SCRIPTS.glob("THIS*")]
    assert load_job(read_source(SCRIPTS / "llama_fp8.txt", {}, ["a", "b", "c"])).settings.padded_vocab_size == 256


def test_paths_that_are_not_known_do_not_matter():
    job = load_job(SCRIPTS / "gpt3.txt", flags=["--vocab-size", "50257"], world_size=1024, environ={})
    assert (job.parallel.tensor, job.parallel.pipeline, job.unmodelled, bool(job.settings.load)) == (8, 16, (), True)


def test_a_command_in_a_text_in_a_here_document():
    path, flags = SCRIPTS / "deepseek_sbatch.txt", ["--vocab-size", "129280"]
    with pytest.raises(InputError, match=r"your_nodes x your_tasks.*Add --world-size"):
        load_job(path, flags=flags, environ={})
    job = load_job(path, flags=flags, world_size=256, environ={"EP": "64"})
    assert (job.parallel.expert, job.settings.use_megatron_fsdp, sum(job.settings.moe_layer_freq)) == (64, True, 58)
    assert (job.unmodelled, job.env["PYTORCH_CUDA_ALLOC_CONF"]) == ((), "expandable_segments:True")
    assert job.warnings[0].endswith("from your shell: EP.")


@pytest.mark.parametrize(
    "lines",
    [
        ["#SBATCH -N 2", "#SBATCH --ntasks-per-node=4  # one for each GPU", f"srun python {TRAIN}"],
        [
            "#SBATCH --nodes 2",
            "#SBATCH --gres=gpu:h100:4",
            f"srun torchrun --nnodes $SLURM_NNODES --nproc-per-node gpu {TRAIN}",
        ],
        [
            "#SBATCH --nodes=4",
            f"srun bash -c 'torchrun --nnodes=$SLURM_NNODES --node-rank $SLURM_NODEID --nproc 2 {TRAIN}'",
        ],
        ["cat > job.sh <<EOF", "#SBATCH --ntasks=8", f"srun python {TRAIN}", "EOF", "sbatch job.sh"],
        [
            f"main() {{ torchrun --nproc_per_node $1 {TRAIN}; }}",
            'if [ "$RANK" = 0 ]; then main 8 | tee a; else main 8; fi',
        ],
        [
            f"python tools/convert.py {SHAPE}",
            f'RUN="torchrun --nproc_per_node 8 {TRAIN} $LATER"',
            "LATER=1",
            "eval $RUN",
        ],
        ["A='--lr 1'", 'if [ -d out ]; then A="$A --seed 1"; fi', f'torchrun --nproc_per_node 8 {TRAIN} $A "$@"'],
        [
            "if [ -d data ]; then N=8; else echo none; exit 1; fi",
            f"torchrun --nproc_per_node $N {TRAIN} `# --fp16` --bf16",
        ],
        ["while true; do case $1 in -v) V+=x; shift;; *) break;; esac; done", f"torchrun --nproc_per_node 8 {TRAIN}"],
        ["source ~/.bashrc", ". /opt/env.sh", f"torchrun --nproc_per_node 8 --master_port ${{PORT:-1}} {TRAIN}"],
    ],
    ids=range(10),
)
def test_ways_to_start_eight_ranks(read, lines):
    job = read(script(*lines))
    assert (job.world_size, job.settings.num_layers, job.unmodelled) == (8, 4, ())


@pytest.mark.parametrize(
    ("lines", "message", "supplied"),
    [
        (
            ["B=$(python pick.py)", "G=$((B * 8))", f"python {TRAIN} --global-batch-size $G"],
            r"line 2: \$B holds `\$\(python",
            "--global-batch-size 8",
        ),
        (
            ["T=$2", f"python {TRAIN} --tensor-model-parallel-size $T"],
            r"line 2: \$T holds \$2.*--script-args",
            "--tensor-model-parallel-size 2",
        ),
        (
            ["A=--lr=1", "[ -f big ] && A+=' --bf16'", f"python {TRAIN} $A"],
            r"line 3: \$A depends on `\[ -f big \]`",
            "--bf16 false",
        ),
        (
            ["case $1 in a) L=2;; b) L=4;; esac", f"python {TRAIN} --num-layers $L"],
            r"line 2: \$L depends on `\$1`",
            "--num-layers 2",
        ),
        (["if false; then K=2; fi", f"python {TRAIN} --kv-channels $K"], r"line 3: \$K is not set", "--kv-channels 2"),
    ],
    ids=range(5),
)
def test_a_value_that_cannot_be_known_is_asked_for(read, lines, message, supplied):
    with pytest.raises(InputError, match=f"{message}.*Add {supplied.split()[0]}"):
        read(script(*lines))
    assert read(script(*lines), supplied).unmodelled == ()


@pytest.mark.parametrize(
    ("lines", "name", "line"),
    [
        ([f"python {TRAIN} --bf16 $EXTRA"], "$EXTRA", 2),
        (["source site.sh", f"python {TRAIN} --tensor-model-parallel-size ${{TP:-1}}"], "$TP", 2),
        ([f"python {TRAIN} --bf16", f"python {TRAIN}"], "another job", 2),
        ([f"python {TRAIN} \\", "# --lr 1 \\", "--bf16"], "the flags from --bf16 on", 4),
        (["export PYTORCH_CUDA_ALLOC_CONF=$(cat conf)", f"python {TRAIN}"], "PYTORCH_CUDA_ALLOC_CONF", 2),
        (["A=(", "  --use-mup", ")", f"python {TRAIN} ${{A[@]}}"], "--use-mup", 3),
    ],
    ids=range(6),
)
def test_what_makes_a_script_unsure(read, lines, name, line):
    job = read(script(*lines))
    assert job.unmodelled == (name,)
    assert job.places[name].endswith(f"job.txt, line {line}")


def test_a_script_that_starts_another_with_arguments(read, write):
    write(script("#SBATCH -n 8", f"srun python {TRAIN} --num-layers $1 --hidden-size ${{H:-256}}"), "jobs/train.sbatch")
    job = read(script("export H=512", "sbatch -n 4 /cluster/home/jobs/train.sbatch 2"))
    assert (job.world_size, job.settings.num_layers, job.settings.hidden_size) == (4, 2, 512)


def test_pasted_text_opens_nothing_and_takes_nothing_from_the_shell(write, monkeypatch):
    monkeypatch.setenv("L", "8")
    sourced, config = write("L=6", "site.sh"), write('{"model_type": "gpt2"}', "model/config.json")
    monkeypatch.setattr(
        Path,
        "open",
        lambda *args, opened=Path.open, **more: (
            pytest.fail("opened") if args[0] in (sourced, config) else opened(*args, **more)
        ),
    )
    job = load_job(read_pasted(f"source {sourced}\npython {TRAIN} --num-layers ${{L:-2}}"))
    assert (job.settings.num_layers, job.unmodelled) == (2, ("$L",))
    for model in (config.parent, "someone/model"):
        with pytest.raises(InputError, match="not looked up for pasted text"):
            load_job(read_pasted(f"megatron sft --model {model}"))
    assert load_job(read_pasted("Qwen/Qwen3-8B")).settings.num_layers == 36


SWIFT = "NPROC_PER_NODE=4 \\\nmegatron sft --model Qwen/Qwen3-30B-A3B-Base --dataset 'a#5' b --system 'Be brief.' "


def test_ms_swift_has_its_own_defaults(read):
    job = read(
        SWIFT + "--max_length 2047 --sequence_parallel True --tensor_model_parallel_size 2 --save_steps 9 --lr 1e-4"
    )
    settings = job.settings
    assert (job.world_size, job.parallel.expert_tensor, job.unmodelled, settings.lora_rank) == (4, 1, (), None)
    assert (settings.seq_length, settings.global_batch_size, settings.padded_vocab_size) == (2048, 16, 151936)
    assert (settings.attention_backend, settings.recompute_granularity, settings.moe_router_dtype) == (
        "flash",
        "selective",
        "fp32",
    )
    assert settings.cross_entropy_loss_fusion and settings.use_distributed_optimizer and settings.packs_sequences
    assert not settings.apply_rope_fusion


@pytest.mark.parametrize("name", ["tuner_type", "train_type"])
def test_ms_swift_with_lora_and_packing(read, name):
    flags = (
        f"--{name} lora --target_modules linear_qkv linear_fc1 --packing true --max_length 8192 --packing_length 4096"
    )
    settings = read(
        f"{SWIFT}{flags} --recompute_granularity none --no_save_optim true --moe_grouped_gemm false"
    ).settings
    assert (settings.lora_rank, settings.lora_dropout, settings.lora_expert_adapters) == (8, 0.05, "each")
    assert (settings.lora_target_modules, settings.seq_length) == (("linear_qkv", "linear_fc1"), 4096)
    assert (settings.recompute_granularity, settings.no_save_optim, settings.moe_grouped_gemm) == (None, True, False)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("--system", "--modules_to_save output_layer --system", "--modules_to_save"),
        ("--system", "--task_type seq_cls --system", "--task_type"),
        ("--system", "--tuner_type lora --target_modules all-linear all-router --system", "all-router"),
        ("sft", "rlhf", "megatron rlhf"),
    ],
)
def test_what_ms_swift_does_beyond_the_twin_is_unsure(read, old, new, name):
    assert read(SWIFT.replace(old, new)).unmodelled == (name,)


def test_slime_with_its_sourced_model_and_token_budget():
    job = load_job(SCRIPTS / "slime_sft.txt", environ={})
    settings = job.settings
    assert (job.world_size, settings.seq_length, settings.micro_batch_size, settings.moe_layer_freq) == (
        8,
        8192,
        1,
        (0, 1, 1, 1),
    )
    assert (job.unmodelled, settings.params_dtype, settings.packs_sequences) == ((), "bf16", True)
    assert job.env == {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.mark.parametrize(("flag", "why"), [("--colocate", "inference engine"), ("--use-kl-loss", "reference model")])
def test_slime_beside_an_engine_or_a_reference_model_is_unsure(read, write, flag, why):
    write((SCRIPTS / "models" / "small.txt").read_text(), "models/small.txt")
    job = read((SCRIPTS / "slime_sft.txt").read_text().replace("--debug-train-only", flag))
    assert job.unmodelled == (flag,)
    assert why in job.warnings[0]


@pytest.mark.parametrize(
    "flags", ["--max_length 8192", "--train_type full", "--model Qwen/Qwen3-8B", "--packing true", "--seq-length 512"]
)
def test_ms_swifts_own_flags_override_its_script(read, flags):
    script = f"{SWIFT} --train_type lora --max_length 2048"
    job, edited = read(script, flags), read(f"{script} {flags.replace('seq-', 'max_')}")
    assert (job.settings, job.warnings, job.unmodelled) == (edited.settings, edited.warnings, ())
    assert (job.settings, job.warnings) != (read(script).settings, read(script).warnings)


def test_an_override_is_not_blamed_on_the_script(read):
    job = read(f"{SWIFT} --lora_bias none --max_length $(pick)", "--lora_bias all --max_length 64")
    assert job.unmodelled == ("--lora_bias",) and "line" not in f"{job.warnings} {job.places}"


def test_slimes_own_flags_override_its_script():
    flags = ["--max-tokens-per-gpu", "1024", "--actor-num-nodes", "2", "--context-parallel-size", "2"]
    job = load_job(SCRIPTS / "slime_sft.txt", flags=flags, environ={})
    assert (job.settings.seq_length, job.world_size, job.unmodelled) == (2048, 16, ())
    found = find_largest(job, "seq-length")
    assert found.flags == ("--max-tokens-per-gpu", str(found.value // 2))


@pytest.mark.parametrize("flags", ["--max_length", "--packing true --packing_length"])
def test_the_longest_sequence_is_given_in_ms_swifts_flag(read, flags):
    found = find_largest(read(f"{SWIFT} --model Qwen/Qwen3-0.6B {flags} 64"), "seq-length")
    assert found.flags == (flags.split()[-1], str(found.value))
