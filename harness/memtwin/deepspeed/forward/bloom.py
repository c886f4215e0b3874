"""BLOOM, whose attention is always unfused."""

from collections.abc import Sequence
from typing import Any

from memtwin.deepspeed.forward.ops import Pass, embedding, layer_norm, linear
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import Tensor


def body(run: Pass, module: Module) -> Tensor:
    words, first_norm, blocks, last_norm = module.children
    embedded = run.call(words, embedding)
    carried = [run.call(first_norm, layer_norm, embedded)]
    heads = blocks.children[0].child("self_attention").child("dense").shapes[0][1] // run.model.head_size
    alibi, mask = (run.tape.new(run.tokens * width * run.item) for width in (heads, run.length))
    if run.job.checkpointing:
        # Each block's replay holds on to its other arguments.
        positions = run.tape.new(8 * run.length * (not run.model.transformers_5))
        run.tape.record((), (), (alibi, mask, positions), None)
    run.stack(blocks, _block, carried)
    return run.call(last_norm, layer_norm, carried[0])


def _block(run: Pass, module: Module, hidden: Tensor) -> Tensor:
    first_norm, attention, second_norm, mlp = module.children
    after_norm = run.model.config.switch("apply_residual_connection_post_layernorm")
    normed = run.call(first_norm, layer_norm, hidden)
    hidden, _weights = run.call(attention, _attention, normed, normed if after_norm else hidden)
    normed = run.call(second_norm, layer_norm, hidden)
    return run.call(mlp, _mlp, normed, normed if after_norm else hidden)


def _attention(run: Pass, module: Module, source: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    tape, (query_key_value, dense, dropout) = run.tape, module.children
    fused = run.call(query_key_value, linear, source)
    size, heads = fused.size // 3, query_key_value.shapes[0][0] // (3 * run.model.head_size)
    is_copied = run.batch > 1 and heads > 1
    query, key, value = (tape.op(size, fused) if is_copied else run.views(fused, size)[0] for _ in range(3))
    scores = tape.op(run.tokens * heads * run.length * run.item, query, key, saves=(query, key))
    masked = tape.copy(scores)
    weights = run.softmax(masked)
    weights = run.call(dropout, lambda *_: run.dropout(weights, "attention_dropout"))
    context = tape.op(size, weights, value, saves=(weights, value))
    context = tape.copy(context) if heads > 1 else context
    return run.add(residual, run.dropout(run.call(dense, linear, context), "hidden_dropout")), weights


def _mlp(run: Pass, module: Module, source: Tensor, residual: Tensor) -> Tensor:
    up, gelu, down = module.children
    output = run.call(down, linear, run.call(gelu, _gelu, run.call(up, linear, source)))
    return run.add(residual, run.dropout(output, "hidden_dropout"))


def _gelu(run: Pass, module: Module, source: Tensor) -> Tensor:
    """One formula in plain ops, each way, with several tensors of the full width alive at once."""
    tape, size = run.tape, source.size

    def backward(grads: list[Any], saved: list[Any]) -> Sequence[Any]:
        tape.scratch(*[size] * 5)
        return [tape.storage(size)]

    tape.scratch(*[size] * 4)
    return tape.op(size, source, saves=(source,), backward=backward)
