"""Mamba-2: a projection, a convolution and a scan in chunks, a norm, and a projection back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from memtwin.megatron.twin.layout import Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter, vector
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.head_parallel import by_heads, by_sequence
from memtwin.tape.autograd import Storage, Tape, Tensor, pass_on, rounded

CHUNK = 128
CONVOLUTION_WIDTH = 4


class _Share(NamedTuple):
    """The heads and groups that one rank works on."""

    heads: int
    groups: int
    inner: int
    convolved: int
    """Channels of x, B and C."""
    projected: int
    """Those, with the gate z and a step size for each head."""


def _share(model: Model, ranks: int) -> _Share:
    settings = model.settings
    heads = (settings.mamba_num_heads or 2 * settings.hidden_size // settings.mamba_head_dim) // ranks
    groups, inner = max(settings.mamba_num_groups // ranks, 1), heads * settings.mamba_head_dim
    convolved = inner + 2 * groups * settings.mamba_state_dim
    return _Share(heads, groups, inner, convolved, inner + convolved + heads)


def mamba(model: Model, _: Kind) -> Module:
    parallel, channels = model.parallel, model.settings.hidden_size
    own, scanned = _share(model, parallel.tensor), _share(model, parallel.tensor * parallel.context)
    # The scan wants the batch first. Megatron transposes the narrow hidden states instead, where it can.
    is_whole = parallel.context == 1 and not parallel.sequence
    outside = model.rules.mamba_transposes_hidden and is_whole and 4 * channels < 2 * own.projected + own.inner
    transposes_hidden, transposes_inner = model.batch > 1 and outside, model.batch > 1 and not outside

    def mix(tape: Tape, self: Module, hidden: Tensor) -> tuple[Tensor, Tensor | None]:
        hidden = tape.copy(hidden) if transposes_hidden else hidden
        projected = self.call(tape, "in_proj", hidden)
        projected = by_heads(tape, model, projected, model.wide(scanned.projected * parallel.context))
        x = tape.op(projected.size, projected) if transposes_inner else projected
        if parallel.context > 1:
            # It joins its slices of the convolution's weight and bias, and the scan saves those.
            tape.record((), (), [tape.storage(scanned.convolved * (CONVOLUTION_WIDTH + 1) * model.item)], pass_on)
        if model.rules.mamba_scan_is_module and model.settings.packs_sequences:
            # The number of each token's sequence.
            tape.record((), (), [tape.storage(4 * model.tokens * parallel.context)], pass_on)
        if model.rules.mamba_scan_is_module:
            y = self.call(tape, "split_conv1d_scan", x, self.parameters)
        else:
            y = _scan(tape, model, scanned, x, self.parameters)
        y = tape.copy(y) if transposes_inner else y
        y = by_sequence(tape, model, y)
        return self.call(tape, "norm", y), None if model.rules.mamba_scan_is_module else projected

    def forward(tape: Tape, self: Module, hidden: Tensor, _mask: Tensor | None) -> Tensor:
        if model.rules.mamba_has_inference_cache:
            tape.cached += sum(rounded(4 * each.elements) for each in self.parameters[:3])
        y, _projected = mix(tape, self, hidden)
        output = self.call(tape, "out_proj", y)
        return tape.op(output.size, output) if transposes_hidden else output

    def norm(tape: Tape, self: Module, y: Tensor) -> Tensor:
        return tape.op(y.size, y, weights=self.parameters, saves=(y, tape.floats(model.tokens * own.groups)))

    projection = linear.norm_column(model, channels, own.projected)
    if not model.rules.mamba_projection_uses_muon:
        projection.parameters = tuple(each._replace(uses_muon=False) for each in projection.parameters)
    children = {"in_proj": projection, "act": Module("SiLU")}
    if model.rules.mamba_scan_is_module:
        children["split_conv1d_scan"] = Module(
            "TritonMambaSplitConv1dScan", lambda tape, _, x, weights: _scan(tape, model, scanned, x, weights)
        )
    children["norm"] = Module("ExtendedRMSNorm", norm, (vector(own.inner),))
    children["out_proj"] = linear.row(model, own.inner, has_bias=False)
    kernel = Parameter(own.convolved * CONVOLUTION_WIDTH, (own.convolved, 1, CONVOLUTION_WIDTH))
    return Module("MambaMixer", forward, (kernel, vector(own.convolved), *[vector(own.heads)] * 3), children)


def _scan(tape: Tape, model: Model, share: _Share, x: Tensor, weights: Sequence[Parameter]) -> Tensor:
    """`mamba_split_conv1d_scan_combined`. It saves its input and its result before the gate, and redoes the rest."""
    settings, item, size = model.settings, model.item, x.size
    tokens = model.tokens * model.parallel.context
    chunks = model.batch * -(-tokens // model.batch // CHUNK)
    inner, convolved = tokens * share.inner * item, tokens * share.convolved * item
    states, steps = chunks * share.inner * settings.mamba_state_dim, chunks * CHUNK * share.heads
    overlaps, last_state = chunks * share.groups * CHUNK * CHUNK, model.batch * share.inner * settings.mamba_state_dim

    def summed_over_heads(count: int) -> Storage:
        """A group's heads are split between programs, enough to fill the GPU, and their results added."""
        heads = share.heads // share.groups
        each = min(-(-chunks * share.heads // model.rules.sm_count), heads)
        _parts = tape.floats(count * -(-heads // each))
        return tape.floats(count)

    def backward(*_: list[Any]) -> Sequence[Any]:
        held = [tape.storage(convolved), grad := tape.storage(size), tape.storage(convolved)]
        held += tape.storage(tokens * share.heads * item), tape.floats(2 * steps), tape.floats(overlaps)
        held += tape.floats(last_state), tape.storage(inner)
        # The chunks' states and their gradients in fp32, then both in the model's dtype.
        wide = tape.floats(states), tape.floats(states)
        held += wide if item == 4 else (tape.storage(states * item), tape.storage(states * item))
        tape.scratch(4 * states // 64)
        del wide
        for count in (*[tokens * share.groups * settings.mamba_state_dim] * 2, overlaps):
            held += tape.floats(steps), summed_over_heads(count)
        return (grad,)

    _convolved_and_steps = tape.storage(convolved), tape.floats(2 * steps)
    wide = tape.floats(states)
    _passed_on = tape.storage(states * item), tape.floats(last_state)
    del wide
    _overlaps = tape.floats(overlaps)
    return tape.op(inner, x, weights=weights, saves=(x, tape.storage(inner)), backward=backward)
