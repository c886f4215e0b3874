"""Mixtral's experts, as transformers 5 groups them and as transformers 4 loops over them."""

from memtwin.deepspeed.forward.ops import Pass, gated, linear
from memtwin.deepspeed.tree import Module
from memtwin.tape.autograd import Tensor


def sparse_block(run: Pass, module: Module, source: Tensor) -> Tensor:
    gate, experts = module.children
    routed = run.tokens * run.model.config.count("num_experts_per_tok", 2)
    if run.model.config.number("router_jitter_noise", 0):
        run.tape.record((), (), (run.tape.new(source.size),), None)
    if not run.model.transformers_5:
        return _looped(run, experts, source, run.narrow(_choose(run, run.call(gate, linear, source), routed)), routed)
    weights = run.call(gate, lambda *_: _choose(run, linear(run, gate, source), routed))
    return run.call(experts, _grouped, source, weights, routed)


def _choose(run: Pass, logits: Tensor, routed: int) -> Tensor:
    """Each token's best experts, with weights that add up to 1."""
    tape, wide = run.tape, run.widen(logits)
    chosen, undivided, total = tape.new(8 * routed), tape.new(4 * routed), tape.new(4 * run.tokens)
    return tape.op(4 * routed, run.kept(wide.size, wide), saves=(chosen, undivided, total))


def _grouped(run: Pass, module: Module, source: Tensor, weights: Tensor, routed: int) -> Tensor:
    tape, (gate_up, down) = run.tape, module.shapes
    count, hidden, ffn = down
    order, offsets = tape.new(8 * routed), tape.new(4 * count)
    rows = tape.op(routed * hidden * run.item, source, saves=(tape.new(8 * routed),))
    both = run.weighted(module._replace(shapes=(gate_up,)), 2 * routed * ffn * run.item, rows, saves=(rows, offsets))
    gate, up = run.views(both, both.size // 2, both.size // 2)
    product = run.times(gated(run, gate, module.children[0]), up)
    output = run.weighted(module._replace(shapes=(down,)), rows.size, product, saves=(product, offsets))
    output = tape.op(rows.size, output, saves=(order, output))
    scaled = tape.op(4 * routed * hidden, output, weights, saves=(output, weights))
    return run.narrow(tape.op(4 * run.tokens * hidden, scaled))


def _looped(run: Pass, experts: Module, source: Tensor, weights: Tensor, routed: int) -> Tensor:
    """Tokens are taken to spread evenly; the bytes hardly depend on how they do."""
    tape, parent = run.tape, run.tape.path
    each = [expert._replace(name=name) for expert in experts.children for name in expert.names()]
    output, last = tape.new(source.size), None
    for index, expert in enumerate(each):
        tokens = routed // len(each) + (index < routed % len(each))
        where = tape.new(16 * tokens)
        rows = tape.op(tokens * run.model.hidden * run.item, source, saves=(where,))
        tape.move_to((*parent, experts.name))
        last = run.call(expert, _expert, rows, tokens)
        tape.move_to(parent)
        last = run.times(last, tape.op(tokens * run.item, weights))
        total = Tensor(output.storage, output.size)
        tape.record((total,), (output, last), (last,), lambda grads, saved: [grads[0], tape.storage(saved[0].size)])
        output = total
    return output


def _expert(run: Pass, module: Module, rows: Tensor, tokens: int) -> Tensor:
    w1, w2, w3, act_fn = module.children
    product = run.times(gated(run, run.call(w1, linear, rows, tokens), act_fn), run.call(w3, linear, rows, tokens))
    return run.call(w2, linear, product, tokens)
