"""Jobs from a pasted command."""

import json
import re

import pytest
from click.testing import CliRunner
from sample_logs import VOCABULARY, dump

from memtwin import find_layouts, load_job
from memtwin.cli import main
from memtwin.errors import InputError
from memtwin.megatron.script import load_script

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
        f"cd megatron\nexport A_KEY=x\nsrun -l -N2 {TORCHRUN} {FLAGS} --data-path $DATA --vocab-file '/a b/c' &",
        f"python -m torch.distributed.run --nproc-per-node=8 -m pretrain_gpt {FLAGS} --use-flash-attn",
        f"srun --ntasks=8 python pretrain_gpt.py {FLAGS}",
        f"srun -N 2 --ntasks-per-node 4 python pretrain_gpt.py {FLAGS}",
        f"mpirun -np 8 python pretrain_gpt.py {FLAGS}",
        f"deepspeed --num_gpus 4 --num_nodes=2 pretrain_gpt.py {FLAGS}",
        f"deepspeed --include a:0,1,2,3@b:0,1,2,3 pretrain_gpt.py {FLAGS}",
        f"accelerate launch --num_processes 8 pretrain_gpt.py {FLAGS}",
        f"torchrun --nproc 8 --standalone $PROGRAM {FLAGS}",
        f"docker run --gpus all -v /a:/b image bash -lc '{TORCHRUN} {FLAGS}'",
        f'(base) me@box:~/lm# export A=1\n(base) me@box:~/lm# {TORCHRUN} {FLAGS} --wandb-exp-name "run #3"',
        f"{TORCHRUN} --mock-data > train.log {FLAGS}".replace("--num", "\N{MINUS SIGN}\N{MINUS SIGN}num"),
        f"{TORCHRUN} --data-path <path to data> --tensorboard-dir <DIR>/tb {FLAGS}",
        f"{TORCHRUN} \\\n    {LINES}".replace("\n", " "),
        f"{TORCHRUN} \\\n    {LINES}".replace("\n", "\n\n"),
        f"It doesn't start:\n```\n{TORCHRUN} {FLAGS}\n[rank0]: AssertionError: it's (bad\n```\nWhat's wrong?",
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
    "hidden", ["$MOE_CONFIG", "$(cat flags)", "${MOE[@]}", "--lr 1 $MOE", "--${KIND}", "--swiglu $X"]
)
def test_what_may_hold_flags_is_an_error(read, hidden):
    with pytest.raises(InputError, match=r"line 1: .*\$.* stands among the flags"):
        read(f"{TORCHRUN} {FLAGS} --mock-data {hidden}")


@pytest.mark.parametrize(
    ("extra", "name"),
    [
        ("--num-exprts 8", "--num-exprts"),
        ("--mock-data num-experts", "num-experts"),
        ("...", "..."),
        ("--x false", "--x"),
    ],
)
def test_what_is_not_understood_is_unsure_and_named_with_its_line(run_cli, write, extra, name):
    answer = json.loads(run_cli("estimate", write(f"{TORCHRUN} {FLAGS} \\\n {extra}").name, "--json").stdout)["fit"]
    assert (answer["verdict"], answer["doubts"]) == ("unsure", [f"{name} (job.txt, line 2)"])


def test_a_spelling_is_suggested_only_where_it_is_close_and_a_flag_can_be_dismissed(read):
    assert "Did you mean" not in read(f"{FLAGS} --tp 2").warnings[0]
    assert read(f"{FLAGS} --tp 2", "--tp false").unmodelled == ()


def test_standard_input_and_control_characters(tmp_path):
    text = f"{TORCHRUN} {FLAGS} '--a\x1b]0;title\x07\x9b'"
    result = CliRunner().invoke(main, ["estimate", "-"], input=text, color=True)
    assert "on 8 GPUs" in result.stdout
    assert "standard input, line 1" in result.stderr
    assert not re.search(r"\x1b\]|[\x07\x9b]", result.output)


@pytest.mark.parametrize("flags", ["--deepspeed --zero-stage 1", "--deepspeed_config=ds.json"])
def test_megatron_deepspeed_is_named(read, flags):
    with pytest.raises(InputError, match="Megatron-DeepSpeed"):
        read(f"deepspeed --num_gpus 8 pretrain_gpt.py {FLAGS} {flags}")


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


@pytest.mark.parametrize("form", [repr, lambda words: json.dumps(words, indent=1), "Command '{}' died".format])
def test_a_command_as_python_prints_it(read, form):
    assert read(form(f"{TORCHRUN} {FLAGS}".split())).flags == EXPECTED.flags


def test_another_architecture_reaches_its_own_script(write):
    command = write(f"torchrun --nproc_per_node 2 pretrain_t5.py {FLAGS} --decoder-num-layers 3", "t5.sh")
    for source in (command, write(dump(decoder_num_layers=3) + VOCABULARY)):
        assert load_script(command.with_name("pretrain_t5.py"), source).flags["--decoder-num-layers"] == ("3",)
        with pytest.raises(InputError, match="T5"):
            find_layouts(source)
