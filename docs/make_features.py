"""Writes the table in features.md from the flag table, the cases, the baseline and the recorded runs."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from memtwin import Job
from memtwin.history.baseline import read_baseline
from memtwin.megatron.job.flags import flag_table
from memtwin.validation.cases import find_cases, recorded_cases

ROOT = Path(__file__).resolve().parents[1]

FEATURES = {
    "Tensor parallelism": "--tensor-model-parallel-size",
    "Sequence parallelism": "--sequence-parallel",
    "Context parallelism, ring": "--context-parallel-size --cp-comm-type=p2p",
    "Context parallelism, all-to-all": "--context-parallel-size --cp-comm-type=a2a",
    "Context parallelism, all-gather": "--context-parallel-size --cp-comm-type=all_gather",
    "Context parallelism, hierarchical": "--cp-comm-type=a2a+p2p",
    "Pipeline": "--pipeline-model-parallel-size",
    "Interleaving": "--num-layers-per-virtual-pipeline-stage",
    "Custom layout": "--pipeline-model-parallel-layout",
    "Deferred embedding gradients": "--defer-embedding-wgrad-compute",
    "Full recompute": "--recompute-granularity=full",
    "Selective recompute": "--recompute-granularity=selective",
    "Local layers": "--transformer-impl=local",
    "Experts, all-gather": "--num-experts --moe-token-dispatcher-type=allgather",
    "Experts, all-to-all": "--num-experts --moe-token-dispatcher-type=alltoall",
    "Experts, DeepEP": "--moe-token-dispatcher-type=flex --moe-flex-dispatcher-backend=deepep",
    "Experts, HybridEP": "--moe-token-dispatcher-type=flex --moe-flex-dispatcher-backend=hybridep",
    "Expert capacity": "--moe-expert-capacity-factor",
    "Shared experts": "--moe-shared-expert-intermediate-size",
    "Latent attention": "--multi-latent-attention",
    "Multi-token prediction": "--mtp-num-layers",
    "FP8, delayed scaling": "--fp8-format --fp8-recipe=delayed",
    "FP8, current scaling": "--fp8-format --fp8-recipe=tensorwise",
    "FP8, blockwise": "--fp8-format --fp8-recipe=blockwise",
    "MXFP8": "--fp8-format --fp8-recipe=mxfp8",
    "NVFP4": "--fp4-format",
    "FP8 weights": "--fp8-param-gather",
    "FP4 weights": "--fp4-param-gather",
    "First and last layers in bf16": "--first-last-layers-bf16",
    "Router padding for FP8": "--moe-router-padding-for-quantization",
    "Paged stash": "--moe-paged-stash",
    "LoRA": "--lora-rank",
    "Frozen parameters": "--freeze-parameters",
    "Distributed optimizer": "--use-distributed-optimizer",
    "Precision-aware Adam": "--use-precision-aware-optimizer",
    "Optimizer on the CPU": "--optimizer-cpu-offload",
    "Muon": "--optimizer=muon",
    "Muon, distributed": "--optimizer=muon --use-distributed-optimizer",
    "SGD": "--optimizer=sgd",
    "Megatron-FSDP, all sharded": "--use-megatron-fsdp --data-parallel-sharding-strategy=optim_grads_params",
    "Megatron-FSDP, whole weights": "--use-megatron-fsdp --data-parallel-sharding-strategy=optim_grads",
    "Megatron-FSDP, optimizer only": "--use-megatron-fsdp --data-parallel-sharding-strategy=optim",
    "Megatron-FSDP, nothing sharded": "--use-megatron-fsdp --data-parallel-sharding-strategy=no_shard",
    "Megatron-FSDP, hybrid": "--use-megatron-fsdp --num-distributed-optimizer-instances",
    "Torch FSDP2": "--use-torch-fsdp2",
    "Activation offload by layer": "--cpu-offloading-num-layers",
    "Activation offload, fine-grained": "--fine-grained-activation-offloading",
    "Tensor-parallel overlap": "--tp-comm-overlap",
    "Expert-parallel overlap": "--overlap-moe-expert-parallel-comm",
    "Delayed weight gradients": "--delay-wgrad-compute",
    "TE's op fuser": "--use-transformer-engine-op-fuser",
    "CUDA graphs, TE's": "--cuda-graph-impl=transformer_engine",
    "CUDA graphs, Megatron's": "--cuda-graph-impl=local",
    "CUDA graph of the whole iteration": "--cuda-graph-impl=full_iteration",
    "Packed sequences": "--sft",
    "Packing schedulers": "--sequence-packing-scheduler",
    "Sliding window": "--window-size",
    "Alternating windows": "--window-attn-skip-freq",
    "Hybrid patterns and Mamba-2": "--hybrid-layer-pattern",
    "Gated DeltaNet": "--experimental-attention-variant=gated_delta_net",
    "Sparse attention": "--experimental-attention-variant=dsa",
    "Attention's output gate": "--attention-output-gate",
    "Attention sinks": "--softmax-type=learnable",
    "Latent experts": "--moe-latent-size",
    "Quick GeGLU": "--quick-geglu",
}

HEAD = """| Feature | Flags | Modelled | Best evidence | Cases | Recorded runs |
|---|---|---|---|--:|--:|
"""


def conditions(flags: str) -> Iterator[tuple[str, str]]:
    for word in flags.split():
        name, _, value = word.partition("=")
        yield flag_table()[name].name, value


def is_modelled(flags: str) -> bool:
    table = flag_table()
    return all(
        table[name].effect == "modelled" and (not value or value in (table[name].modelled or [value]))
        for name, value in conditions(flags)
    )


def uses(job: Job, flags: str) -> bool:
    def holds(name: str, value: str) -> bool:
        if not value:
            off = "1" if name.endswith(("parallel-size", "instances")) else "0"
            return job.flags.get(name, (off,)) != (off,)
        setting = getattr(job.settings, flag_table()[name].dest)
        return value in (setting if isinstance(setting, tuple) else [setting])

    return all(holds(name, value) for name, value in conditions(flags))


def recorded_jobs() -> Iterator[Job]:
    for case in recorded_cases():
        if (run := case.recorded) and run.scored and any(rank.peak_bytes for rank in run.measured.ranks):
            job = case.job(versions=run.measured.versions)
            if isinstance(job, Job):
                yield job


def page() -> str:
    cases: Mapping[str, Job] = {case.name: job for case in find_cases() if isinstance(job := case.job(), Job)}
    runs = read_baseline(ROOT / "reports" / "baseline.json")
    passed = {(run.evidence, case.name) for run in runs for case in run.cases if case.status == "pass"}
    recorded, lines = list(recorded_jobs()), []
    for feature, flags in FEATURES.items():
        names = [name for name, job in cases.items() if uses(job, flags)]
        count = sum(uses(job, flags) for job in recorded)
        ranked = {
            "GPU": any(("cuda", name) in passed for name in names),
            "recorded": count,
            "trace": any(("trace", name) in passed for name in names),
        }
        best = next((evidence for evidence, is_there in ranked.items() if is_there), "source only")
        rest = f"yes | {best} | {len(names)} | {count}" if is_modelled(flags) else "no | | |"
        lines.append(f"| {feature} | `{flags.replace('=', ' ')}` | {rest} |\n")
    return HEAD + "".join(lines)


if __name__ == "__main__":
    path = ROOT / "docs" / "features.md"
    path.write_text(re.sub(r"\| Feature \|.*\n(?:\|.*\n)+", lambda _: page(), path.read_text("utf-8")), "utf-8")
