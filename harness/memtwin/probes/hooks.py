"""Changes a module as it is imported, so that a training script imports what it likes, in the order that it likes."""

import sys
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Change = Callable[[Any], object]


class _Finder:
    def __init__(self) -> None:
        self.changes: list[tuple[str, Change]] = []

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        changes = [change for pattern, change in self.changes if fnmatchcase(name, pattern)]
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None) if changes else None
        # Only a file has a loader to itself.
        if spec and spec.has_location:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                for change in changes:
                    change(module)

            spec.loader.exec_module = execute_and_change
        return spec


_FINDER = _Finder()


def after_import(pattern: str, change: Change) -> None:
    """Call `change` on each module whose name matches the glob: now, or before its importer gets to see it."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _FINDER.changes.append((pattern, change))
    for name, module in list(sys.modules.items()):
        if module and fnmatchcase(name, pattern):
            change(module)


def replace(pattern: str, **members: Any) -> None:
    after_import(pattern, lambda module: module.__dict__.update(members))


def wrap(pattern: str, name: str, around: Callable[..., Any]) -> None:
    """Calls of a function become `around(function, ...)`, in each matching module that defines it."""

    def change(module: ModuleType) -> None:
        function = vars(module).get(name)
        if function and getattr(function, "__module__", None) == module.__name__:
            setattr(module, name, wraps(function)(lambda *args, **kwargs: around(function, *args, **kwargs)))

    after_import(pattern, change)
