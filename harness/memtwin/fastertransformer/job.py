"""A FasterTransformer job: a model, its split over GPUs, and one batch of requests."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from memtwin.profile import Profile
from memtwin.system_job import SystemJob

ITEM_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}
RUNTIME_BYTES = 2_694 * 2**20
"""The CUDA context and the libraries' code, fitted on the published GPT-350M runs. The docs say how."""
_POOL_PERCENT, _POOL_BYTES = 5, 256 * 2**20
"""The published runs took up to 4.6% more than the buffers and that constant, but for one that looks misprinted."""
_COMMUNICATOR_BYTES = 700 * 10**6


@dataclass(frozen=True, slots=True)
class Model:
    layers: int
    heads: int
    head_size: int
    ffn: int
    vocabulary: int
    positions: int
    """Rows of the position table; 0 with ALiBi."""
    outer_norms: int
    tied: bool
    adapter: int
    """The width of each layer's two adapters; 0 without."""
    experts: int
    expert_layers: frozenset[int]

    @property
    def hidden(self) -> int:
        return self.heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class FasterTransformerJob(SystemJob):
    system = "fastertransformer"

    hf_config: Mapping[str, Any]
    """Empty for a model that came from a config.ini."""
    model: Model
    dtype: str
    int8: bool
    batch_size: int
    beam_width: int
    input_len: int
    output_len: int
    shared_contexts_ratio: float
    context_log_probs: bool
    fused_attention: bool

    def most_reserved(self, allocated: int) -> int:
        return allocated * (100 + _POOL_PERCENT) // 100 + _POOL_BYTES

    @property
    def most_outside(self) -> int:
        """With NCCL's buffers for the tensor and the pipeline group."""
        return RUNTIME_BYTES + _COMMUNICATOR_BYTES * ((self.parallel.tensor > 1) + (self.parallel.pipeline > 1))

    def describe(self, profile: Profile) -> Iterator[str]:
        beams = f", {self.beam_width} beams" if self.beam_width > 1 else ""
        precision = f"{self.dtype} with int8 weights" if self.int8 else self.dtype
        yield (
            f"Job: {self.model.layers} layers under FasterTransformer (TP{self.parallel.tensor} "
            f"PP{self.parallel.pipeline}, {precision}); "
            f"a batch of {self.batch_size} x ({self.input_len} + {self.output_len}) tokens{beams}."
        )
        yield "Resident is the weights and the KV cache."
        if (largest := profile.largest_batch) is not None:
            fits = f"the largest batch that fits is {largest:,}" if largest else "no batch fits"
            yield f"With about {self.most_outside / 2**30:.1f} GiB for the CUDA context and libraries, {fits}."
