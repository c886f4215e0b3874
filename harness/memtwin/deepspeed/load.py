"""From a Hugging Face config, a DeepSpeed config and flags to a checked `DeepSpeedJob`."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from memtwin.deepspeed import keys, releases, specs
from memtwin.deepspeed.families import read_model
from memtwin.deepspeed.job import AutoTP, DeepSpeedJob, Zero
from memtwin.errors import InputError, RefusedError
from memtwin.gpus import capacity, gpu_named
from memtwin.inputs.argv import group_flags, respell
from memtwin.inputs.files import read_json, read_text
from memtwin.inputs.limits import MAX_WORLD_SIZE
from memtwin.inputs.values import Source, Values, case_flags, model_source, read_file, read_flags, typed
from memtwin.parallel import Parallel

NEWEST = {"deepspeed": "0.20.3", "transformers": "5.27.1"}
MAX_TENSOR_RANKS = 1024
_BATCH_FLAGS = ("--per-device-train-batch-size", "--micro-batch-size")
_FLAGS = (
    *("--deepspeed", "--deepspeed-config", "--seq-length", *_BATCH_FLAGS, "--gradient-accumulation-steps"),
    *("--bf16", "--fp16", "--gradient-checkpointing", "--attn-implementation", "--vocab-size", "--check-loss"),
    *("--host-memory", "--optim", *(f"--{package}-version" for package in NEWEST)),
)
_HARMLESS_FLAGS = re.compile(
    r"--(adam|data|dataloader|dataset|ddp|hub|log|logging|lr|overwrite|preprocessing|run|save|warmup)-.*"
    r"|--(do-train|learning-rate|local-rank|max-grad-norm|max-steps|model-name-or-path|num-train-epochs|output-dir|seed"
    r"|report-to|tf32|weight-decay|eval-(steps|delay|accumulation-steps)|per-device-eval-batch-size|disable-tqdm"
    r"|cache-dir|push-to-hub|remove-unused-columns|(train|validation)-file|trust-remote-code|tokenizer-name) .*"
    r"|--(eval(uation)?-strategy|do-(eval|predict)|torch-compile|use-liger-kernel) (no|false)"
)
"""The Trainer's and its scripts', each with its value. Any other flag makes the verdict unsure."""
_POSITIONS = {"gpt2": 1024, "gpt_bigcode": 1024, "codegen": 2048, "mpt": 2048}  # Tables of them, by default this long.
_DTYPES = ("fp32", "fp16", "bf16")
_TRAINER_BATCH = 8


def load_job(
    source: Source = None,
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str = "h100",
    gpu_memory: float | None = None,
) -> DeepSpeedJob:
    named = read_flags(flags, _FLAGS, [])
    found, path = model_source(source, "config.json"), named.content.get(named.first(*_FLAGS[:2]))
    model = read_file(found) if isinstance(found, Path) else found
    if not isinstance(path, str):
        raise InputError("Name the DeepSpeed config after a lone '--', as in `-- --deepspeed ds_config.json`.")
    config = read_json(Path(path))
    json.loads(read_text(Path(path)), object_pairs_hook=partial(_refuse_repeats, path))
    return _job(model, config, path, flags, world_size, gpu_named(gpu).name, gpu_memory)


def load_case(
    case: Mapping[str, Any], *, world_size: int | None, gpu: str, versions: Mapping[str, str]
) -> DeepSpeedJob:
    flags = case_flags(case) + [f"--{package}-version={versions[package]}" for package in NEWEST if package in versions]
    model, config = (typed(case.get(key, {})) for key in ("HF_CONFIG", "DS_CONFIG"))
    return _job(Values(model, "HF_CONFIG"), config, "DS_CONFIG", flags, world_size, gpu_named(gpu).name, None)


def _refuse_repeats(path: str, pairs: list[tuple[str, Any]]) -> None:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise InputError(f"{path} has the key {repeated[0]} more than once in one section, which DeepSpeed refuses.")


def _job(
    hf: Values, written: Any, origin: str, words: Sequence[str], world_size: int | None, gpu: str, memory: float | None
) -> DeepSpeedJob:
    warnings: list[str] = []
    flags = read_flags(words, _FLAGS, [])
    given = {respell(name): " ".join(values).lower() for name, values in group_flags(words, "Start with a flag.")}
    unsure = [name for name in given if name not in _FLAGS and not _HARMLESS_FLAGS.fullmatch(f"{name} {given[name]}")]
    read_flags(unsure, _FLAGS, warnings)
    unsure += ["--optim"] if given.get("--optim") not in (None, "adamw_torch", "adamw_torch_fused") else []
    if "--vocab-size" in flags:
        hf.content["vocab_size"] = flags.count("--vocab-size")
    versions = {package: _version(flags, package) for package in NEWEST}
    release, transformers = map(releases.release, versions.values())
    model = read_model(hf, transformers_5=transformers >= (5,))
    key, length = hf.first("n_positions", "max_position_embeddings", "max_seq_len"), flags.count("--seq-length")
    if model.family in _POSITIONS and length > (positions := hf.count(key, _POSITIONS[model.family])):
        raise RefusedError(f"--seq-length is {length:,}, but the model has {positions:,} positions ({hf.name(key)}).")
    config = Values(keys.sift(written, origin, release, unsure, warnings), origin)
    tensor, zero_config = config.section("tensor_parallel"), config.section("zero_optimization")
    warnings += _slips(zero_config, tensor)
    parallel = _parallel(tensor, world_size, warnings)
    dtype = _dtype(config, flags, warnings)
    micro_batch_size, micro_batches = _batches(config, flags, parallel.data, warnings)
    sizes = _auto_sizes(zero_config, model.hidden, warnings)
    zero_config.content |= sizes
    zero = _zero(zero_config)
    accumulation = config.section("data_types").choice("grad_accum_dtype", _DTYPES, dtype)
    if accumulation != dtype and not zero.stage:
        raise RefusedError(f"{config.name('data_types.grad_accum_dtype')} can differ from the model's only under ZeRO.")
    bf16 = config.section(config.first("bf16", "bfloat16"))
    filled = {
        "train_micro_batch_size_per_gpu": micro_batch_size,
        "gradient_accumulation_steps": micro_batches,
        "bf16": _without_auto(bf16.content) | {"enabled": dtype == "bf16"},
        "fp16": _without_auto(config.section("fp16").content) | {"enabled": dtype == "fp16"},
        "zero_optimization": (_without_auto(written).get("zero_optimization") or {}) | sizes,
    }
    attention = flags.choice("--attn-implementation", ("sdpa", "eager", "flash_attention_2"), "sdpa")
    return DeepSpeedJob(
        gpu=gpu,
        gpu_memory_bytes=capacity(gpu, memory),
        host_memory=flags.number("--host-memory", 0),
        parallel=parallel,
        hf_config=hf.content,
        ds_config=_without_auto(written) | filled,
        versions=versions,
        deepspeed=release,
        transformers=transformers,
        model=model,
        autotp=_autotp(tensor, model.family),
        zero=zero,
        dtype=dtype,
        fp32_accumulation=accumulation == "fp32",
        communication=config.choice("communication_data_type", _DTYPES, dtype),
        checks_overflow=dtype == "fp16"
        or (dtype == "bf16" and bf16.switch("check_grad_overflow", release >= releases.BF16_OVERFLOW_CHECK)),
        optimizer=_optimizer(config, given.get("--optim")),
        micro_batch_size=micro_batch_size,
        micro_batches=micro_batches,
        seq_length=length,
        attention="eager" if attention == "eager" or model.family in ("bloom", "mpt", "codegen") else "sdpa",
        checkpointing=flags.switch("--gradient-checkpointing"),
        hybrid=config.section("hybrid_engine").switch("enabled"),
        check_loss=flags.switch("--check-loss"),
        unmodelled=(*unsure, *_unmodelled(config, release)),
        warnings=tuple(warnings),
    )


def _slips(zero: Values, tensor: Values) -> Iterator[str]:
    for key, stage in (("offload_optimizer", 1), ("offload_param", 3)):
        if _device(zero, key) != "none" and zero.count("stage", 0, least=0, most=3) < stage:
            yield f"{zero.name(key)} moves nothing to the host below ZeRO {stage}."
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
    size = max(tensor.count("autotp_size", 0, least=0, most=MAX_TENSOR_RANKS), 1)
    inner = tensor.section(tensor.first("tp", "tensor_parallel"))
    if (stated := inner.count("tp_size", 1)) not in (1, size):
        if size > 1:
            raise InputError(f"{inner.name('tp_size')} is {stated}, and autotp_size is {size}. They must agree.")
        warnings.append(f"{inner.name('tp_size')} alone splits nothing in training. Set autotp_size to {stated}.")
    world_size = size if world_size is None else world_size
    if not 0 < world_size <= MAX_WORLD_SIZE:
        raise InputError(f"--world-size must be from 1 to {MAX_WORLD_SIZE:,}, not {world_size}.")
    if world_size % size:
        raise RefusedError(f"{tensor.name('autotp_size')} is {size}, which does not divide --world-size {world_size}.")
    if "dtype" in tensor:
        warnings.append(
            f"{tensor.name('dtype')} has no effect in training: bf16.enabled and fp16.enabled set the type. "
            "DeepSpeed refuses it unless your script turns it into a torch.dtype."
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
        keeps_on_host=tensor.switch("keep_module_on_host"),
        splits_head=tensor.switch("vocab_parallel_lm_head") if "vocab_parallel_lm_head" in tensor else None,
        splits_embedding=tensor.switch("vocab_parallel_embedding"),
    )


def _dtype(config: Values, flags: Values, warnings: list[str]) -> str:
    sections = {"bf16": config.section(config.first("bf16", "bfloat16")), "fp16": config.section("fp16")}
    enabled = [name for name, section in sections.items() if _agreed(section, "enabled", flags, f"--{name}", False)]
    if len(enabled) > 1:
        raise RefusedError(f"{config.name('bf16.enabled and fp16.enabled')} are both on. Choose one.")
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
            raise RefusedError(
                f"{config.name('train_batch_size')} is {total}, which is not the micro-batch size times the "
                f"accumulation steps times the {data} data-parallel ranks."
            )
    if not size:
        warnings.append(f"The micro-batch is taken as {_TRAINER_BATCH}, as in the Trainer. {_BATCH_FLAGS[0]} sets it.")
    if not steps and config.is_auto("gradient_accumulation_steps"):
        warnings.append("gradient_accumulation_steps is taken as 1. --gradient-accumulation-steps sets it.")
    return size or _TRAINER_BATCH, steps or 1


def _auto_sizes(zero: Values, hidden: int, warnings: list[str]) -> dict[str, int]:
    """What the Hugging Face Trainer puts in place of "auto". Any other key that says so takes DeepSpeed's default."""
    sizes = {"reduce_bucket_size": hidden * hidden, "stage3_prefetch_bucket_size": 9 * hidden * hidden // 10}
    sizes["stage3_param_persistence_threshold"] = 10 * hidden
    sizes = {key: size for key, size in sizes.items() if zero.is_auto(key)}
    taken = [f"{key} as {size:,}" for key, size in sizes.items()]
    taken += [f"{key} as DeepSpeed's default" for key in zero.content if zero.is_auto(key) and key not in sizes]
    if taken:
        warnings.append(f'For "auto", as under the Hugging Face Trainer, memtwin takes {", ".join(taken)}.')
    return sizes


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
    offloads_optimizer = stage > 0 and _device(zero, "offload_optimizer") != "none"
    return Zero(
        stage=stage,
        reduce_bucket=zero.count("reduce_bucket_size", 500_000_000),
        contiguous=zero.switch("contiguous_gradients", True) or (offloads_optimizer and stage < 3),
        overlaps=zero.switch("overlap_comm", stage == 3),
        scatters=zero.switch("reduce_scatter", True),
        all_reduces=zero.switch("use_multi_rank_bucket_allreduce", True),
        round_robin=zero.switch("round_robin_gradients"),
        offloads_optimizer=offloads_optimizer,
        offloads_parameters=stage == 3 and _device(zero, "offload_param") != "none",
        pins=zero.section("offload_optimizer").switch("pin_memory", True),
        prefetch=size("prefetch_bucket_size", 50_000_000),
        persistence=size("param_persistence_threshold", 100_000),
        model_persistence=size("model_persistence_threshold", sys.maxsize),
        max_live=size("max_live_parameters", 10**9),
        reuse_distance=size("max_reuse_distance", 10**9),
        sub_group=size("sub_group_size", 10**9),
    )


def _device(zero: Values, key: str) -> str:
    older_key = {"offload_optimizer": "cpu_offload", "offload_param": "cpu_offload_param"}[key]
    return "cpu" if zero.switch(older_key) else zero.section(key).choice("device", ("none", "cpu", "nvme"), "none")


def _optimizer(config: Values, optim: str | None) -> str:
    """Without one in the config, the Trainer brings torch's AdamW, which is fused unless --optim says otherwise."""
    parameters = config.section("optimizer").section("params")
    if "optimizer" in config and not parameters.switch("torch_adam"):
        return "deepspeed"
    return "fused" if parameters.switch("fused", "optimizer" not in config and optim != "adamw_torch") else "foreach"


def _unmodelled(config: Values, release: releases.Release) -> Iterator[str]:
    """The keys that are followed, but not with the value that they have."""
    for key in ("offload_optimizer", "offload_param"):
        if _device(config.section("zero_optimization"), key) == "nvme":
            yield f"zero_optimization.{key}(nvme)"
    if config.section("hybrid_engine").switch("enabled"):
        yield "hybrid_engine(generation)"
    if str(config.section("optimizer").content.get("type", "adam")).strip().lower() not in ("adam", "adamw"):
        yield "optimizer.type"
    if not releases.OLDEST <= release < releases.NEXT:
        yield "--deepspeed-version"
