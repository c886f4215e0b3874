"""From a Hugging Face config, a DeepSpeed config and flags to a checked `DeepSpeedJob`."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from memtwin.deepspeed import specs
from memtwin.deepspeed.families import read_model
from memtwin.deepspeed.job import AutoTP, DeepSpeedJob, Zero
from memtwin.errors import InputError
from memtwin.gpus import capacity, gpu_named
from memtwin.inputs.limits import MAX_WORLD_SIZE
from memtwin.inputs.values import Source, Values, case_flags, model_source, read_file, read_flags, typed
from memtwin.parallel import Parallel

NEWEST = {"deepspeed": "0.20.3", "transformers": "5.27.1"}
MAX_TENSOR_RANKS = 1024
_BATCH_FLAGS = ("--per-device-train-batch-size", "--micro-batch-size")
_FLAGS = (
    *("--deepspeed", "--deepspeed-config", "--seq-length", *_BATCH_FLAGS, "--gradient-accumulation-steps"),
    *("--bf16", "--fp16", "--gradient-checkpointing", "--attn-implementation", "--vocab-size", "--check-loss"),
    *(f"--{package}-version" for package in NEWEST),
)
_TENSOR_KEYS = (
    *("autotp_size", "tp", "tensor_parallel", "dtype", "tp_overlap_comm", "keep_module_on_host", "preset_model"),
    *("partition_config", "injection_policy_tuple", "replace_with_kernel_inject", "kernel_inject"),
    *("vocab_parallel_lm_head", "vocab_parallel_embedding", "vocab_parallel_ce_backend"),
)
_TOP_KEYS = (
    *("zero_optimization", "tensor_parallel", "optimizer", "hybrid_engine", "data_types"),
    *("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
)
_STAGE_3_KEYS = (
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance"),
)
_ZERO_KEYS = (
    *("stage", "reduce_bucket_size", "overlap_comm", "contiguous_gradients", "sub_group_size"),
    *("offload_optimizer", "offload_param", *_STAGE_3_KEYS, *(f"stage3_{key}" for key in _STAGE_3_KEYS)),
)


def load_job(
    source: Source = None,
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str = "h100",
    gpu_memory: float | None = None,
) -> DeepSpeedJob:
    warnings: list[str] = []
    given = read_flags(flags, _FLAGS, warnings)
    found = model_source(source, "config.json")
    model = read_file(found) if isinstance(found, Path) else found
    named = given.content.get(given.first("--deepspeed", "--deepspeed-config"))
    if not isinstance(named, str):
        raise InputError("Name the DeepSpeed config after a lone '--', as in `-- --deepspeed ds_config.json`.")
    return _job(model, read_file(Path(named)), given, world_size, gpu_named(gpu).name, gpu_memory, warnings)


def load_case(
    case: Mapping[str, Any], *, world_size: int | None, gpu: str, versions: Mapping[str, str]
) -> DeepSpeedJob:
    warnings: list[str] = []
    measured_with = [f"--{package}-version={versions[package]}" for package in NEWEST if package in versions]
    given = read_flags([*case_flags(case), *measured_with], _FLAGS, warnings)
    model, config = (Values(typed(case.get(key, {})), key) for key in ("HF_CONFIG", "DS_CONFIG"))
    return _job(model, config, given, world_size, gpu_named(gpu).name, None, warnings)


def _job(
    hf: Values,
    config: Values,
    flags: Values,
    world_size: int | None,
    gpu: str,
    memory: float | None,
    warnings: list[str],
) -> DeepSpeedJob:
    if "--vocab-size" in flags:
        hf.content["vocab_size"] = flags.count("--vocab-size")
    versions = {package: _version(flags, package) for package in NEWEST}
    model = read_model(hf, transformers_5=int(versions["transformers"].split(".")[0]) >= 5)
    tensor = config.section("tensor_parallel")
    tensor.only([*_TENSOR_KEYS, "tp_grain_size", "tp_size"])
    warnings += _slips(config)
    parallel = _parallel(tensor, world_size, warnings)
    dtype = _dtype(config, flags, warnings)
    micro_batch_size, micro_batches = _batches(config, flags, parallel.data, warnings)
    zero_config = _with_auto_sizes(config.section("zero_optimization"), model.hidden)
    zero = _zero(zero_config)
    accumulation = config.section("data_types").choice("grad_accum_dtype", ("fp32", "fp16", "bf16"), dtype)
    if accumulation != dtype and not zero.stage:
        raise InputError(f"{config.name('data_types.grad_accum_dtype')} can differ from the model's only under ZeRO.")
    parameters = config.section("optimizer").section("params")
    torch_adam = "fused" if parameters.switch("fused") else "foreach"
    filled = {
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": micro_batches,
        "bf16": {"enabled": dtype == "bf16"},
        "fp16": {"enabled": dtype == "fp16"},
        "zero_optimization": _without_auto(zero_config.content),
    }
    attention = flags.choice("--attn-implementation", ("sdpa", "eager", "flash_attention_2"), "sdpa")
    return DeepSpeedJob(
        gpu=gpu,
        gpu_memory_bytes=capacity(gpu, memory),
        parallel=parallel,
        hf_config=hf.content,
        ds_config=_without_auto(config.content) | filled,
        versions=versions,
        model=model,
        autotp=_autotp(tensor, model.family),
        zero=zero,
        dtype=dtype,
        fp32_accumulation=accumulation == "fp32",
        optimizer="fused"
        if "optimizer" not in config
        else torch_adam
        if parameters.switch("torch_adam")
        else "deepspeed",
        micro_batch_size=micro_batch_size,
        micro_batches=micro_batches,
        seq_length=flags.count("--seq-length"),
        attention="eager" if attention == "eager" or model.family in ("bloom", "mpt", "codegen") else "sdpa",
        checkpointing=flags.switch("--gradient-checkpointing"),
        hybrid=config.section("hybrid_engine").switch("enabled"),
        check_loss=flags.switch("--check-loss"),
        unmodelled=tuple(_unmodelled(config)),
        warnings=tuple(warnings),
    )


def _slips(config: Values) -> Iterator[str]:
    """DeepSpeed passes over a misspelt key at the top level, and refuses one inside these sections."""
    zero, tensor = config.section("zero_optimization"), config.section("tensor_parallel")
    precisions = [(config.section(name), ("enabled",)) for name in ("bf16", "fp16")]
    if refused := [line for section, keys in ((zero, _ZERO_KEYS), *precisions) for line in section.misspellings(keys)]:
        raise InputError("\n".join(refused))
    yield from config.misspellings(_TOP_KEYS)
    for section, key in ((zero, "stage"), (tensor, "autotp_size")):
        if key in section.content and key not in section:
            yield f"{section.name(key)} has no number, and nothing fills one in. It is taken as 0."


def _version(flags: Values, package: str) -> str:
    flag = f"--{package}-version"
    version = str(flags.content.get(flag, NEWEST[package]))
    if not re.match(r"[0-9]{1,3}\.[0-9]{1,3}(\.|$)", version):
        flags.refuse(flag, f"a version such as {NEWEST[package]}")
    return version


def _parallel(tensor: Values, world_size: int | None, warnings: list[str]) -> Parallel:
    for key in tensor.content.keys() & {"tp_grain_size", "tp_size"}:
        raise InputError(f"{tensor.name(key)} belongs one level down, in tensor_parallel.tp.")
    size = max(tensor.count("autotp_size", 0, least=0, most=MAX_TENSOR_RANKS), 1)
    inner = tensor.section(tensor.first("tp", "tensor_parallel"))
    inner.only(("tp_size", "tp_grain_size", "mpu", "tp_group"))
    if (stated := inner.count("tp_size", 1)) not in (1, size):
        if size > 1:
            raise InputError(f"{inner.name('tp_size')} is {stated}, and autotp_size is {size}. They must agree.")
        warnings.append(f"{inner.name('tp_size')} alone splits nothing in training. Set autotp_size to {stated}.")
    world_size = size if world_size is None else world_size
    if not 0 < world_size <= MAX_WORLD_SIZE:
        raise InputError(f"--world-size must be from 1 to {MAX_WORLD_SIZE:,}, not {world_size}.")
    if world_size % size:
        raise InputError(f"{tensor.name('autotp_size')} is {size}, which does not divide --world-size {world_size}.")
    if "dtype" in tensor:
        warnings.append(
            f"{tensor.name('dtype')} has no effect in training: bf16.enabled and fp16.enabled set the type."
        )
    return Parallel(tensor=size, data=world_size // size)


def _autotp(tensor: Values, family: str) -> AutoTP:
    partition = tensor.section("partition_config")
    return AutoTP(
        preset=tensor.choice("preset_model", specs.PRESETS) if tensor.content.get("preset_model") else None,
        custom=tuple(specs.custom(partition, family)) if partition.content else None,
        uses_preset=partition.switch("use_default_specs", True),
        strict=partition.switch("strict_mode"),
        grain=tensor.section(tensor.first("tp", "tensor_parallel")).count("tp_grain_size", 1),
        overlaps=tensor.switch("tp_overlap_comm"),
        keeps_on_host=tensor.switch("keep_module_on_host"),
        splits_head=tensor.switch("vocab_parallel_lm_head") if "vocab_parallel_lm_head" in tensor else None,
        splits_embedding=tensor.switch("vocab_parallel_embedding"),
    )


def _dtype(config: Values, flags: Values, warnings: list[str]) -> str:
    sections = {"bf16": config.section(config.first("bf16", "bfloat16")), "fp16": config.section("fp16")}
    enabled = [name for name, section in sections.items() if _agreed(section, "enabled", flags, f"--{name}", False)]
    if len(enabled) > 1:
        raise InputError(f"{config.name('bf16.enabled and fp16.enabled')} are both on. Choose one.")
    if not enabled and any(section.is_auto("enabled") for section in sections.values()):
        warnings.append('The precision is "auto" and neither --bf16 nor --fp16 is given, so the model trains in fp32.')
    return enabled[0] if enabled else "fp32"


def _agreed(config: Values, key: str, flags: Values, flag: str, default: int) -> int:
    """A setting that the config or a flag may give. Like the Trainer, this refuses two that differ."""
    read: Any = Values.switch if isinstance(default, bool) else Values.count
    stated: int = read(config, key, read(flags, flag, default))
    if flag in flags and stated != read(flags, flag):
        raise InputError(f'{config.name(key)} contradicts {flag}. Drop the flag, or set the key to "auto".')
    return stated


def _batches(config: Values, flags: Values, data: int, warnings: list[str]) -> tuple[int, int]:
    size = _agreed(config, "train_micro_batch_size_per_gpu", flags, flags.first(*_BATCH_FLAGS), 0)
    steps = _agreed(config, "gradient_accumulation_steps", flags, "--gradient-accumulation-steps", 0)
    if total := config.count("train_batch_size", 0):
        if not size and config.is_auto("train_micro_batch_size_per_gpu"):
            warnings.append(f"The micro-batch size is worked out from train_batch_size. {_BATCH_FLAGS[0]} sets it.")
        size = size or total // (data * (steps or 1))
        steps = steps or total // (data * size or 1)
        if size * steps * data != total:
            raise InputError(
                f"{config.name('train_batch_size')} is {total}, which is not the micro-batch size times the "
                f"accumulation steps times the {data} data-parallel ranks."
            )
    if not size:
        warnings.append(f"The micro-batch size is taken as 1. {_BATCH_FLAGS[0]} sets it.")
    return size or 1, steps or 1


def _with_auto_sizes(zero: Values, hidden: int) -> Values:
    """What the Hugging Face Trainer puts in place of "auto"."""
    sizes = {
        "reduce_bucket_size": hidden * hidden,
        "stage3_prefetch_bucket_size": 9 * hidden * hidden // 10,
        "stage3_param_persistence_threshold": 10 * hidden,
    }
    zero.content |= {key: size for key, size in sizes.items() if zero.is_auto(key)}
    return zero


def _without_auto(content: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    return {
        key: _without_auto(value, depth + 1) if isinstance(value, Mapping) and depth < 3 else value
        for key, value in content.items()
        if value != "auto"
    }


def _zero(zero: Values) -> Zero:
    def size(name: str, default: int) -> int:
        return zero.count(zero.first(f"stage3_{name}", name), default, least=0, most=2**63)

    stage = zero.count("stage", 0, least=0, most=3)
    return Zero(
        stage=stage,
        reduce_bucket=zero.count("reduce_bucket_size", 500_000_000) * zero.switch("contiguous_gradients", True),
        overlaps=zero.switch("overlap_comm", stage == 3),
        prefetch=size("prefetch_bucket_size", 50_000_000),
        persistence=size("param_persistence_threshold", 100_000),
        model_persistence=size("model_persistence_threshold", sys.maxsize),
        max_live=size("max_live_parameters", 10**9),
        reuse_distance=size("max_reuse_distance", 10**9),
        sub_group=size("sub_group_size", 10**9),
    )


def _unmodelled(config: Values) -> Iterator[str]:
    """The keys that are set, move memory, and are not modelled."""
    tensor, zero = config.section("tensor_parallel"), config.section("zero_optimization")
    injection = ("replace_with_kernel_inject", "kernel_inject", "injection_policy_tuple")
    quantized = ("zero_quantized_weights", "zero_quantized_gradients", "cpu_offload", "cpu_offload_param", "zenflow")
    features = ("sparse_attention", "sparse_gradients", "compression_training", "expert_parallel", "pipeline")
    for section, keys in ((tensor, injection), (zero, quantized), (config, (*injection, *features))):
        yield from (section.prefix + key for key in keys if key in section and section.content[key])
    for key in ("offload_optimizer", "offload_param"):
        if zero.section(key).choice("device", ("none", "cpu", "nvme"), "none") != "none":
            yield zero.prefix + key
    for section, key in (
        (zero, "zero_hpz_partition_size"),
        (zero, "mics_shard_size"),
        (config, "sequence_parallel_size"),
    ):
        if section.count(key, 1, least=-1) > 1:
            yield section.prefix + key
    for key, switch in (("amp", "enabled"), ("torch_autocast", "enabled"), ("compile", "deepcompile")):
        if config.section(key).switch(switch):
            yield key
    for precision in ("bf16", "fp16"):
        for key in (f"{precision}_master_weights_and_grads", f"{precision}_optimizer_states"):
            if config.section(precision).switch(key):
                yield f"{precision}.{key}"
    if config.section("hybrid_engine").switch("enabled"):
        yield "hybrid_engine(generation)"
    if tensor.content.get("vocab_parallel_ce_backend", "torch") != "torch":
        yield "tensor_parallel.vocab_parallel_ce_backend"
    if str(config.section("optimizer").content.get("type", "adam")).strip().lower() not in ("adam", "adamw"):
        yield "optimizer.type"
