"""The twin's shards and tables against DeepSpeed's own, for models and layouts that need not be able to train."""

import gc
import inspect
import multiprocessing
import os
import re
from collections import Counter
from functools import cache
from importlib.metadata import version
from types import SimpleNamespace
from unittest import mock

import pytest

from memtwin.deepspeed.families import FAMILIES
from memtwin.deepspeed.keys import keys_of
from memtwin.deepspeed.layouts import Dealer, fused
from memtwin.deepspeed.releases import KEYS_REMOVED, KEYS_SINCE, WHOLE_HEADS, release
from memtwin.deepspeed.sharding import Sharder

pytestmark = [pytest.mark.deepspeed, pytest.mark.filterwarnings("ignore::DeprecationWarning")]

LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "moe_intermediate_size": 32, "n_routed_experts": 4}
LATENT |= {"num_key_value_heads": 8, "num_experts_per_tok": 2, "first_k_dense_replace": 1}
CHATGLM = {"num_key_value_heads": None, "multi_query_attention": True, "multi_query_group_num": 2, "add_qkv_bias": True}
SHAPED = [
    {"patterns": [".*qkv_proj"], "shape": [[64, 32, 32], -1]},
    {"patterns": [r".*\.1\.mlp\.down_proj"], "partition_type": "row", "shape": [-1, [96, 64]]},
    {"patterns": [".*gate_up_proj"], "shape": [2, -1, 64], "model_types": ["llama"]},
    {"patterns": [".*embed_tokens"]},
]
REMOTE = ("chatglm", "qwen", "yuan", "baichuan")
MODELS = {
    "deepseek_v2": ("deepseek_v2", LATENT, {"preset_model": "deepseek_v2"}),
    "phi3": ("phi3", {"num_key_value_heads": 8}, {"preset_model": "phi3"}),
    "shaped": ("phi3", {}, {"partition_config": {"layer_specs": SHAPED}}),
    "chatglm-preset": ("chatglm", {"num_key_value_heads": 8}, {"preset_model": "chatglm"}),
    "mixtral": ("mixtral", {}, {}),
    "qwen3": ("qwen3", {"head_dim": 8}, {}),
    "gpt_neox": ("gpt_neox", {}, {}),
    "codegen": ("codegen", {"rotary_dim": 8}, {}),
    "bloom": ("bloom", {}, {}),
    "mpt": ("mpt", {}, {}),
    "gpt_bigcode": ("gpt_bigcode", {}, {}),
    "chatglm": ("chatglm", CHATGLM, {}),
    "qwen": ("qwen", {"num_key_value_heads": 8}, {}),
    "falcon": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}, {}),
    "falcon-one-kv-head": ("falcon", {}, {}),
    "baichuan": ("baichuan", {"num_key_value_heads": 8}, {}),
    "yuan": ("yuan", {"num_key_value_heads": 8}, {}),
}


@pytest.fixture(scope="module")
def apart():
    """Runs a function in a fork, since DeepSpeed's groups and settings are global."""
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu", LOCAL_RANK="0"):
        import memtwin.probes.deepspeed.step  # noqa: F401

        gc.freeze()

        def run(function, *args):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                return pool.apply_async(function, args).get(120)

        yield run


@cache
def class_named(name):
    """DeepSpeed knows a layout by the name of its block's class."""
    from torch import nn

    return type(name, (nn.Module,), {"split_size": 64})


def stand_in(module):
    """For a model whose code is not in `transformers`. It has the twin's layers, so it checks the cuts alone."""
    from torch import nn, zeros

    match module.type, module.shapes:
        case "Linear", ((outputs, inputs), *bias):
            return nn.Linear(inputs, outputs, bool(bias))
        case "Embedding", (shape,):
            return nn.Embedding(*shape)
    built = nn.ModuleList() if module.type == "ModuleList" else class_named(module.type)()
    for name, shape in zip(("weight", "bias"), module.shapes, strict=False):
        built.register_parameter(name, nn.Parameter(zeros(shape)))
    for child in module.children:
        for name in child.names():
            built.add_module(name, stand_in(child))
    return built


def real_shapes(job, rank):
    import deepspeed

    from memtwin.probes.deepspeed import group
    from memtwin.probes.huggingface.model import build

    with group.joined(rank, job.world_size, real=False):
        if job.model.family in REMOTE:
            model = stand_in(job.model.tree)
            model.config = SimpleNamespace(**{key: value for key, value in job.hf_config.items() if value is not None})
        else:
            model = build(job.hf_config, "fp32", "eager", 4)
        deepspeed.initialize(model=model, config=dict(job.ds_config))
    return Counter((name.rpartition(".")[0], tuple(weight.shape)) for name, weight in model.named_parameters())


@pytest.mark.parametrize("name", MODELS)
def test_every_parameter_has_its_real_shape(apart, deepspeed_job, name):
    from memtwin.probes.huggingface.model import model_class

    stack = " ".join(f"--{package}-version {version(package)}" for package in ("deepspeed", "transformers"))
    job = deepspeed_job(*MODELS[name], flags=stack)
    if job.model.family not in REMOTE:
        model_class(job.hf_config)
    (tree,) = Sharder(job, [1]).trees()
    shapes = Counter((path, shape) for path, module in tree.each() for shape in module.shapes[module.tied :])
    assert tree != job.model.tree
    assert shapes == apart(real_shapes, job, 1)


LAYOUTS = [
    ("bloom", "BloomBlock", 192, 8),
    ("glm", "GLMBlock", 192, 8),
    ("glm", "GLMBlock", 96, 2),
    ("qwen", "QWenBlock", 192, 8),
    ("codegen", "CodeGenBlock", 192, 8),
    ("bigcode", "GPTBigCodeBlock", 80, 8),
    ("phi3", "Phi3DecoderLayer", 128, 4),
    ("shared_qk", "", 64, 8),
    ("chunked", "", 320, 8),
]


def real_cuts():
    """For each layout: rank 1's shard, the new storage behind it, and the peak of new storage, all in rows."""
    import deepspeed
    import torch
    from deepspeed.module_inject import fusedqkv_utils, layers, tp_shard

    from memtwin.probes.deepspeed import group
    from memtwin.probes.huggingface.meter import StorageMeter

    cuts = []
    with group.joined(1, 2, real=False):
        deepspeed.init_distributed("gloo")
        for layout, block, rows, kv_heads in LAYOUTS:
            meta = []
            if "meta" in inspect.signature(fusedqkv_utils.prepare_tp_fused_qkvw).parameters:
                meta = [tp_shard.AutoTPMeta(kv_heads, 8, 64)]
            else:
                tp_shard.set_num_kv_heads(kv_heads), tp_shard.set_num_attention_heads(8)
                tp_shard.set_n_embd(64), tp_shard.set_tp_grain_size(1)
            weight, owner = torch.zeros(rows, 64), type(block, (torch.nn.Module,), {"attn": mock.Mock(split_size=64)})()
            with StorageMeter() as meter:
                if layout == "shared_qk":
                    shard = fusedqkv_utils.shard_value_with_share_qk(weight, None, 1, 2, True, *meta)[0]
                elif layout != "chunked":
                    shard = fusedqkv_utils.prepare_tp_fused_qkvw(owner, weight, 2, 1, *meta)
                elif hasattr(layers, "_subparam_shard_widths"):
                    widths = layers._subparam_shard_widths((160, 160), 2, *meta, "mlp")
                    shard = layers._partition_logical_tensor(weight, 0, 2, 1, widths, (160, 160))
                else:
                    shard = fusedqkv_utils.shard_chunk_mlp(weight, None, 1, 2)[0]
            cuts.append((len(shard), meter.allocated() // 256, meter.peak() // 256))
    return cuts


def test_each_fused_layout_costs_what_its_real_function_does(apart):
    older = release(version("deepspeed")) < WHOLE_HEADS
    cuts = [fused(layout, rows, 64, 8, Dealer(2, kv_heads, 1, older), 1) for layout, _, rows, kv_heads in LAYOUTS]
    assert cuts == apart(real_cuts)


@pytest.mark.usefixtures("apart")
def test_every_block_with_a_fused_layout_is_a_familys(deepspeed_job):
    from deepspeed.module_inject import fusedqkv_utils

    named = set(re.findall(r"""['"](\w*(?:Block|Layer))['"]: ['"]\w+type['"]""", inspect.getsource(fusedqkv_utils)))
    jobs = [deepspeed_job(family, {"num_key_value_heads": 8}) for family in FAMILIES]
    ours = {module.type.lower() for job in jobs for _, module, _ in job.model.tree.walk()}
    # Baichuan 7B calls its block DecoderLayer, and 13B BaichuanLayer.
    assert "baichuandecoderlayer" in ours
    assert {name for name in named if name.lower() not in ours} == {"DecoderLayer", "BaichuanLayer"}


class Asked(dict):
    """A config that notes each key that DeepSpeed looks for."""

    def __init__(self, **keys):
        super().__init__(keys)
        self.asked = set()

    def __contains__(self, key):
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key, default=None):
        return self[key] if key in self else default  # noqa: SIM401

    def keys(self):
        return self

    def __copy__(self):
        return self


@pytest.mark.usefixtures("apart")
def test_the_table_has_every_key_of_deepspeeds_config_classes():
    from deepspeed.runtime import config, precision_config
    from deepspeed.runtime.tensor_parallel.config import TPConfig, TPTrainingConfig
    from deepspeed.runtime.zero import offload_config
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    installed = release(version("deepspeed"))
    removed = {key for key, since in KEYS_REMOVED.items() if installed >= since}
    absent = removed | {key for key, since in KEYS_SINCE.items() if installed < since}
    refused = {
        *getattr(config, "_REMOVED_TOP_LEVEL_CONFIG_KEYS", ()),
        *getattr(config, "_REMOVED_ZERO_CONFIG_KEYS", ()),
    }
    assert removed == refused
    config.DeepSpeedConfig(top := Asked(train_batch_size=1))
    assert "zero_optimization" in top.asked
    assert top.asked - keys_of("").keys() == set()
    for path, kind in {
        "zero_optimization": DeepSpeedZeroConfig,
        "zero_optimization.offload_optimizer": offload_config.DeepSpeedZeroOffloadOptimizerConfig,
        "zero_optimization.offload_param": offload_config.DeepSpeedZeroOffloadParamConfig,
        "bf16": precision_config.DeepSpeedBF16Config,
        "fp16": precision_config.DeepSpeedFP16Config,
        "tensor_parallel": TPTrainingConfig,
        "tensor_parallel.tp": TPConfig,
        "hybrid_engine": config.HybridEngineConfig,
    }.items():
        fields = {key: field for name, field in kind.model_fields.items() for key in (name, field.alias or name)}
        # The hybrid engine's newer keys are for generation, which is unsure in every release.
        newer = {"enable_cuda_graph", "enable_graph_capture"} - fields.keys()
        assert keys_of(path).keys() - absent - newer == fields.keys(), path
        for key, idle in keys_of(path, "unsure").items():
            if key in fields and not fields[key].default_factory:
                assert fields[key].default in (idle, None), key
