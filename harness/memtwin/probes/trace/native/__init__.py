"""Stand-ins for the compiled libraries of NVIDIA's PyTorch container: TE's extension, flash-attn 2 and Apex."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.native import apex, deep_ep, flash_attn, mixers
from memtwin.probes.trace.native.extension import Extension


def install(tracer: Tracer) -> None:
    for name, members in (apex.modules(tracer) | flash_attn.modules() | deep_ep.modules() | mixers.modules()).items():
        _add_module(name, members)
    mixers.open_mamba()
    # TE picks its attention backend by the versions that it finds installed.
    version = importlib.metadata.version

    def stand_in_version(name: str) -> str:
        if name == "flash-attn":
            return flash_attn.VERSION
        if name.startswith("flash-attn-"):
            raise importlib.metadata.PackageNotFoundError(name)
        return version(name)

    importlib.metadata.version = stand_in_version  # type: ignore[assignment]
    sys.modules["transformer_engine_torch"] = Extension()
    _import_transformer_engine()


def _add_module(name: str, members: Mapping[str, Any]) -> None:
    module = importlib.util.module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members)
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        if parent not in sys.modules:
            _add_module(parent, {})
        setattr(sys.modules[parent], child, module)


def _import_transformer_engine() -> None:
    """Import TE's Python layer without the libraries that it would load."""
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    spec = importlib.util.find_spec("transformer_engine")
    assert spec and spec.loader
    package: ModuleType = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = package

    def load_framework_extension(framework: str) -> None:
        if framework != "torch":
            raise ImportError(framework)

    vars(importlib.import_module("transformer_engine.common"))["load_framework_extension"] = load_framework_extension
    spec.loader.exec_module(package)
    # The package swallows import errors; this shows them.
    importlib.import_module("transformer_engine.pytorch")
