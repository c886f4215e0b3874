"""The reports of `memtwin fit`."""

import shlex
from collections.abc import Iterator

from memtwin import text
from memtwin.fit.largest import Largest
from memtwin.fit.search import MOST_GPUS_SUGGESTED, Layout, Search
from memtwin.fit.verdict import FITS
from memtwin.megatron.job import Job
from memtwin.megatron.job.argv import join_argv
from memtwin.text import GIB, Block, Table

_ORDER = (
    "Cost counts the bubble, recompute, traffic and small matrices, against the first layout's. It ranks, and is no "
    "step time."
)
_IMBALANCE = " Imbalance is the most load on one expert rank, over the mean, that does not rule the layout out."
_NOUNS = {"seq-length": "sequence length", "micro-batch-size": "micro-batch size"}


def search_report(search: Search) -> Iterator[Block]:
    job, cluster = search.nearest.job, search.cluster
    settings = job.settings
    head = [
        text.evidence("twin"),
        f"{text.plural(settings.num_layers, 'layer')} on {job.world_size:,} x {job.gpu} "
        f"({text.size(job.gpu_memory_bytes)}), in NVLink domains of {cluster.nvlink_domain}; a global batch of "
        f"{settings.global_batch_size:,} x {settings.seq_length:,} tokens.",
    ]
    if search.kept:
        head.append(f"Kept as given: {shlex.join(join_argv(search.kept))}. Add `-- FLAG null` to search one of them.")
    yield "\n".join([*head, *_unsure(job), *shortfall(search)])
    if search.layouts:
        title = "Layouts that fit" if search.nearest.verdict.for_a_search == FITS else "Layouts that are tight"
        rows = [{"": str(number), **row} for number, row in enumerate(layout_rows(search), 1)]
        note = _ORDER + _IMBALANCE if settings.num_experts else _ORDER
        yield Table(f"{title}, with memory in GiB", rows, left=["Recompute"], note=note)


def shortfall(search: Search) -> Iterator[str]:
    """What the job lacks, if it does not fit as it is."""
    remedies, verdict = " and ".join(search.remedies), search.nearest.verdict
    if search.layouts and remedies:
        yield f"No layout fits as the job stands. These have {remedies}."
        if verdict.host and verdict.host.bytes_per_node:
            yield f"The first needs {text.size(verdict.host.bytes_per_node)} of host memory on each node."
    if verdict.for_a_search == FITS:
        return
    if search.layouts:
        yield "No layout fits for certain."
    else:
        yield f"No layout fits, even with {remedies}." if remedies else "No layout fits."
        lacking = "host memory" if verdict.fails_in == "host" else f"{text.in_unit(-verdict.headroom.high, GIB)} GiB"
        yield f"The nearest lacks {lacking}."
    if search.fewest_gpus:
        yield f"The fewest GPUs on which a layout fits, with every such saving, are {search.fewest_gpus:,}."
    else:
        yield f"More GPUs, up to {MOST_GPUS_SUGGESTED:,}, would not help."


def layout_rows(search: Search) -> Iterator[dict[str, str]]:
    has_expert_tensor = any(layout.sizes.get("etp", 1) > 1 for layout in search.layouts)
    for layout in search.layouts:
        settings, sizes = layout.job.settings, layout.sizes
        row = {name.upper(): str(size) for name, size in sizes.items() if name != "micro_batch"}
        if not has_expert_tensor:
            row.pop("ETP", None)
        if settings.use_megatron_fsdp:
            row["DP"] = f"FSDP {row['DP']}"
        row |= {
            "Micro batch": str(settings.micro_batch_size),
            "Recompute": settings.recompute_granularity or "none",
            "Peak": text.in_unit(layout.verdict.highest.allocated, GIB),
            "Least headroom": text.in_unit(layout.verdict.headroom.low, GIB),
        }
        if layout.survives_imbalance:
            row["Imbalance"] = f"{layout.survives_imbalance:.1f}"
        yield row | {"Cost": f"{layout.cost.total / search.nearest.cost.total:.2f}"}


def flag_lines(search: Search) -> Iterator[str]:
    """To be printed unwrapped, so that each can be pasted."""
    for number, layout in enumerate(search.layouts or [search.nearest], 1):
        yield f"# {number}: {layout.why}" if search.layouts else "# The nearest"
        yield from _pasted(layout)


def _pasted(layout: Layout) -> Iterator[str]:
    if layout.change.remove:
        yield f"# First take these out of the job: {' '.join(layout.change.remove)}"
    yield text.printable(shlex.join(layout.flags))


def largest_report(job: Job, found: Largest) -> Iterator[Block]:
    yield "\n".join([text.evidence("twin"), *_unsure(job), largest_sentence(found)])


def largest_sentence(found: Largest) -> str:
    noun = _NOUNS[found.setting]
    line = f"The largest {noun} that fits is {found.value:,}." if found.value else f"No {noun} fits."
    if found.tight_value != found.value:
        line += f" Up to {found.tight_value:,} it is tight."
    return line


def _unsure(job: Job) -> Iterator[str]:
    if job.unmodelled:
        yield f"UNSURE: these flags are not modelled, so the figures may be wrong: {' '.join(job.unmodelled)}"
