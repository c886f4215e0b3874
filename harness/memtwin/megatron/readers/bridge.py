"""The reader of the `run_config.yaml` that Megatron-Bridge, and Megatron since 0.21, save with a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

from memtwin.errors import InputError
from memtwin.megatron.job.flags import flags_by_dest
from memtwin.megatron.job.refused import refuse_named_architecture
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.fields import NOTHING, Fields, flags_from_fields

# Later sections win: the dataset's sequence length is the one that counts, and the precision recipe is applied last.
_SECTIONS = ("tokenizer", "dist", "train", "optimizer", "ddp", "model", "dataset", "mixed_precision")
_OF_DATASET = ("seq_length", "create_attention_mask_in_dataloader", "skip_getting_attention_mask_from_dataset")
_SYMBOLS = {"embedding": "e", "decoder": "t", "mtp": "m", "loss": "l"}
_MAX_ITEMS = 200_000


def read_bridge_config(config: Mapping[str, Any], origin: str) -> Description:
    sections = _lower(config)
    model = _lower(sections.get("model"))
    if not model:
        raise InputError(f"{origin} has no settings under `model`. Is it a run_config.yaml?")
    model |= _lower(model.pop("transformer", None))
    target = str(_lower(sections["model"]).get("_target_", "")).lower().rpartition(".")[2]
    refuse_named_architecture(f"{target} in {origin}", target)
    if "mamba" in target or "hybrid" in target:
        model["is_hybrid_model"] = True
    sections["model"] = model
    sections.setdefault("dataset", _lower(sections.get("data")).get("dataset"))

    dests = {flag.bridge: dest for dest, flag in flags_by_dest().items() if flag.bridge}
    fields: Fields = {}
    gaps: dict[str, str] = {}
    layout = model.pop("pipeline_model_parallel_layout", None)
    for section in _SECTIONS:
        for key, value in _lower(sections.get(section)).items():
            name, text = dests.get(key, key), _text(value)
            is_position = name == "position_embedding_type"
            if (text not in NOTHING or is_position) and (section != "dataset" or name in _OF_DATASET):
                fields[name] = text
    if isinstance(layout, Mapping):
        gaps["--pipeline-model-parallel-layout"] = f"{origin} names a pipeline layout, but does not hold it"
        fields.pop("virtual_pipeline_model_parallel_size", None)
    elif layout and _layout(layout, origin) not in NOTHING:
        fields["pipeline_model_parallel_layout"] = _layout(layout, origin)
    if not fields.keys() & {"vocab_size", "padded_vocab_size"}:
        gaps["--vocab-size"] = f"{origin} does not give the vocabulary's size"
    if isinstance(recipe := sections.get("mixed_precision"), str):
        _apply_recipe(fields, recipe.lower())
    warnings = _translate(fields, preset_vocabulary=_text(model.get("vocab_size")) not in NOTHING)
    return Description(
        flags_from_fields(fields),
        {name.upper(): str(value) for name, value in _lower(sections.get("env_vars")).items()},
        _world_size(fields, _text(_lower(sections.get("comm_overlap")).get("data_parallel_size"))),
        kind="dumped",
        gaps=gaps,
        warnings=warnings,
    )


def _lower(section: object) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in section.items()} if isinstance(section, Mapping) else {}


def _text(value: object) -> str:
    """As Megatron's dump would print it. A dtype, a function or an enum is saved as a mapping that names it."""
    if isinstance(value, Mapping):
        named = _lower(value)
        value = named.get("_name_") or named.get("_target_")
    if isinstance(value, list | tuple):
        items = (_text(item) for item in value[:_MAX_ITEMS] if not isinstance(item, list | tuple))
        return f"[{','.join(items)}]"
    return "none" if isinstance(value, Mapping) else str(value).strip().lower()


def _layout(layout: object, origin: str) -> str:
    if not isinstance(layout, list):
        return _text(layout)
    if not all(isinstance(chunk, list) for chunk in layout) or sum(map(len, layout)) > _MAX_ITEMS:
        raise InputError(f"pipeline_model_parallel_layout in {origin} must be a list of layers for each chunk.")
    return "|".join("".join(_SYMBOLS.get(_text(layer), "?") for layer in chunk) for chunk in layout)


def _apply_recipe(fields: Fields, recipe: str) -> None:
    """A precision recipe by its name, such as `bf16_mixed` or `bf16_with_fp8_current_scaling_mixed`."""
    if recipe.startswith(("bf16", "fp16")):
        bf16 = str(recipe.startswith("bf16")).lower()
        fields |= {"bf16": bf16, "fp16": str(bf16 == "false").lower(), "accumulate_allreduce_grads_in_fp32": bf16}
    if "fp8" in recipe:
        fields.setdefault("fp8", "hybrid")
    if "fp4" in recipe:
        fields.setdefault("fp4", "e2m1")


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
    if fields.get("num_query_groups", fields.get("num_attention_heads")) != fields.get("num_attention_heads"):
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
    if "ddp_num_buckets" in fields:
        fields.pop("ddp_bucket_size", None)
    return warnings


def _world_size(fields: Fields, data: str) -> int | None:
    sizes = [fields.get(f"{kind}_parallel_size", "1") for kind in ("tensor_model", "context", "pipeline_model")]
    if not all(re.fullmatch("[0-9]{1,9}", size) for size in [*sizes, data]):
        return None
    tensor, context, pipeline = map(int, sizes)
    return tensor * context * pipeline * int(data)
