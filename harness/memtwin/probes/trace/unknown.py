"""Native ops for which the trace has no rule: a user's own description runs, or else the op is named and guessed."""

import importlib.util
import mmap
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from memtwin.probes import hooks
from memtwin.probes.trace.ledger import source_line
from memtwin.probes.trace.values import is_meta, tensors_in

Rule = Callable[..., Any]

DESCRIBED: dict[str, Rule] = {}
MET: dict[str, str | None] = {}
"""Each op that was guessed, with its first caller."""


def call(name: str, guess: Rule, /, *args: Any, **kwargs: Any) -> Any:
    if name not in DESCRIBED and name not in MET:
        MET[name] = source_line()
    with torch.no_grad():
        return DESCRIBED.get(name, guess)(*args, **kwargs)


def named() -> list[str]:
    return [f"{name} (called at {caller})" for name, caller in MET.items()]


def like_first(*args: Any, **kwargs: Any) -> Any:
    """Most ops that return anything return one tensor like their first."""
    first = next(tensors_in((args, [*kwargs.values()])), None)
    return None if first is None else torch.empty_like(first)


def describe(name: str, rule: Rule) -> None:
    DESCRIBED[name] = rule
    module, _, function = name.rpartition(".")
    if not module or "::" in name:
        return
    if module in sys.modules or _is_python(module):
        hooks.replace(module, **{function: stand_in(name)})
    else:
        # Its library may be absent, or may not load without a GPU.
        sys.modules[module] = _Extension(module)
        parent, _, child = module.rpartition(".")
        if parent:
            hooks.replace(parent, **{child: sys.modules[module]})


def _is_python(module: str) -> bool:
    """Finds it without importing the packages above it, which may import it in turn."""
    top, *below = module.split(".")
    spec = importlib.util.find_spec(top)
    if spec is None or not below:
        return bool(spec and str(spec.origin).endswith(".py"))
    places = [Path(folder, *below) for folder in spec.submodule_search_locations or ()]
    return any(place.with_suffix(".py").exists() or (place / "__init__.py").exists() for place in places)


def stand_in(name: str, native: Rule | None = None) -> Rule:
    def run(*args: Any, **kwargs: Any) -> Any:
        if native and not any(map(is_meta, tensors_in((args, [*kwargs.values()])))):
            return native(*args, **kwargs)
        return call(name, like_first, *args, **kwargs)

    return run


class _Extension(ModuleType):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, None)

    def __getattr__(self, name: str) -> Rule:
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(f"{self.__name__}.{name}")


def watch_extensions() -> None:
    """From now on, no extension that is built on torch is handed a tensor of the trace, and none is compiled."""
    execute = ExtensionFileLoader.exec_module

    def execute_and_watch(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        with Path(loader.path).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as library:
            links_torch = library.find(b"libtorch_python.so") >= 0
        for name, member in vars(module).items() if links_torch else ():
            if isinstance(member, BuiltinFunctionType):
                setattr(module, name, stand_in(f"{module.__name__}.{name}", member))

    ExtensionFileLoader.exec_module = execute_and_watch  # type: ignore[method-assign,assignment]
    hooks.replace("torch.utils.cpp_extension", load=_uncompiled, load_inline=_uncompiled)


def _uncompiled(name: str, *_: Any, **__: Any) -> ModuleType:
    return _Extension(name)
