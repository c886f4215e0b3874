"""The names that results are grouped by."""

from memtwin.job.job import Parallel


def parallel_label(parallel: Parallel) -> str:
    """Such as `TP2 SP PP4 VP2`: the sizes above 1. VP counts the chunks of an interleaved stage."""
    sizes = {"CP": parallel.context, "PP": parallel.pipeline, "VP": parallel.virtual, "DP": parallel.data}
    sizes |= {"EP": parallel.expert, "ETP": parallel.expert_tensor * (parallel.expert > 1)}
    words = [f"TP{parallel.tensor}", *["SP"] * parallel.sequence] if parallel.tensor > 1 else []
    return " ".join(words + [f"{name}{size}" for name, size in sizes.items() if size > 1]) or "1 GPU"
