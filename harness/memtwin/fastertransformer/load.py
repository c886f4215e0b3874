"""From a model's config and flags to a checked `FasterTransformerJob`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from memtwin.errors import RefusedError
from memtwin.fastertransformer.job import ITEM_BYTES, FasterTransformerJob, Model
from memtwin.fastertransformer.model_files import from_hugging_face, layer_numbers, read_ini
from memtwin.gpus import GPUS, capacity, gpu_named
from memtwin.inputs.argv import FALSE, group_flags, respell
from memtwin.inputs.values import MAX_LAYERS, Source, Values, case_flags, model_source, read_file, read_flags, typed
from memtwin.parallel import Parallel

_FLAGS = {
    # Each with the key of a config.ini that it overrides.
    "--tensor-para-size": "tensor_para_size",
    "--pipeline-para-size": "pipeline_para_size",
    "--batch-size": "request_batch_size",
    "--beam-width": "beam_width",
    "--input-len": "request_input_len",
    "--output-len": "request_output_len",
    "--data-type": "data_type",
    "--int8-mode": "int8_mode",
    "--shared-contexts-ratio": "shared_contexts_ratio",
    "--vocab-size": "vocab_size",
    "--max-seq-len": "max_pos_seq_len",
    "--tie-word-embeddings": "tie_word_embeddings",
    "--adapter-inter-size": "adapter_inter_size",
    "--expert-num": "expert_num",
    "--moe-layers": "moe_layers",
    "--sparse": "sparse",
    "--return-cum-log-probs": "return_cum_log_probs",
    "--top-k": "top_k",
    "--top-p": "top_p",
    "--host-memory": "host_memory",
}
_OTHER_KEYS = """
    activation_type context_log_probs decoder_layers gpt_with_moe has_adapters has_positional_encoding
    has_post_decoder_layernorm has_pre_decoder_layernorm head_num inter_size max_seq_len model_name model_variant
    moe_layer_index num_layer num_layers size_per_head use_attention_linear_bias
""".split()  # noqa: SIM905
"""The keys that are read, and have no flag."""
_HARMLESS = """
    beam_search_diversity_rate end_id layernorm_eps layernorm_type len_penalty max_batch_size min_length model_dir
    presence_penalty random_seed remove_padding repetition_penalty return_log_probs start_id temperature
    weight_data_type
""".split()  # noqa: SIM905
"""These move no memory to speak of. Any other key or flag makes the verdict unsure."""
_HEAD_SIZES = (32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 224, 256)


class _Settings(Values):
    """The file's keys with the flags over them. An error names whichever gave the value."""

    def __init__(self, file: Values, flags: Values) -> None:
        super().__init__(file.content | {_FLAGS[flag]: value for flag, value in flags.content.items()}, file.origin)
        self.flagged = {key for flag, key in _FLAGS.items() if flag in flags}
        self._names = {key: flag for flag, key in _FLAGS.items() if flag in flags or key not in file}

    def name(self, key: str) -> str:
        return self._names.get(key) or super().name(key)


def load_job(
    source: Source = None,
    *,
    flags: Sequence[str] = (),
    world_size: int | None = None,
    gpu: str = "h100",
    gpu_memory: float | None = None,
    environ: Mapping[str, str] | None = None,
) -> FasterTransformerJob:
    found, warnings = model_source(source, "config.ini", "config.json"), list[str]()
    if isinstance(found, Path) and found.suffix.lower() != ".json":
        hf_config, file = {}, read_ini(found)
    else:
        config = read_file(found) if isinstance(found, Path) else found
        hf_config, file = config.content, from_hugging_face(config)
    settings = _Settings(file, read_flags(flags, _FLAGS, warnings))
    model = _model(settings)
    parallel = _parallel(settings, model, world_size)
    lengths = {"request_input_len": 128, "request_output_len": 32}
    warnings += [f"{settings.name(key)} is taken as {value}." for key, value in lengths.items() if key not in settings]
    input_len, output_len = (settings.count(key, default) for key, default in lengths.items())
    dtype = settings.choice("data_type", [*ITEM_BYTES, "int8"], "fp16")
    int8_mode = settings.count("int8_mode", int(dtype == "int8"), least=0, most=2)
    if int8_mode and dtype == "fp32":
        raise RefusedError(f"{settings.name('int8_mode')} needs fp16 or bf16: FasterTransformer has no int8 with fp32.")
    if model.head_size not in _HEAD_SIZES:
        warnings.append(f"FasterTransformer has no kernel for heads of size {model.head_size}, and would not run this.")
    if model.positions and input_len + output_len > model.positions:
        warnings.append(f"{input_len} + {output_len} tokens are more than the position table's {model.positions}.")
    if int8_mode and parallel.pipeline > 1:
        warnings.append("The Python loader hands other stages' empty layers to the int8 quantiser, which refuses them.")
    is_fused = (os.environ if environ is None else environ).get("FMHA_ENABLE") == "ON"
    has_kernel = dtype in ("fp16", "int8") and model.positions and GPUS[gpu_named(gpu).name].capability[0] < 9
    if is_fused and not has_kernel:
        warnings.append(
            "FMHA_ENABLE=ON is taken to remove the attention scores. With ALiBi, outside fp16, or on a GPU newer than "
            "Ada, FasterTransformer may fall back to unfused attention."
        )
    unmodelled = {
        "FMHA_ENABLE": is_fused and not has_kernel,
        "--sparse": settings.switch("sparse"),
        "--int8-mode=2": int8_mode == 2,
        "activation_type": "glu" in str(settings.content.get("activation_type")).lower(),
        "buffers(moe)": bool(model.expert_layers),
    }
    return FasterTransformerJob(
        gpu=gpu_named(gpu).name,
        gpu_memory_bytes=capacity(gpu, gpu_memory),
        parallel=parallel,
        hf_config=hf_config and hf_config | {"vocab_size": model.vocabulary, "tie_word_embeddings": model.tied},
        model=model,
        dtype="fp16" if dtype == "int8" else dtype,
        int8=bool(int8_mode),
        batch_size=settings.count("request_batch_size", 1),
        beam_width=settings.count("beam_width", 1),
        input_len=input_len,
        output_len=output_len,
        shared_contexts_ratio=settings.number("shared_contexts_ratio", 1),
        context_log_probs=settings.switch("context_log_probs")
        or settings.count("return_cum_log_probs", 0, least=0) > 1,
        fused_attention=is_fused,
        unmodelled=(*(name for name, present in unmodelled.items() if present), *_unknown(file, flags)),
        warnings=tuple(warnings),
    )


def load_case(
    case: Mapping[str, Any], *, world_size: int | None, gpu: str, versions: Mapping[str, str]
) -> FasterTransformerJob:
    model, environ = typed(case.get("HF_CONFIG", {})), case.get("ENV_VARS", {})
    return load_job(model, flags=case_flags(case), world_size=world_size, gpu=gpu, environ=environ)


def _unknown(file: Values, flags: Sequence[str]) -> Iterator[str]:
    known = {*_FLAGS.values(), *_OTHER_KEYS, *_HARMLESS}
    yield from (
        key for key in file.content if key in file and key not in known and str(file.content[key]).lower() not in FALSE
    )
    for name, _ in group_flags(flags, "Start with a flag."):
        if respell(name) not in _FLAGS and respell(name).removeprefix("--").replace("-", "_") not in _HARMLESS:
            yield name


def _model(settings: _Settings) -> Model:
    bloom = any(word in str(settings.content["model_variant"]).lower() for word in ("bloom", "belle"))
    layers = settings.count(settings.first("num_layer", "decoder_layers", "num_layers"), most=MAX_LAYERS)
    heads, head_size = settings.count("head_num"), settings.count("size_per_head")
    ffn = settings.count("inter_size", 4 * heads * head_size)
    has_table = settings.switch("has_positional_encoding", not settings.switch("use_attention_linear_bias", bloom))
    has_adapters = settings.switch("has_adapters") or "adapter_inter_size" in settings.flagged
    has_experts = settings.switch("gpt_with_moe", True) or "moe_layers" in settings.flagged
    expert_layers = (
        layer_numbers(settings, settings.first("moe_layers", "moe_layer_index"), layers) if has_experts else frozenset()
    )
    if has_experts and not expert_layers and settings.count("expert_num", 0, least=0):
        settings.refuse("moe_layers", "the numbers of the layers that have experts")
    return Model(
        layers=layers,
        heads=heads,
        head_size=head_size,
        ffn=ffn,
        vocabulary=settings.count("vocab_size"),
        positions=settings.count(settings.first("max_pos_seq_len", "max_seq_len"), 1024) if has_table else 0,
        outer_norms=settings.switch("has_pre_decoder_layernorm", bloom)
        + settings.switch("has_post_decoder_layernorm", True),
        tied=settings.switch("tie_word_embeddings", bloom),
        adapter=settings.count("adapter_inter_size", ffn, least=0) if has_adapters else 0,
        experts=settings.count("expert_num") if expert_layers else 0,
        expert_layers=expert_layers,
    )


def _parallel(settings: _Settings, model: Model, world_size: int | None) -> Parallel:
    pipeline = settings.count("pipeline_para_size", 1)
    tensor = settings.count("tensor_para_size", max((world_size or 1) // pipeline, 1))
    if world_size not in (None, tensor * pipeline):
        raise RefusedError(
            f"--world-size is {world_size}, not --tensor-para-size {tensor} times --pipeline-para-size {pipeline}."
        )
    for key, ranks, what, size in (
        ("tensor_para_size", tensor, "head_num", model.heads),
        ("tensor_para_size", tensor, "inter_size", model.ffn),
        ("tensor_para_size", tensor, "adapter_inter_size", model.adapter),
        ("pipeline_para_size", pipeline, "num_layer", model.layers),
    ):
        if size % ranks:
            raise RefusedError(f"{settings.name(key)} is {ranks}, which does not divide the model's {what}, {size}.")
    return Parallel(tensor=tensor, pipeline=pipeline)
