"""A DeepSpeed job: the user's two configs, and the settings they come to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from memtwin.deepspeed.releases import HYBRID_MISSES_NEOX, Release
from memtwin.deepspeed.specs import Spec
from memtwin.deepspeed.tree import Model
from memtwin.profile import Profile
from memtwin.system_job import SystemJob


@dataclass(frozen=True, slots=True)
class AutoTP:
    preset: str | None
    custom: tuple[Spec, ...] | None
    """None without a `partition_config`."""
    uses_preset: bool
    strict: bool
    grain: int
    keeps_on_host: bool
    splits_head: bool | None
    splits_embedding: bool


@dataclass(frozen=True, slots=True)
class Zero:
    """Sizes are in elements."""

    stage: int
    reduce_bucket: int
    contiguous: bool
    overlaps: bool
    scatters: bool
    all_reduces: bool
    """Stages 1 and 2 send a bucket's slices for all replicas in one collective."""
    round_robin: bool
    offloads_optimizer: bool
    offloads_parameters: bool
    pins: bool
    prefetch: int
    persistence: int
    model_persistence: int
    max_live: int
    reuse_distance: int
    sub_group: int


@dataclass(frozen=True, kw_only=True)
class DeepSpeedJob(SystemJob):
    system = "deepspeed"

    hf_config: Mapping[str, Any]
    ds_config: Mapping[str, Any]
    """The user's, with each "auto" filled in or left out. The probe hands these two to the real packages."""
    versions: Mapping[str, str]
    deepspeed: Release
    transformers: Release
    model: Model
    autotp: AutoTP
    zero: Zero
    dtype: str
    fp32_accumulation: bool
    communication: str
    checks_overflow: bool
    optimizer: str
    """`fused` for torch's fused Adam, `foreach` for its default one, `deepspeed` for DeepSpeed's FusedAdam."""
    micro_batch_size: int
    micro_batches: int
    seq_length: int
    attention: str
    checkpointing: bool
    hybrid: bool
    check_loss: bool

    @property
    def item(self) -> int:
        return 4 if self.dtype == "fp32" else 2

    @property
    def communication_item(self) -> int:
        return 4 if self.communication == "fp32" else 2

    @property
    def relayouts(self) -> bool:
        """Of the hybrid engine's containers, only GPT-NeoX's has Megatron's layout of QKV."""
        first, after = HYBRID_MISSES_NEOX
        return self.hybrid and self.model.family == "gpt_neox" and not first <= self.transformers < after

    def converts(self, item: int) -> bool:
        """Whether gradients with elements of this size are of another type than the one that is communicated."""
        return self.communication != ("fp32" if item == 4 else self.dtype)

    def has(self, rule: Release) -> bool:
        return self.deepspeed >= rule

    def select(self, ranks: Sequence[int] | None) -> list[int]:
        return self.parallel.select(list(ranks or range(self.parallel.tensor)))

    def labels(self) -> dict[str, str | None]:
        return {"precision": self.dtype, "recompute": "full" if self.checkpointing else None}

    def describe(self, profile: Profile) -> list[str]:
        model, parallel = self.model, self.parallel
        offloaded = {"optimizer": self.zero.offloads_optimizer, "parameters": self.zero.offloads_parameters}
        offload = " and ".join(part for part, is_on in offloaded.items() if is_on)
        lines = [
            f"Job: {model.family} with {model.layers} layers under DeepSpeed (TP{parallel.tensor} DP{parallel.data}, "
            f"ZeRO {self.zero.stage}{offload and f' with offload of {offload}'}, {self.dtype}); "
            f"micro-batches of {self.micro_batch_size} x {self.seq_length} tokens."
        ]
        for phase, text in _PHASES.items():
            if rise := max((rank.phase_peak_bytes or {}).get(phase, 0) for rank in profile.ranks):
                lines.append(f"{text} takes {rise / 2**20:,.1f} MiB for a moment.")
        return lines


_PHASES = {
    "sharding": "Cutting the largest shard, where the model was loaded,",
    "to_inference": "The hybrid engine's re-layout for inference",
    "to_training": "The hybrid engine's re-layout for training",
}
