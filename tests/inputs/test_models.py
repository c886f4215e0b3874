"""Jobs from a Hugging Face config.json, and from the built-in models' names."""

import json

import pytest

from memtwin import estimate, load_job
from memtwin.errors import InputError
from memtwin.inputs.models import MODELS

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
# Billions of parameters, as the models' publishers state them.
PUBLISHED = {"gpt2-124m": 0.124, "gpt2-1.5b": 1.56, "llama2-7b": 6.74, "llama2-13b": 13.0, "llama2-70b": 69.0}
PUBLISHED |= {"llama3-8b": 8.03, "llama3-70b": 70.6, "llama3.1-405b": 406, "llama3.2-1b": 1.24, "llama3.2-3b": 3.21}
PUBLISHED |= {"mistral-7b": 7.24, "mixtral-8x7b": 46.7, "mixtral-8x22b": 141, "qwen2.5-7b": 7.62, "qwen2.5-72b": 72.7}
PUBLISHED |= {"qwen3-0.6b": 0.596, "qwen3-8b": 8.19, "qwen3-32b": 32.8, "qwen3-30b-a3b": 30.5, "qwen3-235b-a22b": 235}
PUBLISHED |= {"deepseek-v2-lite": 15.7, "deepseek-v2": 236, "deepseek-v3": 671}


def parameters(source):
    job = load_job(source, flags=["--make-vocab-size-divisible-by", "1"], environ={})
    return estimate(job).ranks[0].parameters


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


@pytest.mark.parametrize("name", MODELS)
def test_a_built_in_model_has_its_published_size(name):
    assert parameters(name) == pytest.approx(PUBLISHED[name] * 1e9, rel=0.004)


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
