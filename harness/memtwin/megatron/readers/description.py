"""What a reader makes of a job's file, whatever its form."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from memtwin.inputs.argv import Written

if TYPE_CHECKING:
    from memtwin.inputs.out_of_memory import Failure
    from memtwin.megatron.readers.launch import Launch


class Description(NamedTuple):
    """A job as its file gives it, before the command line overrides anything and before any check."""

    flags: Sequence[Written] = ()
    env: Mapping[str, str] = {}
    world_size: int | None = None
    megatron_version: str | None = None
    kind: Literal["written", "dumped", "shape"] = "written"
    """Flags that someone wrote, every setting as a program printed it, or a model without training settings."""
    gaps: Mapping[str, str] = {}
    """Flags that the user has to give, `--world-size` among them, each with the reason why the file does not."""
    warnings: Sequence[str] = ()
    ignores_shell: bool = False
    """A case means the same in every shell."""
    unknown: Mapping[str, str] = {}
    """What may bear on memory and was not understood, each with a sentence on why. It makes the verdict unsure."""
    places: Mapping[str, str] = {}
    """The file and line of flags, as they were written, and of what is unknown."""
    parameters: Mapping[tuple[int, int], int] = {}
    """The counts that the run printed, by tensor rank and pipeline stage."""
    failure: "Failure | None" = None
    """How the run ran out of memory, if it did."""
    refusal: str = ""
    """Why the twin cannot take the job. Its own training script can still be measured."""
    launch: "Launch | None" = None
    """The command of a trainer that has flags of its own, to be read again if the user overrides one."""
    length_flag: str = ""
    """That trainer's flag for the length of a sequence."""
