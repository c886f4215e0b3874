"""`transformer_engine_torch` as a module of shape rules."""

from types import ModuleType
from typing import Any

import torch

from memtwin.probes.trace import unknown
from memtwin.probes.trace.native import userbuffers
from memtwin.probes.trace.native.te_rules import RULES

_FIXED_NUMBERS = {"NVTE_No_Backend": -1, "NVTE_F16_max512_seqlen": 0, "NVTE_F16_arbitrary_seqlen": 1, "NVTE_FP8": 2}
"""TE's Python compares these as plain integers, or indexes its quantizers with them."""
_FIXED_NUMBERS |= {
    f"GEMM{gemm + 1}_{role}": 3 * gemm + place
    for gemm in range(3)
    for place, role in enumerate(("INPUT", "WEIGHT", "OUTPUT"))
}
_FIXED_NUMBERS |= {
    f"GRAD_{role}{gemm + 1}": 2 * gemm + place for gemm in range(3) for place, role in enumerate(("OUTPUT", "INPUT"))
}


class _Member(int):
    name: str

    def __str__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class _NativeType(type):
    """A class or an enum of the extension. An enum's members come into being as TE names them."""

    __members__: dict[str, _Member]

    def __getattr__(cls, name: str) -> _Member:
        if name.startswith("_") or not (name[0].isupper() or (name[0] == "k" and name[1].isupper())):
            raise AttributeError(name)
        member: _Member = cls(_FIXED_NUMBERS.get(name, len(cls.__members__)))
        member.name = name
        cls.__members__[name] = member
        setattr(cls, name, member)
        return member


class Extension(ModuleType):
    def __init__(self) -> None:
        super().__init__("transformer_engine_torch")
        self.__all__ = list(RULES)
        vars(self).update(userbuffers.MEMBERS)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].isupper():
            is_enum = name.startswith(("NVTE", "FP8")) or name.endswith(("Type", "Format", "Algo"))
            value: Any = _NativeType(name, (_Member,) if is_enum else (), {"__members__": {}})
        else:
            value = torch.no_grad()(RULES.get(name) or unknown.stand_in(f"transformer_engine_torch.{name}"))
        setattr(self, name, value)
        return value
