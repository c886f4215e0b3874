"""The reader of the `run_config.yaml` that Megatron-Bridge, and Megatron since 0.21, save with a checkpoint."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from memtwin.errors import InputError
from memtwin.megatron.job.flags import flags_by_dest
from memtwin.megatron.job.refused import refuse_named_architecture
from memtwin.megatron.readers.accounting import OFF, flag_of, is_listed, unknown_field, unknown_fields
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.fields import NOTHING, Fields, fields_in, flags_from_fields, refuse_other_architectures

# Later sections win: the dataset's sequence length is the one that counts, and the precision recipe is applied last.
_SECTIONS: tuple[str, ...] = (
    "rl",
    "checkpoint",
    "validation",
    "tokenizer",
    "comm_overlap",
    "dist",
    "train",
    "optimizer",
    "ddp",
)
_SECTIONS += ("model", "dataset", "mixed_precision")
ACCOUNTED = ("comm_overlap", "dist", "train", "optimizer", "ddp", "model", "mixed_precision")
"""The sections in which a key that memtwin does not know may bear on memory. The others describe files and data."""
OTHER_SECTIONS: tuple[str, ...] = (
    "_target_",
    "data",
    "env_vars",
    "peft",
    "rng",
    "rerun_state_machine",
    "scheduler",
    "logger",
    "ft",
)
OTHER_SECTIONS += ("fault_tolerance", "straggler", "nvrx_straggler", "profiling", "inprocess_restart", "tensor_inspect")
OTHER_SECTIONS += ("optimizer_config_override_provider", "data_parallel_size", "_checkpoint_load_required")
_OF_DATASET = ("seq_length", "create_attention_mask_in_dataloader", "skip_getting_attention_mask_from_dataset")
# Bridge turns these on in every section if one has them.
_IN_ANY_SECTION = ("use_distributed_optimizer", "use_megatron_fsdp", "overlap_param_gather")
_RENAMED = {"enable_megatron_core_experimental": "enable_experimental"}
_RENAMED |= {"param_name_patterns_for_fp32_local_accumulation": "ddp_param_name_patterns_for_fp32_local_accumulation"}
_SYMBOLS = {"embedding": "e", "decoder": "t", "mtp": "m", "loss": "l"}
_GRAPH_SCOPES = dict(
    zip("1234567", ("full_iteration", "attn", "mlp", "moe", "moe_router", "moe_preprocess", "mamba"), strict=True)
)
_MAX_ITEMS = 200_000

# What each part of a precision recipe's name sets. All recipes carry `tensorwise`, even without FP8.
_ENDS = "first_last_layers_bf16=true num_layers_at_start_in_bf16={} num_layers_at_end_in_bf16={}"
_RECIPES = {
    "": "fp8_recipe=tensorwise fp8=none fp4=none fp8_param_gather=false first_last_layers_bf16=false",
    "bf16": "bf16=true fp16=false accumulate_allreduce_grads_in_fp32=true",
    "fp16": "bf16=false fp16=true accumulate_allreduce_grads_in_fp32=false",
    "fp8_delayed_scaling": "fp8=hybrid fp8_recipe=delayed fp8_amax_history_len=1024 fp8_param_gather=true",
    "fp8_current_scaling": f"fp8=hybrid fp8_param_gather=true {_ENDS.format(1, 1)}",
    "fp8_subchannel_scaling": "fp8=hybrid fp8_recipe=blockwise",
    "mxfp8": "fp8=e4m3 fp8_recipe=mxfp8 fp8_param_gather=true reuse_grad_buf_for_mxfp8_param_ag=true",
    "nvfp4": "fp4=e2m1 fp4_param_gather=true",
    "nemotron_h_": _ENDS.format(2, 2),
    "nanov2_": f"fp8_recipe=blockwise {_ENDS.format(2, 2)}",
    "nemotron_3_super_": _ENDS.format(0, 14),
    "nemotron_3_ultra_": _ENDS.format(0, 16),
}
_RECIPE_NAME = re.compile(r"(\w*?)(bf16|fp16)(?:_with_(\w+))?_mixed")

Place = Callable[[object, str], str]


def read_bridge_config(config: Mapping[str, Any], origin: str, place: Place | None = None) -> Description:
    """`place` gives the file and line of a mapping's key."""
    sections = _lower(config)
    model = _lower(sections.get("model"))
    if not model:
        raise InputError(f"{origin} has no settings under `model`. Is it a run_config.yaml?")
    target = str(model.get("_target_", "")).lower().rpartition(".")[2]
    refuse_named_architecture(f"{target} in {origin}", target)
    sections.setdefault("dataset", _lower(sections.get("data")).get("dataset"))
    model |= _lower(model.get("transformer"))

    fields: Fields = {"is_hybrid_model": "true"} if "mamba" in target or "hybrid" in target else {}
    doubts: dict[str, tuple[str, str]] = {}
    places = {}
    dests = {flag.bridge: dest for dest, flag in flags_by_dest().items() if flag.bridge} | _RENAMED
    for section, key, value, where in _entries(config, sections, place or (lambda mapping, key: origin)):
        name, text = dests.get(key, key), as_printed(value)
        if section == "peft" or not section:
            is_known = is_listed("peft", key, text) if section else key in (*_SECTIONS, *OTHER_SECTIONS)
            is_unknown = not is_known and text not in OFF
        else:
            is_unknown = section in ACCOUNTED and bool(unknown_fields({name: text}))
            if (text not in NOTHING or name == "position_embedding_type") and (
                section != "dataset" or name in _OF_DATASET
            ):
                fields[name] = "true" if name in _IN_ANY_SECTION and fields.get(name) == "true" else text
                places[flag.name if (flag := flag_of(name)) else name] = where
        if is_unknown:
            doubts[f"{section}.{key}".lstrip(".")] = text, where

    gaps: dict[str, str] = {}
    layout = model.get("pipeline_model_parallel_layout")
    fields.pop("pipeline_model_parallel_layout", None)
    if isinstance(layout, Mapping):
        gaps["--pipeline-model-parallel-layout"] = f"{origin} names a pipeline layout, but does not hold it"
        fields.pop("virtual_pipeline_model_parallel_size", None)
    elif layout and _layout(layout, origin) not in NOTHING:
        fields["pipeline_model_parallel_layout"] = _layout(layout, origin)
    if not fields.keys() & {"vocab_size", "padded_vocab_size"}:
        gaps["--vocab-size"] = f"{origin} does not give the vocabulary's size"
    recipe = sections.get("mixed_precision")
    if isinstance(recipe, str) and recipe.lower() not in NOTHING and not _apply_recipe(fields, recipe):
        doubts["mixed_precision"] = recipe, origin
    if peft := _lower(sections.get("peft")):
        fields |= _adapters(peft)
        if not (scheme := as_printed(peft.get("_target_", ".lora"))).endswith(".lora"):
            doubts["peft"] = scheme, origin
    fields |= _packing(_lower(sections.get("dataset")))
    if as_printed(sections.get("_target_")).startswith("megatron.bridge.") or "_target_" not in sections:
        fields["skip_argument_checks"] = "true"
    warnings = _translate(fields, preset_vocabulary=as_printed(model.get("vocab_size")) not in NOTHING)
    refuse_other_architectures(fields)
    data = _lower(sections.get("comm_overlap")).get("data_parallel_size") or sections.get("data_parallel_size")
    return Description(
        flags_from_fields(fields),
        {name.upper(): str(value) for name, value in _lower(sections.get("env_vars")).items()},
        _world_size(fields, as_printed(data)),
        kind="dumped",
        gaps=gaps,
        warnings=warnings,
        unknown={name: unknown_field(name, *doubt) for name, doubt in doubts.items()},
        places=places | {name: where for name, (_, where) in doubts.items()},
    )


def _entries(config: Mapping[str, Any], sections: dict[str, Any], place: Place) -> Iterator[tuple[str, str, Any, str]]:
    """Each key with its section, its value and its place."""

    def of(section: str, mapping: object) -> Iterator[tuple[str, str, Any, str]]:
        for key, value in mapping.items() if isinstance(mapping, Mapping) else ():
            if (name := str(key).strip().lower()) == "transformer" and section == "model":
                yield from of(section, value)
            else:
                yield section, name, value, place(mapping, key)

    yield from of("", config)
    for section in (*_SECTIONS, "peft"):
        yield from of(section, sections.get(section))


def _lower(section: object) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in section.items()} if isinstance(section, Mapping) else {}


def as_printed(value: object) -> str:
    """As Megatron's dump would print it. A dtype, a function or an enum is saved as a mapping that names it."""
    if isinstance(value, Mapping) and value:
        named = _lower(value)
        target, arguments = str(named.get("_target_", "{...}")), named.get("_args_")
        value = named.get("_name_") or target
        # Until February 2026 an enum was saved with its number alone.
        if ".enums." in target.lower() and "_name_" not in named and isinstance(arguments, list) and arguments:
            value = _GRAPH_SCOPES.get(str(arguments[0])) if "graph" in target.lower() else arguments[0]
    if isinstance(value, list | tuple):
        items = (as_printed(item) for item in value[:_MAX_ITEMS] if not isinstance(item, list | tuple))
        return f"[{','.join(items)}]"
    return "none" if isinstance(value, Mapping) else str(value).strip().lower()


def _layout(layout: object, origin: str) -> str:
    if not isinstance(layout, list):
        return as_printed(layout)
    if not all(isinstance(chunk, list) for chunk in layout) or sum(map(len, layout)) > _MAX_ITEMS:
        raise InputError(f"pipeline_model_parallel_layout in {origin} must be a list of layers for each chunk.")
    return "|".join("".join(_SYMBOLS.get(as_printed(layer), "?") for layer in chunk) for chunk in layout)


def _apply_recipe(fields: Fields, recipe: str) -> bool:
    """A precision recipe by its name, such as `bf16_with_fp8_current_scaling_mixed`. False if it is not known."""
    name = _RECIPE_NAME.fullmatch(recipe.strip().lower().replace("-", "_"))
    parts = ["", name[2], *filter(None, (name[3], name[1]))] if name else ["?"]
    fields |= fields_in(" ".join(_RECIPES.get(part, "") for part in parts))
    return all(part in _RECIPES for part in parts)


def _adapters(peft: dict[str, Any]) -> Fields:
    return {
        "lora_rank": as_printed(peft.get("dim", 32)),
        "lora_target_modules": as_printed(peft.get("target_modules")),
        "lora_dropout": as_printed(peft.get("dropout")),
        "lora_expert_adapters": "each" if as_printed(peft.get("share_expert_adapters")) == "false" else "shared",
        "lora_regather_input": as_printed(peft.get("sequence_parallel_input_regather")),
    }


def _packing(dataset: dict[str, Any]) -> Fields:
    """Samples are packed ahead into rows of a fixed length, or those of a micro-batch into one row."""
    specs = _lower(dataset.get("offline_packing_specs") or dataset.get("packed_sequence_specs"))
    if re.fullmatch("[1-9][0-9]*", length := as_printed(specs.get("packed_sequence_size"))):
        return {"sft": "true", "seq_length": length}
    in_batch = (as_printed(dataset.get(key)) for key in ("enable_in_batch_packing", "pack_sequences_in_batch"))
    return {"sft": "true"} if "true" in in_batch else {}


def _translate(fields: Fields, *, preset_vocabulary: bool) -> list[str]:
    """From the fields of Megatron-Core's configs to the arguments that set them. Returns the warnings."""
    warnings = []
    activation = fields.get("activation_func", "").rpartition(".")[2]
    if fields.get("gated_linear_unit") == "true":
        fields["quick_geglu" if activation == "quick_gelu" else "swiglu"] = "true"
        if activation not in ("", "silu", "quick_gelu"):
            warnings.append(f"No flag of Megatron's gates {activation}. It is read as SwiGLU, of the same shapes.")
    elif activation == "squared_relu":
        fields["squared_relu"] = "true"
    if fusion := fields.get("bias_activation_fusion"):
        fields["bias_swiglu_fusion" if "swiglu" in fields else "bias_gelu_fusion"] = fusion
    if tied := fields.get("share_embeddings_and_output_weights"):
        fields["untie_embeddings_and_output_weights"] = "false" if tied == "true" else "true"
    heads = fields.get("num_attention_heads")
    if fields.get("num_query_groups", heads) != heads and fields.get("multi_latent_attention") != "true":
        fields["group_query_attention"] = "true"
    if dtype := {"torch.bfloat16": "bf16", "torch.float16": "fp16"}.get(fields.get("params_dtype", "")):
        fields.setdefault(dtype, "true")
    if fields.get("skip_getting_attention_mask_from_dataset") == "true":
        fields["create_attention_mask_in_dataloader"] = "false"
    if "local" in fields.get("transformer_layer_spec", ""):
        fields["transformer_impl"] = "local"
    if "seq_length" in fields:
        fields.setdefault("max_position_embeddings", fields["seq_length"])
        if fields.get("position_embedding_type", "learned_absolute") != "learned_absolute":
            fields["max_position_embeddings"] = fields["seq_length"]
    if preset_vocabulary:
        fields.pop("tokenizer_type", None)
        if fields.get("should_pad_vocab") != "true":
            fields["padded_vocab_size"] = fields["vocab_size"]
    if fields.get("cpu_offloading") == "false":
        fields.pop("cpu_offloading_num_layers", None)
    if fields.get("fp8_param") == "true":
        fields["fp8_param_gather"] = "true"
    if "ddp_num_buckets" in fields:
        fields.pop("ddp_bucket_size", None)
    return warnings


def _world_size(fields: Fields, data: str) -> int | None:
    sizes = [fields.get(f"{kind}_parallel_size", "1") for kind in ("tensor_model", "context", "pipeline_model")]
    if not all(re.fullmatch("[0-9]{1,9}", size) for size in [*sizes, data]):
        return None
    tensor, context, pipeline = map(int, sizes)
    return tensor * context * pipeline * int(data)
