"""What a user of AutoTP would not expect, and what is known to fail in DeepSpeed or `transformers` themselves."""

from collections.abc import Iterator, Mapping
from math import prod

from memtwin.deepspeed import releases, zero
from memtwin.deepspeed.forward import BODIES
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.releases import UPSTREAM
from memtwin.deepspeed.tree import Module

_ACTIVATIONS = {"hidden_act": ("silu", "swish", "gelu"), "activation": ("gelu",), "activation_function": ("gelu_new",)}
_SWITCHES = ("quantization_config", "output_router_logits", "slow_but_exact", "alibi", "add_cross_attention")
_QUERIES = ("q_proj", "q_b_proj", "qkv_proj", "query_key_value", "Wqkv", "W_pack")


def unmodelled(job: DeepSpeedJob) -> Iterator[str]:
    model, config = job.model, job.model.config
    # In transformers 4, Falcon's one KV head leaves it to the torch version which of SDPA's kernels runs.
    if model.family not in BODIES or (model.family == "falcon" and model.kv_heads == 1 and not model.transformers_5):
        yield f"activations({model.family})"
    else:
        yield from (key for key, known in _ACTIVATIONS.items() if config.content.get(key, known[0]) not in known)
    if model.family in ("gpt2", "falcon") and job.attention == "eager":
        yield f"--attn-implementation({model.family})"
    is_wide = job.zero.stage == 1 and job.fp32_accumulation and job.item < 4
    if is_wide and not (zero.accumulates_whole(job) or zero.has_fp32_partition(job)):
        yield "data_types.grad_accum_dtype"
    windowed = model.family in ("mistral", "mixtral") or config.switch("use_sliding_window")
    default = 4096 if model.family != "mixtral" and "sliding_window" not in config.content else job.seq_length + 1
    if windowed and config.count("sliding_window", default, least=0) <= job.seq_length:
        yield "sliding_window"
    yield from (key for key in _SWITCHES if config.content.get(key))


def warnings(job: DeepSpeedJob, source: str, trees: Mapping[int, Module]) -> Iterator[str]:
    family = job.model.family
    if family not in BODIES:
        yield f"The parameters and their state are those of {family}, but the activations are a Llama's of its sizes."
    if (bucket := zero.bucket_bytes(job)) and "reduce_bucket_size" not in job.ds_config["zero_optimization"]:
        when = "all the time" if job.zero.stage == 3 else "in every backward pass"
        yield (
            f"zero_optimization.reduce_bucket_size is left at its default, which takes {bucket / 10**9:.0f} GB {when}, "
            'however small the model. Set it lower, or to "auto".'
        )
    if job.parallel.tensor > 1:
        yield from _of_shards(job, source, trees)
    yield from (f"{UPSTREAM} {failure}." for failure in _failures_at_start(job, source))


def _failures_at_start(job: DeepSpeedJob, source: str) -> Iterator[str]:
    family, is_split = job.model.family, job.parallel.tensor > 1
    if is_split and job.zero.stage == 3 and not job.has(releases.ZERO_3_WITH_AUTOTP):
        yield f"DeepSpeed {job.versions['deepspeed']} refuses ZeRO 3 together with AutoTP"
    if is_split and family == "gpt2" and source == "names":
        yield "AutoTP does not support GPT-2, and deepspeed.initialize fails"
    first = releases.HYBRID_FAILS_FROM.get(family)
    if job.hybrid and first and job.transformers >= first:
        yield f"deepspeed.initialize fails with the hybrid engine on {family} from transformers 4.{first[1]} on"
    if job.hybrid and family == "gpt_neox" and not job.relayouts:
        yield "the hybrid engine does nothing, since it finds GPT-NeoX's layers only up to transformers 4.44"
    if job.hybrid and family == "gpt2":
        yield "deepspeed.initialize fails, since the hybrid engine has no container for GPT-2"
    if job.hybrid and family == "llama" and job.model.transformers_5 and not job.has(releases.HYBRID_LLAMA_5):
        yield "deepspeed.initialize fails, since this hybrid engine takes Llama only up to transformers 4"
    if job.hybrid and family == "llama" and job.model.kv_heads < job.model.heads:
        yield "the hybrid engine gives Llama's key and value weights the shape of its query's, and the step fails"
    if job.relayouts and job.zero.stage == 3 and not job.has(releases.RELAYOUT_KEPT):
        yield "under ZeRO 3 this DeepSpeed loses the hybrid engine's re-layout, and 0.18 fails to start"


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
    if job.autotp.grain > 1 and not job.has(releases.WHOLE_HEADS):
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
    yield from (f"{UPSTREAM} {failure}." for failure in _failures(job, source, tree))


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
    if not job.has(releases.WHOLE_HEADS) and model.kv_heads % job.parallel.tensor and family != "gpt_bigcode":
        yield "this DeepSpeed cuts through a head where autotp_size does not divide the KV heads, and forward fails"
    if family == "phi3":
        yield "Phi-3 slices its fused QKV by the whole model's head count, so its forward fails once it is split"
    if (family in ("bloom", "mpt") or model.config.switch("alibi")) and source == "names":
        way_out = "; preset_model bloom runs" if family == "bloom" else ""
        yield f"{family} builds ALiBi for all heads, so its forward fails{way_out}"
    if family == "gpt_bigcode" and not job.has(releases.WHOLE_HEADS):
        yield "this DeepSpeed splits the query and the output of gpt_bigcode differently, and forward fails"
    if family == "falcon":
        if model.kv_heads == 1:
            yield "DeepSpeed cuts Falcon's fused QKV as if each head had its own key and value, and forward fails"
        elif model.config.switch("parallel_attn", True) and not model.config.switch("bias"):
            yield "Falcon adds in place to the output of a row layer, which autograd refuses"
    if family == "codegen" and source == "tp_plan":
        yield "CodeGen's tp_plan cuts its fused QKV as if it were plain, which trains with a wrong loss"
    for path, module, _ in tree.walk():
        kinds = {"Allreduce" in child.type for child in module.children if child.is_split and not child.gathers}
        if "." in path and len(kinds) == 1:
            yield f"{path} is split by {'row' if True in kinds else 'column'} only, so its forward fails"
            return
