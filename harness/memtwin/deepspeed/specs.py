"""Which layers AutoTP splits, and how: the presets, a user's `partition_config`, and Hugging Face's plans."""

import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from memtwin.deepspeed.releases import GATHERED_OUTPUTS, STRICT_PLANS, Release
from memtwin.deepspeed.tree import Model
from memtwin.errors import InputError
from memtwin.inputs.values import Values

_MAX_PATTERNS = 200
_SAMPLE_NAME = "model.layers.10.block_sparse_moe.experts.10.self_attention.query_key_value.weight"


class Spec(NamedTuple):
    pattern: re.Pattern[str]
    kind: str
    """column, row or skip."""
    shape: tuple[Any, ...] | None = None
    dimension: int = 0
    gathers: bool = False
    key: str = "tensor_parallel.preset_model"
    """What an error names."""


_ATTENTION = {r"self_attn\.o_proj": "row", r"self_attn\.[qkv]_proj": "column"}
_LLAMA = _ATTENTION | {r"mlp\.down_proj": "row", r"mlp\.(up|gate)_proj": "column"}
_BLOOM = {r"self_attention\.dense": "row", r"mlp\.dense_4h_to_h": "row"}
_EXPERTS = r"mlp\.(experts\.\d+|shared_experts)"
PRESETS: Mapping[str, Mapping[str, str | int]] = {
    # A number stands for a column split of that many equal parts.
    "llama": _LLAMA,
    "qwen2": _LLAMA,
    "bloom": _BLOOM | {r"self_attention\.query_key_value": "column", r"mlp\.dense_h_to_4h": "column"},
    "chatglm": {**_BLOOM, r"self_attention\.query_key_value": 3, r"mlp\.dense_h_to_4h": 2},
    "mixtral": _ATTENTION
    | {r"block_sparse_moe\.experts\.\d+\.w2": "row", r"block_sparse_moe\.experts\.\d+\.w[13]": "column"}
    | {r"block_sparse_moe\.gate": "skip"},
    "deepseek_v2": {r"self_attn\.o_proj": "row", r"self_attn\.(q|kv)_b_proj": "column"}
    | {rf"{_EXPERTS}\.down_proj": "row", rf"{_EXPERTS}\.(up|gate)_proj": "column"}
    | {r"(self_attn\.(q_a_proj|kv_a_proj_with_mqa)|mlp\.gate)": "skip"},
    "phi3": {r"self_attn\.o_proj": "row", r"mlp\.down_proj": "row", r"self_attn\.qkv_proj": 3, r"mlp\.gate_up_proj": 2},
}


def preset(name: str) -> list[Spec]:
    specs = []
    for layer, how in PRESETS[name].items():
        pattern = re.compile(rf".*\.{layer}\.weight$")
        specs.append(Spec(pattern, how) if isinstance(how, str) else Spec(pattern, "column", (how, -1)))
    return specs


def custom(partition: Values, family: str) -> list[Spec]:
    """The `layer_specs` of a `partition_config` that apply to this family."""
    listed = partition.content.get("layer_specs", [])
    if not isinstance(listed, list) or len(listed) > _MAX_PATTERNS:
        partition.refuse("layer_specs", f"a list of at most {_MAX_PATTERNS} objects")
    specs = []
    for index, content in enumerate(listed):
        key = f"layer_specs[{index}]"
        entry = Values({key: content}, partition.origin, partition.prefix).section(key)
        kind = entry.choice("partition_type", ("column", "row", "skip"), "column")
        dimension = entry.count("partition_dim", int(kind != "column"), least=0)
        how = kind, _shape(entry, dimension), dimension, entry.switch("gather_output"), entry.name("shape")
        patterns = [_pattern(entry, text) for text in _words(entry, "patterns")]
        if "model_types" not in entry or family in map(str.lower, _words(entry, "model_types") or [family]):
            specs += [Spec(pattern, *how) for pattern in patterns]
    return specs


def _words(entry: Values, key: str) -> list[str]:
    words = entry.content.get(key)
    if not isinstance(words, list) or len(words) > _MAX_PATTERNS or not all(isinstance(word, str) for word in words):
        entry.refuse(key, f"a list of at most {_MAX_PATTERNS} strings")
    return words


def _pattern(entry: Values, text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{entry.name('patterns')}: {text!r:.80} is no regular expression: {error}.") from None
    # A pattern that backtracks without end gives itself away on short names, before it can hang on a real one.
    start = time.thread_time()
    for length in range(len(_SAMPLE_NAME)):
        pattern.match(_SAMPLE_NAME[:length])
        if time.thread_time() - start > 0.2:
            raise InputError(f"{entry.name('patterns')}: {text!r:.80} takes too long to match. Nest fewer repeats.")
    return pattern


def _shape(entry: Values, dimension: int) -> tuple[Any, ...] | None:
    if "shape" not in entry:
        return None
    shape = entry.content["shape"]

    def is_size(size: object, index: int) -> bool:
        if isinstance(size, list):
            return index == dimension and bool(size) and all(type(part) is int and part > 0 for part in size)
        return type(size) is int and (size > 0 or size == -1)

    if not isinstance(shape, list) or not all(is_size(size, index) for index, size in enumerate(shape)):
        entry.refuse("shape", "a list of sizes or -1, with a list of unequal parts only at partition_dim")
    if dimension >= len(shape):
        raise InputError(f"{entry.name('partition_dim')} is {dimension}, and the shape has {len(shape)} dimensions.")
    return tuple(tuple(size) if isinstance(size, list) else size for size in shape)


def _styles(columns: str, rows: str, column: str = "colwise", row: str = "rowwise") -> dict[str, str]:
    return dict.fromkeys(columns.split(), column) | dict.fromkeys(rows.split(), row)


def base_plan(model: Model) -> dict[str, str]:
    """The config's `base_model_tp_plan`, without the layer's number in front."""
    if "base_model_tp_plan" in model.config.content:
        given = model.config.section("base_model_tp_plan").content
        if len(given) > _MAX_PATTERNS:
            model.config.refuse("base_model_tp_plan", f"at most {_MAX_PATTERNS} patterns")
        return {name: str(style).lower() for name, style in given.items()}
    new = model.transformers_5
    attention = _styles("self_attn.q_proj self_attn.k_proj self_attn.v_proj", "self_attn.o_proj")
    mlp = _styles("mlp.gate_proj mlp.up_proj", "mlp.down_proj")
    whole = ("colwise_gather_output", "rowwise_split_input") if new else ("colwise_rep", "rowwise_rep")
    chunked = _styles("mlp.gate_up_proj", "mlp.down_proj", *whole)
    experts = _styles("experts.*.w1 experts.*.w3", "experts.*.w2") | {"block_sparse_moe.gate": "colwise_rep"}
    latent = _styles("self_attn.q_proj self_attn.q_b_proj self_attn.kv_b_proj", "self_attn.o_proj") | mlp
    plans = {
        **dict.fromkeys(("llama", "mistral", "qwen2"), attention | mlp),
        "qwen3": attention | mlp | ({"self_attn.q_norm": "replicated_with_grad_allreduce"} if new else {}),
        "mixtral": attention if new else attention | experts,
        "phi3": _styles("self_attn.qkv_proj", "self_attn.o_proj", *whole) | chunked,
        "glm": attention | chunked,
        "deepseek_v2": latent | ({"kv_a_proj_with_mqa": "mla_kv_a_proj"} if new else {"q_a_proj": "colwise"}),
        "gpt_neox": _styles("query_key_value dense_h_to_4h", "attention.dense dense_4h_to_h")
        | ({"embed_in": "embedding_rowwise"} if new else {}),
        "codegen": _styles("qkv_proj fc_in", "out_proj fc_out") | {"wte": "embedding_rowwise"} if new else {},
    }
    return plans.get(model.family, {})


def full_plan(model: Model) -> dict[str, str]:
    """That plan with what the model's class adds to it for the head and the embedding."""
    plan = base_plan(model)
    if model.transformers_5 and plan and any(child.name == "embed_tokens" for child in model.tree.children[0].children):
        plan = {"embed_tokens": "embedding_rowwise"} | plan
    planless = ("bloom", "gpt_bigcode", "mpt", "chatglm", "qwen", "yuan", "baichuan", "falcon", "gpt2")
    if model.family in planless or (model.family == "codegen" and not model.transformers_5):
        return plan
    return plan | {model.tree.children[-1].name: "colwise_gather_output"}


STYLES: Mapping[str, tuple[str, Release]] = {
    # What DeepSpeed makes of each style of a plan, and since when.
    **{"colwise": ("column", ()), "rowwise": ("row", ()), "replicated": ("skip", (0, 20, 3))},
    **dict.fromkeys(("colwise_rep", "colwise_gather_output"), ("column", GATHERED_OUTPUTS)),
    **dict.fromkeys(("embedding_rowwise", "replicated_with_grad_allreduce"), ("skip", STRICT_PLANS)),
}


def from_plan(plan: Mapping[str, str]) -> list[Spec]:
    specs = []
    for name, style in plan.items():
        pattern = ".*" + ".*".join(map(re.escape, re.split(r"\*+", name.removesuffix(".weight")))) + r"\.weight$"
        specs.append(Spec(re.compile(pattern), STYLES[style][0], gathers=style.startswith("colwise_")))
    return specs
