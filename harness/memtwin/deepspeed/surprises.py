"""What a user of AutoTP would not expect, and what is known to fail in DeepSpeed or `transformers` themselves."""

from collections.abc import Iterator, Mapping
from math import prod

from memtwin.deepspeed import zero
from memtwin.deepspeed.forward import FORWARDS
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.tree import Module

_UPSTREAM = "Upstream failure, not an error of the estimate:"
_QUERIES = ("q_proj", "q_b_proj", "qkv_proj", "query_key_value", "Wqkv")


def unmodelled(job: DeepSpeedJob) -> Iterator[str]:
    model, config = job.model, job.model.config
    if model.family not in FORWARDS:
        yield f"activations({model.family})"
    elif config.content.get("hidden_act", "silu") not in ("silu", "swish", "gelu"):
        yield "hidden_act"
    windowed = model.family in ("mistral", "mixtral") or config.switch("use_sliding_window")
    default = 4096 if model.family != "mixtral" and "sliding_window" not in config.content else job.seq_length + 1
    if windowed and config.count("sliding_window", default, least=0) <= job.seq_length:
        yield "sliding_window"
    yield from (
        key for key in ("quantization_config", "output_router_logits", "slow_but_exact") if config.content.get(key)
    )


def warnings(job: DeepSpeedJob, source: str, trees: Mapping[int, Module]) -> Iterator[str]:
    family = job.model.family
    if family not in FORWARDS:
        yield f"The parameters and their state are those of {family}, but the activations are a Llama's of its sizes."
    if (bucket := zero.bucket_bytes(job)) and "reduce_bucket_size" not in job.ds_config["zero_optimization"]:
        when = "all the time" if job.zero.stage == 3 else "in every backward pass"
        yield (
            f"zero_optimization.reduce_bucket_size is left at its default, which takes {bucket / 10**9:.0f} GB {when}, "
            'however small the model. Set it lower, or to "auto".'
        )
    if job.parallel.tensor > 1:
        yield from _of_shards(job, source, trees)
    if job.older and job.zero.stage == 3 and job.parallel.tensor > 1:
        yield f"{_UPSTREAM} DeepSpeed {job.versions['deepspeed']} refuses ZeRO 3 together with AutoTP."
    if job.older and job.zero.stage == 3 and job.hybrid:
        yield f"{_UPSTREAM} under ZeRO 3 this DeepSpeed loses the hybrid engine's re-layout."


def _of_shards(job: DeepSpeedJob, source: str, trees: Mapping[int, Module]) -> Iterator[str]:
    model, tree = job.model, next(iter(trees.values()))
    modules = list(tree.walk())
    if not any(module.is_split for path, module, _ in modules if "." in path and module.type != "Embedding"):
        what = {"preset_model": f"tensor_parallel.preset_model {job.autotp.preset}", "tp_plan": "The model's tp_plan"}
        name = what.get(source, "tensor_parallel.partition_config")
        yield f"{name} matches nothing in the layers of this {model.family} model, so every rank holds them whole."
        return
    whole = [(path, module, times) for path, module, times in modules if not module.is_split]
    if experts := sum(sum(module.own) * times for path, module, times in whole if ".experts" in path):
        cause = "transformers 5 keeps them in 3-D tensors, which AutoTP" if model.transformers_5 else "AutoTP"
        yield f"The experts stay whole on every rank ({experts:,} parameters): {cause} does not match."
    if job.autotp.keeps_on_host:
        yield (
            f"tensor_parallel.keep_module_on_host leaves each shard a view of its whole weight, which keeps "
            f"{kept_on_host(job, tree):,} more bytes on the host until the model moves. The GPU's memory is the same."
        )
    if job.autotp.grain > 1 and job.older:
        yield "tensor_parallel.tp.tp_grain_size has no effect on plain layers in this DeepSpeed."
    queries = {
        rank: min((module.shapes[0][0] for _, module, _ in own.walk() if module.name in _QUERIES), default=1)
        for rank, own in trees.items()
    }
    if idle := [str(rank) for rank, rows in queries.items() if not rows]:
        yield (
            f"No attention heads fall to rank {', '.join(idle)}: DeepSpeed deals out the {model.kv_heads} KV heads "
            "whole, and does not copy them. Such a rank may crash in SDPA; --attn-implementation eager runs."
        )
    yield from (f"{_UPSTREAM} {failure}." for failure in _failures(job, source, tree))


def kept_on_host(job: DeepSpeedJob, tree: Module) -> int:
    """The other ranks' shares of the parameters whose shards are views."""
    whole = dict(job.model.tree.each())
    return job.item * sum(
        (sum(map(prod, whole[path].shapes[module.tied :])) - sum(module.own)) * times
        for path, module, times in tree.walk()
        if not module.making
    )


def _failures(job: DeepSpeedJob, source: str, tree: Module) -> Iterator[str]:
    model, family = job.model, job.model.family
    if job.older and model.kv_heads % job.parallel.tensor and family != "gpt_bigcode":
        yield "this DeepSpeed cuts through a head where autotp_size does not divide the KV heads, and forward fails"
    if family == "phi3":
        yield "Phi-3 slices its fused QKV by the whole model's head count, so its forward fails once it is split"
    if family in ("bloom", "mpt") and source == "names":
        way_out = "; preset_model bloom runs" if family == "bloom" else ""
        yield f"{family} builds ALiBi for all heads, so its forward fails{way_out}"
    if family == "gpt_bigcode" and job.older:
        yield "this DeepSpeed splits the query and the output of gpt_bigcode differently, and forward fails"
    if family == "codegen" and source == "tp_plan":
        yield "CodeGen's tp_plan cuts its fused QKV as if it were plain, which trains with a wrong loss"
    for path, module, _ in tree.walk():
        kinds = {"Allreduce" in child.type for child in module.children if child.is_split and not child.gathers}
        if "." in path and len(kinds) == 1:
            yield f"{path} is split by {'row' if True in kinds else 'column'} only, so its forward fails"
            return
