"""What the twin's models are made of: modules, each with its parameters, its children and its forward function."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from memtwin.tape.autograd import Tape, Tensor


class Parameter(NamedTuple):
    elements: int
    """Those of its shape, or of the piece of it that falls to one rank's optimizer."""
    shape: tuple[int, ...]
    """On this rank. A linear layer's weight is outputs by inputs."""
    requires_grad: bool = True
    uses_muon: bool = False
    """Under `--optimizer muon`, Muon updates it. The rest is left to Adam."""
    is_fp8: bool = False
    """It is kept in FP8 only."""
    is_expert: bool = False
    """It is replicated over the experts' data-parallel group, and so has buffers and an optimizer of its own."""
    is_tied_across_stages: bool = False
    is_whole: bool = False
    """Tensor ranks do not split this matrix."""
    parts: tuple[int, ...] = ()
    """The rows of the matrices that it joins, where Muon takes those one by one."""


def vector(length: int, is_expert: bool = False) -> Parameter:
    return Parameter(length, (length,), True, False, False, is_expert)


def matrix(rows: int, columns: int, is_fp8: bool = False, is_expert: bool = False) -> Parameter:
    return Parameter(rows * columns, (rows, columns), True, True, is_fp8, is_expert)


def whole_matrix(rows: int, columns: int) -> Parameter:
    return matrix(rows, columns)._replace(is_whole=True)


Forward = Callable[..., Tensor]
"""From the tape, the module itself and its inputs to its output."""


def _never_called(*_: object) -> Tensor:
    raise NotImplementedError


class Module:
    """As in PyTorch. Parameters and children stand in the order in which the real constructor registers them, which
    gradient buckets follow; that is not the order of their use.

    A forward function reaches parameters and children through the module that it is given, so that a changed copy of
    a tree runs as changed. Modules are never changed in place, and like layers are one object.
    """

    __slots__ = ("children", "forward", "is_fsdp_unit", "parameters", "type")

    def __init__(
        self,
        type: str,
        forward: Forward = _never_called,
        parameters: tuple[Parameter, ...] = (),
        children: Mapping[Any, "Module"] = {},
        is_fsdp_unit: bool = False,
    ) -> None:
        self.type, self.forward, self.parameters, self.children = type, forward, parameters, children
        self.is_fsdp_unit = is_fsdp_unit

    def call(self, tape: Tape, name: str, *inputs: Any) -> Tensor:
        """Run a child."""
        child = self.children[name]
        return tape.call_at((*tape.path, name), child.forward, child, *inputs)

    def call_item(self, tape: Tape, name: str, item: str | int, *inputs: Any) -> Tensor:
        """Run a child's child, as an item of a `ModuleList` is run."""
        child = self.children[name].children[item]
        return tape.call(f"{name}.{item}", child.forward, child, *inputs)

    def run_inline(self, tape: Tape, name: str, *inputs: Any) -> Tensor:
        """Do a child's work without calling it, as a fused op does."""
        child = self.children[name]
        return child.forward(tape, child, *inputs)

    def all_parameters(self) -> list[Parameter]:
        found = list(self.parameters)
        for child in self.children.values():
            found += child.all_parameters() if child.children else child.parameters
        return found

    def named_modules(self, path: str = "") -> Iterator[tuple[str, "Module"]]:
        yield path, self
        for name, child in self.children.items():
            yield from child.named_modules(f"{path}.{name}" if path else name)


IDENTITY = Module("IdentityOp")


def module_list(modules: list[Module]) -> Module:
    return Module("ModuleList", children=dict(enumerate(modules)))
