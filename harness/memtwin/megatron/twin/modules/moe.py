"""A mixture-of-experts layer, with its four ways to bring tokens to their experts and back."""

from functools import partial

from memtwin.megatron.twin.layout import Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module
from memtwin.megatron.twin.modules import linear, schedule_nodes
from memtwin.megatron.twin.modules.basic import cast
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES
from memtwin.megatron.twin.modules.experts import routed_experts, stashed_bytes
from memtwin.megatron.twin.modules.graphs import graphs_router, replayed
from memtwin.megatron.twin.modules.permutation import permute, unpermute
from memtwin.megatron.twin.modules.router import gives_indices, router
from memtwin.megatron.twin.modules.shared_expert import OverlappedSharedExpert, shared_expert
from memtwin.megatron.twin.routing import Experts
from memtwin.tape.autograd import Storage, Tape, Tensor, pass_on
from memtwin.tape.recompute import checkpoint


def moe(model: Model, _: Kind) -> Module:
    experts = model.experts
    assert experts

    def forward(tape: Tape, self: Module, hidden: Tensor) -> Tensor:
        run = partial(_forward, tape, routed, experts, self)
        return checkpoint(tape, run, hidden) if "moe" in model.recomputed else run(hidden)

    settings, routed, children = model.settings, model, {"router": router(model, experts)}
    if latent := settings.moe_latent_size:
        # Tokens travel, and experts work, at the latent width.
        routed, wide = model.with_settings(hidden_size=latent), settings.hidden_size
        in_te = model.with_settings(transformer_impl="transformer_engine")
        for name, shape in (("fc1_latent_proj", (wide, latent)), ("fc2_latent_proj", (latent, wide))):
            children[name] = linear.plain(in_te, "TELinear", linear.parameters(model, *shape, settings.add_bias_linear))
    children["experts"] = routed_experts(routed, experts)
    if settings.moe_shared_expert_intermediate_size:
        children["shared_experts"] = shared_expert(model)
    return Module("MoELayer", forward, (), children)


def _forward(tape: Tape, model: Model, experts: Experts, moe: Module, hidden: Tensor) -> Tensor:
    settings, shared = model.settings, None
    if "shared_experts" in moe.children and not settings.moe_shared_expert_overlap:
        run = partial(moe.call, tape, "shared_experts")
        run = partial(checkpoint, tape, run) if "shared_experts" in model.recomputed else run
        shared = replayed(tape, run, hidden) if graphs_router(model) else run(hidden)
    kind = settings.moe_token_dispatcher_type
    dispatcher = _DISPATCHERS.get(settings.moe_flex_dispatcher_backend if kind == "flex" else kind, _deep_ep)
    choices: list[Storage] = []
    if graphs_router(model):
        size = experts.tokens * experts.total * experts.score_item
        probs, choices = [replayed(tape, lambda x: moe.call(tape, "router", x, []), hidden, size)], [tape.storage(0)]
    else:
        probs = [moe.call(tape, "router", hidden, choices)]
    tokens = [moe.call(tape, "fc1_latent_proj", hidden) if settings.moe_latent_size else hidden]
    output, _variables = dispatcher(tape, model, experts, moe, tokens.pop(), probs.pop(), choices.pop())
    if settings.moe_latent_size:
        # A variable holds what the dispatcher combined. All-to-all has since put that in order, as a new tensor.
        _combined = output if kind != "alltoall" else None
        output = moe.call(tape, "fc2_latent_proj", output)
    if not shared:
        return output
    return tape.op(output.size, output, schedule_nodes.carried(tape, model, shared), backward=pass_on)


Result = tuple[Tensor, object]
"""A dispatcher's output, and whatever the layer's variables hold until it returns."""


def _quantizes(model: Model) -> bool:
    """Whether the job does, whatever this layer does."""
    return bool(model.settings.fp8 or model.settings.fp4)


def _moved(tape: Tape, x: Tensor, size: int, ranks: int) -> Tensor:
    """A collective between so many ranks."""
    return tape.op(size, x) if ranks > 1 else x


def _summed(tape: Tape, model: Model, experts: Experts, x: Tensor, ranks: int) -> Tensor:
    """A reduce-scatter, which Megatron does in the router's dtype."""
    if ranks == 1:
        return x
    wide = cast(tape, x, model.item, experts.score_item)
    wide = tape.op(wide.size // ranks, wide)
    return cast(tape, wide, experts.score_item, model.item)


def _all_gather(
    tape: Tape, model: Model, experts: Experts, moe: Module, hidden: Tensor, probs: Tensor, choices: Storage
) -> Result:
    """Every rank gets all tokens of its group, in Megatron's global buffer, and picks out its own."""
    ranks, everyone, sent_probs = experts.senders, hidden, probs
    cells = ranks * experts.tokens * experts.local
    if ranks > 1:
        probs = tape.op(probs.size * ranks, probs)
        tape.keep("global buffer", hidden.size * ranks)
        everyone = Tensor(tape.storage(0), hidden.size * ranks)
        tape.record((everyone,), (hidden,), (), None)
    own_choices = tape.storage(cells) if ranks > 1 else choices
    tape.remember(with_graph=True)
    rows, _, mapping = permute(tape, model, everyone, None, experts.local, experts.rows)
    # Picking the probabilities saves transposed copies of all those for this rank's experts, and of their mask.
    mask = tape.storage(cells) if experts.local > 1 else own_choices
    row_probs = tape.op(
        experts.rows * experts.score_item, probs, saves=(tape.storage(cells * experts.score_item), mask)
    )
    tape.remember(own_choices, mapping, row_probs.storage)
    results = moe.call(tape, "experts", rows, row_probs)
    output = unpermute(tape, model, results, mapping, everyone.size)
    held = hidden, sent_probs, None if model.rules.moe_releases_early else probs
    del rows, results, probs
    return _summed(tape, model, experts, output, ranks), held


def _all_to_all(
    tape: Tape, model: Model, experts: Experts, moe: Module, hidden: Tensor, probs: Tensor, choices: Storage
) -> Result:
    """Tokens are sorted by expert, sent between expert ranks, and gathered between their tensor ranks."""
    parallel, padded = model.parallel, model.settings.moe_pad_expert_input_to_capacity
    row, own_rows = model.settings.hidden_size * model.item, experts.rows // parallel.expert_tensor
    shared = OverlappedSharedExpert(tape, model, moe)
    shared.gather(hidden)
    if model.settings.moe_router_padding_for_quantization:
        # The dispatcher keeps a padded copy of the router's choices.
        choices = tape.storage(choices.bytes)
    sent, sent_probs, mapping = permute(tape, model, hidden, probs, experts.total, experts.sent, padded)
    assert sent_probs
    size = hidden.size
    del hidden
    tape.remember(choices, mapping)
    if not model.rules.moe_releases_early:
        tape.remember(probs.storage, with_graph=True)
    sent = schedule_nodes.begin(tape, model, "dispatch", sent, frees_input=True)
    received = [_moved(tape, sent, own_rows * row, parallel.expert)]
    shared.first_half()
    received.append(_moved(tape, sent_probs, own_rows * experts.score_item, parallel.expert))
    received[0] = schedule_nodes.begin(tape, model, "mlp", received[0], experts.local > 1 or _quantizes(model))
    output = _on_own_experts(tape, model, experts, moe, *received)
    output = schedule_nodes.begin(tape, model, "combine", output, frees_input=True)
    if model.rules.moe_releases_early:
        received.clear()
    output, results = _moved(tape, output, sent.size, parallel.expert), output
    shared.second_half()
    del results
    return shared.add_to(unpermute(tape, model, output, mapping, size)), (sent, received, output)


def _on_own_experts(tape: Tape, model: Model, experts: Experts, moe: Module, rows: Tensor, probs: Tensor) -> Tensor:
    settings, ranks = model.settings, model.parallel.expert_tensor
    padded = settings.moe_pad_expert_input_to_capacity

    def reordered(*tensors: Tensor) -> list[Tensor]:
        """From an order by sender to one by expert, or back."""
        if experts.local == 1 or (padded and experts.senders == 1):
            return list(tensors)
        order = tape.storage(4 * experts.rows * (settings.moe_permute_fusion and not padded))
        return [tape.op(x.size, x, saves=(order,)) for x in tensors]

    rows, probs = reordered(*(_moved(tape, x, x.size * ranks, ranks) for x in (rows, probs)))
    results = moe.call(tape, "experts", rows, probs)
    return _summed(tape, model, experts, reordered(results)[0], ranks)


def _deep_ep(
    tape: Tape, model: Model, experts: Experts, moe: Module, hidden: Tensor, probs: Tensor, choices: Storage
) -> Result:
    """A token travels once to each rank that wants it, and is copied for that rank's experts there."""
    settings, tokens, distinct = model.settings, experts.tokens, experts.distinct
    topk, cells = experts.topk * model.parallel.expert_tensor, experts.distinct * experts.local
    indices = tape.storage(INDEX_BYTES * tokens * topk)
    # Indices are made safe before they pick the probabilities, which saves them with a mask.
    picking = (tape.storage(indices.bytes), tape.storage(tokens * topk)) if gives_indices(model) else (indices,)
    chosen_probs = tape.op(4 * tokens * topk, probs, saves=picking)
    if settings.moe_expert_capacity_factor is not None:
        indices = tape.storage(indices.bytes)
    tape.remember(indices, chosen_probs.storage, with_graph=True)

    hidden = schedule_nodes.begin(tape, model, "dispatch", hidden)
    tables = [tape.storage(size) for size in (4 * distinct, 4 * tokens * experts.senders, tokens * experts.senders)]
    received, received_probs = tape.new(hidden.size // tokens * distinct), tape.new(4 * distinct * topk)
    tape.record((received, received_probs), (hidden, chosen_probs), tables, None)
    _received_indices = tape.storage(INDEX_BYTES * distinct * topk)
    shared = OverlappedSharedExpert(tape, model, moe)
    shared.gather(hidden)
    shared.first_half()

    received = schedule_nodes.begin(tape, model, "mlp", received, frees_input=True)
    if settings.enable_experimental and settings.moe_permute_fusion:
        spreading = [4 * cells]
    else:
        spreading = [distinct * topk, INDEX_BYTES * experts.rows, INDEX_BYTES * experts.rows]
    # TE's fused permutation also pads each expert's rows for a quantized GEMM.
    pads = settings.moe_permute_fusion or settings.moe_router_padding_for_quantization
    count = sum(model.padded_splits) if pads else experts.rows
    own_probs = tape.op(4 * cells, received_probs, saves=[tape.storage(size) for size in spreading])
    rows, row_probs, mapping = permute(tape, model, received, own_probs, experts.local, count)
    assert row_probs
    tape.remember(tape.storage(cells), mapping)
    results = moe.call(tape, "experts", rows, cast(tape, row_probs, 4, max(experts.score_item, 4)))
    output = unpermute(tape, model, results, mapping, received.size)
    del rows, results
    output = schedule_nodes.begin(tape, model, "combine", output, frees_input=True)
    held = None if model.rules.moe_releases_early else received
    del received
    output = tape.op(hidden.size, output)
    shared.second_half()
    return shared.add_to(output), (hidden, held)


def _hybrid_ep(
    tape: Tape, model: Model, experts: Experts, moe: Module, hidden: Tensor, probs: Tensor, choices: Storage
) -> Result:
    """One kernel sends and sorts. It keeps a map of every sender's tokens, and their rows here."""
    tokens, ranks = experts.tokens, model.parallel.expert_tensor
    if ranks > 1:
        probs, choices = tape.op(probs.size * ranks, probs), tape.storage(tokens * experts.total * ranks)
    probs = cast(tape, probs, experts.score_item, 4)
    hidden, cells = schedule_nodes.begin(tape, model, "dispatch", hidden), tokens * experts.senders * experts.local
    tables = [tape.storage(size) for size in (4 * tokens * experts.senders, cells, 4 * cells)]
    count = sum(model.padded_splits)
    if model.settings.moe_paged_stash:
        # One layer works on tensors of the full capacity while the next is copied out of the stash, or into it.
        tape.keep("paged stash", 2 * stashed_bytes(model, model.settings.moe_expert_rank_capacity_factor or 1))
    rows, row_probs = tape.new(hidden.size // tokens * count), tape.new(4 * count)
    tape.record((rows, row_probs), (hidden, probs), tables, None)
    if not model.rules.moe_releases_early:
        tape.remember(choices, probs.storage, row_probs.storage, with_graph=True)
    shared = OverlappedSharedExpert(tape, model, moe)
    shared.gather(hidden)
    shared.first_half()
    rows = schedule_nodes.begin(tape, model, "mlp", rows, frees_input=_quantizes(model))
    results = schedule_nodes.begin(tape, model, "combine", moe.call(tape, "experts", rows, row_probs), frees_input=True)
    output = tape.op(hidden.size, results)
    del results
    shared.second_half()
    return shared.add_to(output), (hidden, None if model.rules.moe_releases_early else rows)


_DISPATCHERS = {"allgather": _all_gather, "alltoall": _all_to_all, "deepep": _deep_ep, "hybridep": _hybrid_ep}
