"""The parallel sizes of a job, which every system has."""

from memtwin.megatron.job import Parallel

__all__ = ["Parallel", "parallel_label"]


def parallel_label(parallel: Parallel) -> str:
    """Such as `TP2 SP PP4 VP2`: the sizes above 1. VP counts the chunks of an interleaved stage."""
    words = []
    if parallel.tensor > 1:
        words.append(f"TP{parallel.tensor} SP" if parallel.sequence else f"TP{parallel.tensor}")
    sizes = {"CP": parallel.context, "PP": parallel.pipeline, "VP": parallel.virtual, "DP": parallel.data}
    if parallel.expert > 1:
        sizes |= {"EP": parallel.expert, "ETP": parallel.expert_tensor}
    words += [f"{name}{size}" for name, size in sizes.items() if size > 1]
    return " ".join(words) or "1 GPU"
