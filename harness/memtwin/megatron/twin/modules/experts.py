"""The routed experts, grouped or one after another."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, module_list
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import cast
from memtwin.megatron.twin.modules.mlp import activation, fused_layers, halves
from memtwin.megatron.twin.modules.offload import Group
from memtwin.megatron.twin.routing import Experts
from memtwin.tape.autograd import Tape, Tensor, pass_on, rounded
from memtwin.tape.recompute import checkpoint_without_output

GROUPED_GEMM_STREAMS = 4


def routed_experts(model: Model, experts: Experts) -> Module:
    """Its forward function takes the rows for all local experts, and each row's probability."""
    settings, parallel = model.settings, model.parallel
    apart = parallel.expert > 1 or parallel.expert_tensor != parallel.tensor
    fc1 = linear.parameters(model, settings.hidden_size, experts.width * model.gating, settings.add_bias_linear, apart)
    fc2 = linear.parameters(model, experts.width, settings.hidden_size, settings.add_bias_linear, apart)
    if not (settings.moe_grouped_gemm and model.uses_te):
        prefix = "TE" if model.uses_te else ""
        children = {
            "linear_fc1": linear.plain(model, f"{prefix}ColumnParallelLinear", fc1),
            "linear_fc2": linear.plain(model, f"{prefix}RowParallelLinear", fc2),
        }
        each = module_list([Module("MLP", partial(_expert, model, experts), (), children)] * experts.local)
        return Module("SequentialMLP", partial(_one_by_one, model, experts), (), {"local_experts": each})
    offloads = settings.fine_grained_activation_offloading and "expert_fc1" in (settings.offload_modules or ())
    saves_rows = bool(offloads and model.recipe and model.recipe.name not in ("mxfp8", "nvfp4"))
    saves_original = "moe_act" in model.recomputed
    if settings.use_transformer_engine_op_fuser:
        model, saves_rows, saves_original = model.in_op_fuser, False, False
    children = {
        "linear_fc1": linear.plain(model, "TEColumnParallelGroupedLinear", fc1, saves_rows, model.padded_splits),
        "linear_fc2": linear.plain(model, "TERowParallelGroupedLinear", fc2, saves_original, model.padded_splits),
    }
    if settings.fp8 or settings.fp4 or settings.use_transformer_engine_op_fuser:
        children |= _PADDING
    return Module("TEGroupedMLP", partial(_grouped, model, experts), (), children)


def _weighted_input(tape: Tape, model: Model, rows: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """As in Llama 4, the probabilities may weigh the experts' input. Ones then take their place."""
    if not model.settings.moe_apply_probs_on_input:
        return rows, probs
    ones = tape.new(probs.size)
    ones.edge.requires_grad = False
    product, item = _weighted(tape, model, model.settings.hidden_size, rows, probs, probs_first=True)
    return cast(tape, product, item, model.item), ones


def stashed_bytes(model: Model, factor: float) -> int:
    """What one layer's experts save for `factor` times the mean load: both layers' inputs, and the activation's."""
    experts = model.experts
    assert experts
    inputs = (model.settings.hidden_size + experts.width) * (1 if model.recipe else model.item)
    rows = experts.tokens * model.parallel.expert_tensor * experts.topk * factor
    return int(rows) * (inputs + experts.width * model.gating * model.item)


def _one_by_one(model: Model, experts: Experts, tape: Tape, self: Module, rows: Tensor, probs: Tensor) -> Tensor:
    rows, probs = _weighted_input(tape, model, rows, probs)
    if experts.local == 1:
        return _padded_expert(tape, model, self, 0, rows, probs)[0]
    is_padded = rows.size != experts.rows * model.settings.hidden_size * model.item
    splits = model.padded_splits if is_padded else experts.splits
    total = sum(splits)
    shares = [[Tensor(x.storage, x.size // total * split) for split in splits] for x in (rows, probs)]
    for parts, whole in zip(shares, (rows, probs), strict=True):
        tape.record(parts, (whole,), (), None)
    outputs = []
    for index, share in enumerate(zip(*shares, strict=True)):
        output, _until_the_next = _padded_expert(tape, model, self, index, *share)
        outputs.append(output)
    del output
    return tape.op(rows.size, *outputs, backward=lambda grads, _: grads * experts.local)


def _padded(tape: Tape, _: Module | None, x: Tensor, rows: int, new_rows: int) -> Tensor:
    return x if rows == new_rows else tape.op(x.size // rows * new_rows, x)


_PADDING = {
    "quantization_padding": Module("Fp8Padding", _padded),
    "quantization_unpadding": Module("Fp8Unpadding", _padded),
}


def _grouped(model: Model, experts: Experts, tape: Tape, self: Module, rows: Tensor, probs: Tensor) -> Tensor:
    tape.keep("grouped GEMM", GROUPED_GEMM_STREAMS * rounded(model.rules.te_workspace))
    given, wanted = rows.size // model.item // model.settings.hidden_size, sum(model.padded_splits)
    if given == wanted:
        return _grouped_layers(tape, model, experts, self, rows, probs, [])
    rows, probs = (self.call(tape, "quantization_padding", x, given, wanted) for x in (rows, probs))
    inner: list[Tensor] = []
    output = _grouped_layers(tape, model, experts, self, rows, probs, inner)
    if model.rules.moe_releases_early:
        inner.clear()
    return self.call(tape, "quantization_unpadding", output, wanted, given)


def _grouped_layers(
    tape: Tape, model: Model, experts: Experts, mlp: Module, rows: Tensor, probs: Tensor, inner: list[Tensor]
) -> Tensor:
    """The results of the first layer and of the activation go into `inner`."""
    channels, activate = model.settings.hidden_size, partial(_weighted_activation, tape, model, experts)
    if model.settings.use_transformer_engine_op_fuser:
        return fused_layers(tape, model, mlp, rows, probs)
    rows, probs = _weighted_input(tape, model, rows, probs)
    group = Group(tape, model, "expert_fc1")
    x = mlp.call(tape, "linear_fc1", rows)
    joins = model.rules.expert_offloads_join and "moe_act" in (model.settings.offload_modules or ())
    first = group
    first.commit(*([] if joins else [rows]))
    group = Group(tape, model, "moe_act")
    if "moe_act" in model.recomputed:
        activated, discard = checkpoint_without_output(tape, activate, x, probs)
    else:
        activated, discard = activate(x, probs), None
    group.end()
    inner += x, *activated
    output = mlp.call(tape, "linear_fc2", *activated)
    output = discard(output) if discard else output
    group.commit(x)
    first.empty(rows)
    if not model.settings.add_bias_linear:
        return output
    # Each expert's bias is weighted by the probabilities, in their dtype.
    item = _product_item(model, probs, output, channels)
    size, wide = output.size, output.size // model.item * item

    def backward(*_: list[Any]) -> Sequence[Any]:
        # A lone expert's gradient needs no joining, and comes first.
        grad = tape.storage(size) if experts.local == 1 else None
        tape.scratch(*[wide // experts.local] * 2)
        return (grad or tape.storage(size),)

    joined = tape.copy(tape.op(wide, output, backward=backward))
    return cast(tape, joined, item, model.item)


def _padded_expert(
    tape: Tape, model: Model, mlp: Module, index: int, rows: Tensor, probs: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Its output, and its padded inputs."""
    given, wanted = rows.size // model.item // model.settings.hidden_size, model.padded_splits[index]
    if not given:
        wanted = 0
    padded = [_padded(tape, None, x, given, wanted) for x in (rows, probs)]
    output = mlp.call_item(tape, "local_experts", index, *padded)
    if given == wanted:
        return output, padded
    trimmed = Tensor(output.storage, rows.size)
    tape.record((trimmed,), (output,), (), None)
    return trimmed, padded


def _expert(model: Model, experts: Experts, tape: Tape, self: Module, rows: Tensor, probs: Tensor) -> Tensor:
    channels, has_bias = model.settings.hidden_size, model.settings.add_bias_linear
    x = self.call(tape, "linear_fc1", rows)
    x = tape.copy(x) if has_bias else x
    if model.fuses_activation:
        (x,) = _weighted_activation(tape, model, experts, x, probs)
    else:
        x = activation(tape, model, x)
        x, item = _weighted(tape, model, experts.width, x, probs)
        x = cast(tape, x, item, model.item)
    output = self.call(tape, "linear_fc2", x)
    if has_bias:
        wide = output.size // model.item * _product_item(model, probs, output, channels)
        tape.scratch(wide)
        tape.before_backward(partial(tape.scratch, wide, wide, 0 if wide == output.size else wide))
    return output


def _product_item(model: Model, probs: Tensor, rows: Tensor, channels: int) -> int:
    """Bytes of an element of `rows * probs`. DeepEP and HybridEP make the probabilities fp32."""
    return max(model.item, probs.size * channels * model.item // max(rows.size, 1))


def _weighted_activation(tape: Tape, model: Model, experts: Experts, x: Tensor, probs: Tensor) -> Sequence[Tensor]:
    settings = model.settings
    if model.fuses_activation and settings.quick_geglu and settings.activation_func_clamp_value is not None:
        # Its fusion leaves the clamps out.
        x = tape.op(x.size, *halves(tape, x, clamps=True), backward=pass_on)
    is_fused_relu = settings.squared_relu and settings.use_fused_weighted_squared_relu and settings.moe_grouped_gemm
    if model.fuses_activation or is_fused_relu:
        return (tape.op(x.size // model.gating, x, probs, saves=(x, probs)),)
    x = activation(tape, model, x)
    x, item = _weighted(tape, model, experts.width, x, probs)
    return (cast(tape, x, item, model.item),)


def _weighted(
    tape: Tape, model: Model, channels: int, x: Tensor, probs: Tensor, probs_first: bool = False
) -> tuple[Tensor, int]:
    """The product with the probabilities, and the bytes of its elements."""
    size, probs_size, item = x.size, probs.size, _product_item(model, probs, x, channels)
    product, probs_edge = size // model.item * item, probs.edge

    def backward(*_: list[Any]) -> Sequence[Any]:
        # Both factors first get a gradient of the product's shape and dtype.
        _for_probs, grad = tape.storage(product if probs_edge.requires_grad else 0), tape.storage(product)
        if probs_first:
            del _for_probs
        return grad if product == size else tape.storage(size), tape.storage(probs_size)

    return tape.op(product, x, probs, saves=(probs.edge.requires_grad and x, probs), backward=backward), item
