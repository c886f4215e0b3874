"""Fine-tuning, as a function from a module tree to a module tree: freezing, and LoRA on the target layers."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from fnmatch import translate

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Forward, Module
from memtwin.megatron.twin.modules.linear import Linear
from memtwin.megatron.twin.modules.lora import with_adapter
from memtwin.tape.autograd import Tape, Tensor


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """As in Megatron-Bridge, a pattern is a module's own name, or its path in the chunk with wildcards."""
    whole = re.compile("|".join(map(translate, patterns)) or "$^")
    return lambda path: path.rpartition(".")[2] in patterns or bool(path and whole.match(path))


def unmatched(patterns: Sequence[str], trees: Iterable[Module], linear_only: bool) -> list[str]:
    """Those of the patterns that name no module, or no layer that got an adapter."""
    paths = {
        path
        for tree in trees
        for path, module in tree.named_modules()
        if module.type == "LoRALinear" or not linear_only
    }
    return [pattern for pattern in patterns if not any(map(_matcher([pattern]), paths))]


class Tuning:
    """Layers that come out alike stay one object, so that folding keeps those apart that differ in what they train."""

    def __init__(self, model: Model) -> None:
        settings = self._settings = model.settings
        targets, frozen = settings.lora_target_modules if settings.lora_rank else (), settings.freeze_parameters or ()
        self._is_target, self._is_frozen = _matcher(targets), _matcher(frozen)
        self._names_numbers = any(re.search(r"(?<![a-z_])\d", pattern) for pattern in (*targets, *frozen))
        self._made: dict[Hashable, Module] = {}

    def __call__(self, module: Module, path: str = "", frozen: bool = False) -> Module:
        if not (module.parameters or module.children):
            return module
        frozen = frozen or self._is_frozen(path)
        adapted = isinstance(module.forward, Linear) and self._is_target(path)
        children: dict[str | int, Module] = {}
        like: dict[Module, Module] = {}
        for name, child in module.children.items():
            if self._names_numbers or not isinstance(name, int) or child not in like:
                like[child] = self(child, f"{path}.{name}" if path else str(name), frozen)
            children[name] = like[child]
        key = module, frozen, adapted, *children.values()
        if key not in self._made:
            self._made[key] = self._changed(module, children, path, frozen, adapted)
        return self._made[key]

    def _changed(
        self, module: Module, children: dict[str | int, Module], path: str, frozen: bool, adapted: bool
    ) -> Module:
        settings, forward, parameters = self._settings, module.forward, module.parameters
        if frozen or settings.lora_rank:
            parameters = tuple(parameter._replace(requires_grad=False) for parameter in parameters)
        if path == "decoder" and settings.lora_rank and settings.recompute_method:
            forward = _with_input_gradient(forward)
        changed = Module(module.type, forward, parameters, children, module.is_fsdp_unit)
        if adapted and isinstance(forward, Linear) and not frozen:
            return with_adapter(changed, forward, path)
        return changed


def _with_input_gradient(forward: Forward) -> Forward:
    """A checkpoint's backward pass runs only for an input that needs a gradient, so Bridge makes the decoder's do."""

    def patched(tape: Tape, self: Module, hidden: Tensor, *others: Tensor | None) -> Tensor:
        return forward(
            tape, self, hidden if hidden.edge.requires_grad else Tensor(hidden.storage, hidden.size), *others
        )

    return patched
