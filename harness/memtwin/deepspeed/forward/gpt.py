"""GPT-2 and Falcon, each with one weight for the queries, keys and values."""

from memtwin.deepspeed.forward.llama import Angles, attend, rotary_angles, rotated
from memtwin.deepspeed.forward.ops import Pass, embedding, gated, layer_norm, linear
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import Tensor


def gpt2(run: Pass, module: Module) -> Tensor:
    tape, (words, table, drop, blocks, last_norm) = run.tape, module.children
    embedded, positions = run.call(words, embedding), tape.new(8 * run.length)
    placed = run.call(table, lambda *_: run.weighted(table, embedded.size // run.batch, saves=(positions,)))
    carried = [run.call(drop, _dropout, run.add(embedded, placed), "embd_pdrop")]
    run.stack(blocks, _gpt2_block, carried)
    return run.call(last_norm, layer_norm, carried[0])


def _dropout(run: Pass, module: Module, source: Tensor, key: str) -> Tensor:
    return run.dropout(source, key, 0.1)


def _gpt2_block(run: Pass, module: Module, hidden: Tensor) -> Tensor:
    first_norm, attention, second_norm, mlp = module.children
    attended = run.call(attention, _gpt2_attention, run.call(first_norm, layer_norm, hidden))
    hidden = run.add(attended, hidden)
    return run.add(hidden, run.call(mlp, _gpt2_mlp, run.call(second_norm, layer_norm, hidden)))


def _gpt2_attention(run: Pass, module: Module, source: Tensor) -> Tensor:
    c_attn, c_proj, _, dropout = module.children
    fused = run.call(c_attn, linear, source)
    context, _weights = attend(run, *run.views(fused, *[fused.size // 3] * 3))
    return run.call(dropout, _dropout, run.call(c_proj, linear, context), "resid_pdrop")


def _gpt2_mlp(run: Pass, module: Module, source: Tensor) -> Tensor:
    up, down, act, dropout = module.children
    activated = run.call(act, _gelu_new, run.call(up, linear, source))
    return run.call(dropout, _dropout, run.call(down, linear, activated), "resid_pdrop")


def _gelu_new(run: Pass, module: Module, source: Tensor) -> Tensor:
    """The tanh formula in plain ops."""
    tape, size = run.tape, source.size
    half = tape.op(size, source)
    tanh = run.kept(size, tape.op(size, run.add(source, tape.op(size, tape.op(size, source, saves=(source,))))))
    return run.times(half, tape.copy(tanh))


def falcon(run: Pass, module: Module) -> Tensor:
    words, blocks, last_norm, rotary = module.children
    carried = [run.call(words, embedding)]
    _mask = run.tape.new(run.tokens * run.length * run.model.transformers_5)
    _embedded, positions, angles = carried[0], run.tape.new(8 * run.length), run.call(rotary, rotary_angles)
    if run.job.checkpointing:
        run.tape.record((), (), (positions, *angles), None)
    run.stack(blocks, _falcon_layer, carried, angles)
    return run.call(last_norm, layer_norm, carried[0])


def _falcon_layer(run: Pass, module: Module, hidden: Tensor, angles: Angles) -> Tensor:
    attention, mlp, *norms = module.children
    if norms[0].name == "post_attention_layernorm":
        attended = run.call(attention, _falcon_attention, run.call(norms[1], layer_norm, hidden), angles)
        hidden = run.add(run.dropout(attended, "attention_dropout"), hidden)
        output = run.call(mlp, _falcon_mlp, run.call(norms[0], layer_norm, hidden))
    else:
        normed = [run.call(norm, layer_norm, hidden) for norm in norms]
        attended = run.call(attention, _falcon_attention, normed[0], angles)
        output = run.add(run.call(mlp, _falcon_mlp, normed[-1]), attended)
    return run.add(run.dropout(output, "hidden_dropout"), hidden)


def _falcon_attention(run: Pass, module: Module, source: Tensor, angles: Angles) -> Tensor:
    query_key_value, dense, *_ = module.children
    fused, queries = run.call(query_key_value, linear, source), run.tokens * dense.shapes[0][1] * run.item
    query, key, value = run.views(fused, queries, *[max(fused.size - queries, 0) // 2] * 2)
    query, key = rotated(run, query, angles), rotated(run, key, angles)
    if 1 < run.model.kv_heads < run.model.heads:
        # Each is copied for every head of its group. transformers 4 first picks it out by a list of one index.
        _once, index = key, 0 if run.model.transformers_5 else 8
        key, value = (run.tape.op(queries, part, saves=(run.tape.new(index),)) for part in (key, value))
    if run.model.transformers_5:
        # Falcon hands SDPA its causal mask, which that converts and keeps.
        run.tape.record((), (), (run.tape.new(run.tokens * run.length * run.item),), None)
    context, _weights = attend(run, query, key, value)
    return run.call(dense, linear, context)


def _falcon_mlp(run: Pass, module: Module, source: Tensor) -> Tensor:
    up, act, down = module.children
    return run.call(down, linear, gated(run, run.call(up, linear, source), act))
