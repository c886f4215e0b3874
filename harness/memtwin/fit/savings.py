"""The single changes that lower a job's peak, each estimated in full."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from memtwin.errors import InputError
from memtwin.fit.layouts import BF16_MOMENTS, FULL_RECOMPUTE, INTERLEAVING, RECOMPUTE, Change, with_flags
from memtwin.fit.layouts import Reload as Reload
from memtwin.fit.verdict import judge, peaks_in
from memtwin.megatron import twin
from memtwin.megatron.job import Job
from memtwin.profile import Profile

MOST_SHOWN = 5
_FP32_MOMENTS = "--exp-avg-dtype fp32 --exp-avg-sq-dtype fp32"
_COSTS = {
    "--no-load-optim": "Adam's moments start again from zero",
    _FP32_MOMENTS: "training then takes more memory",
    BF16_MOMENTS: "changes the numerics",
    "--grad-reduce-in-bf16": "changes the numerics",
}


class Saving(NamedTuple):
    change: Change
    bytes: int
    """By how much the highest allocated peak of any stage and phase falls."""
    verdict: str

    @property
    def cost(self) -> str:
        """Other than time."""
        return _COSTS.get(" ".join(self.change.flags), "")

    def to_dict(self) -> dict[str, Any]:
        cost = {"cost": self.cost} if self.cost else {}
        return {**self.change.to_dict(), "saving_bytes": self.bytes, "verdict": self.verdict, **cost}


def savings(
    job: Job, profile: Profile, reload: Reload | None, most: int | None = MOST_SHOWN, phase: str | None = None
) -> list[Saving]:
    """The largest first. `profile` covers every stage. With a `phase`, only the peak of that counts."""
    found, peak = [], max(peaks_in(phase, job, profile).values())
    for flags, replaced in _changes(job):
        change = Change(tuple(flags.split()), tuple(name for name in replaced if name in job.flags))
        try:
            changed = reload(change.overrides) if reload else with_flags(job, change.overrides)
        except InputError:
            continue
        if changed.flags == job.flags or set(changed.unmodelled) - set(job.unmodelled):
            continue
        estimate = twin.estimate(changed, quick=True)
        if (saved := peak - max(peaks_in(phase, changed, estimate).values())) > 0:
            found.append(Saving(change, saved, judge(changed, estimate).answer))
    return sorted(found, key=lambda saving: -saving.bytes)[:most]


def _half(size: int) -> int:
    return 1 if size % 2 else size // 2


def _changes(job: Job) -> Iterator[tuple[str, Sequence[str]]]:
    """Flags to add, and those of the job that they replace. Each keeps the model, the batch and the GPUs."""
    settings, parallel = job.settings, job.parallel

    yield FULL_RECOMPUTE, [name for name in RECOMPUTE if name not in FULL_RECOMPUTE.split()]
    if settings.recompute_granularity != "full":
        already = (settings.recompute_modules or ["core_attn"]) if settings.recompute_granularity else []
        modules = ["core_attn", "layernorm", "mlp"]
        if settings.num_experts:
            modules += ["moe", "moe_act"]
        if "--multi-latent-attention" in job.flags:
            modules.append("mla_up_proj")
        for module in modules:
            if module not in already:
                yield f"--recompute-granularity selective --recompute-modules {' '.join([*already, module])}", ()
    if settings.micro_batch_size > 1:
        yield f"--micro-batch-size {_half(settings.micro_batch_size)}", ()
    if (evaluated := settings.eval_micro_batch_size or 1) > 1:
        for size in sorted({_half(evaluated), 1}):
            yield f"--eval-micro-batch-size {size}", ()
    if settings.load or settings.pretrained_checkpoint:
        yield "--no-load-optim", ()
        if settings.exp_avg_dtype != "fp32" or settings.exp_avg_sq_dtype != "fp32":
            yield _FP32_MOMENTS, ()

    sequence_parallel = "--sequence-parallel" if parallel.tensor == 1 else ""
    yield f"--tensor-model-parallel-size {2 * parallel.tensor} {sequence_parallel}", ()
    yield f"--pipeline-model-parallel-size {2 * parallel.pipeline}", ()
    yield f"--context-parallel-size {2 * parallel.context}", ()
    if settings.num_experts:
        yield "--moe-permute-fusion", ()
        yield f"--expert-model-parallel-size {2 * parallel.expert}", ()
    if parallel.virtual > 1:
        yield "", INTERLEAVING
    switches = ["--sequence-parallel", "--use-distributed-optimizer", "--use-precision-aware-optimizer"]
    switches += ["--grad-reduce-in-bf16", "--cross-entropy-loss-fusion"]
    yield from ((switch, ()) for switch in switches if switch not in job.flags)
    if settings.cross_entropy_fusion_impl != "te":
        yield "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te", ()
    if settings.exp_avg_dtype == "fp32":
        yield BF16_MOMENTS, ()
    if settings.attention_backend != "auto":
        yield "--attention-backend auto", ()
    if settings.transformer_impl == "local":
        yield "--transformer-impl transformer_engine", ()
