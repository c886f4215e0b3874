"""Megatron-FSDP's buckets, and what a rank keeps of them between steps."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import lcm
from typing import NamedTuple

from memtwin.megatron.twin.layout import Chunks
from memtwin.megatron.twin.model import ITEM_BYTES, Model
from memtwin.megatron.twin.module import Module, Parameter
from memtwin.megatron.twin.modules.gpt import Trees
from memtwin.megatron.twin.state import optimizers
from memtwin.megatron.twin.state.buckets import ParameterList, Pieces, bucket_size, round_up, shard
from memtwin.megatron.twin.state.planner import State, beside_buffer, loose_bytes
from memtwin.tape.autograd import rounded

COMMUNICATION_UNIT = 1_000_000_000
"""Elements of gradients that may wait to be released. Half as many of weights are fetched ahead."""


def _is_routed(path: str) -> bool:
    return ".experts." in path


class Bucket(NamedTuple):
    unit: str | None
    """The transformer layer that it is gathered for. Other buckets stay gathered for good."""
    members: tuple[tuple[str, Parameter], ...]
    """Each parameter, with the path of its module."""
    elements: int
    """With padding."""
    ranks: int
    """Those that it is sharded over. Under hybrid sharding several such groups replicate it."""
    item: int
    gradient_item: int
    sent_item: int
    """Bytes of a weight, of a gradient as it is kept, and of one as it is reduced."""

    @property
    def group(self) -> tuple[str | None, bool]:
        """A layer's buckets travel together, those of its experts apart from the rest."""
        return self.unit, _is_routed(self.members[0][0])

    @property
    def first(self) -> Parameter:
        return self.members[0][1]


class Sharding:
    """The buckets of a model, in the order in which they are fetched. Megatron-FSDP runs without a pipeline."""

    def __init__(self, model: Model, tree: Module) -> None:
        settings, strategy = model.settings, model.settings.data_parallel_sharding_strategy
        self.model = model
        self.shards_weights, self.shards_gradients = strategy == "optim_grads_params", "grads" in strategy
        self.shards_optimizer = strategy != "no_shard"
        self.outer = (
            settings.num_distributed_optimizer_instances if settings.outer_dp_sharding_strategy == "optim" else 1
        )
        """The replicating groups, where they share the optimizer's state out too."""
        self.drops_transposes = self.shards_weights and not settings.keep_fp8_transpose_cache
        self.drops_transposes &= settings.fp8_recipe != "mxfp8"

        groups: dict[tuple[str | None, bool, bool, bool], list[tuple[str, Parameter]]] = {}
        for unit, path, parameter in self._walk(tree, "", None):
            kind = unit, _is_routed(path), parameter.is_fp8, parameter.requires_grad
            groups.setdefault(kind, []).append((path, parameter))
        total = sum(parameter.elements for members in groups.values() for _, parameter in members)
        size = bucket_size(model, total)
        self.buckets = [
            self._bucket(unit, alike)
            for (unit, *_), members in groups.items()
            for part in ([members] if unit else self._split(members, size))
            for alike in self._by_row(part)
        ]
        self.units: dict[str, list[int]] = {}
        for index, bucket in enumerate(self.buckets):
            if bucket.unit:
                self.units.setdefault(bucket.unit, []).append(index)
        in_units = sum(each.elements for bucket in self.buckets if bucket.unit for _, each in bucket.members)
        usual = 2 * in_units // len(self.units) if self.shards_weights else size or COMMUNICATION_UNIT
        usual = (min if model.rules.fsdp_caps_communication else max)(usual, COMMUNICATION_UNIT)
        self.communication_unit = settings.suggested_communication_unit_size or usual
        shapes = {unit: tuple(self.buckets[index].elements for index in own) for unit, own in self.units.items()}
        commonest = Counter(shapes.values()).most_common(1 if settings.fsdp_double_buffer else 0)
        self.pooled = [unit for unit, shape in shapes.items() if shape in dict(commonest)]
        """The layers that take turns in two lasting buffers."""

    def _walk(self, module: Module, path: str, unit: str | None) -> Iterator[tuple[str | None, str, Parameter]]:
        has_units = self.shards_optimizer if self.model.rules.fsdp_has_layer_buckets else self.shards_weights
        if module.is_fsdp_unit and has_units:
            unit = path
        yield from ((unit, path, parameter) for parameter in module.parameters)
        for name, child in module.children.items():
            yield from self._walk(child, f"{path}.{name}" if path else name, unit)

    def _split(self, members: Sequence[tuple[str, Parameter]], size: int | None) -> list[list[tuple[str, Parameter]]]:
        parts: list[list[tuple[str, Parameter]]] = [[]]
        elements = 0
        for path, parameter in members:
            parts[-1].append((path, parameter))
            elements += parameter.elements
            if size and elements >= size:
                parts, elements = [*parts, []], 0
        return [part for part in parts if part]

    def _row(self, parameter: Parameter) -> int:
        return parameter.elements // parameter.shape[0]

    def _by_row(self, members: list[tuple[str, Parameter]]) -> Iterator[list[tuple[str, Parameter]]]:
        while members:
            longest = max(self._row(each) for _, each in members)
            apart = {
                each
                for _, each in members
                if each.elements >= longest and (longest % self._row(each) or each.elements % longest)
                if self.model.rules.fsdp_splits_by_row
            }
            yield [member for member in members if member[1] not in apart]
            members = [member for member in members if member[1] in apart]

    def _bucket(self, unit: str | None, members: Sequence[tuple[str, Parameter]]) -> Bucket:
        """Each rank's shard holds whole rows of every matrix."""
        model, parallel, first = self.model, self.model.parallel, members[0][1]
        replicas = parallel.expert_data if first.is_expert else parallel.data * parallel.context
        ranks = replicas // model.settings.num_distributed_optimizer_instances
        longest = max(self._row(parameter) for _, parameter in members)
        rows = lcm(*{self._row(parameter) for _, parameter in members if parameter.elements >= longest})
        elements = sum(parameter.elements for _, parameter in members)
        padded = round_up(elements, ranks * self.outer * rows if self.shards_optimizer else 1)
        ordered = sorted(members, key=lambda member: (member[1].elements < rows, -self._row(member[1])))
        kept = ITEM_BYTES.get(model.settings.megatron_fsdp_main_grads_dtype, 2 if first.is_fp8 else model.item)
        sent = ITEM_BYTES.get(model.settings.megatron_fsdp_grad_comm_dtype, kept)
        if not first.requires_grad:
            kept = sent = 0
        return Bucket(unit, tuple(ordered), padded, ranks, 1 if first.is_fp8 else model.item, kept, sent)

    def together(self, index: int) -> list[int]:
        bucket = self.buckets[index]
        return [each for each in self.units.get(bucket.unit or "", [index]) if self.buckets[each].group == bucket.group]

    def gathered(self, bucket: Bucket) -> int:
        """Bytes allocated to gather it."""
        is_split = self.shards_weights and bucket.ranks > 1 and bucket.unit not in self.pooled
        return rounded(bucket.elements * bucket.item) * is_split

    def unreduced(self, bucket: Bucket) -> int:
        """Bytes allocated to collect its gradients."""
        is_split = self.shards_gradients and bucket.ranks > 1 and bucket.unit not in self.pooled
        return rounded(bucket.elements * bucket.sent_item) * is_split

    def with_prefetch(self, wanted: Sequence[int], direction: int) -> set[int]:
        """Those buckets, and the ones that are fetched ahead with them."""
        chosen, ahead, doubles = set(wanted), 0, self.model.settings.fsdp_double_buffer
        units = {self.buckets[index].unit for index in wanted}
        index = min(wanted) if direction > 0 else max(wanted)
        while ahead < self.communication_unit // 2 and not (doubles and units == {None}):
            while index in chosen:
                index += direction
            if not 0 <= index < len(self.buckets):
                break
            units.add(self.buckets[index].unit)
            if doubles and len(units) > 2:
                break
            chosen.update(together := self.together(index))
            ahead += sum(self.buckets[each].elements for each in together)
        return chosen


class ShardedPlanner:
    """Works out the state of ranks that share a model and a place in their data-parallel group."""

    def __init__(self, trees: Trees, replica: int, expert_replica: int) -> None:
        self.trees, self.model, self._replicas = trees, trees.model, (replica, expert_replica)

    def state(self, chunks: Chunks) -> State:
        model, settings = self.model, self.model.settings
        sharding = Sharding(model, self.trees[chunks[0][0]])
        buckets = sharding.buckets
        main_item = ITEM_BYTES.get(settings.megatron_fsdp_main_params_dtype, 0)
        everything = Counter(parameter for bucket in buckets for _, parameter in bucket.members)
        unbuilt = 0 if settings.init_model_with_meta_device else loose_bytes(model, everything)
        pieces, weights, gradients, main, copies, build = Pieces(), 0, 0, 0, 0, 0
        for bucket in buckets:
            own = Counter(parameter for _, parameter in bucket.members)
            share = bucket.elements // (bucket.ranks * sharding.outer if sharding.shards_optimizer else 1)
            trains = bucket.first.requires_grad
            optimizers.add(pieces, mine := self._pieces(sharding, bucket, share) if trains else {})
            if main_item not in (0, bucket.gradient_item) and not settings.use_precision_aware_optimizer:
                copies += optimizers.size_of(mine, main_item)
            main += rounded(share * main_item) if trains else 0
            gradients += bucket.elements // (bucket.ranks if sharding.shards_gradients else 1) * bucket.gradient_item
            weights += _weights(sharding, bucket, own)
            # A bucket is filled whole and then cut down. On the meta device its modules are made one at a time.
            making = max(each.elements for each in own) * model.item * settings.init_model_with_meta_device
            build = max(build, unbuilt + weights + main + sharding.gathered(bucket) + making)
            unbuilt = max(unbuilt - loose_bytes(model, own), 0)
        weights += sum(sharding.gathered(bucket) for bucket in buckets if not bucket.unit)
        state, scratch = optimizers.moments(model, pieces)
        return State(
            parameters=sum(parameter.elements * count for parameter, count in everything.items()),
            trainable=sum(each.elements * count for each, count in everything.items() if each.requires_grad),
            weights=weights,
            gradients=rounded(gradients),
            optimizer=optimizers.Needs(main, state, copies, scratch),
            zero_count_scratch=optimizers.zero_count(model, pieces, is_first=True),
            build_peak=build,
            build_gradients=0,
            pieces=pieces,
            prefetched=_prefetched(sharding),
        )

    def _pieces(self, sharding: Sharding, bucket: Bucket, share: int) -> Pieces:
        ranks, replica = bucket.elements // share, self._replicas[bucket.first.is_expert]
        # Under hybrid sharding the groups cut each rank's shard up further.
        rank = replica % bucket.ranks * sharding.outer + replica // bucket.ranks % sharding.outer
        parameters = ParameterList([([parameter for _, parameter in bucket.members], 1)])
        return shard(parameters, None, bucket.elements, ranks, rank % ranks)[1]


def _weights(sharding: Sharding, bucket: Bucket, own: Pieces) -> int:
    model, recipe = sharding.model, sharding.model.recipe
    kept = rounded(bucket.elements // (bucket.ranks if sharding.shards_weights else 1) * bucket.item)
    if not (recipe and bucket.first.is_fp8):
        return kept
    if recipe.name == "mxfp8":
        # Its second copy has a buffer of its own. The scales stay whole.
        return 2 * kept + loose_bytes(model, own) - 2 * optimizers.size_of(own, 1)
    return kept + (0 if sharding.drops_transposes else beside_buffer(model, own))


def _prefetched(sharding: Sharding) -> int:
    """The optimizer's step ends by gathering the first bucket."""
    fetched = sharding.with_prefetch([0], 1)
    return sum(sharding.gathered(sharding.buckets[index]) for index in fetched if sharding.buckets[index].unit)
