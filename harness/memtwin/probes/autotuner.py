"""Triton 3.9 refuses a tuning key that names no argument, and the FLA that Megatron asks for has one."""

from typing import Any

from triton.runtime.autotuner import Autotuner


def ignore_stray_keys() -> None:
    """As earlier releases did. Else Megatron cannot be imported beside that FLA, whatever the job."""
    make = Autotuner.__init__

    def make_anyway(tuner: Any, fn: Any, arg_names: Any, configs: Any, key: Any, *args: Any, **kwargs: Any) -> None:
        make(tuner, fn, arg_names, configs, [name for name in key if name in arg_names], *args, **kwargs)

    Autotuner.__init__ = make_anyway
