"""The flags that lay a job out on its GPUs, and changes to a job's flags."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import Flags, join_argv
from memtwin.megatron.load import load_job
from memtwin.megatron.readers.description import Description
from memtwin.text import GIB

TENSOR, CONTEXT, PIPELINE = "--tensor-model-parallel-size", "--context-parallel-size", "--pipeline-model-parallel-size"
EXPERT, EXPERT_TENSOR = "--expert-model-parallel-size", "--expert-tensor-parallel-size"
MICRO_BATCH, GLOBAL_BATCH = "--micro-batch-size", "--global-batch-size"
CHUNKS, LAYOUT = "--num-virtual-stages-per-pipeline-rank", "--pipeline-model-parallel-layout"
INTERLEAVING = ("--num-layers-per-virtual-pipeline-stage", CHUNKS)
SPLIT = (
    *(*INTERLEAVING, LAYOUT, "--decoder-first-pipeline-num-layers", "--decoder-last-pipeline-num-layers"),
    *("--account-for-embedding-in-pipeline-split", "--account-for-loss-in-pipeline-split"),
)
RECOMPUTE = (
    *("--recompute-granularity", "--recompute-activations", "--recompute-method", "--recompute-num-layers"),
    "--recompute-modules",
)
FSDP = "--use-megatron-fsdp"
SEARCHED = (TENSOR, CONTEXT, PIPELINE, EXPERT, EXPERT_TENSOR, MICRO_BATCH, *SPLIT, *RECOMPUTE, FSDP)

FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
# Without the meta device the model is built whole, and has to fit one GPU.
WITH_FSDP = (
    f"{FSDP} --data-parallel-sharding-strategy optim_grads_params --init-model-with-meta-device "
    "--ckpt-format fsdp_dtensor"
)
FSDP_FP32 = "--megatron-fsdp-main-grads-dtype fp32"
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
OFFLOAD = "--use-precision-aware-optimizer --optimizer-cpu-offload"

Reload = Callable[[Sequence[str]], Job]
"""Gives a job with further flags."""


class Change(NamedTuple):
    flags: tuple[str, ...]
    remove: tuple[str, ...] = ()
    """The job's own flags that have to go."""

    @property
    def overrides(self) -> list[str]:
        """As `load_job` takes them."""
        return [*(word for name in self.remove for word in (name, "null")), *self.flags]

    def to_dict(self) -> dict[str, Any]:
        return {"flags": list(self.flags), "remove": list(self.remove)}


def with_flags(job: Job, flags: Sequence[str]) -> Job:
    """The `Reload` of a job whose source is not at hand."""
    changed = load_job(
        Description(list(job.flags.items()), unknown={name: "" for name in job.unmodelled if name not in job.flags}),
        flags=flags,
        world_size=job.world_size,
        gpu=job.gpu,
        gpu_memory=job.gpu_memory_bytes / GIB,
        megatron_version=job.megatron_version,
        torch_version=job.torch_version,
        te_version=job.te_version,
        environ=job.env,
        factors=job.factors,
        node_size=job.node_size,
    )
    return replace(changed, failed_run=job.failed_run)


def difference(before: Flags, job: Job) -> Change:
    """What makes `job` of the flags `before`. Routing and host memory are not the job's to set, and are left out."""
    added = {name: words for name, words in job.flags.items() if before.get(name) != words}
    added = {name: words for name, words in added.items() if name not in ("--expert-imbalance", "--host-memory")}
    # A model's window is dropped only where it is as long as the sequence, and then it may as well stay.
    gone = [name for name in before if name not in job.flags and name != "--window-size"]
    return Change(tuple(join_argv(added)), tuple(gone))
