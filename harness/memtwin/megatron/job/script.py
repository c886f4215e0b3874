"""A job that the user's own training script runs. memtwin need not understand any of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from memtwin.megatron.job.argv import join_argv
from memtwin.system_job import SystemJob


@dataclass(frozen=True, kw_only=True)
class ScriptJob(SystemJob):
    """Its `parallel` is only what the flags say. The script has the last word."""

    system: ClassVar[str] = "script"

    script: Path
    arguments: Sequence[str]
    """Words that reach the script as they were typed."""
    flags: Mapping[str, tuple[str, ...]]
    """Those that follow them."""
    env: Mapping[str, str]
    megatron_version: str | None
    vocab_size: int | None
    expert_imbalance: float

    @property
    def argv(self) -> list[str]:
        return [*self.arguments, *join_argv(self.flags)]
