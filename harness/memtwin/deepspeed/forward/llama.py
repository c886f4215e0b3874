"""Llama, Mistral, Qwen and Mixtral."""

from memtwin.deepspeed.forward.experts import sparse_block
from memtwin.deepspeed.forward.ops import Pass, embedding, gated, linear
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import Tensor

Angles = tuple[Tensor, Tensor]


def body(run: Pass, module: Module) -> Tensor:
    words, layers, norm, rotary = module.children
    carried = [run.call(words, embedding)]
    _embedded, positions = carried[0], run.tape.new(8 * run.length)
    mask = run.tape.new(run.tokens * run.length * run.item * (run.job.attention == "eager"))
    angles = run.call(rotary, rotary_angles)
    if run.job.checkpointing:
        # Each layer's replay holds on to its other arguments.
        run.tape.record((), (), (positions, mask, *angles), None)
    run.stack(layers, _layer, carried, angles)
    return run.call(norm, _rms_norm, carried[0])


def rotary_angles(run: Pass, module: Module) -> Angles:
    size = run.length * run.model.head_size
    _angles = run.tape.storage(2 * size), run.tape.storage(4 * size)
    unscaled = run.tape.storage(4 * size)
    wide = run.tape.new(4 * size), run.tape.new(4 * size)
    del unscaled
    return wide if run.item == 4 else (run.tape.new(2 * size), run.tape.new(2 * size))


def _layer(run: Pass, module: Module, hidden: Tensor, angles: Angles) -> Tensor:
    attention, mlp, first_norm, second_norm = module.children
    attended, _weights = run.call(attention, _attention, run.call(first_norm, _rms_norm, hidden), angles)
    hidden = run.add(hidden, attended)
    del attended
    block = sparse_block if mlp.type == "MixtralSparseMoeBlock" else _mlp
    return run.add(hidden, run.call(mlp, block, run.call(second_norm, _rms_norm, hidden)))


def _rms_norm(run: Pass, module: Module, source: Tensor) -> Tensor:
    tape, wide = run.tape, run.widen(source)
    rows = wide.size // module.shapes[0][0]
    variance = tape.op(rows, tape.op(wide.size, wide, saves=(wide,)))
    wide = run.times(wide, run.kept(rows, tape.copy(variance)))
    normed = run.narrow(wide)
    return run.weighted(module, source.size, normed, saves=(normed,))


def _mlp(run: Pass, module: Module, source: Tensor) -> Tensor:
    gate, up, down, act_fn = module.children
    product = run.times(gated(run, run.call(gate, linear, source), act_fn), run.call(up, linear, source))
    return run.call(down, linear, product)


def _attention(run: Pass, module: Module, source: Tensor, angles: Angles) -> tuple[Tensor, Tensor | None]:
    q_proj, k_proj, v_proj, o_proj, *norms = module.children
    query, key, value = (run.call(part, linear, source) for part in (q_proj, k_proj, v_proj))
    if norms:
        query, key = run.call(norms[0], _rms_norm, query), run.call(norms[1], _rms_norm, key)
    query, key = rotated(run, query, angles), rotated(run, key, angles)
    context, weights = attend(run, query, key, value)
    return run.call(o_proj, linear, context), weights


def attend(run: Pass, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor | None]:
    tape, heads = run.tape, query.size // (run.tokens * run.model.head_size * run.item)
    if run.job.attention == "eager":
        return _eager(run, query, key, value, heads)
    context = tape.new(query.size)
    tape.record((context,), (query, key, value), (query, key, value, context, tape.new(4 * run.tokens * heads)), None)
    return context, None


def rotated(run: Pass, tensor: Tensor, angles: Angles) -> Tensor:
    tape, (cosines, sines) = run.tape, angles
    first = tape.op(tensor.size, tensor, saves=(cosines,))
    second = tape.op(tensor.size, tape.op(tensor.size, tape.op(tensor.size // 2, tensor), tensor), saves=(sines,))
    return run.add(first, second)


def _eager(run: Pass, query: Tensor, key: Tensor, value: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    tape, size = run.tape, query.size
    # A batched product needs heads and sequences in one dimension, which takes a copy unless one of them is 1.
    interleaved = run.batch > 1 and heads > 1
    if interleaved or (key.size < size and key.size > run.tokens * run.model.head_size * run.item):
        key, value = tape.op(size, key), tape.op(size, value)
    query = tape.copy(query) if interleaved else query
    scores = tape.op(run.tokens * heads * run.length * run.item, query, key, saves=(query, key))
    scores = tape.op(scores.size, scores)
    scores = tape.copy(scores)
    weights = run.dropout(run.softmax(scores), "attention_dropout")
    del scores
    return tape.copy(tape.op(size, weights, value, saves=(weights, value))), weights
