"""What the reports and the validation ask about a Megatron job, through the table of systems."""

import re
from collections.abc import Iterator

from memtwin.megatron.job import Job
from memtwin.megatron.job.flags import flag_table
from memtwin.parallel import parallel_label
from memtwin.profile import Profile
from memtwin.text import plural

_LARGE_HIDDEN_SIZE = 3072


def describe(job: Job, profile: Profile) -> Iterator[str]:
    batches = plural(job.micro_batches, "micro-batch")
    layout = f" ({parallel_label(job.parallel)})" if job.world_size > 1 else ""
    yield (
        f"Job: {plural(job.settings.num_layers, 'layer')} on {plural(job.world_size, 'GPU')}{layout}; "
        f"{batches} of {job.settings.micro_batch_size} x {job.settings.seq_length} tokens."
    )
    ran = min(rank.micro_batches or job.micro_batches for rank in profile.ranks)
    if ran < job.micro_batches:
        yield f"The probe was capped at {ran} of the {batches}, enough to fill the pipeline."


def labels(job: Job) -> dict[str, str | None]:
    settings = job.settings
    sizes = settings.num_layers, settings.hidden_size, settings.ffn_hidden_size, settings.num_experts or 0
    return {
        "precision": "fp4" if settings.fp4 else "fp8" if settings.fp8 else settings.params_dtype,
        "recompute": settings.recompute_granularity,
        "shape": "x".join(map(str, sizes)),
    }


def features(job: Job) -> Iterator[str]:
    for name, words in job.flags.items():
        flag = flag_table()[name]
        if flag.effect != "none":
            yield name
            yield from (f"{name} {word}" for word in words if flag.item_kind == "str")


def run_kind(job: Job) -> str:
    if job.settings.num_experts and not job.settings.moe_pad_expert_input_to_capacity:
        return "free routing"
    if job.settings.hidden_size < _LARGE_HIDDEN_SIZE and not uses_expandable_segments(job):
        return "small tensors"
    return "fixed sizes"


def uses_expandable_segments(job: Job) -> bool:
    options = job.env.get("PYTORCH_CUDA_ALLOC_CONF") or job.env.get("PYTORCH_ALLOC_CONF", "")
    return bool(re.search(r"expandable_segments\s*:\s*True", options))
