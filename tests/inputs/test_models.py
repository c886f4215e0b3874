"""Jobs from a Hugging Face config.json, and from the built-in models' names."""

import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from memtwin import estimate, load_job
from memtwin.cli import main
from memtwin.errors import InputError
from memtwin.inputs.hub import built_in_like
from memtwin.inputs.models import MODELS
from memtwin.megatron.readers.families import FAMILIES

SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
SMALL |= {"num_key_value_heads": 2, "vocab_size": 1024}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
MLA = EXPERTS | {"num_key_value_heads": 8, "n_routed_experts": 8, "n_group": 2, "topk_group": 1, "kv_lora_rank": 32}
SHAPES = [
    {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 1000, "n_inner": 384},
    SMALL | {"model_type": "llama", "head_dim": 64, "tie_word_embeddings": True},
    SMALL | {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    SMALL | {"model_type": "mistral"},
    SMALL | {"model_type": "qwen2"},
    SMALL | {"model_type": "qwen3"},
    SMALL | {"model_type": "mixtral"},
    SMALL | EXPERTS | {"model_type": "qwen2_moe", "num_experts": 4, "shared_expert_intermediate_size": 128},
    SMALL | EXPERTS | {"model_type": "qwen3_moe", "num_experts": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    SMALL | MLA | {"model_type": "deepseek_v2", "q_lora_rank": None, "first_k_dense_replace": 1},
    SMALL | MLA | {"model_type": "deepseek_v3", "q_lora_rank": 64},
]
PUBLISHED_CONFIGS = Path(__file__).parents[3] / "shared" / "models"
WITH_TOWER = ("Llama-4", "Qwen3-VL", "Qwen3.5", "gemma-4")
# What the defaults of `transformers` lack, or have that memtwin does not follow.
CHANGES = {
    "deepseek_v2": {"num_experts_per_tok": 6},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "moe_latent_size": 512},
    "gemma4_text": {"hidden_size_per_layer_input": 0},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe_text": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen2_vl_text": {"num_key_value_heads": 8},
}
# Their publishers ship their code, or wrap one of the others.
NOT_IN_TRANSFORMERS = {"kimi_k2": "deepseek_v3", "mimo": "qwen2"}
WRAPPERS = ("qwen2_vl", "qwen2_5_vl")
# Billions of parameters, as the models' publishers state them.
PUBLISHED = {"gpt2-124m": 0.124, "gpt2-1.5b": 1.56, "llama2-7b": 6.74, "llama2-13b": 13.0, "llama2-70b": 69.0}
PUBLISHED |= {"llama3-8b": 8.03, "llama3-70b": 70.6, "llama3.1-405b": 406, "llama3.2-1b": 1.24, "llama3.2-3b": 3.21}
PUBLISHED |= {"mistral-7b": 7.24, "mixtral-8x7b": 46.7, "mixtral-8x22b": 141, "qwen2.5-7b": 7.62, "qwen2.5-72b": 72.7}
PUBLISHED |= {"qwen3-0.6b": 0.596, "qwen3-8b": 8.19, "qwen3-32b": 32.8, "qwen3-30b-a3b": 30.5, "qwen3-235b-a22b": 235}
PUBLISHED |= {"deepseek-v2-lite": 15.7, "deepseek-v2": 236, "deepseek-v3": 671}
PUBLISHED |= {"moonlight-16b-a3b": 16.0, "gpt-oss-20b": 20.9, "gpt-oss-120b": 116.8, "gemma3-1b": 1.0}
PUBLISHED |= {"gemma3-27b": 27.0, "nemotron-h-8b": 8.1, "nemotron3-nano-30b-a3b": 31.6, "minimax-m2.5": 229}
PUBLISHED |= {"nemotron3-super-120b-a12b": 120.6}


def parameters(source, *flags):
    job = load_job(source, flags=["--make-vocab-size-divisible-by", "1", *flags], environ={})
    return estimate(job).ranks[0].parameters


def built_by_transformers(values):
    """The config, and the parameters of its language model. `transformers` builds no MTP layers."""
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    values = {key: value for key, value in values.items() if key not in ("quantization_config", "auto_map")}
    values["model_type"] = NOT_IN_TRANSFORMERS.get(values["model_type"], values["model_type"])
    config = transformers.AutoConfig.for_model(**values)
    with torch.device("meta"):
        try:
            return config, transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        except ValueError:
            # The language model of a vision model, which comes without its output layer.
            decoder = transformers.AutoModel.from_config(config).num_parameters()
    is_tied = getattr(config, "tie_word_embeddings", False)
    return config, decoder if is_tied else decoder + config.vocab_size * config.hidden_size


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in (*NOT_IN_TRANSFORMERS, *WRAPPERS)])
def test_a_familys_default_model_is_that_of_transformers(tmp_path, family):
    config, count = built_by_transformers({"model_type": family, **CHANGES.get(family, {})})
    config.save_pretrained(tmp_path)
    assert parameters(tmp_path) == pytest.approx(count, rel=0.001)
    unsure = {"gemma2": ("--attn-logit-softcapping",), "gemma4_text": ("model_type",)}
    assert load_job(tmp_path).unmodelled == unsure.get(family, ())


@pytest.mark.parametrize("name", [name for name in MODELS if name not in PUBLISHED])
def test_a_built_in_model_is_that_of_transformers(name):
    values = dict(MODELS[name])
    if values["model_type"] == "glm4_moe":
        values["n_routed_experts"] = values.pop("num_experts")
    assert parameters(name) == pytest.approx(built_by_transformers(values)[1], rel=0.001)


@pytest.mark.skipif(not PUBLISHED_CONFIGS.is_dir(), reason="needs the published configs beside the repository")
@pytest.mark.parametrize(
    "path", sorted(PUBLISHED_CONFIGS.glob("*.json")) or [None], ids=lambda path: path and path.stem
)
def test_a_published_config(path):
    values = json.loads(path.read_text())
    if values["model_type"] == "deepseek_v4":
        with pytest.raises(InputError, match=r"DeepSeek-V4.*measure --script"):
            load_job(path)
        return
    language = values.get("text_config", values) | {"tie_word_embeddings": values.get("tie_word_embeddings", False)}
    assert parameters(path) == pytest.approx(built_by_transformers(language)[1], rel=0.001)
    assert load_job(path).unmodelled[:1] == (("vision_config",) if path.name.startswith(WITH_TOWER) else ())


@pytest.mark.parametrize(
    ("name", "depth"),
    [("mimo-7b", "--num-layers 37"), ("glm-4.5", "--num-layers 93"), ("deepseek-v3.2", "--num-layers 62")],
)
def test_an_mtp_depth_is_a_layer_a_projection_and_three_norms(name, depth):
    hidden = MODELS[name]["hidden_size"]
    assert "counts only with --mtp-num-layers 1" in load_job(name).warnings[0]
    assert parameters(name, "--mtp-num-layers", "1") == parameters(name, *depth.split()) + 2 * hidden**2 + 3 * hidden


def test_a_hybrids_mtp_depths_share_their_layers():
    job = load_job("nemotron3-super-120b-a12b", flags=["--num-layers", "3", "--mtp-num-layers", "2"])
    assert (job.settings.hybrid_layer_pattern, job.settings.mtp_use_repeated_layer) == ("MEM/*E/*E", True)


@pytest.mark.parametrize(
    "change",
    [
        {"num_local_experts": 8},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"quantization_config": {"quant_method": "gptq", "bits": 4}},
        {"auto_map": {"AutoModelForCausalLM": "modeling_x.X"}},
        {"add_cross_attention": True},
        {"hidden_act": "relu"},
        {"layer_types": ["full_attention", "mamba", "full_attention", "mamba"]},
        {"vision_config": {"depth": 27}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_key_that_may_change_the_model_is_named(change):
    harmless = {"rope_theta": 1e6, "add_cross_attention": False, "bos_token_id": 1, "anything": None}
    assert load_job(SHAPES[1] | harmless | change).unmodelled == tuple(change)


@pytest.mark.parametrize(
    "shape",
    [*SHAPES, *(MODELS[name] for name in ("llama3-70b", "qwen3-235b-a22b", "deepseek-v3"))],
    ids=lambda shape: shape["model_type"],
)
def test_parameters_are_those_of_transformers(tmp_path, shape):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    config = transformers.AutoConfig.for_model(**shape)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    # Without a query latent, Megatron fuses a norm into the query projection, which the published model lacks.
    norms = shape["num_hidden_layers"] * shape["hidden_size"] if shape.get("q_lora_rank", 1) is None else 0
    assert parameters(tmp_path) == sum(parameter.numel() for parameter in model.parameters()) + norms


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_built_in_model_has_its_published_size(name):
    assert parameters(name) == pytest.approx(PUBLISHED[name] * 1e9, rel=0.004)


@pytest.mark.parametrize("name", ["nemotron3-super-120b-a12b", "qwen3.5-9b", "llama4-maverick", "gpt-oss-20b", "glm-5"])
def test_printed_flags_are_the_same_job_after_a_shell(name):
    printed = CliRunner().invoke(main, ["flags", name, "--", "--seq-length", "8192"]).stdout
    words = shlex.split(printed.replace("\\\n", ""))
    assert load_job(flags=words).settings == load_job(name, flags=["--seq-length", "8192"]).settings


def test_printed_flags_leave_out_what_megatron_lacks():
    result = CliRunner().invoke(main, ["flags", "gemma3-1b", "--json"])
    assert "--post-layernorm" not in json.loads(result.stdout)["flags"]
    assert "only memtwin has them" in result.stderr


def test_names_are_read_loosely_and_a_file_comes_first(write, monkeypatch, tmp_path):
    assert load_job(" Llama-3_8B").settings == load_job("llama3-8b").settings
    with pytest.raises(InputError, match=r"built-in models are .*llama3-70b"):
        load_job("llama3-71b")
    monkeypatch.chdir(tmp_path)
    write(json.dumps(SHAPES[1]), "llama3-8b/config.json")
    assert load_job("llama3-8b").settings.num_layers == 4


def test_what_is_assumed_is_said_and_gives_way_to_flags():
    flags = ["--tensor-model-parallel-size", "2", "--pipeline-model-parallel-size", "4"]
    job = load_job("llama3-8b", flags=flags, world_size=32)
    assert (job.settings.params_dtype, job.parallel.sequence, job.micro_batches) == ("bf16", True, 8)
    assert "--seq-length 4096 --micro-batch-size 1 --use-distributed-optimizer --bf16" in job.warnings[0]
    flags = "--fp16 --seq-length 32768 --micro-batch-size 2 --use-distributed-optimizer false"
    job = load_job("llama3-8b", flags=flags.split(), megatron_version="0.19")
    assert (job.settings.params_dtype, job.settings.use_distributed_optimizer, job.warnings) == ("fp16", False, ())


def test_a_model_cut_in_depth_keeps_its_dense_layers():
    assert load_job("deepseek-v3", flags=["--num-layers", "5"]).settings.moe_layer_freq == (0, 0, 0, 1, 1)
    assert load_job("llama4-maverick", flags=["--num-layers", "3"]).settings.moe_layer_freq == (0, 1, 0)


def test_the_assumed_batch_suits_the_gpus_that_experts_need():
    flags = ["--pipeline-model-parallel-size", "4", "--expert-model-parallel-size", "8"]
    job = load_job("mixtral-8x7b", flags=flags)
    assert (job.world_size, job.micro_batches) == (32, 8)


def test_a_sliding_window_counts_only_where_the_sequence_is_longer(read):
    config = json.dumps(SHAPES[3] | {"sliding_window": 4096})
    assert "--window-size" not in read(config).flags
    assert read(config, "--seq-length 8192").flags["--window-size"] == ("4095,0",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(read, encoding):
    assert read(json.dumps(SHAPES[1], indent=2).replace("\n", "\r\n").encode(encoding)) == read(json.dumps(SHAPES[1]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(SHAPES[1] | {"model_type": "t5"}), "model_type 't5'. memtwin reads gpt2, llama"),
        (json.dumps(SHAPES[1] | {"vocab_size": None}), "has no vocab_size. Add --vocab-size"),
        (json.dumps(SHAPES[1] | {"hidden_size": 25.6}), "--hidden-size must be a whole number"),
        (json.dumps(SHAPES[1] | {"tie_word_embeddings": "no"}), "tie_word_embeddings .* true or false"),
        (json.dumps(SHAPES[8] | {"decoder_sparse_step": 0}), "decoder_sparse_step .* from 1 up"),
        (json.dumps(SHAPES[1])[:-9], "not valid JSON.*cut off"),
        ('{"a":' * 50_000, "nested too deeply"),
        ('{"hidden_size": 8}', "nor the model_type"),
    ],
    ids=range(8),
)
def test_a_bad_config_is_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    "name",
    ["google/gemma-3-27b-it", "meta-llama/Llama-4-Maverick-17B-128E-Instruct", "nvidia/Nemotron-H-8B-Base-8K"],
)
def test_a_publishers_name_finds_the_built_in_model(name):
    assert built_in_like(name) in MODELS


def test_alternating_windows_cannot_use_ring_attention():
    with pytest.raises(InputError, match="a2a or all_gather"):
        load_job("gemma3-1b", flags=["--context-parallel-size", "2"], world_size=2, environ={})
