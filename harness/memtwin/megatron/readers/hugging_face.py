"""The reader of a Hugging Face `config.json`, which gives a model's shape and nothing of its training."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_LAYERS
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.families import FAMILIES, HARMLESS, ONLY, REFUSED

_LANGUAGE_MODELS = ("text_config", "llm_config", "language_config")
_MTP_DEPTHS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers", "num_mtp_modules")
_BLOCKS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_MOST_UNKNOWN = 20


class _Config:
    """It notes which keys are read, so that the others can be named."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.origin, name = origin, str(values.get("model_type")).strip().lower()
        if name in REFUSED:
            raise InputError(f"{origin} is of {REFUSED[name]}. `memtwin measure --script` runs its training script.")
        if name not in FAMILIES:
            raise InputError(
                f"{origin} has the model_type {name!r:.60}. memtwin reads {', '.join(FAMILIES)}; "
                "describe any other GPT-style model with Megatron's flags."
            )
        self.family = FAMILIES[name]
        self.values, self.read = {**self.family.defaults, **values}, set(self.family.defaults)
        self.gaps: dict[str, str] = {}

    def get(self, *keys: str, default: object = None) -> Any:
        self.read.update(keys)
        return next((self.values[key] for key in keys if self.values.get(key) is not None), default)

    def count(self, *keys: str, default: int = 0, least: int = 0) -> int:
        value = self.get(*keys, default=default)
        if type(value) is not int or not least <= value < 10**9:
            key = next((key for key in keys if key in self.values), keys[0])
            raise InputError(f"{key} in {self.origin} must be a whole number from {least} up, not {value!r:.60}.")
        return value

    def holds(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default=default)
        if type(value) is not bool:
            raise InputError(f"{key} in {self.origin} must be true or false, not {value!r:.60}.")
        return value

    def items(self, *keys: str) -> list[str]:
        value = self.get(*keys, default=[])
        if not isinstance(value, list | tuple) or len(value) > MAX_LAYERS:
            raise InputError(f"{keys[0]} in {self.origin} must be a list of up to {MAX_LAYERS:,} layers.")
        return [str(item) for item in value]

    @property
    def layers(self) -> range:
        return range(min(self.count("num_hidden_layers", default=4), MAX_LAYERS))


def read_hugging_face(given: Mapping[str, Any], origin: str) -> Description:
    values, unknown = _lower(given), {}
    towers = [key for key in ("vision_config", "audio_config") if values.pop(key, None)]
    if inner := next((_lower(values[key]) for key in _LANGUAGE_MODELS if isinstance(values.get(key), Mapping)), None):
        tied = {key: values[key] for key in ["tie_word_embeddings"] if values.get(key) is not None}
        values, towers = {"model_type": f"{values.get('model_type')}_text"} | inner | tied, towers or ["vision_config"]
    for key in towers:
        tower = key.removesuffix("_config")
        unknown[key] = f"The {tower} tower of {origin} is left out: the figures are the language model's alone."

    config, warnings = _Config(values, origin), []
    flags = dict(_flags(config))
    if layers := config.get(*_MTP_DEPTHS):
        warnings.append(f"The model has multi-token prediction, which counts only with --mtp-num-layers {layers}.")
    if config.family.unsure:
        unknown["model_type"] = f"The twin leaves out {config.family.unsure}."
    for key in list(_not_understood(config))[:_MOST_UNKNOWN]:
        unknown[key[:60]] = f"{origin} has {key:.60} {config.values[key]!r:.60}, which memtwin does not follow."
    return Description(list(flags.items()), kind="shape", gaps=config.gaps, warnings=warnings, unknown=unknown)


def _lower(values: Mapping[str, Any]) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in values.items()}


def _flags(config: _Config) -> Iterator[tuple[str, tuple[str, ...]]]:
    templates = dict(re.findall(r"(--[\w-]+)((?:\s+[^-\s]\S*)*)", config.family.flags))
    values = {flag: _value(config, flag, template.strip()) for flag, template in templates.items()}
    is_dense = not values.get("--num-experts") and "--num-experts" not in config.gaps
    if values.get("--num-query-groups") or "--num-query-groups" in config.gaps:
        yield "--group-query-attention", ()
    for flag, value in values.items():
        if is_dense and flag.startswith("--moe-"):
            config.gaps.pop(flag, None)
        elif value is not None and value is not False:
            yield flag, () if value is True else tuple(value) if flag == "--spec" else (str(value),)


def _value(config: _Config, flag: str, template: str) -> Any:
    if not template.startswith("{"):
        return {"": True, "false": False}.get(template, template.split() if " " in template else template)
    name = template.strip("{}")
    if name.startswith("="):
        return _WORKED_OUT[name[1:]](config)
    if name.startswith("!"):
        return not config.holds(name[1:])
    keys = name.rstrip("?").split("|")
    if (value := config.get(*keys)) is None and not name.endswith("?"):
        # `transformers` would silently take the size of some other model.
        config.gaps[flag] = f"{config.origin} has no {keys[0]}"
    return value


def _not_understood(config: _Config) -> Iterator[str]:
    harmless = re.compile("|".join([*HARMLESS.split(), *config.family.harmless.split()]))
    only = {**ONLY, **config.family.only}
    for key, value in config.values.items():
        items = value if isinstance(value, list) else [value]
        if value is None:
            continue
        if key in only:
            is_known = all(item in only[key] for item in items)
        elif key == "architectures":
            is_known = all(str(item).endswith(("ForCausalLM", "LMHeadModel", "Generation")) for item in items)
        elif key == "quantization_config":
            # Such weights are only stored so, and Megatron-Bridge widens them as it loads them.
            is_known = isinstance(value, Mapping) and value.get("quant_method") in ("fp8", "mxfp4")
        else:
            is_known = key in config.read or bool(harmless.fullmatch(key[:100]))
        if not is_known:
            yield key


def _per_layer(marks: Sequence[bool]) -> str:
    """As short a list expression as Megatron takes."""
    digits = [int(mark) for mark in marks]
    if digits == sorted(digits):
        return f"[0]*{digits.count(0)}+[1]*{digits.count(1)}"
    period = next((size for size in range(2, 17) if digits == digits[:size] * (len(digits) // size)), len(digits))
    return f"{digits[:period]}*{len(digits) // period}".replace(" ", "")


def _layers_of_type(config: _Config, kind: str, interval: int) -> int | str | None:
    """All layers but every `interval`th are of this kind, unless the config lists them."""
    marks = [each == kind for each in config.items("layer_types")]
    if not marks:
        return interval or None
    interval = marks.index(False) + 1 if False in marks else 0
    is_regular = interval and marks == [bool(number % interval) for number in range(1, len(marks) + 1)]
    return interval if is_regular else _per_layer(marks)


def _query_groups(config: _Config) -> object:
    if "num_key_value_heads" not in config.values:
        config.gaps["--num-query-groups"] = f"{config.origin} has no num_key_value_heads"
    groups = config.get("num_key_value_heads")
    return None if groups == config.get("num_attention_heads") else groups


def _rotary_percent(config: _Config) -> object:
    rope = config.get("rope_parameters")
    share = (isinstance(rope, Mapping) and rope.get("partial_rotary_factor")) or config.get("partial_rotary_factor")
    config.read.add("partial_rotary_factor")
    if channels := config.count("rotary_dim"):
        share = channels / config.count("head_dim", least=1)
    return None if share == 1 else share


def _window(config: _Config) -> str | None:
    size, is_used = config.count("sliding_window"), config.holds("use_sliding_window", True)
    return f"{size - 1},0" if size and is_used else None


def _windowed_layers(config: _Config) -> object:
    layers = _layers_of_type(config, "sliding_attention", config.count("sliding_window_pattern"))
    return layers if _window(config) else None


def _expert_layers(config: _Config) -> str | None:
    first, every = config.count("first_k_dense_replace"), config.count("moe_layer_freq", default=1, least=1)
    step = config.count("decoder_sparse_step", "interleave_moe_layer_step", default=1, least=1)
    dense, listed = set(config.items("mlp_only_layers")), set(config.items("moe_layers"))
    marks = [kind == "sparse" for kind in config.items("mlp_layer_types")] or [
        str(layer) in listed
        if listed
        else layer >= first and not layer % every and not (layer + 1) % step and str(layer) not in dense
        for layer in config.layers
    ]
    return None if all(marks) else _per_layer(marks)


def _layers_without_rope(config: _Config) -> str:
    interval = config.count("no_rope_layer_interval", default=4, least=1)
    # The config lists those that have it.
    listed = [entry == "0" for entry in config.items("no_rope_layers")]
    return _per_layer(listed or [(layer + 1) % interval == 0 for layer in config.layers])


def _pattern(config: _Config, key: str, listed: str) -> str:
    blocks = "".join(_BLOCKS.get(block, "?") for block in config.items(listed))
    return str(config.get(key, default=blocks))


def _hybrid_pattern(config: _Config) -> str:
    if not (pattern := _pattern(config, "hybrid_override_pattern", "layers_block_type")):
        raise InputError(f"{config.origin} has no hybrid_override_pattern, nor a layers_block_type.")
    return pattern


def _mtp_pattern(config: _Config) -> str | None:
    pattern = _pattern(config, "mtp_hybrid_override_pattern", "mtp_layers_block_type")
    return (pattern or "*E") if config.get(*_MTP_DEPTHS) else None


def _experts_if(config: _Config, has_experts: bool) -> object:
    count = config.get("n_routed_experts", "num_experts")
    return count if has_experts else None


def _global(config: _Config, key: str, usual: object) -> object:
    """What the layers without a window have for `key`. Newer configs list it for each of them."""
    layers = config.get("per_layer_config")
    own = next(iter(layers.values()), None) if isinstance(layers, Mapping) else None
    return own.get(key) if isinstance(own, Mapping) else usual


def _global_groups(config: _Config) -> object:
    groups = config.get("num_global_key_value_heads")
    return _global(config, "num_key_value_heads", groups if config.holds("attention_k_eq_v") else None)


_WORKED_OUT: Mapping[str, Callable[[_Config], object]] = {
    "query_groups": _query_groups,
    "rotary_percent": _rotary_percent,
    "window": _window,
    "windowed_layers": _windowed_layers,
    "linear_layers": lambda config: _layers_of_type(
        config, "linear_attention", config.count("full_attention_interval", default=4, least=1)
    ),
    "layers_without_rope": _layers_without_rope,
    "expert_layers": _expert_layers,
    "shared_width": lambda config: config.count("n_shared_experts") * config.count("moe_intermediate_size") or None,
    "router_groups": lambda config: config.get("n_group") if config.count("n_group") > 1 else None,
    "chosen_groups": lambda config: (config.count("topk_group") if config.count("n_group") > 1 else 0) or None,
    "hybrid_pattern": _hybrid_pattern,
    "hybrid_layers": lambda config: len(_hybrid_pattern(config)),
    "hybrid_experts": lambda config: _experts_if(config, "E" in _hybrid_pattern(config)),
    "mtp_pattern": _mtp_pattern,
    "repeats_mtp": lambda config: config.holds("mtp_use_repeated_layer", True) and bool(_mtp_pattern(config)),
    "enabled_experts": lambda config: _experts_if(config, config.holds("enable_moe_block")),
    "global_channels": lambda config: _global(config, "head_dim", config.get("global_head_dim", default=512)),
    "global_groups": _global_groups,
}
