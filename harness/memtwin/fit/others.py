"""The verdicts on jobs of DeepSpeed and FasterTransformer. docs/other-systems.md gives their method."""

from collections.abc import Sequence

from memtwin.deepspeed import estimator, zero
from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.releases import UPSTREAM
from memtwin.deepspeed.sharding import Sharder
from memtwin.fastertransformer.job import RUNTIME_BYTES, FasterTransformerJob
from memtwin.fit.verdict import DOES_NOT_FIT, Band, HostNeed, Need, Verdict, cache_band, outside_band
from memtwin.profile import Profile
from memtwin.text import GIB

_GPUS_PER_NODE = 8
_MOMENTS = {"resident state": "resident_bytes", "step 1": "first_step_peak_bytes", "step 2": "peak_bytes"}


def judge_deepspeed(job: DeepSpeedJob, profile: Profile) -> Verdict:
    parallel, model, ranks = job.parallel, job.model, list(profile.ranks)
    if profile.evidence == "twin" and (edges := _edge_ranks(job, [rank.rank for rank in ranks])):
        others = estimator.estimate(job, edges).ranks
        ranks += [rank for rank in others if (rank.peak_bytes or 0) > profile.highest_peak_bytes]
    outside = outside_band(
        job.gpu, busy=(parallel.tensor > 1) + (parallel.data > 1), quiet=min(parallel.tensor, parallel.data) > 1
    )
    # The logits, in the model's type and in fp32, and the embedding's gradient dwarf all other tensors.
    largest = model.vocabulary * max(job.micro_batch_size * job.seq_length * (2 + 4), model.hidden * job.item)
    # ZeRO 3 gathers weights in ever other groups, much as routing resizes the tensors of experts.
    varies = job.zero.stage == 3 or any("experts" in path for path, _, _ in model.tree.walk())

    def need(rank: int, allocated: int | None) -> Need:
        return Need(rank, allocated or 0, cache_band(allocated or 0, largest, varies), outside)

    too_large = [
        moment
        for moment, figure in _MOMENTS.items()
        if any(need(rank.rank, getattr(rank, figure)).total.low > job.gpu_memory_bytes for rank in ranks)
    ]
    host = None
    if (offloaded := max(rank.host_bytes or 0 for rank in ranks)) or job.host_memory:
        parts = {"ZeRO-Offload": offloaded * min(job.world_size, _GPUS_PER_NODE)} if offloaded else {}
        host = HostNeed(parts, int(job.host_memory * GIB) or None)
        too_large += ["host"] if host.answer == DOES_NOT_FIT else []
    doubts = list(profile.unmodelled)
    if any(warning.startswith(UPSTREAM) for warning in profile.warnings):
        doubts.append("upstream-failure")
    needs = [need(rank.rank, rank.peak_bytes) for rank in ranks]
    return Verdict(job.gpu_memory_bytes, needs, next(iter(too_large), None), doubts, False, host=host)


def _edge_ranks(job: DeepSpeedJob, ranks: Sequence[int]) -> list[int]:
    """The like of these ranks in the replicas that may hold more.

    Under ZeRO 1 and 2 those are the ones in whose share the embedding ends, and the head begins or ends.
    """
    if job.zero.stage not in (1, 2):
        return []
    tensor_ranks = sorted({job.parallel.tensor_rank_of(rank) for rank in ranks})
    trees, edges = Sharder(job, tensor_ranks).trees(), set[int]()
    for tree in dict.fromkeys(trees):
        sizes = tree.sizes()
        share = zero.Partition(job, sizes, 0).share
        for offset in (sizes[0] - 1, sum(sizes[:-1]), sum(sizes) - 1):
            edges.add(offset // share * job.parallel.tensor + tensor_ranks[trees.index(tree)])
    return sorted(edges - set(ranks))


def judge_fastertransformer(job: FasterTransformerJob, profile: Profile) -> Verdict:
    outside, needs = Band(RUNTIME_BYTES, job.most_outside), []
    for rank in profile.ranks:
        allocated = rank.peak_bytes or rank.resident_bytes or 0
        needs.append(Need(rank.rank, allocated, Band(allocated, job.most_reserved(allocated)), outside, "request"))
    fails = any(need.total.low > job.gpu_memory_bytes for need in needs)
    # It does not use torch's allocator, so there is no setting of that to suggest.
    return Verdict(job.gpu_memory_bytes, needs, "request" if fails else None, profile.unmodelled, True)
