"""Megatron-Bridge's LoRA: a frozen linear layer, with two narrow products beside it."""

from collections.abc import Sequence
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter, matrix
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import dropout
from memtwin.megatron.twin.modules.quantized_linear import Shape, quantized_linear
from memtwin.tape.autograd import Tape, Tensor, pass_on

_IDENTITY = Module("Identity", lambda _tape, _self, x: x)
_QUANTIZED_ALIGNMENT = 16


def with_adapter(base: Module, layer: linear.Linear, path: str) -> Module:
    """`layer` is the forward function of `base`."""
    model, settings = layer.model, layer.model.settings
    has_norm = base.type == "TELayerNormColumnParallelLinear"
    # Under sequence parallelism the adapter needs every rank's tokens. TE can hand over those that it has gathered.
    needs_all = model.parallel.sequence and layer.communicates
    gets_all = needs_all and has_norm and not settings.lora_regather_input and not model.tp_comm_overlap

    def forward(tape: Tape, self: Module, x: Tensor) -> Tensor:
        if has_norm:
            returned = linear.NormOutput(gets_all, [])
            output = self.call(tape, "to_wrap", x, returned)
            x = returned.tensor.pop()
        else:
            output = self.call(tape, "to_wrap", x)
        added = self.call(tape, "adapter", tape.contiguous(x))
        return tape.op(output.size, output, added, backward=pass_on)

    weight = base.parameters[layer.weight_at]
    if "Grouped" in base.type and settings.lora_expert_adapters == "each":
        adapter = _one_for_each_expert(model, weight, "Row" in base.type)
    else:
        adapter = _parallel(model, weight, base.type, path, needs_all and not gets_all)
    return Module("LoRALinear", forward, (), {"to_wrap": base, "adapter": adapter})


def _dropout(model: Model) -> Module:
    return dropout(model, model.settings.lora_dropout) if model.settings.lora_dropout else _IDENTITY


def _joined(tape: Tape, x: Tensor, ranks: int) -> Tensor:
    """Every rank's channels: gathered one rank after another, and then put side by side."""
    if ranks == 1:
        return x
    _by_rank = tape.storage(x.size * ranks)
    return tape.op(x.size * ranks, x)


def _parallel(model: Model, weight: Parameter, base_type: str, path: str, moves_tokens: bool) -> Module:
    """With `moves_tokens` it gathers a column layer's tokens itself, or scatters a row layer's."""
    settings, (width, channels), rank = model.settings, weight.shape, model.settings.lora_rank or 0
    ranks = model.parallel.expert_tensor if ".experts." in path else model.parallel.tensor
    is_row, is_whole = "Row" in base_type, "Parallel" not in base_type
    can_regather = path.endswith("linear_qkv") or (path.endswith("linear_fc1") and "mlp" not in model.recomputed)
    can_regather &= not settings.cpu_offloading_num_layers
    regathers = moves_tokens and settings.lora_regather_input and can_regather and not settings.recompute_method

    def forward(tape: Tape, self: Module, x: Tensor) -> Tensor:
        x = self.call(tape, "dropout", x)
        if moves_tokens and not is_row and not regathers:
            x = tape.op(x.size * ranks, x)
        x = self.call(tape, "linear_in", x)
        x = self.call(tape, "linear_out", x)
        if moves_tokens and is_row:
            x, whole = Tensor(x.storage, x.size // ranks), x
            tape.record((x,), (whole,), (), None)
            del whole
        return tape.op(x.size, x)

    def product(kind: str, rows: int, columns: int, joins: bool, gathers: bool = False) -> Module:
        def run(tape: Tape, self: Module, x: Tensor) -> Tensor:
            (own,) = self.parameters
            x = linear.local_column(tape, model, own, x, False) if gathers else linear.local(tape, model, own, x)
            return _joined(tape, x, ranks) if joins else x

        return Module(kind, run, (matrix(rows, columns, is_expert=weight.is_expert),))

    if is_row:
        first = product("RowParallelLinear", rank, channels, joins=False)
    else:
        first = product("ColumnParallelLinear", rank // ranks, channels, joins=True, gathers=regathers)
    joins = is_row or is_whole
    second = product("ColumnParallelLinear", width // ranks if joins else width, rank, joins)
    children = {"activation": _IDENTITY, "linear_in": first, "linear_out": second, "dropout": _dropout(model)}
    return Module("ParallelLinearAdapter", forward, (), children)


def _one_for_each_expert(model: Model, weight: Parameter, is_row: bool) -> Module:
    assert model.experts
    (width, channels), rank, local = weight.shape, model.settings.lora_rank or 0, model.experts.local
    ranks = model.parallel.expert_tensor
    shapes = [(rank if is_row else rank // ranks, channels), (width // ranks if is_row else width, rank)]
    quantizes = not any(size % _QUANTIZED_ALIGNMENT for shape in shapes for size in shape)

    def product(tape: Tape, self: Module, name: str, x: Tensor) -> tuple[Tensor, Tensor]:
        picked, (_, rows, columns) = self.call(tape, name), self.children[name].parameters[0].shape
        if not (model.recipe and quantizes):
            return picked, tape.op(x.size // columns * rows, x, picked, saves=(x, picked))
        # TE saves both quantized copies of these weights.
        tape.record((), (picked,), (picked, tape.storage(picked.size // model.item)), None)
        recipe, shape = model.recipe._replace(caches_weights=False), Shape(model.padded_splits)
        return picked, quantized_linear(tape, model, recipe, matrix(rows, columns), x, shape, list)

    def forward(tape: Tape, self: Module, x: Tensor) -> Tensor:
        start, x = len(tape.nodes), self.call(tape, "dropout", x)
        size = x.size

        def joined(part: Tensor) -> Tensor:
            """Bridge gathers outside autograd, so the graph up to here is lost."""
            whole = _joined(tape, part, ranks)
            if ranks > 1:
                del tape.nodes[start:]
                whole.edge.requires_grad = False
            return whole

        def one_slice_at_a_time(*_: list[Any]) -> Sequence[Any]:
            total = tape.storage(size)
            tape.scratch(size)
            return (total,)

        # Each expert's rows are cut out, and put together again.
        together = tape.op(size, x, backward=one_slice_at_a_time) if local > 1 else x
        _first, hidden = product(tape, self, "linear_in", together)
        hidden = hidden if is_row else joined(hidden)
        _second, output = product(tape, self, "linear_out", hidden)
        output = joined(output) if is_row else output
        return tape.op(output.size, output)

    def pick(tape: Tape, self: Module) -> Tensor:
        """The weights of the experts that have tokens, as a copy."""
        size, indices = self.parameters[0].elements * model.item, tape.storage(8 * local)
        return tape.op(size, weights=self.parameters, saves=(indices,), backward=lambda *_: (tape.storage(size),))

    children = {"activation": _IDENTITY}
    for name, (rows, columns) in zip(("linear_in", "linear_out"), shapes, strict=True):
        own = Parameter(local * rows * columns, (local, rows, columns), is_expert=weight.is_expert)
        children[name] = Module("_GroupedExpertAdapterWeight", pick, (own,))
    return Module("GroupedExpertLinearAdapter", forward, (), children | {"dropout": _dropout(model)})
