"""The layers and ops that the families share."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import Storage, Tape, Tensor, pass_on, rounded
from memtwin.tape.recompute import checkpoint

Layer = Callable[..., Any]
"""Takes the `Pass`, its module and its inputs."""


class Pass:
    """One micro-batch through one rank's model."""

    def __init__(self, tape: Tape, job: DeepSpeedJob, folds: bool) -> None:
        self.tape, self.job, self.model, self.folds = tape, job, job.model, folds
        self.item, self.batch, self.length = job.item, job.micro_batch_size, job.seq_length
        self.tokens, self.before_head = self.batch * self.length, 0
        self.gradients: list[tuple[int, int]] = []
        """For each moment when DeepSpeed is handed weight gradients: the place in the log, and their elements."""
        self.tied: list[Storage] = []  # A tied head's gradient, which waits for the embedding's.

    def call[T](self, module: Module, layer: Callable[..., T], *inputs: Any) -> T:
        return self.tape.call(module.name, lambda _: layer(self, module, *inputs))

    def weighted(self, module: Module, size: int, *inputs: Tensor, saves: Sequence[Any] = ()) -> Tensor:
        """An op whose backward also makes the gradients of the module's parameters."""
        tape, sizes = self.tape, [tensor.size for tensor in inputs]

        def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
            made = [tape.storage(size) for size in sizes]
            weight = tape.storage(prod(module.shapes[0]) * self.item)
            if module.tied:
                self.tied.append(weight)
            elif len(module.shapes[0]) == 3:
                # The gradient of packed experts comes out transposed, and is copied.
                tape.scratch(weight.bytes)
            elif self.tied and "Embedding" in module.type and module.name != "wpe":
                grads.clear()
                tape.scratch(weight.bytes)
                self.tied.clear()
            return [*made, weight]

        tape.before_backward(lambda: self.gradients.append((len(tape.log), sum(module.own))))
        return tape.op(size, *inputs, saves=saves, backward=backward)

    def views(self, whole: Tensor, *sizes: int) -> list[Tensor]:
        parts = [Tensor(whole.storage, size) for size in sizes]
        self.tape.record(parts, (whole,), (), None)
        return parts

    def add(self, one: Tensor, other: Tensor) -> Tensor:
        return self.tape.op(one.size, one, other, backward=pass_on)

    def times(self, one: Tensor, other: Tensor) -> Tensor:
        return self.tape.op(one.size, one, other, saves=(one, other))

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor if self.item == 4 else self.tape.op(2 * tensor.size, tensor)

    def narrow(self, tensor: Tensor) -> Tensor:
        return tensor if self.item == 4 else self.tape.op(tensor.size // 2, tensor)

    def kept(self, size: int, source: Tensor) -> Tensor:
        """An op that saves its own output, as softmax does."""
        output = self.tape.new(size)
        self.tape.record((output,), (source,), (output,), None)
        return output

    def softmax(self, scores: Tensor) -> Tensor:
        """In fp32, and back."""
        return self.narrow(self.kept(scores.size * 4 // self.item, self.widen(scores)))

    def dropout(self, tensor: Tensor, key: str, default: float = 0) -> Tensor:
        """A GPU's kernel keeps a mask of one byte an element."""
        if not self.model.config.number(key, default):
            return tensor
        return self.tape.op(tensor.size, tensor, saves=(self.tape.new(tensor.size // self.item),))

    def stack(self, layers: Module, layer: Layer, carried: list[Tensor], *shared: Any) -> None:
        """Run a list of layers on the one tensor in `carried`, which is replaced as the real loop's variable is."""
        tape, parent = self.tape, self.tape.path
        tape.move_to((*parent, layers.name))
        for module in layers.children:
            names = module.names()
            # The first and the last layer can differ from those between.
            left_out = max(len(names) - 3, 0) * self.folds
            for index, name in enumerate([names[0], *names[1 + left_out :]]):
                self._repeat(module._replace(name=name), layer, carried, shared, left_out * (index == 1))
        tape.move_to(parent)

    def _repeat(self, module: Module, layer: Layer, carried: list[Tensor], shared: Sequence[Any], more: int) -> None:
        """Run one layer, and play it again for `more` like layers before it.

        `tape.folding` keeps only a block's peak. ZeRO's buckets fill across layers, so here every moment is needed.
        """
        tape, start, begun = self.tape, len(self.tape.log), list[int]()

        def replay() -> None:
            stretch, gradients = tape.log[begun[0] :], self.gradients[begun[1] :]
            for count in range(1, more + 1):
                self.gradients += [(place + count * len(stretch), elements) for place, elements in gradients]
            tape.log += stretch * more

        tape.log.append(0)
        tape.before_backward(replay)
        run = partial(self._checkpointed, layer) if self.job.checkpointing else layer
        carried[0] = self.call(module, run, carried[0], *shared)
        tape.before_backward(lambda: begun.extend((len(tape.log), len(self.gradients))))
        tape.log[start] = more * sum(tape.log[start:])

    def _checkpointed(self, layer: Layer, _: "Pass", module: Module, hidden: Tensor, *shared: Any) -> Tensor:
        return checkpoint(self.tape, lambda again: layer(self, module, again, *shared), hidden)


def linear(run: Pass, module: Module, source: Tensor, tokens: int | None = None) -> Tensor:
    tape, tokens = run.tape, run.tokens if tokens is None else tokens
    outputs, inputs = reversed(module.shapes[0]) if module.type == "Conv1D" else module.shapes[0]
    if module.type == "LinearAllreduceWithReplicatedInput":
        source = tape.op(tokens * inputs * run.item, source)
    output = run.weighted(module, tokens * outputs * run.item, source, saves=(source,))
    if len(module.shapes) > 1 and module.type not in ("Linear", "Conv1D"):
        # DeepSpeed's and Falcon's layers add the bias in an op of its own.
        output = tape.copy(output)
    return gathered(run, output, module.gathers) if module.gathers else output


def layer_norm(run: Pass, module: Module, source: Tensor) -> Tensor:
    statistics = run.tape.new(4 * run.tokens), run.tape.new(4 * run.tokens)
    return run.weighted(module, source.size, source, saves=(source, *statistics))


def gathered(run: Pass, shard: Tensor, widths: Sequence[int]) -> Tensor:
    row = run.tokens * run.item
    _padded = run.tape.storage(row * max(widths) * (shard.size < row * max(widths)))
    _buffer = run.tape.storage(row * max(widths) * len(widths))
    return run.tape.op(row * sum(widths), shard)


def embedding(run: Pass, module: Module) -> Tensor:
    tape, size = run.tape, run.tokens * module.shapes[0][1] * run.item
    if module.type == "VocabParallelEmbedding":
        elsewhere, local = tape.new(run.tokens), tape.new(8 * run.tokens)
        return tape.op(size, run.weighted(module, size, saves=(local,)), saves=(elsewhere,))
    output = run.weighted(module, size)
    if module.type == "HiddenParallelEmbedding":
        return tape.op(run.tokens * run.model.hidden * run.item, output)
    return output


def head_and_loss(run: Pass, head: Module, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """The loss, and the logits, which live until the model's output is dropped."""
    tape = run.tape
    logits = run.call(head, linear, hidden)
    if head.type == "VocabParallelLinear":
        return _split_loss(run, logits), logits
    wide = run.widen(logits)
    padded = tape.new(8 * run.batch * (run.length + 1))
    labels = tape.new(8 * run.tokens) if run.batch > 1 else padded
    return tape.op(4, run.kept(wide.size, wide), saves=(labels, tape.new(4))), logits


def _split_loss(run: Pass, logits: Tensor) -> Tensor:
    """DeepSpeed's cross-entropy over a split vocabulary. It drops the last position first."""
    tape, tokens = run.tape, run.batch * (run.length - 1)
    size = logits.size // run.tokens * tokens
    shifted = tape.op(size, logits) if run.batch > 1 else logits
    wide = size * 4 // run.item
    _widened = tape.storage(wide * (run.item != 4))
    centred = tape.storage(wide)
    saves = [tape.new(wide)]
    del centred
    saves += [tape.new(width * tokens) for width in (4, 8, 1, 1)]

    def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        gradient = tape.storage(wide)
        return [gradient if run.item == 4 else tape.storage(size)]

    return tape.op(4, shifted, saves=[*saves, tape.new(4)], backward=backward)


def gated(run: Pass, gate: Tensor, act_fn: Module) -> Tensor:
    return run.call(act_fn, lambda *_: run.tape.op(gate.size, gate, saves=(gate,)))


def inputs_bytes(job: DeepSpeedJob) -> int:
    """The token ids, which are also the labels, and the attention mask."""
    return 2 * rounded(8 * job.micro_batch_size * job.seq_length)
