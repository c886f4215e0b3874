"""Builds a real `transformers` model from its config, with random weights. No code that a config names is run."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import transformers

from memtwin.errors import ProbeError
from memtwin.probes.cuda.allocator import AllocatorMeter
from memtwin.probes.huggingface.meter import StorageMeter
from memtwin.probes.meter import Meter

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_NOT_THE_SHAPE = ("auto_map", "architectures", "quantization_config", "torch_dtype", "dtype", "attn_implementation")


def model_class(config: Mapping[str, Any]) -> Any:
    family = str(config["model_type"]).strip().lower()
    if family not in transformers.CONFIG_MAPPING:
        raise ProbeError(f"transformers has no {family} model, and the probe runs no code from a model's repository.")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]


def preload(config: Mapping[str, Any]) -> None:
    """Import the model's code, so that no fork has to. The fork reports a model that `transformers` lacks."""
    with suppress(Exception):
        model_class(config)


def build(config: Mapping[str, Any], dtype: str, attention: str, bytes_per_parameter: int) -> Any:
    """The model on the host, the same in every process, if `bytes_per_parameter` of it fit there."""
    kind = model_class(config)
    shape = {key: value for key, value in config.items() if key not in _NOT_THE_SHAPE and not key.startswith("_")}
    settings = kind.config_class(**shape | {"model_type": kind.config_class.model_type})
    with torch.device("meta"):
        needed = kind._from_config(settings, attn_implementation=attention).num_parameters() * bytes_per_parameter
    if needed > (room := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ProbeError(
            f"The probe builds the whole model, which takes about {needed / 2**30:.0f} GiB, and this machine has "
            f"{room / 2**30:.0f} GiB. Measure it with fewer layers."
        )
    torch.manual_seed(0)
    return kind._from_config(settings, attn_implementation=attention, dtype=DTYPES[dtype])


def start(probe: str) -> tuple[Meter, Any]:
    """A meter that has begun to record, and the device it watches."""
    if probe == "cpu":
        return StorageMeter().__enter__(), torch.device("cpu")
    return AllocatorMeter(torch.cuda), torch.device("cuda", torch.cuda.current_device())
