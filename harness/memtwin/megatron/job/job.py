"""A training job: the flags as the user gave them, and the settings they come to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from memtwin.megatron.job.settings import Settings
from memtwin.parallel import Parallel as Parallel
from memtwin.stack import Stack, stack_of

if TYPE_CHECKING:
    from memtwin.inputs.out_of_memory import Failure


@dataclass(frozen=True, slots=True)
class Job:
    """One training job on one kind of GPU. Build it with `load_job`."""

    system: ClassVar[str] = "megatron"
    flags: Mapping[str, tuple[str, ...]]
    """The user's known flags in Megatron's spelling, each with its values as text. Probes parse these anew."""
    env: Mapping[str, str]
    world_size: int
    gpu: str
    gpu_memory_bytes: int
    megatron_version: str | None
    """Whose defaults the flags mean, as `X.Y`. None: the newest known for the twin, the installed one for a probe."""
    parallel: Parallel
    settings: Settings
    layers: tuple[tuple[int, ...], ...]
    """Transformer layers in each chunk of each stage: `layers[stage][chunk]`."""
    unmodelled: tuple[str, ...]
    """What may bear on memory and is not in the figures: flags that are not modelled, and all that is unknown."""
    warnings: tuple[str, ...]
    torch_version: str | None = None
    te_version: str | None = None
    """None: those that usually go with the Megatron version."""
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The file and line of what is not modelled."""
    factors: Mapping[str, float] = field(default_factory=dict)
    """A calibration's, for the figures of a rank. They scale the estimate wherever a verdict rests on it."""
    node_size: int | None = None
    """None: the usual one for the GPU."""
    length_flag: str = field(default="", compare=False)
    """What sets the length of a sequence in its trainer, if that is not Megatron-LM."""
    failed_run: "Job | None" = field(default=None, compare=False, repr=False)
    """The job as it ran, before any override, if its log ends with an out-of-memory error."""
    failure: "Failure | None" = field(default=None, compare=False)
    """That error. Only a `failed_run` has it."""

    def select(self, ranks: Sequence[int] | None) -> list[int]:
        return self.parallel.select(list(ranks or ()))

    @property
    def stack(self) -> Stack:
        return stack_of(self.megatron_version, self.torch_version, self.te_version)

    @property
    def micro_batches(self) -> int:
        return self.settings.global_batch_size // (self.settings.micro_batch_size * self.parallel.data)
