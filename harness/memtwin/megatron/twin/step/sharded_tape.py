"""A tape on which Megatron-FSDP's hooks gather weights and collect gradients as the modules run."""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from memtwin.megatron.twin.module import Parameter
from memtwin.megatron.twin.state.fsdp import Sharding
from memtwin.megatron.twin.state.planner import beside_buffer
from memtwin.tape.autograd import Path, Storage, Tape, Tensor
from memtwin.tape.rows import dotted


def _with_transposes(name: str, module: Callable[..., Any], tape: "ShardedTape", *args: Any) -> Any:
    tape.transpose(name)
    return module(tape, *args)


class ShardedTape(Tape):
    def __init__(self, sharding: Sharding) -> None:
        super().__init__()
        self.buckets_held: dict[tuple[str, Path], tuple[int, int]] = {}
        """The most bytes of gathered weights and of unreduced gradients, in each phase and place."""
        self._sharding, self._phase = sharding, "forward"
        self._weights: dict[int, Storage] = {}
        self._transposes: dict[str, Storage] = {}
        self._quantized: dict[str, Counter[Parameter]] = {}
        for bucket in sharding.buckets:
            for path, parameter in bucket.members if bucket.unit and sharding.drops_transposes else ():
                if parameter.is_fp8:
                    self._quantized.setdefault(path, Counter())[parameter] += 1
        self._gradients: dict[int, Storage] = {}
        self._queue: deque[int] = deque()
        self._wanted: list[int] = []
        self._hooked: list[Storage] = []
        self._until_next_fetch: list[int] = []
        """Gathered buckets that FSDP has marked for release, and releases only as it gathers another."""
        self._owed = [
            Counter(path for path, each in bucket.members if each.requires_grad) for bucket in sharding.buckets
        ]
        self._buckets_of: dict[str, list[int]] = {}
        for index, paths in enumerate(self._owed):
            for path in paths:
                self._buckets_of.setdefault(path, []).append(index)
        for turn, unit in enumerate(sharding.pooled[:2]):
            for place, bucket in enumerate(sharding.buckets[index] for index in sharding.units[unit]):
                copies = 2 if bucket.first.is_fp8 and sharding.model.settings.fp8_recipe == "mxfp8" else 1
                items = copies * bucket.item * sharding.shards_weights + bucket.sent_item * sharding.shards_gradients
                self.keep(("FSDP", turn, place), bucket.elements * items * (bucket.ranks > 1))

    def prefetch(self) -> None:
        """Begin with the weights that the optimizer's step has gathered."""
        self._fetch(self._sharding.with_prefetch([0], 1))

    def call_at[T](self, path: Path, module: Callable[..., T], *args: Any) -> T:
        name, sharding = dotted(path), self._sharding
        unit, own = sharding.units.get(name), self._buckets_of.get(name, [])
        is_final_norm = name == "decoder.final_layernorm" and sharding.units
        if is_final_norm and self.logs_workspaces:
            self._fetch_again(name)
        is_recomputed = self._phase != "forward"
        seems_recomputed = bool(unit) and not is_recomputed and self._was_left_in_backward(args)
        if unit:
            self._gather(unit, 0 if is_recomputed or seems_recomputed else 1)
            self.before_backward(partial(self._release, unit))
        if name in self._quantized:
            module = partial(_with_transposes, name, module)
        if own:
            self.before_backward(partial(self._reduce, name))
        output = super().call_at(path, module, *args)
        if (own or name == "output_layer") and self._fuses(name):
            # TE's layers fetch their bucket as backward begins, and Megatron's own after their input's gradient.
            is_local = (
                name == "output_layer" or ".adapter." in name or ("linear" in name and not sharding.model.uses_te)
            )
            buckets = own or self._buckets_of.get("embedding.word_embeddings", [])
            self.before_backward(partial(self._wanted.extend if is_local else self._collect, buckets))
        if unit:
            self.before_backward(partial(self._gather, unit, -1))
            # A layer that is recomputed keeps its weights for the backward pass that follows.
            if seems_recomputed:
                self._until_next_fetch = unit
            elif not is_recomputed:
                self._release(unit)
        return output

    def hold_through_checkpoint(self, storage: Storage) -> None:
        if self._sharding.units:
            self._hooked.append(storage)
        else:
            super().hold_through_checkpoint(storage)

    def record(self, *op: Any, **options: Any) -> None:
        super().record(*op, **options)
        if self.recording and self._hooked:
            # FSDP's hook on a layer's output keeps the graph of a checkpoint's first pass until its gradient comes.
            hooked, self._hooked = self._hooked, []
            self.before_backward(hooked.clear)

    def before_weight_gradient(self) -> None:
        self._collect(self._wanted)
        self._wanted.clear()

    def move_to(self, path: Path) -> None:
        self._note()
        super().move_to(path)

    def backward(self) -> None:
        outermost, self._phase = self._phase == "forward", "backward"
        if outermost:
            self._until_next_fetch = list(self._weights)
        super().backward()
        if outermost:
            self._collect(index for index, paths in enumerate(self._owed) if paths)
            self._note()
            self._gradients.clear()
            self._weights.clear()

    def _fuses(self, name: str) -> bool:
        """Whether the module writes its gradient straight into the bucket."""
        return self._sharding.model.settings.gradient_accumulation_fusion and "embedding" not in name

    def _was_left_in_backward(self, inputs: Iterable[Any]) -> bool:
        """Only its input's gradient tells FSDP that a layer's backward pass is over. Frozen embeddings need none."""
        is_told = any(isinstance(each, Tensor) and each.edge.requires_grad for each in inputs)
        return not is_told and not self.logs_workspaces

    def _note(self) -> None:
        weights, gradients = (sum(each.bytes for each in held.values()) for held in (self._weights, self._gradients))
        key = self._phase, self.path
        self.buckets_held[key] = max(self.buckets_held.get(key, (0, 0)), (weights, gradients), key=sum)

    def _fetch(self, indices: Iterable[int]) -> None:
        buckets = self._sharding.buckets
        # FSDP lists what is missing before it releases anything, so it does not fetch back what it releases here.
        missing = [index for index in indices if index not in self._weights and buckets[index].unit]
        if missing:
            self._release(self._until_next_fetch)
            self._until_next_fetch = []
        for index in missing:
            self._weights[index] = self.storage(self._sharding.gathered(buckets[index]))

    def _fetch_again(self, name: str) -> None:
        """In the very first pass, the final norm's hook fetches the first layers ahead as the embedding's did."""
        own = [index for index, bucket in enumerate(self._sharding.buckets) if name in dict(bucket.members)]
        self._fetch(self._sharding.with_prefetch(own, 1))

    def _gather(self, unit: list[int], direction: int) -> None:
        sharding = self._sharding
        self._until_next_fetch = [index for index in self._until_next_fetch if index not in unit]
        self._fetch(sharding.with_prefetch(unit, direction) if direction else unit)
        if self._phase == "backward":
            for name in {path for index in unit for path, _ in sharding.buckets[index].members}:
                self.transpose(name)

    def transpose(self, name: str) -> None:
        """A module's FP8 weights get their second copy: forward as it runs, and backward with its whole layer."""
        if name in self._quantized and name not in self._transposes:
            self._transposes[name] = self.storage(beside_buffer(self._sharding.model, self._quantized[name]))

    def _release(self, unit: list[int]) -> None:
        for index in unit:
            self._weights.pop(index, None)
            for path, _ in self._sharding.buckets[index].members if self._transposes else ():
                self._transposes.pop(path, None)

    def _collect(self, indices: Iterable[int]) -> None:
        for index in indices:
            if index not in self._gradients:
                self._gradients[index] = self.storage(self._sharding.unreduced(self._sharding.buckets[index]))

    def _reduce(self, name: str) -> None:
        """A module's gradients are done. A full bucket is sent, once enough of those sent before are released."""
        sharding, model = self._sharding, self._sharding.model
        own = [index for index in self._buckets_of[name] if self._owed[index].pop(name, 0)]
        self._collect(own)
        is_tied = name.endswith("word_embeddings") and not model.settings.untie_embeddings_and_output_weights
        if not self._fuses(name) and (model.settings.gradient_accumulation_fusion or not is_tied):
            # Autograd's gradient is still there as it is copied into the bucket.
            members = (member for index in own for member in sharding.buckets[index].members)
            self.scratch(*(parameter.elements * model.item for path, parameter in members if path == name))
        self._note()
        if model.rules.fsdp_reduces_lone_buckets_last and model.job.micro_batches > 1:
            own = [index for index in own if sharding.buckets[index].ranks > 1]
        for group in {tuple(sharding.together(index)) for index in own}:
            if any(self._owed[index] for index in group):
                continue
            while sum(sharding.buckets[each].elements for each in self._queue) > sharding.communication_unit:
                del self._gradients[self._queue.popleft()]
            self._queue.extend(index for index in group if index in self._gradients)
