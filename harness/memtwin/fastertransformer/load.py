"""From a model's config and flags to a checked `FasterTransformerJob`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.fastertransformer.job import ITEM_BYTES, FasterTransformerJob, Model
from memtwin.fastertransformer.model_files import from_hugging_face, layer_numbers, read_ini
from memtwin.gpus import capacity, gpu_named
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
}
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
    if model.head_size not in _HEAD_SIZES:
        warnings.append(f"FasterTransformer has no kernel for heads of size {model.head_size}, and would not run this.")
    if model.positions and input_len + output_len > model.positions:
        warnings.append(f"{input_len} + {output_len} tokens are more than the position table's {model.positions}.")
    if int8_mode and parallel.pipeline > 1:
        warnings.append("The Python loader hands other stages' empty layers to the int8 quantiser, which refuses them.")
    unmodelled = {
        "--sparse": settings.switch("sparse"),
        "--int8-mode=2": int8_mode == 2,
        "--return-cum-log-probs": settings.count("return_cum_log_probs", 0, least=0) > 1,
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
        shares_contexts=settings.number("shared_contexts_ratio", 1) > 0,
        unmodelled=tuple(name for name, present in unmodelled.items() if present),
        warnings=tuple(warnings),
    )


def load_case(
    case: Mapping[str, Any], *, world_size: int | None, gpu: str, versions: Mapping[str, str]
) -> FasterTransformerJob:
    return load_job(typed(case.get("HF_CONFIG", {})), flags=case_flags(case), world_size=world_size, gpu=gpu)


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
        raise InputError(
            f"--world-size is {world_size}, not --tensor-para-size {tensor} times --pipeline-para-size {pipeline}."
        )
    for key, ranks, what, size in (
        ("tensor_para_size", tensor, "head_num", model.heads),
        ("tensor_para_size", tensor, "inter_size", model.ffn),
        ("tensor_para_size", tensor, "adapter_inter_size", model.adapter),
        ("pipeline_para_size", pipeline, "num_layer", model.layers),
    ):
        if size % ranks:
            raise InputError(f"{settings.name(key)} is {ranks}, which does not divide the model's {what}, {size}.")
    return Parallel(tensor=tensor, pipeline=pipeline)
