"""Jobs from a pasted command, and the shell scripts that are turned away."""

import pytest

from memtwin import load_job
from memtwin.errors import InputError

FLAGS = (
    "--num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 128 --max-position-embeddings 128 "
    "--micro-batch-size 2 --vocab-size 1000 --bf16 --swiglu"
)
LINES = FLAGS.replace(" --", " \\\n    --")
TORCHRUN = "torchrun --nproc_per_node 4 --nnodes=2 --master_port 6000 pretrain_gpt.py"
EXPECTED = load_job(flags=FLAGS.split(), world_size=8, environ={})


@pytest.mark.parametrize(
    "text",
    [
        f"{TORCHRUN} {FLAGS}",
        f"{TORCHRUN} \\\n    {LINES}\n",
        f"{TORCHRUN} \\\n    {LINES}\n".replace("\\\n", "\\  # why not\n"),
        f"{TORCHRUN} \\\n    {LINES}\n".replace("\\\n", "\\\n  # --fp16 \\\n"),
        f"{TORCHRUN}\n{LINES}\n".replace("\\", ""),
        f"\ufeff{TORCHRUN} \\ \n{LINES}\n".replace("\n", "\r\n"),
        f"{TORCHRUN} {FLAGS}".upper(),
        f"{TORCHRUN} {FLAGS}".replace(" --", "\u00a0\N{EM DASH}").replace("256", "\u201c256\u201d"),
        f"{TORCHRUN} {FLAGS}".replace("--bf16", "--bf16 true --fp16 False").replace("-size", "_size"),
        f"```bash\n$ {TORCHRUN} {FLAGS} 2>&1 | tee -a train.log\n```",
        f"cd megatron\nexport WANDB_API_KEY=x\nsrun -l -N2 {TORCHRUN} {FLAGS} --data-path $DATA --save '/a b/c' &",
        f"python -m torch.distributed.run --nproc-per-node=8 -m pretrain_gpt {FLAGS} --use-flash-attn",
        f"srun --ntasks=8 python pretrain_gpt.py {FLAGS}",
    ],
)
def test_pasted_forms(read, text):
    job = read(text)
    assert (job.settings, job.world_size, job.warnings) == (EXPECTED.settings, 8, ())


def test_flags_alone_and_a_forks_flag(read):
    job = read(f"{LINES} --patch-tokenizer-kind Qwen", world_size=8)
    assert job.settings == EXPECTED.settings
    assert "--patch-tokenizer-kind is not a flag" in job.warnings[0]


def test_retired_flags_keep_their_meaning(read):
    settings = read(
        f"{FLAGS} --recompute-activations --use-rotary-position-embeddings --no-position-embedding"
    ).settings
    assert (settings.recompute_granularity, settings.position_embedding_type) == ("selective", "rope")


def test_a_layout_is_no_pipe_and_variables_are_kept(read):
    text = f"export NVTE_FUSED_ATTN=1\nCUBLAS_WORKSPACE_CONFIG=:16:8 HF_TOKEN=x {TORCHRUN} {FLAGS}"
    job = read(text + " --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout Et|tttL > log")
    assert (job.layers, job.env) == (((1,), (3,)), {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "NVTE_FUSED_ATTN": "1"})


@pytest.mark.parametrize("launcher", ["torchrun --nnodes $NODES --nproc-per-node 8", "srun python"])
def test_a_launcher_without_numbers_needs_the_world_size(read, launcher):
    with pytest.raises(InputError, match="Add --world-size"):
        read(f"{launcher} pretrain_gpt.py {FLAGS}")
    assert read(f"{launcher} pretrain_gpt.py {FLAGS}", world_size=16).world_size == 16


def test_a_command_that_is_cut_off_says_so(read):
    assert "cut off" in read(f"{TORCHRUN} {LINES} \\\n").warnings[0]
    with pytest.raises(InputError, match="never closed"):
        read(f"{TORCHRUN} {FLAGS} --save '/a")


@pytest.mark.parametrize(
    "head",
    ["#!/bin/bash\ntouch {0}\n", "N=$(touch {0})\n", "ARGS=(\n--bf16)\n", "#SBATCH -N 2\n\n", "\n\n", "touch {0}\n"],
)
def test_a_script_is_not_run_and_the_message_shows_the_line_to_swap(read, tmp_path, head):
    head = head.format(tmp_path / "ran")
    with pytest.raises(InputError) as refusal:
        read(head + 'torchrun "${LAUNCH[@]}" pretrain_gpt.py --use-mcore-models ${MODEL_ARGS[@]}\n')
    message = str(refusal.value)
    assert f"on line {head.count('\n') + 1}" in message
    assert "memtwin estimate --world-size N -- --use-mcore-models ${MODEL_ARGS[@]}" in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("program", ["pretrain_bert.py", "/opt/megatron/pretrain_t5.py", "-m pretrain_retro"])
def test_the_program_of_another_architecture_is_refused(read, program):
    with pytest.raises(InputError, match="another architecture"):
        read(f"torchrun --nproc_per_node 8 {program} {FLAGS}")


@pytest.mark.parametrize(
    ("launch", "message"), [("srun --nodes=4 torchrun", "no --nnodes"), ("torchrun --nnodes $MY_NODES", r"\$MY_NODES")]
)
def test_an_unknown_number_of_nodes_is_not_taken_as_one(read, launch, message):
    with pytest.raises(InputError, match=f"{message}.*Add --world-size"):
        read(f"{launch} --nproc_per_node 8 pretrain_gpt.py {FLAGS}")
