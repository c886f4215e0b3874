"""The commands `megatron sft` and `megatron pt` of ms-swift 3 and 4: a Hugging Face model under ms-swift's defaults."""

import re

from memtwin.errors import InputError
from memtwin.inputs.argv import FALSE, TRUE, Written, respell
from memtwin.megatron.job.argv import Flags, collect, find_flag
from memtwin.megatron.job.assumed import assume_training, number
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.readers.accounting import flag_of, is_listed
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.fields import Fields, fields_in, flags_from_fields
from memtwin.megatron.readers.hub import read_named_model
from memtwin.megatron.readers.launch import Launch

# Those of ms-swift 4.6 that are not Megatron's.
_DEFAULTS = """
micro_batch_size=1 global_batch_size=16 recompute_granularity=selective use_distributed_optimizer=true
apply_rope_fusion=false cross_entropy_loss_fusion=true attention_backend=flash attention_softmax_in_fp32=true
calculate_per_token_loss=true create_attention_mask_in_dataloader=false padding_free=true fp8_amax_history_len=1024
expert_tensor_parallel_size=1 moe_router_dtype=fp32 moe_token_dispatcher_type=alltoall moe_grouped_gemm=true
muon_tp_mode=blockwise lora_rank=8 lora_dropout=0.05 lora_expert_adapters=each save=output finetune=true
"""
_RENAMED = {
    "train_type": "tuner_type",
    "output_dir": "save",
    "mcore_model": "load",
    "eval_steps": "eval_interval",
    "bias_activation_fusion": "bias_swiglu_fusion",
    "target_modules": "lora_target_modules",
}
# The arguments that are read here, each with the flag that can stand for it.
_FOLLOWED = {"max_length": "--seq-length", "packing_length": "--seq-length", "tuner_type": "--lora-rank"}
_FOLLOWED |= {"packing": "--sft", "padding_free": "--sft", "torch_dtype": "--bf16", "model": "--num-layers"}
_FOLLOWED |= {"virtual_pipeline_model_parallel_size": "--num-virtual-stages-per-pipeline-rank"}
_ASSUMED = ("--seq-length", "--micro-batch-size", "--use-distributed-optimizer", "--bf16", "--sequence-parallel")
ALSO_SETS = {"--seq-length": ("--max-length", "--packing-length")}
"""Flags of Megatron's that stand for those of ms-swift."""


def takes(name: str, words: tuple[str, ...]) -> bool:
    key = _key(name)
    return key in _FOLLOWED or bool(flag_of(key)) or is_listed("swift", key, ",".join(words).lower() or "true")


def read_swift(launch: Launch) -> Description:
    fields, written, unknown = fields_in(_DEFAULTS), {}, {}
    switches: list[Written] = []
    for name, words in launch.flags:
        key, value = _key(name), ",".join(words).lower() or "true"
        flag, written[key] = flag_of(key), words
        if key in _FOLLOWED or (flag and flag.dest and not key.startswith(("no_", "disable_"))):
            is_switch = key in ("packing", "padding_free") or (flag and flag.is_switch)
            fields[key] = "true" if is_switch and value in TRUE else "false" if is_switch and value in FALSE else value
        elif flag and flag.dest:
            switches.append((flag.name, words))
            fields |= {flag.dest: str(flag.default).lower()} if value in FALSE else {}
        elif not is_listed("swift", key, value) and not (flag and flag.effect == "none"):
            unknown[name] = f"{launch.place}: ms-swift's {name} is not modelled, so the verdict is unsure."
    if "rlhf" in launch.program:
        why = "a reference model or an inference engine shares the GPUs, and is not modelled"
        unknown = {"megatron rlhf": f"{launch.place}: {why}, so the verdict is unsure."}

    gaps = {}
    for name, why in launch.unsettled.items():
        flag = flag_of(_key(name))
        if stand_in := _FOLLOWED.get(_key(name)) or (flag and flag.dest and flag.kind != "any" and flag.name):
            gaps[stand_in] = why
    named = "".join(written.get("model") or written.get("load") or ())
    model = launch.models.get(named) or _model(launch, named)
    if not model.gaps:
        gaps.pop("--num-layers", None)
    shape = collect(model.flags, [])
    warnings = [*_lengths(fields, shape)]
    unknown |= _tuning(fields, shape, written, launch.place)
    _precision(fields)
    if not written.keys() & {"val_dataset", "cached_val_dataset"} and not "".join(
        written.get("split_dataset_ratio", ())
    ).strip("0."):
        fields["eval_iters"] = "0"
    elif not fields.get("eval_iters", "").isdecimal():
        fields |= {"eval_iters": "1", "eval_interval": fields.get("eval_interval", "500")}
    if "--num-experts" not in shape and "num_experts" not in fields:
        fields |= {"expert_model_parallel_size": "1", "expert_tensor_parallel_size": "none"}
    if "muon" in fields.get("optimizer", ""):
        fields["use_distributed_optimizer"] = "false"
    fields["attention_backend"] = re.sub("^flash_[0-9]$", "flash", fields["attention_backend"])
    # The embedding keeps the checkpoint's rows.
    fields.setdefault("padded_vocab_size", "".join(shape.get("--vocab-size", ())))

    features = [flag_table()[name].dest for name in shape]
    given = collect([*shape.items(), *flags_from_fields(fields, features), *switches], [])
    assume_training(given, _ASSUMED)
    size = _world_size(launch)
    gaps |= {"--world-size": size} if isinstance(size, str) else {}
    return Description(
        [*given.items(), *((name, words) for name, words in model.flags if not find_flag(name))],
        launch.env,
        None if isinstance(size, str) else size,
        gaps={**model.gaps, **gaps},
        warnings=[*model.warnings, *warnings],
        unknown={**model.unknown, **unknown},
        launch=launch._replace(models={**launch.models, named: model}),
        length_flag="--packing_length"
        if fields.get("packing") == "true" and "packing_length" in fields
        else "--max_length",
    )


def _key(name: str) -> str:
    key = respell(name)[2:].replace("-", "_")
    return _RENAMED.get(key, key)


def _model(launch: Launch, name: str) -> Description:
    try:
        if not name:
            raise InputError("The command has no --model.")
        return read_named_model(name, launch.path)
    except InputError as error:
        why = launch.unsettled.get("--model") or f"{launch.place}: {str(error).rstrip('.')}"
        return Description(
            gaps=dict.fromkeys(("--num-layers", "--hidden-size"), f"{why}. Else describe the model by flags")
        )


def _lengths(fields: Fields, shape: Flags) -> list[str]:
    """The worst micro-batch: packing fills each row, and without it every sample may be as long as allowed."""
    packs, limit = fields.get("packing") == "true", "".join(shape.get("--max-position-embeddings", ()))
    length = (packs and fields.get("packing_length")) or fields.get("max_length") or fields.get("seq_length") or limit
    fields |= {"seq_length": length, "sft": "true" if packs else fields["padding_free"]}
    if length.isdecimal() and len(length) < 10:
        context = number({"": [fields.get("context_parallel_size", "1")]}, "")
        tensor = number({"": [fields.get("tensor_model_parallel_size", "1")]}, "")
        multiple = (2 * context if context > 1 else 1) * (tensor if fields.get("sequence_parallel") == "true" else 1)
        fields["seq_length"] = str(-(-int(length) // multiple) * multiple)
    return (
        [] if packs or not length else [f"Without --packing, the figures are for samples of the full {length} tokens."]
    )


def _tuning(fields: Fields, shape: Flags, written: Flags, place: str) -> dict[str, str]:
    if frozen := written.get("freeze_parameters"):
        # ms-swift takes the starts of parameters' names.
        names = (re.sub(r"\.(?:weight|bias)?$", "", name) for name in frozen)
        fields["freeze_parameters"] = ",".join(f"{name}*" for name in names)
    tuner = fields.get("tuner_type", "full")
    if tuner == "full" and written.keys().isdisjoint(("adapters", "mcore_adapter", "adapter_load")):
        del fields["lora_rank"]
        return {}
    fields.pop("freeze_parameters", None)
    targets = fields.pop("lora_target_modules", "all-linear").split(",")
    plain = [name for name in targets if not name.startswith("all-")]
    if "all-linear" not in targets:
        fields["lora_target_modules"] = ",".join(plain)
    elif any("latent" in name or "pattern" in name or "variant" in name for name in shape):
        fields["lora_target_modules"] = "*.linear_*,*.in_proj,*.out_proj"
    others = [name for name in (*targets, tuner) if name not in (*plain, "all-linear", "lora", "full")]
    return {name: f"{place}: ms-swift's {name} is not modelled, so the verdict is unsure." for name in others}


def _precision(fields: Fields) -> None:
    dtype = fields.get("torch_dtype", "float16" if fields.get("fp16") == "true" else "bfloat16")
    fields.setdefault("fp16", str(dtype == "float16").lower())
    fields.setdefault("bf16", str(dtype == "bfloat16").lower())
    fields.setdefault("apply_query_key_layer_scaling", fields["fp16"])
    if fields["bf16"] == "true":
        fields.pop("accumulate_allreduce_grads_in_fp32", None)


def _world_size(launch: Launch) -> int | str:
    if isinstance(launch.world_size, int):
        return launch.world_size
    counts = [launch.env.get(name) or "1" for name in ("NNODES", "NPROC_PER_NODE")]
    if all(re.fullmatch("[1-9][0-9]{0,8}", count) for count in counts):
        return int(counts[0]) * int(counts[1])
    return f"{launch.place}: NNODES is {counts[0]} and NPROC_PER_NODE is {counts[1]}"
