"""AutoTP's choice of a rule for each layer, and each rank's shard under it."""

from collections.abc import Sequence
from itertools import groupby
from math import prod

from memtwin.deepspeed import layouts, releases, specs
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.layouts import Cut, Dealer
from memtwin.deepspeed.specs import Spec
from memtwin.deepspeed.tree import Module, joined
from memtwin.errors import InputError

_ROWS = ("o_proj", "out_proj", "down_proj", "dense", "dense_4h_to_h", "fc_out", "c_proj")
_WHOLE = ("gate", "q_a_proj", "kv_a_proj_with_mqa")
_FUSED = ("qkv_proj", "query_key_value", "Wqkv", "c_attn", "W_pack")
_LAYOUTS = {"codegen": "codegen", "qwen": "qwen", "gpt_bigcode": "bigcode", "phi3": "phi3"}
_LAYOUTS |= dict.fromkeys(("chatglm", "mpt", "baichuan"), "glm")
_HEADS = ("lm_head", "embed_out")
_NOT_ATTENTION = ("mlp", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")

Shards = list[Module]
"""One module as each of the wanted ranks has it."""


class Sharder:
    """DeepSpeed takes a preset or `partition_config` first, then the model's plan, then guesses from names."""

    def __init__(self, job: DeepSpeedJob, ranks: Sequence[int]) -> None:
        self.job, self.ranks = job, ranks
        model, autotp = job.model, job.autotp
        self.splits_head = bool(autotp.splits_head) and job.has(releases.SPLIT_VOCABULARY)
        self.specs: list[Spec] = []
        if autotp.preset or autotp.custom is not None:
            self.source = "preset_model" if autotp.custom is None else "partition_config"
            preset = specs.preset(autotp.preset) if autotp.preset and autotp.uses_preset else []
            self.specs = [*(autotp.custom or ()), *preset]
        else:
            self.source = self._take_plan()
        groups = model.heads if model.family == "gpt_bigcode" and job.has(releases.KV_COPIES) else model.kv_heads
        if model.family == "falcon" and not (model.transformers_5 and job.has(releases.FALCON_KV_HEADS)):
            groups = model.config.count("num_kv_heads", model.heads)
        self.dealer = Dealer(job.parallel.tensor, groups, autotp.grain, chunks=not job.has(releases.WHOLE_HEADS))
        # Only a user's own pattern can tell one layer or expert from the next.
        self._by_number = bool(autotp.custom) or "base_model_tp_plan" in model.config
        head = model.tree.children[-1]
        self._head_spec = self._spec(head.name) if head.name in _HEADS else None

    def _take_plan(self) -> str:
        job = self.job
        plan = specs.full_plan(job.model) if job.has(releases.GATHERED_OUTPUTS) else specs.base_plan(job.model)
        unknown = sorted(set(plan.values()) - {style for style, (_, since) in specs.STYLES.items() if job.has(since)})
        if unknown and job.has(releases.STRICT_PLANS) and job.parallel.tensor > 1:
            raise InputError(
                f"DeepSpeed refuses the tp_plan of {job.model.family}, since it does not know the style {unknown[0]}. "
                "Set tensor_parallel.preset_model or tensor_parallel.partition_config."
            )
        if unknown or not plan:
            return "names"
        self.specs = specs.from_plan(plan)
        if job.autotp.splits_head is None and job.model.tied and "embedding_rowwise" in plan.values():
            self.splits_head = job.has(releases.SPLIT_VOCABULARY)
        return "tp_plan"

    def trees(self) -> Shards:
        tree = self.job.model.tree
        return self._visit(tree, "") if self.job.parallel.tensor > 1 else [tree] * len(self.ranks)

    def _visit(self, module: Module, path: str) -> Shards:
        if module.shapes and len(module.shapes[0]) == 2:
            return self._layer(module, path)
        if not module.children:
            return [module] * len(self.ranks)
        children: list[Shards] = []
        for child in module.children:
            if child.repeats == 1 or not self._by_number:
                children.append(self._visit(child, joined(path, child.name)))
                continue
            weights = [name for name, part in child.each() if part.shapes and len(part.shapes[0]) == 2]
            for _, run in groupby(child.names(), lambda name: [self._spec(f"{path}.{name}.{end}") for end in weights]):  # noqa: B023
                first, *rest = run
                children.append(self._visit(child._replace(name=first, repeats=1 + len(rest)), joined(path, first)))
        return [module._replace(children=own) for own in zip(*children, strict=True)]

    def _spec(self, path: str) -> Spec | None:
        name = path + ".weight"
        for spec in self.specs:
            if spec.pattern.match(name):
                return spec
        return None

    def _layer(self, module: Module, path: str) -> Shards:
        whole, tied = [module] * len(self.ranks), self.job.model.tied
        by_heads = path not in _HEADS and not any(word in path for word in _NOT_ATTENTION)
        if module.type == "Embedding":
            return self._embedding(module, path) or whole
        if path in _HEADS and self.splits_head:
            return self._plain(module, 0, by_heads, "VocabParallelLinear")
        if self.source == "names":
            return self._guess(module, path, by_heads) or whole
        spec = self._spec(path)
        if spec is None and self.job.autotp.strict:
            raise InputError(
                f"tensor_parallel.partition_config.strict_mode is on, and no pattern matches {path}.weight."
            )
        if spec is None or spec.kind == "skip" or (path in _HEADS and tied and spec.gathers):
            return whole
        if spec.shape is not None:
            return self._shaped(module, path, spec, by_heads)
        if spec.kind == "row":
            head = path in _HEADS and self.job.has(releases.SPLIT_VOCABULARY)
            return self._plain(module, 1, by_heads, "LinearAllreduceWithReplicatedInput" if head else "LinearAllreduce")
        if spec.gathers and self.job.has(releases.GATHERED_OUTPUTS):
            module = module._replace(gathers=tuple(self.dealer.plain(module.shapes[0][0], by_heads)))
        return self._plain(module, 0, by_heads, "LinearLayer")

    def _embedding(self, module: Module, path: str) -> Shards | None:
        job, head = self.job, self._head_spec
        if module.name != "wpe" and job.model.tied:
            # The shared weight is cut once, as the head's.
            if self.splits_head:
                return self._plain(module, 0, False, "VocabParallelEmbedding")
            if head and head.kind == "row":
                type = "HiddenParallelEmbedding" if job.has(releases.SPLIT_VOCABULARY) else "Embedding"
                return self._plain(module, 1, False, type)
            if head and head.kind == "column":
                return None if head.gathers else self._plain(module, 0, False, "Embedding")
        if (spec := self._spec(path)) and spec.kind != "skip":
            return self._plain(module, 1, True, "Embedding")
        if (
            module.name != "wpe"
            and job.autotp.splits_embedding
            and job.has(releases.KEYS_SINCE["vocab_parallel_embedding"])
        ):
            return self._plain(module, 0, False, "VocabParallelEmbedding")
        return None

    def _guess(self, module: Module, path: str, by_heads: bool) -> Shards | None:
        family, name = self.job.model.family, module.name
        in_block = any(part.isdecimal() for part in path.split("."))
        if not in_block or not module.is_linear or name in _WHOLE:
            return None
        if family == "yuan" and name in ("v_proj", "o_proj"):
            return self._fused(module, "shared_qk", int(name == "o_proj"))
        if name == "gate_up_proj" or (family, name) == ("chatglm", "dense_h_to_4h"):
            return self._fused(module, "chunked")
        if name in _FUSED:
            return self._fused(module, _LAYOUTS.get(family, "bloom"))
        if name in _ROWS or (family, name) == ("mixtral", "w2"):
            return self._plain(module, 1, by_heads, "LinearAllreduce")
        return self._plain(module, 0, by_heads, "LinearLayer")

    def _plain(self, module: Module, dimension: int, by_heads: bool, type: str) -> Shards:
        shares = self.dealer.plain(module.shapes[0][dimension], by_heads)
        return self._cut(module, type, dimension, [Cut(shares[rank], 0, 0) for rank in self.ranks])

    def _fused(self, module: Module, layout: str, dimension: int = 0) -> Shards:
        model, rows = self.job.model, module.shapes[0][dimension]
        cuts = [layouts.fused(layout, rows, model.hidden, model.heads, self.dealer, rank) for rank in self.ranks]
        if layout in ("glm", "qwen") and not self.dealer.chunks:
            # The engine no longer goes through that function, and makes this rank's shard alone.
            cuts = [layouts.concatenated(cut.shard) for cut in cuts]
        shared = "Yuan_LinearAllreduce" if dimension else "Yuan_LinearLayer"
        type = {"chunked": "GateUpPack_LinearLayer", "shared_qk": shared}.get(layout, "fused_LinearLayer")
        return self._cut(module, type, dimension, cuts)

    def _shaped(self, module: Module, path: str, spec: Spec, by_heads: bool) -> Shards:
        parts, is_last = _parts(spec, module.shapes[0], path)
        if self.dealer.chunks and any(part % self.dealer.ranks for part in parts):
            raise InputError(f"{spec.key}: autotp_size does not divide the parts of {path}.weight, {parts}.")
        shares = [self.dealer.plain(part, by_heads) for part in parts]
        scale = module.shapes[0][is_last] // sum(parts)
        sizes = [scale * sum(share[rank] for share in shares) for rank in self.ranks]
        is_view = len(parts) == 1 and (scale == 1 or spec.dimension == 0)
        cuts = [Cut(size, 0, 0) if is_view else layouts.concatenated(size) for size in sizes]
        if spec.kind == "row":
            return self._cut(module, "SubParamLinearAllreduce", is_last, cuts, splits_bias=False)
        return self._cut(module, "SubParamLinearLayer", is_last, cuts)

    def _cut(self, module: Module, type: str, dimension: int, cuts: list[Cut], splits_bias: bool = True) -> Shards:
        (outputs, inputs), *bias = module.shapes
        shards = {}
        for cut in set(cuts):
            weight = (outputs, cut.shard) if dimension else (cut.shard, inputs)
            own_bias = [(cut.shard,)] * len(bias) if splits_bias and not dimension else bias
            copied = not self.job.autotp.keeps_on_host and type != "Yuan_LinearAllreduce"
            making = max(cut.peak, cut.held + cut.shard * copied) * (outputs if dimension else inputs)
            shards[cut] = module._replace(type=type, shapes=(weight, *own_bias), making=making)
        return [shards[cut] for cut in cuts]


def _parts(spec: Spec, weight: tuple[int, ...], path: str) -> tuple[tuple[int, ...], bool]:
    """The parts of the dimension that `spec` splits, and whether that is the weight's input."""
    assert spec.shape
    stated = spec.shape[spec.dimension]
    sizes = [sum(size) if isinstance(size, tuple) else size for size in spec.shape]
    if not isinstance(stated, tuple):
        sizes[spec.dimension] = -1
    open_ended = [index for index, size in enumerate(sizes) if size == -1]
    if len(open_ended) == 1:
        sizes[open_ended[0]] = prod(weight) // -prod(sizes)
    elif len(sizes) == 2:
        sizes = [weight[index] if size == -1 else size for index, size in enumerate(sizes)]
    if len(sizes) < 2 or min(sizes) < 1 or (prod(sizes[:-1]), sizes[-1]) != weight:
        raise InputError(f"{spec.key}: the shape {spec.shape} does not fit {path}.weight, which is {weight}.")
    size, count = sizes[spec.dimension], 1 if isinstance(stated, tuple) else max(stated, 1)
    if size % count:
        raise InputError(f"{spec.key}: the {size} rows of {path}.weight do not divide into {count} equal parts.")
    return stated if isinstance(stated, tuple) else (size // count,) * count, spec.dimension == len(sizes) - 1
