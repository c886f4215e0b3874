"""A model as `named_modules()` lists it, with each run of equal layers or experts written once."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from memtwin.inputs.values import Values

Shape = tuple[int, ...]


class Module(NamedTuple):
    name: str
    type: str
    shapes: tuple[Shape, ...] = ()
    """Its own parameters: the weight, then the bias."""
    children: tuple["Module", ...] = ()
    repeats: int = 1
    """A module with a number for a name stands for this many, counting up from it."""
    tied: bool = False
    """Its weight is the embedding's."""
    buffers: tuple[int, ...] = ()
    """In bytes."""
    gathers: tuple[int, ...] = ()
    """Every rank's width, where a split layer gathers its output."""
    making: int = 0
    """The most elements that are allocated at once while its shard is cut."""

    def child(self, name: str) -> "Module":
        return next(child for child in self.children if child.name == name)

    @property
    def own(self) -> list[int]:
        """The elements of each parameter that no earlier module holds."""
        return [prod(shape) for shape in self.shapes[self.tied :]]

    def sizes(self) -> list[int]:
        """The elements of all its parameters, in the order of `parameters()`."""
        sizes = self.own
        for child in self.children:
            sizes += child.sizes() * child.repeats
        return sizes

    @property
    def is_linear(self) -> bool:
        """Whether it is a linear layer as the model built it."""
        return self.type in ("Linear", "FalconLinear")

    @property
    def is_split(self) -> bool:
        return not self.is_linear and ("Linear" in self.type or "ParallelEmbedding" in self.type)

    def walk(self, path: str = "", times: int = 1) -> Iterator[tuple[str, "Module", int]]:
        """Each distinct module with its path, and how many it stands for."""
        yield path, self, times
        for child in self.children:
            yield from child.walk(joined(path, child.name), times * child.repeats)

    def each(self, path: str = "") -> Iterator[tuple[str, "Module"]]:
        yield path, self
        for child in self.children:
            for name in child.names():
                yield from child.each(joined(path, name))

    def names(self) -> list[str]:
        return [str(int(self.name) + step) for step in range(self.repeats)] if self.repeats > 1 else [self.name]


@dataclass(frozen=True, slots=True)
class Model:
    family: str
    config: Values
    transformers_5: bool
    """Since 5, a layer's experts are two 3-D tensors, and more models have a plan."""
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    ffn: int
    vocabulary: int
    tied: bool
    tree: Module = Module("", "")  # noqa: RUF009


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def group(name: str, type: str, *children: Module, repeats: int = 1) -> Module:
    return Module(name, type, (), children, repeats)


def linear(name: str, inputs: int, outputs: int, bias: bool = False, tied: bool = False) -> Module:
    return Module(name, "Linear", ((outputs, inputs), (outputs,))[: 1 + bias], tied=tied)


def embedding(name: str, rows: int, width: int) -> Module:
    return Module(name, "Embedding", ((rows, width),))


def norm(name: str, width: int, type: str = "LayerNorm", bias: bool | None = None) -> Module:
    return Module(name, type, ((width,),) * (1 + (type == "LayerNorm" if bias is None else bias)))


def causal(brand: str, model: Model, body: str, *children: Module, head: str = "lm_head", bias: bool = False) -> Module:
    output = linear(head, model.hidden, model.vocabulary, bias, model.tied)
    return group("", f"{brand}ForCausalLM", group(body, f"{brand}Model", *children), output)


def stack(name: str, model: Model, type: str, *children: Module) -> Module:
    return group(name, "ModuleList", group("0", type, *children, repeats=model.layers))


def rotary(brand: str, model: Model) -> Module:
    return Module("rotary_emb", f"{brand}RotaryEmbedding", buffers=(2 * model.head_size,) * 2)
