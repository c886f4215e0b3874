"""The forms in which people write a job."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from memtwin.errors import InputError
from memtwin.gpus import GPUS
from memtwin.inputs.limits import MAX_FILE_BYTES
from memtwin.megatron.job.probe_flags import flags_for_probe
from memtwin.megatron.load import load_job

RECORDED = Path(__file__).resolve().parents[3] / "shared" / "recorded"

CONFIG = """\
MODEL_ARGS:
  --num-layers: 12
  --hidden-size: 512
  --num-attention-heads: 8
  --seq-length: 1024
  --max-position-embeddings: 1024
  --micro-batch-size: 2
  --global-batch-size: 32
  --vocab-size: 1000
  --bf16: true
"""


@pytest.fixture
def read(tmp_path):
    def read(content=CONFIG, flags=(), **options):
        path = tmp_path / "model_config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_job(path, flags=flags, **{"environ": {}, **options})

    return read


def test_a_file_a_mapping_and_flags_give_the_same_job(read):
    pairs = [line.strip().split(": ") for line in CONFIG.splitlines()[1:]]
    mapping = {"MODEL_ARGS": {name: json.loads(value) for name, value in pairs}, "TEST_TYPE": "regular"}
    argv = [word for pair in pairs for word in pair]
    assert read() == load_job(mapping, environ={}) == load_job(flags=argv, environ={})
    assert read().warnings == read().unmodelled == ()


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("--", ""),
        CONFIG.replace("num-layers", "num_layers"),
        CONFIG.replace("true", "True").replace("512", "'512'").replace(": 12", ": 012  # decimal, as for Megatron"),
        f"---\nENV_VARS:\n{CONFIG}  --swiglu: false\n  --kv-channels: null\nMETRICS: [a, {{b: c}}]\n",
        CONFIG.replace("MODEL_ARGS:", "BASE: &base\n  --fp16: true") + "MODEL_ARGS:\n  --fp16: false\n  <<: *base\n",
    ],
    ids=["bom", "utf-16", "crlf", "no-dashes", "underscores", "scalars", "unset", "merge"],
)
def test_spellings_of_a_file(read, content):
    job = read(content)
    assert (job.settings, job.warnings) == (read().settings, ())


@pytest.mark.parametrize(
    "flags",
    [
        ["--hidden-size=1024", "--swiglu"],
        ["--hidden_size", "1024", "--swiglu", "True"],
        ["--hidden-size 1024", "\\", " ", "--swiglu=true"],
        ["--lr", "1e-4", "\N{EM DASH}hidden-size", "1024", "--seed", "-1", "-swiglu"],
        ["--hidden-size", "64", "--swiglu", "--hidden-size", "1024"],
    ],
)
def test_spellings_of_flags_override_the_file(read, flags):
    job = read(flags=flags)
    assert (job.settings.hidden_size, job.settings.swiglu, job.warnings) == (1024, True, ())


def test_false_turns_off_a_switch_of_the_file(read):
    assert read(flags=["--bf16", "false"]).settings.params_dtype == "fp32"


@pytest.mark.parametrize(
    "value", ["[mlp, layernorm]", "'[mlp layernorm]'", "mlp layernorm", "\n   - mlp\n   - layernorm"]
)
def test_lists(read, value):
    job = read(f"{CONFIG}  --recompute-activations: true\n  --recompute-modules: {value}\n", ["--disable-bias-linear"])
    assert job.settings.recompute_modules == ("mlp", "layernorm")


@pytest.mark.parametrize("value", ["Et*3|(tt|)*2t*5L", r"Et*3\\|\\(tt\\|\\)*2t*5L", "'\"Et*3 | (tt|)*2, t*5L\"'"])
def test_layouts(read, value):
    job = read(f"{CONFIG}  --pipeline-model-parallel-size: 2\n  --pipeline-model-parallel-layout: {value}\n")
    assert job.layers == ((3, 2), (2, 5))


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("--moe-layer-freq: ([0]*3 + [1]*9)", "([0]*3+[1]*9)"),
        (f"--moe-layer-freq: {[0, 1, 1] * 4}", "[0,1,1,0,1,1,0,1,1,0,1,1]"),
        ("--window-size: [128, 0]", "128,0"),
        ("--window-size: (128, 0)", "128,0"),
    ],
)
def test_expressions_reach_megatron_as_one_word(read, line, value):
    assert read(f"{CONFIG}  --num-experts: 4\n  {line}\n", ["--disable-bias-linear"]).flags[line.split(":")[0]] == (
        value,
    )


def test_exponents_and_none(read):
    settings = read(f"{CONFIG}  --hidden-dropout: 1e-2\n  --position-embedding-type: none\n").settings
    assert (settings.hidden_dropout, settings.position_embedding_type) == (0.01, "none")


def test_variables_pass_where_they_do_not_matter(read):
    lines = "  --data-path: ${DIR}/x\n  --train-iters: ${N}\n  --moe-router-topk: ${K}\n"
    assert read(CONFIG + lines).settings == read().settings
    assert read(CONFIG.replace("512", "${H}"), ["--hidden-size", "512"]).settings == read().settings


def test_a_repeated_key_warns_and_the_last_wins(read):
    job = read(f"{CONFIG}  --num-layers: 6\n  --bf16: true\n")
    assert job.settings.num_layers == 6
    assert len(job.warnings) == 1
    assert "line 11: --num-layers" in job.warnings[0]


def test_an_unknown_flag_warns_with_the_nearest_spelling(read):
    assert "Did you mean --sequence-parallel?" in read(flags=["--sequence-paralel"]).warnings[0]
    assert "--masked-softmax-fusion is not" in read(flags=["--masked-softmax-fusion", "false"]).warnings[0]


def test_only_an_unambiguous_prefix_is_completed(read):
    job = read(flags=["--untie", "--recompute"])
    assert job.settings.untie_embeddings_and_output_weights
    assert "read as --untie-embeddings-and-output-weights" in job.warnings[0]
    assert "--recompute is not a flag" in job.warnings[1]


def test_retired_flags(read):
    flags = "--use-mcore-models --use-flash-attn --recompute-activations --use-rotary-position-embeddings"
    job = read(flags=f"{flags} --no-position-embedding --rampup-batch-size 8 8 100".split())
    assert (job.settings.recompute_granularity, job.settings.position_embedding_type) == ("selective", "rope")
    assert job.warnings == job.unmodelled == ()
    assert "--use-megatron-fsdp" in read(flags=["--use-custom-fsdp", "--grad-reduce-in-bf16"]).flags


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("num_layers: 2", "has no MODEL_ARGS"),
        ("#!/bin/bash\ntorchrun pretrain_gpt.py --num-layers 2\n", "lacks --hidden-size"),
        ("MODEL_ARGS:\n  - --bf16\n", "line 1: expected one `name: value`"),
        (CONFIG + "\t--swiglu: true\n", "line 11 is not valid YAML"),
        (CONFIG + "MODEL_ARGS: {}\n", "line 11: a second MODEL_ARGS"),
        (CONFIG + "  --swiglu: {a: b}\n", "line 11: --swiglu must have a value"),
        (CONFIG + "  --swiglu:\n", "--swiglu is a switch"),
        (CONFIG + "  --kv-channels:\n", "--kv-channels needs a value"),
        (CONFIG + "  --kv-channels: [1, 2]\n", "--kv-channels takes one value"),
        (CONFIG + "  --kv-channels: 6.4e1\n", "--kv-channels must be a whole number"),
        (CONFIG + "  --kv-channels: ${HEAD}\n", "--kv-channels .* expands no variables"),
        (CONFIG + "  --clip-grad: nan\n", "--clip-grad must be a number"),
        (CONFIG + "  --normalization: rms\n", "Choose from LayerNorm, RMSNorm"),
        (CONFIG + "  --no-rope-freq: exit()\n", "--no-rope-freq must be a number or a list"),
        (CONFIG + "  --tensor-metrics: [a, --spec, b]\n", "looks like a flag"),
        (CONFIG + "  --batch-size: 4\n", "Use --micro-batch-size"),
        (b"\x80\x00\xff", "Save it as UTF-8"),
        pytest.param(CONFIG + "#" * MAX_FILE_BYTES, "larger than 512 KiB", id="large"),
        pytest.param("MODEL_ARGS:\n" + "- " * 5000, "nested too deeply", id="deep"),
        pytest.param(CONFIG + f"  --kv-channels: {'9' * 400}\n", "beyond the limit", id="huge-number"),
        pytest.param(
            f"A: &a [{'x,' * 1000}]\n{CONFIG}" + "".join(f"  --path-{n}: *a\n" for n in range(300)),
            "values beyond the limit",
            id="aliases",
        ),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "v100"}, "--gpu v100 is not known"),
        ({"gpu_memory": 0}, "--gpu-memory"),
        ({"gpu_memory": float("nan")}, "--gpu-memory"),
        ({"world_size": 0}, "--world-size"),
        ({"world_size": 10**9}, "--world-size"),
        ({"megatron_version": "latest"}, "--megatron-version"),
        ({"flags": ["torchrun", "--bf16"]}, "'torchrun' is not a flag"),
        ({"flags": "--bf16 --swiglu"}, "list of words"),
        ({"flags": ["--bf16"] * 6000}, "beyond the limit"),
    ],
)
def test_a_bad_option_is_refused_with_the_cause(read, options, message):
    with pytest.raises(InputError, match=message):
        read(**options)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*absent\.yaml"):
        load_job(tmp_path / "absent.yaml")


def test_gpu_and_version_options(read):
    assert (read().gpu_memory_bytes, read().megatron_version) == (GPUS["h100"].memory_bytes, None)
    job = read(gpu="A100", gpu_memory=40, megatron_version="core_v0.19.2")
    assert (job.gpu, job.gpu_memory_bytes, job.megatron_version) == ("a100", 40 * 2**30, "0.19")
    assert "nearest" in read(megatron_version="0.99").warnings[0]


def test_only_variables_that_bear_on_memory_are_carried(read):
    shell = {"NVTE_FUSED_ATTN": "1", "NVTE_FLASH_ATTN": "0", "NCCL_ALGO": "Tree", "HOME": "/x"}
    lines = "NVTE_FUSED_ATTN: 0", "CUBLAS_WORKSPACE_CONFIG: :4096:8", "CUDA_DEVICE_MAX_CONNECTIONS: 32"
    lines += "LD_PRELOAD: a.so", "PYTHONPATH: ${HOME}"
    assert read(CONFIG + "\n  ".join(["ENV_VARS:", *lines]), environ=shell).env == {
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
        "CUDA_DEVICE_MAX_CONNECTIONS": "32",
        "NVTE_FLASH_ATTN": "0",
        "NVTE_FUSED_ATTN": "0",
    }


def test_the_shell_is_read_by_default(read, monkeypatch):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert read(environ=None).env["PYTORCH_ALLOC_CONF"] == "expandable_segments:True"
    assert read().env == {}


@pytest.mark.parametrize("line", ["CUBLAS_WORKSPACE_CONFIG: 4096", "NVTE_FUSED_ATTN: ${FUSED}"])
def test_a_bad_variable_is_named(read, line):
    with pytest.raises(InputError, match=line.split(":")[0]):
        read(f"{CONFIG}ENV_VARS:\n  {line}\n")


def test_a_built_in_model_loads_no_other_reader():
    code = "import sys, memtwin.megatron.load as load; load.load_job('llama3-8b')"
    code += "; print(sorted({'yaml', 'torch', 'difflib', 'memtwin.megatron.readers.log'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


@pytest.mark.skipif(not RECORDED.is_dir(), reason="the recorded runs are not beside this checkout")
def test_every_recorded_run_loads():
    for run in json.loads((RECORDED / "index.json").read_text()):
        job = load_job(
            RECORDED / "runs" / run["id"] / "model_config.yaml",
            flags=["--vocab-size", str(run["vocab_size"])],
            world_size=run["world_size"],
            gpu=run["gpu"],
            megatron_version=run["megatron_version"],
            environ={},
        )
        limits = (
            "from the source only",
            "The estimate leaves out",
            "of those phases leave that out",
            "peaks of their own",
        )
        assert [warning for warning in job.warnings if not any(limit in warning for limit in limits)] == [], run["id"]
        assert sum(map(sum, job.layers)) == job.settings.num_layers, run["id"]
        assert not any("$" in word for word in flags_for_probe(job, "0.21")), run["id"]
        if run["group"].startswith("dense"):
            assert job.unmodelled == (), run["id"]
