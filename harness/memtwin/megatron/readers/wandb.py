"""The readers of a Weights & Biases run: its `config.yaml`, and its `wandb-metadata.json`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.inputs.argv import FLAG
from memtwin.megatron.job.argv import split_argv
from memtwin.megatron.readers.bridge import as_printed, read_bridge_config
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.fields import describe_fields
from memtwin.megatron.readers.launch import Launch, read_launch


def read_wandb_config(config: Mapping[str, Any], origin: str, path: Path | None) -> Description:
    """Megatron logs all its arguments there. The command line, which newer versions of wandb add, fills in the rest."""
    values = {str(key).lower(): _get(entry, "value") for key, entry in config.items() if key != "wandb_version"}
    writers = _get(values.pop("_wandb", None), "e")
    if isinstance(values.get("model"), Mapping):
        return read_bridge_config(values, origin)
    runs = [run for run in writers.values() if _get(run, "args")] if isinstance(writers, Mapping) else []
    fields = {name: as_printed(value) for name, value in values.items()}
    is_megatrons = fields.keys() >= {"seq_length", "hidden_size", "world_size"} and "hf_checkpoint" not in fields
    if is_megatrons or not runs:
        return describe_fields(fields, origin)
    command = read_wandb_metadata(runs[-1], origin, path)
    if command.unknown or "hf_checkpoint" in fields:
        return command
    logged = describe_fields(fields, origin)
    return command._replace(
        flags=[*logged.flags, *command.flags], refusal=command.refusal or logged.refusal, launch=None
    )


def read_wandb_metadata(run: Mapping[str, Any], origin: str, path: Path | None) -> Description:
    arguments = run["args"]
    if not isinstance(arguments, list) or not any(isinstance(word, str) and FLAG.match(word) for word in arguments):
        raise InputError(f"The `args` in {origin} hold no flags. Give the run's config.yaml, or its log.")
    counts = [str(run.get("gpu_count")), str(_get(run.get("slurm"), "nnodes"))]
    size = int(counts[0]) * int(counts[1]) if all(re.fullmatch("[0-9]{1,6}", count) for count in counts) else None
    job = read_launch(Launch(str(run.get("program", "")), split_argv(arguments), {}, {}, size, origin, path))
    unstated = f"{origin} does not say how many GPUs the run had in all. Without --world-size, it is one model replica."
    return job if job.world_size else job._replace(warnings=[*job.warnings, unstated])


def _get(mapping: object, key: str) -> Any:
    return mapping.get(key) if isinstance(mapping, Mapping) else None
