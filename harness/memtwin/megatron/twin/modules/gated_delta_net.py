"""Gated DeltaNet, the linear attention of Qwen3-Next, on the kernels of flash-linear-attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.layout import Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter, vector
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import gated, norm
from memtwin.megatron.twin.modules.head_parallel import by_heads, by_sequence
from memtwin.tape.autograd import Tape, Tensor
from memtwin.tape.recompute import checkpoint, checkpoint_without_output

CHUNK = 64


def gated_delta_net(model: Model, _: Kind) -> Module:
    """Under context parallelism a rank has more tokens and fewer heads, so its tensors keep their sizes."""
    settings, tensor = model.settings, model.parallel.tensor
    heads = settings.linear_num_value_heads // tensor
    keys = settings.linear_num_key_heads // tensor * settings.linear_key_head_dim
    values = heads * settings.linear_value_head_dim
    widths = 2 * keys + values, values, 2 * heads

    def normalize(tape: Tape, self: Module, x: Tensor, gate: Tensor) -> tuple[Tensor]:
        y = gated(tape, self.call(tape, "out_norm", x), gate)
        y = tape.op(y.size, y) if model.batch > 1 else y
        return (by_sequence(tape, model, y),)

    def mix(tape: Tape, self: Module, hidden: Tensor) -> Tensor:
        projected = self.call(tape, "in_proj", hidden)
        projected = by_heads(tape, model, projected, projected.size)
        mixed, gate, rates = parts = [Tensor(projected.storage, model.wide(width), True) for width in widths]
        tape.record(parts, (projected,), (), None)
        del parts
        mixed = _convolve(tape, model, mixed, self.children["conv1d"].parameters)
        query, key, value = _prepare(tape, model, mixed, keys, heads)
        gate = tape.copy(gate)
        # Each head's decay and strength of writing, in fp32.
        rates = tape.op(8 * model.tokens * heads, rates, weights=self.parameters, saves=(rates,))
        if model.rules.delta_net_releases_early:
            del mixed
        x = _delta_rule(tape, model, heads, query, key, value, rates)
        if "gdn_norm_out" in model.recomputed:
            (y,), discard = checkpoint_without_output(tape, partial(normalize, tape, self), x, gate)
        else:
            (y,), discard = normalize(tape, self, x, gate), None
        if model.rules.delta_net_releases_early:
            del projected, query, key, value, gate, rates, x
        output = self.call(tape, "out_proj", y)
        return discard(output) if discard else output

    def forward(tape: Tape, self: Module, hidden: Tensor, _mask: Tensor | None) -> Tensor:
        run = partial(mix, tape, self)
        return checkpoint(tape, run, hidden) if "gdn" in model.recomputed else run(hidden)

    width = settings.linear_conv_kernel_dim
    children = {
        "in_proj": linear.norm_column(model, settings.hidden_size, sum(widths)),
        "conv1d": Module("Conv1d", parameters=(Parameter(widths[0] * width, (widths[0], 1, width)),)),
        "out_norm": norm(model, settings.linear_value_head_dim, True),
        "out_proj": linear.row(model, values, has_bias=False),
    }
    return Module("GatedDeltaNet", forward, (vector(heads), vector(heads)), children)


def _convolve(tape: Tape, model: Model, x: Tensor, weights: Sequence[Parameter]) -> Tensor:
    size, chunks = x.size, model.batch * -(-model.length // CHUNK)

    def backward(*_: list[Any]) -> Sequence[Any]:
        _before_activation, grad = tape.storage(size), tape.storage(size)
        tape.scratch(4 * chunks * weights[0].elements)
        return (grad,)

    return tape.op(size, x, weights=weights, saves=(x,), backward=backward)


def _prepare(tape: Tape, model: Model, mixed: Tensor, keys: int, heads: int) -> Sequence[Tensor]:
    """Queries and keys are normalized, and each is then copied for the value heads that share it."""
    settings = model.settings
    both, value = Tensor(mixed.storage, model.wide(2 * keys)), Tensor(mixed.storage, mixed.size - model.wide(2 * keys))
    tape.record((both, value), (mixed,), (), None)
    both = tape.copy(both)
    unit = tape.new(both.size)
    lengths = tape.floats(2 * model.tokens * keys // settings.linear_key_head_dim)
    tape.record((unit,), (both,), (unit.storage, lengths), None)
    del both
    query, key = (tape.new(model.wide(heads * settings.linear_key_head_dim)) for _ in range(2))
    tape.record((query, key), (unit,), (), None)
    return query, key, tape.copy(value)


def _delta_rule(
    tape: Tape, model: Model, heads: int, query: Tensor, key: Tensor, value: Tensor, rates: Tensor
) -> Tensor:
    """`chunk_gated_delta_rule`. It saves its inputs and each chunk's triangular inverse, and redoes the states."""
    settings, keys, values, rates_size = model.settings, key.size, value.size, rates.size
    context = model.parallel.context
    chunks = model.batch * -(-model.length * context // CHUNK)
    states = chunks * heads // context * settings.linear_key_head_dim * settings.linear_value_head_dim * model.item

    def backward(*_: list[Any]) -> Sequence[Any]:
        # W, U, the states and the new values once more; then the gradients of the states and of those values.
        _again = [tape.storage(size) for size in (keys, values, states, values)]
        local = tape.storage(values)
        _grads = tape.storage(states), tape.storage(values)
        del local
        grads = [tape.storage(size) for size in (keys, keys, values, rates_size)]
        # W's gradient, and the keys' through the inverse.
        tape.scratch(keys, keys, rates_size // 2)
        return grads

    inverses = tape.storage(model.wide(heads * CHUNK))
    _passing = [tape.storage(size) for size in (rates_size // 2, keys, values, states, values)]
    return tape.op(values, query, key, value, rates, saves=(query, key, value, rates, inverses), backward=backward)
