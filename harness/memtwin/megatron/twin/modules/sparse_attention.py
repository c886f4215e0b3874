"""DeepSeek's sparse attention: an indexer picks keys for each query, and attention runs on the keys' latents."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from memtwin.megatron.twin.layout import Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import IDENTITY, Module, Parameter
from memtwin.megatron.twin.modules import linear
from memtwin.megatron.twin.modules.basic import norm
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES
from memtwin.megatron.twin.modules.latent_attention import compress, projections, rotary_embedding
from memtwin.tape.autograd import Storage, Tape, Tensor, pass_on
from memtwin.tape.recompute import checkpoint, checkpoint_without_output

INDEX_SCORE_BYTES = 2**28
"""The indexer scores as many queries at a time as fill this, and four times as many in backward."""


def sparse_attention(model: Model, _: Kind) -> Module:
    settings = model.settings

    def prepare(tape: Tape, self: Module, hidden: Tensor) -> tuple[Tensor, Sequence[Tensor], Any]:
        query_latent, latent, position = compress(tape, model, self, hidden)
        if settings.qk_layernorm:
            query_latent = self.call(tape, "q_layernorm", query_latent) if settings.q_lora_rank else query_latent
            latent = self.call(tape, "kv_layernorm", latent)
        inputs, absorb = (query_latent, _gathered(tape, model, latent), position), partial(_absorb, tape, model, self)
        if "mla_up_proj" in model.recomputed:
            return query_latent, *checkpoint_without_output(tape, absorb, *inputs)
        return query_latent, absorb(*inputs), None

    def forward(tape: Tape, self: Module, hidden: Tensor, _mask: Tensor | None) -> Tensor:
        query_latent, absorbed, discard = prepare(tape, self, hidden)
        weights = self.children["linear_kv_up_proj"].parameters

        def core(query: Tensor, key: Tensor) -> Tensor:
            return self.call(tape, "core_attention", query, key, hidden, query_latent, weights)

        if settings.tp_comm_overlap:
            # As in latent attention, the first output projection was built with overlap.
            linear.use_overlapping_streams(tape, model)
        context = checkpoint(tape, core, *absorbed) if "core_attn" in model.recomputed else core(*absorbed)
        return self.call(tape, "linear_proj", discard(context) if discard else context)

    children = {
        "core_attention": Module("DSAttention", partial(_attend, model), (), {"indexer": _indexer(model)}),
        "linear_proj": linear.row(model, model.heads * model.value_channels, model.requantizes),
        **projections(model, holds_norms=False),
    }
    for name, rank in (("q_layernorm", settings.q_lora_rank), ("kv_layernorm", settings.kv_lora_rank)):
        if rank:
            children[name] = norm(model, rank, True) if settings.qk_layernorm else IDENTITY
    return Module("AbsorbedMLASelfAttention", forward, (), children)


def _gathered(tape: Tape, model: Model, x: Tensor) -> Tensor:
    return tape.op(x.size * model.parallel.tensor, x) if model.parallel.sequence else x


def _rotate(tape: Tape, model: Model, x: Tensor, heads: int) -> Tensor:
    """The channels of `x` that carry positions, turned."""
    width = model.settings.qk_pos_emb_head_dim
    turned, table = model.wide(heads * width), [tape.storage(model.length * width * model.item) for _ in range(2)]
    tape.scratch(turned, turned, turned, turned)
    return tape.op(turned, x, saves=table)


def _by_weight(tape: Tape, model: Model, x: Tensor, width: int, weights: Sequence[Parameter], *copy: Tensor) -> Tensor:
    """A product with each head's part of the keys' and values' up projection, which torch computes."""
    product = tape.op(model.wide(model.heads * width), x, *copy, weights=weights, saves=copy, saves_for_weights=(x,))
    linear.use_cublas(tape, model)
    return tape.copy(product) if model.heads > 1 else product


def _absorb(
    tape: Tape, model: Model, attention: Module, query_latent: Tensor, latent: Tensor, position: Tensor
) -> Sequence[Tensor]:
    """The keys' up projection is applied to the queries, so all heads share one key."""
    settings = model.settings
    query = attention.call(tape, "linear_q_up_proj" if settings.q_lora_rank else "linear_q_proj", query_latent)
    weights = attention.children["linear_kv_up_proj"].parameters
    if weights and weights[0].is_fp8:
        # The products save a copy of it in the model's dtype.
        tape.record((), (), [tape.storage(weights[0].elements * model.item)], pass_on)
    content = _by_weight(tape, model, query, settings.kv_lora_rank, weights)
    pairs = (content, _rotate(tape, model, query, model.heads)), (latent, _rotate(tape, model, position, 1))
    return [tape.op(first.size + second.size, first, second, backward=pass_on) for first, second in pairs]


def _indexer(model: Model) -> Module:
    """It learns from a loss of its own, and is frozen without one. No gradient leaves it."""
    settings = model.settings
    heads, channels = settings.dsa_indexer_n_heads or 1, settings.dsa_indexer_head_dim or settings.kv_channels

    def layer(inputs: int, width: int) -> Module:
        return linear.plain(model, "TELinear", linear.parameters(model, inputs, width, bias=False))

    def turn(tape: Tape, x: Tensor, heads: int) -> Tensor:
        x = tape.op(x.size, x, _rotate(tape, model, x, heads), backward=pass_on)
        return tape.op(x.size, x) if settings.dsa_indexer_rotate_activation else x

    def forward(tape: Tape, self: Module, hidden: Tensor, query_latent: Tensor) -> Tensor:
        hidden, query_latent = (_gathered(tape, model, _detached(x)) for x in (hidden, query_latent))
        query = turn(tape, self.call_item(tape, "indexer", "linear_wq_b", query_latent), heads)
        key = self.call_item(tape, "indexer", "linear_wk", hidden)
        key = turn(tape, self.call_item(tape, "indexer", "k_norm", key), 1)
        weights = self.call_item(tape, "indexer", "linear_weights_proj", hidden)
        return tape.op(query.size + key.size * model.parallel.context + weights.size, query, key, weights)

    children = {
        "rotary_pos_emb": rotary_embedding(model),
        "linear_wq_b": layer(settings.q_lora_rank or settings.hidden_size, heads * channels),
        "linear_wk": layer(settings.hidden_size, channels),
        "k_norm": norm(model.with_settings(normalization="LayerNorm"), channels, True),
        "linear_weights_proj": layer(settings.hidden_size, heads),
    }
    if not settings.dsa_indexer_loss_coeff and model.rules.idle_indexer_is_frozen:
        for child in children.values():
            child.parameters = tuple(each._replace(requires_grad=False) for each in child.parameters)
    return Module("DSAIndexer", forward, (), children)


def _detached(x: Tensor) -> Tensor:
    detached = Tensor(x.storage, x.size)
    detached.edge.requires_grad = False
    return detached


def _attend(
    model: Model,
    tape: Tape,
    self: Module,
    query: Tensor,
    key: Tensor,
    hidden: Tensor,
    query_latent: Tensor,
    weights: Sequence[Parameter],
) -> Tensor:
    settings = model.settings
    value_weights = tape.op(model.heads * settings.v_head_dim * settings.kv_lora_rank * model.item, weights=weights)
    if model.parallel.context > 1:
        key = tape.op(key.size * model.parallel.context, key)
    recording = tape.recording
    tape.recording = recording and bool(settings.dsa_indexer_loss_coeff)
    index = self.children["indexer"].forward(tape, self, hidden, query_latent)
    chosen, loss = _choose(tape, model, index, query, key)
    tape.recording = recording
    if settings.dsa_kernel_backend in (None, "none"):
        output = _masked_attention(tape, model, query, key)
    else:
        output, sums = tape.new(model.wide(model.heads * settings.kv_lora_rank)), model.tokens * model.heads
        tape.record((output,), (query, key), (query, key, output.storage, chosen, tape.floats(sums)), None)
    output = _by_weight(tape, model, output, settings.v_head_dim, weights, value_weights)
    with_loss = Tensor(output.storage, output.size)
    tape.record((with_loss,), (output, *loss), (), lambda grads, _: (grads[0], tape.storage(4)))
    return with_loss


def _choose(tape: Tape, model: Model, index: Tensor, query: Tensor, key: Tensor) -> tuple[Storage, list[Tensor]]:
    """The keys for each query, and the indexer's loss if it has one."""
    settings, size = model.settings, index.size
    keys = model.length * model.parallel.context
    pairs, heads = 4 * model.tokens * keys, settings.dsa_indexer_n_heads or 1
    scores = pairs * model.heads * (settings.dsa_kernel_backend in (None, "none"))
    indices = INDEX_BYTES * model.tokens * min(settings.dsa_indexer_topk or keys, keys)

    def index_scores(limit: int) -> int:
        row = 4 * model.batch * heads * keys
        return row * (min(model.length, max(limit // row, 1)) if model.rules.indexer_works_in_chunks else model.length)

    def product(*sizes: int) -> None:
        _operands_and_result = [tape.storage(each) for each in sizes]
        linear.use_cublas(tape, model)

    def teacher() -> None:
        """Attention's own probabilities, which the indexer learns to follow."""
        tape.scratch(pairs, pairs, pairs // 4, *[scores] * 4, scores // 4)

    def backward(*_: list[Any]) -> Sequence[Any]:
        # Autograd makes up a gradient of zeros for the chosen keys.
        _zeros_and_mask = tape.storage(indices), tape.storage(pairs // 4 // model.batch)
        teacher()
        _grad, chunk = (tape.storage(pairs), tape.storage(2 * size)), index_scores(4 * INDEX_SCORE_BYTES)
        tape.scratch(chunk, chunk, chunk // 4, 0 if model.rules.indexer_works_in_chunks else chunk)
        # The keys' gradient takes the scores' and the queries in fp32, and a reordered copy of each.
        channels = settings.dsa_indexer_head_dim or settings.kv_channels
        queries, wide_keys = chunk // keys * channels, 4 * model.batch * keys * channels
        product(chunk, chunk, queries, queries, 3 * wide_keys)
        return (tape.storage(size),)

    # With several sequences the queries are put batch first, in a second fp32 copy.
    product(pairs, index_scores(INDEX_SCORE_BYTES), 2 * size * min(model.batch, 2))
    if not model.rules.indexer_works_in_chunks:
        tape.scratch(*[index_scores(INDEX_SCORE_BYTES)] * 2)
    chosen = tape.storage(indices)
    if not tape.recording:
        return chosen, []
    teacher()
    return chosen, [tape.op(4, index, saves=(index, query, key, chosen), backward=backward)]


def _masked_attention(tape: Tape, model: Model, query: Tensor, key: Tensor) -> Tensor:
    """Without a fused kernel every score is computed, in fp32, and those of keys that were not chosen are masked."""
    keys, rank = model.length * model.parallel.context, model.settings.kv_lora_rank
    count, widen, copies = model.tokens * model.heads * keys, 4 // model.item, model.heads if model.batch > 1 else 1
    size = 4 * count

    def masked(x: Tensor) -> Tensor:
        return tape.op(size, x, saves=(tape.storage(count),))

    def quotient(*_: list[Any]) -> Sequence[Any]:
        grad = tape.storage(size)
        tape.scratch(size, size, size)
        return (grad,)

    wide = tape.op(query.size * widen, query), tape.op(key.size * widen * copies, key)
    scores = tape.op(size, *wide, saves=wide)
    linear.use_cublas(tape, model)
    del wide
    _index_mask = tape.storage(5 * model.tokens * keys)
    logits = masked(scores)
    # Each row's highest score is saved by its index, and so is the row's sum.
    shifted = tape.op(size, logits, saves=(tape.storage(17 * model.tokens * model.heads),))
    weights = tape.new(size)
    tape.record((weights,), (shifted,), (weights.storage,), None)
    del shifted
    weights = masked(weights)
    weights = tape.op(size, weights, saves=(weights,), backward=quotient)
    weights = masked(weights)
    del scores, logits
    narrow = tape.op(count * model.item, weights)
    value = tape.storage(model.batch * keys * rank * model.item * copies) if model.batch > 1 else key
    output = tape.op(model.wide(model.heads * rank), narrow, key, saves=(narrow, value))
    linear.use_cublas(tape, model)
    return tape.copy(output)
