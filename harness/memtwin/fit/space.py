"""The ways in which a model can be laid out on a cluster, and the flags that say each."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, groupby, pairwise, product

from memtwin.fit import layouts
from memtwin.fit.cost import WHOLE_LAYERS, Candidate, Split
from memtwin.fit.layouts import CONTEXT, EXPERT, EXPERT_TENSOR, FSDP, GLOBAL_BATCH, MICRO_BATCH, PIPELINE, TENSOR
from memtwin.gpus import Cluster
from memtwin.megatron.job.argv import Flags
from memtwin.megatron.job.assumed import number

MOST_TENSOR_RANKS = 8
LEAST_EXPERT_RANKS, MOST_EXPERT_RANKS = 8, 64
FEWEST_TOKENS_IN_CONTEXT_RANK = 4096
MOST_STAGES = 64
MOST_CHUNKS = 12
MICRO_BATCH_SIZES = (1, 2, 4, 8)
ASSUMED_SEQUENCES_PER_GPU = 4
_PATTERNS = ("--hybrid-layer-pattern", "--hybrid-override-pattern")


class Space:
    """The choices that are open for one job. Whether Megatron takes a combination is for `load_job` to say."""

    def __init__(self, given: Flags, closed: Collection[str], world_size: int, cluster: Cluster) -> None:
        """Each flag that is `given` is kept. FSDP is also kept off if it is among the `closed` ones."""
        self.given, self.world_size, self.cluster = given, world_size, cluster
        self.global_batch = number(given, GLOBAL_BATCH, ASSUMED_SEQUENCES_PER_GPU * world_size)
        self.expert_count = number(given, "--num-experts", 0)
        # An estimate of FSDP with experts takes as long as a hundred others, so that is tried only on request.
        is_settled = FSDP in given or FSDP in closed or self.expert_count
        self.shardings = [FSDP in given] if is_settled else [False, True]
        self.fixes_recompute = any(name in given for name in layouts.RECOMPUTE)
        self._smallest_batch = number(given, MICRO_BATCH)
        self._ladders: dict[int, list[tuple[int, int]]] = {}
        self._pattern_flag = next((name for name in _PATTERNS if name in given), "")
        self._pattern = "".join(given.get(self._pattern_flag, ()))
        layers = len(self._pattern.partition("/")[0].replace("|", ""))
        self.set_model(layers or number(given, "--num-layers", number(given, "--encoder-num-layers")), 0)

    def set_model(self, layers: int, head: float) -> None:
        """`head` is the work behind the last layer, in layers."""
        self.layers, self.head = layers, head
        self._splits: dict[int, list[Split]] = {}

    def groups(self) -> Iterator[Candidate]:
        """One candidate for each choice of parallel sizes and FSDP: the one with the plainest schedule."""
        given, world = self.given, self.world_size
        length = number(given, "--seq-length", number(given, "--encoder-seq-length"))
        tensors = self._sizes(TENSOR, math.gcd(world, number(given, "--num-attention-heads")), self._widest)
        contexts = self._sizes(CONTEXT, world, max(1, length // FEWEST_TOKENS_IN_CONTEXT_RANK))
        pipelines = self._sizes(PIPELINE, world, min(self.layers, MOST_STAGES))
        for pipeline in pipelines:
            ladder, split = self.expert_sizes(pipeline), self.splits(pipeline)[0]
            for fsdp, tensor, context in product(self.shardings, tensors, contexts):
                is_futile = fsdp and FSDP not in given and (pipeline > 1 or world == tensor)
                if world % (tensor * context * pipeline) == 0 and not is_futile:
                    for experts in ladder:
                        yield Candidate(tensor, context, pipeline, *experts, fsdp, split, self._smallest_batch)

    def group_of(self, candidate: Candidate) -> Candidate:
        return Candidate(*candidate[:6], self.splits(candidate.pipeline)[0], self._smallest_batch)

    def in_flight(self, candidate: Candidate) -> float:
        """The sequences whose activations the first stage holds at once, for all its layers."""
        stages, chunks = candidate.pipeline, candidate.split.chunks
        data = self.world_size // (candidate.tensor * candidate.context * stages)
        # Interleaving holds more, but where whole layers are recomputed it is the one at work that counts.
        holds_more = chunks > 1 and WHOLE_LAYERS not in candidate.recompute
        micro_batches = stages + (stages - 1) / chunks if holds_more else stages
        return max(min(micro_batches * candidate.micro_batch, self.global_batch / data), 1)

    def plainest(self, group: Candidate) -> list[Candidate]:
        """Without interleaving, and with most. Some flags need it, and small chunks take less memory to build."""
        splits = self.splits(group.pipeline)
        return [group._replace(split=split) for split in splits if split.chunks in (1, splits[-1].chunks)]

    def schedules(self, group: Candidate) -> Iterator[Candidate]:
        """The group's candidates without recompute."""
        data = self.world_size // (group.tensor * group.context * group.pipeline)
        # Splitting several sequences among context ranks saves nothing over giving each rank fewer.
        is_settled = MICRO_BATCH in self.given or (group.context > 1 and CONTEXT not in self.given)
        for size in [group.micro_batch] if is_settled else MICRO_BATCH_SIZES:
            count, rest = divmod(self.global_batch, size * data)
            if rest and size != group.micro_batch:
                continue
            for split in self.splits(group.pipeline):
                if split.chunks == 1 or count % group.pipeline == 0:
                    yield Candidate(*group[:6], split, size)

    def expert_sizes(self, pipeline: int) -> list[tuple[int, int]]:
        """EP and expert TP, from the least sharding to the most, each with as little expert TP as gives it."""
        if pipeline not in self._ladders:
            self._ladders[pipeline] = self._ladder(pipeline) if self.expert_count else [(1, 1)]
        return self._ladders[pipeline]

    def _ladder(self, pipeline: int) -> list[tuple[int, int]]:
        ranks = self.world_size // pipeline
        pairs = product(
            self._sizes(EXPERT, math.gcd(ranks, self.expert_count), min(ranks, self.expert_count)),
            self._sizes(EXPERT_TENSOR, ranks, self._widest),
        )
        chosen = number(self.given, EXPERT) * number(self.given, EXPERT_TENSOR)
        most = max(MOST_EXPERT_RANKS, self.cluster.nvlink_domain, chosen)
        possible = (pair for pair in pairs if ranks % math.prod(pair) == 0 and math.prod(pair) <= most)
        ordered = sorted(possible, key=lambda pair: (math.prod(pair), pair[1]))
        ladder = [next(same) for _, same in groupby(ordered, key=math.prod)]
        least = min(LEAST_EXPERT_RANKS, self.cluster.nvlink_domain, max((size for size, _ in ladder), default=1))
        return [pair for pair in ladder if pair[0] >= least]

    def splits(self, pipeline: int) -> list[Split]:
        """By the number of chunks: an even split, and one that leaves the last stage time for the loss."""
        if pipeline not in self._splits:
            self._splits[pipeline] = list(self._find_splits(pipeline))
        return self._splits[pipeline]

    def flags(self, layout: Candidate) -> list[str]:
        sizes = {TENSOR: layout.tensor, PIPELINE: layout.pipeline, CONTEXT: layout.context}
        if self.expert_count:
            sizes |= {EXPERT: layout.expert, EXPERT_TENSOR: layout.expert_tensor}
        sizes |= {MICRO_BATCH: layout.micro_batch, GLOBAL_BATCH: self.global_batch}
        words = [word for name, size in sizes.items() if name not in self.given for word in (name, str(size))]
        words += layout.split.flags
        if not self.fixes_recompute:
            words += recompute_flags(layout.recompute)
        if layout.fsdp and FSDP not in self.given:
            words += layouts.WITH_FSDP.split()
            if "--grad-reduce-in-bf16" not in self.given:
                words += layouts.FSDP_FP32.split()
        return words

    @property
    def _widest(self) -> int:
        return max(MOST_TENSOR_RANKS, self.cluster.node_size)

    def _sizes(self, name: str, whole: int, most: int) -> list[int]:
        if name in self.given:
            return [number(self.given, name)]
        return [size for size in range(1, min(whole, most) + 1) if whole % size == 0]

    def _find_splits(self, pipeline: int) -> Iterator[Split]:
        each = -(-self.layers // pipeline)
        is_given = "|" in self._pattern or any(name in self.given for name in layouts.SPLIT)
        if pipeline == 1 or pipeline > self.layers or is_given:
            yield Split.of([each], 1)
            return
        for chunks in range(1, min(MOST_CHUNKS, each) + 1):
            is_even = self.layers % (pipeline * chunks) == 0
            if is_even and chunks > 1 and self._pattern:
                yield Split.of([each], chunks, self._split_flags([each // chunks] * pipeline * chunks))
            elif is_even:
                yield Split.of([each], chunks, (layouts.CHUNKS, str(chunks)) if chunks > 1 else ())
            # Few parts may be a layer short, or the others would wait for the long ones.
            if -self.layers % (pipeline * chunks) < max(pipeline, 4):
                counts = self._balanced(pipeline, chunks)
                stages = [sum(counts[stage::pipeline]) for stage in range(pipeline)]
                is_better = not is_even or max(*stages, stages[-1] + self.head) < each + self.head
                if is_better and all(counts[1:-1]):
                    yield Split.of(stages, chunks, self._split_flags(counts))

    def _split_flags(self, counts: Sequence[int]) -> tuple[str, str]:
        """A hybrid's pattern holds its own split."""
        if not self._pattern:
            return layouts.LAYOUT, _layout_text(counts, number(self.given, "--mtp-num-layers", 0))
        parts = (self._pattern[start:stop] for start, stop in pairwise(accumulate(counts, initial=0)))
        return self._pattern_flag, "|".join(parts) + self._pattern[self.layers :]

    def _balanced(self, pipeline: int, chunks: int) -> list[int]:
        """Layers of each part, in the model's order. The first holds the embedding, so it gets no more than others."""
        last = max(chunks - 1, math.floor((self.layers + self.head) / pipeline - self.head + 0.5))
        stages = [*_shares(self.layers - last, pipeline - 1), last]
        parts = [*(_shares(count, chunks) for count in stages[:-1]), _shares(last, chunks)[::-1]]
        return [stage[chunk] for chunk in range(chunks) for stage in parts]


def recompute_flags(modules: Sequence[str]) -> list[str]:
    if WHOLE_LAYERS in modules:
        return layouts.FULL_RECOMPUTE.split()
    return ["--recompute-granularity", "selective", "--recompute-modules", *modules] if modules else []


def _shares(total: int, parts: int) -> list[int]:
    each, more = divmod(total, parts)
    return [each] * (parts - more) + [each + 1] * more


def _layout_text(counts: Sequence[int], predictions: int) -> str:
    parts = [f"t*{count}" if count > 3 else "t" * count for count in counts]
    middle = ((part, len(list(same))) for part, same in groupby(parts[1:-1]))
    text = "".join(f"({part}|)*{count}" if count > 1 else f"{part}|" for part, count in middle)
    return f"E{parts[0]}|{text}{parts[-1]}{'m' * predictions}L"
