"""The feed-forward block."""

from memtwin.megatron.twin.layout import Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.quantized_linear import HeldByFuser
from memtwin.tape.autograd import Storage, Tape, Tensor


def mlp(model: Model, _: Kind) -> Module:
    settings = model.settings

    def forward(tape: Tape, self: Module, hidden: Tensor) -> Tensor:
        x = self.call(tape, "linear_fc1", hidden)
        if settings.add_bias_linear and not model.fuses_activation:
            x = tape.copy(x)
        x = activation(tape, model, x)
        return self.call(tape, "linear_fc2", x)

    def fused(tape: Tape, self: Module, hidden: Tensor) -> Tensor:
        return fused_layers(tape, model, self, hidden)

    # The spec of a model with experts has no fused dense layer, unless it is that of a variant of attention.
    has_fused_spec = settings.experimental_attention_variant or not (model.experts or settings.hybrid_layer_pattern)
    if is_fused := settings.use_transformer_engine_op_fuser and has_fused_spec:
        model = model.in_op_fuser
    children = {
        "linear_fc1": linear.norm_column(model, settings.hidden_size, model.fc1_width, settings.add_bias_linear),
        "linear_fc2": linear.row(model, model.ffn_width),
    }
    return Module("TEFusedMLP", fused, (), children) if is_fused else Module("MLP", forward, (), children)


def fused_layers(tape: Tape, model: Model, mlp: Module, hidden: Tensor, *probs: Tensor) -> Tensor:
    """TE's op fuser runs both layers and the activation as one autograd node."""
    held = tape.state(HeldByFuser)
    saved: list[Tensor | Storage] = []
    tape.before_backward(held.clear)
    tape.before_backward(saved.clear)
    x = mlp.run_inline(tape, "linear_fc1", hidden)
    size = x.size // model.gating
    if model.settings.add_bias_linear and model.item == 4 and not (model.recipe or probs):
        # Only a 16-bit product takes its bias along.
        x = tape.copy(x)
    if model.recipe and not probs:
        # The activation writes its result quantized, which the second layer accounts for.
        tape.scratch(size // model.item)
        activated = Tensor(tape.storage(0), size)
    else:
        activated = tape.new(size)
    tape.record((activated,), (x, *probs), (x, probs), None)
    if probs and not model.recipe and tape.recording:
        # A grouped product does not empty its input once it is done with it.
        saved.append(activated)
    if not model.settings.gradient_accumulation_fusion:
        trained = [each for each in mlp.children["linear_fc2"].all_parameters() if each.requires_grad]
        gradients = sum(each.elements for each in trained) * model.item
        tape.before_backward(lambda: saved.append(tape.storage(gradients)))
    del x
    return tape.holding_gradient(mlp.run_inline(tape, "linear_fc2", activated), held)


def activation(tape: Tape, model: Model, x: Tensor, is_whole: bool = True) -> Tensor:
    settings = model.settings
    if model.fuses_activation:
        return tape.op(x.size // model.gating, x, saves=(x,))
    if model.gating == 2:
        return swiglu(tape, x, is_whole, clamps=is_whole and settings.activation_func_clamp_value is not None)
    return (squared_relu if settings.squared_relu else gelu)(tape, x)


def gelu(tape: Tape, x: Tensor) -> Tensor:
    return tape.op(x.size, x, saves=(x,))


def squared_relu(tape: Tape, x: Tensor) -> Tensor:
    """Compiled, so it saves its input and its backward is one kernel."""
    return tape.op(x.size, x, saves=(x,))


def halves(tape: Tape, x: Tensor, clamps: bool) -> list[Tensor]:
    half = x.size // 2
    parts = [Tensor(x.storage, half, strided=True) for _ in range(2)]
    tape.record(parts, (x,), (), None)
    return [tape.op(half, part, saves=(part,)) for part in parts] if clamps else parts


def swiglu(tape: Tape, x: Tensor, adds_offset: bool, clamps: bool) -> Tensor:
    """Or quick GeGLU, which saves the same."""
    half, (gate, value) = x.size // 2, halves(tape, x, clamps)
    opened = tape.op(half, gate, saves=(gate,))
    # Megatron adds an offset to the linear half even when it is 0.
    shifted = tape.copy(value) if adds_offset else value
    return tape.op(half, opened, shifted, saves=(opened, shifted))
