"""A model chunk: the part of `GPTModel` that one virtual stage runs, with the batch that feeds it."""

from functools import partial
from itertools import groupby

from memtwin.megatron.twin.layout import Chunk, Kind
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.module import Module, Parameter
from memtwin.megatron.twin.modules import linear, schedule_nodes
from memtwin.megatron.twin.modules.decoder import decoder
from memtwin.megatron.twin.modules.embedding import INDEX_BYTES, embedding, fuses_gradient, vocabulary_table
from memtwin.megatron.twin.modules.layer import layer
from memtwin.megatron.twin.modules.loss import token_losses
from memtwin.megatron.twin.modules.prediction import attach_losses, multi_token_prediction, predicting
from memtwin.megatron.twin.modules.tuning import Tuning
from memtwin.tape.autograd import Tape, Tensor, pass_on


class Trees(dict[Chunk, Module]):
    """The module tree of each chunk, built when it is first asked for. Layers of one kind are one module."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._layers: dict[Kind, Module] = {}
        self._tune = Tuning(model) if model.settings.lora_rank or model.settings.freeze_parameters else None

    def layer(self, kind: Kind) -> Module:
        if kind not in self._layers:
            self._layers[kind] = layer(self.model, kind)
        return self._layers[kind]

    def __missing__(self, chunk: Chunk) -> Module:
        layers: list[Module] = []
        for kind, like in groupby(chunk.layers):
            layers += [self.layer(kind)] * len(list(like))
        build = self.layer if (ahead := predicting(self.model)) is self.model else partial(layer, ahead)
        tree = _gpt(self.model, chunk, layers, [build(kind) for kind in chunk.mtp_layers])
        return self.setdefault(chunk, self._tune(tree) if self._tune else tree)


def micro_batch(tape: Tape, trees: Trees, chunk: Chunk, received: Tensor | None, defers: bool = False) -> Tensor:
    """The forward step for one micro-batch. With `defers`, the output layer leaves its weight gradient for later."""
    model, tree = trees.model, trees[chunk]
    has_labels = chunk.is_last or bool(chunk.mtp_layers)
    tokens, positions = [_per_token(tape, model, INDEX_BYTES if chunk.has_embedding else 0) for _ in range(2)]
    labels, loss_mask = [_per_token(tape, model, size if has_labels else 0) for size in (INDEX_BYTES, 4)]
    mask = None
    if (chunk.is_first or has_labels) and model.settings.create_attention_mask_in_dataloader:
        mask = _per_token(tape, model, model.settings.seq_length)
        mask.edge.requires_grad = False
    output = tape.call("", tree.forward, tree, received, tokens, positions, labels, mask, defers)
    return tape.op(4, output, saves=(loss_mask,)) if chunk.is_last else output


def _per_token(tape: Tape, model: Model, size: int) -> Tensor:
    """A tensor of the batch, which arrives whole and is then cut down to this context rank's share."""
    _whole = tape.storage(model.tokens * model.parallel.context * size) if model.parallel.context > 1 else None
    return tape.new(model.tokens * size)


def _gpt(model: Model, chunk: Chunk, layers: list[Module], mtp_layers: list[Module]) -> Module:
    settings = model.settings
    shares_table = chunk.has_embedding and chunk.is_last and not settings.untie_embeddings_and_output_weights
    # With fusion under FSDP the output layer hands autograd no gradient at all.
    is_tied = shares_table and not (settings.use_megatron_fsdp and settings.gradient_accumulation_fusion)
    uses = chunk.is_first + (settings.mtp_num_layers or 0) * bool(mtp_layers) + is_tied

    def forward(
        tape: Tape,
        self: Module,
        received: Tensor | None,
        tokens: Tensor,
        positions: Tensor,
        labels: Tensor,
        mask: Tensor | None,
        defers: bool,
    ) -> Tensor:
        root = tape.path
        # Only within one graph do a table's gradients wait for each other.
        table = _weight_used_again(tape, model, self) if uses > 1 and not model.runs_in_nodes else []
        head, table = table if is_tied else [], [] if fuses_gradient(model) else table

        def embed(tokens: Tensor) -> Tensor:
            module = self.children["embedding"]
            return tape.call_at((*root, "embedding"), module.forward, module, tokens, positions, *table)

        def project(hidden: Tensor) -> Tensor:
            owner = self.children["embedding"] if shares_table else self.children["output_layer"]
            logits = self.call(tape, "output_layer", hidden, owner.all_parameters()[0], *head)
            return _keep_for_weight_gradient(tape, hidden, logits) if defers else logits

        hidden = received or embed(tokens)
        if model.runs_in_nodes:
            # The plan of the pass keeps the batch and the decoder's input until both of its directions are done.
            tape.state(schedule_nodes.Nodes).plan = [hidden, tokens, positions, labels, mask]
        output = decoded = self.call(tape, "decoder", hidden, mask)
        if mtp_layers:
            output = self.call(tape, "mtp", embed, decoded, tokens, mask)
        output = schedule_nodes.begin(tape, model, "loss", output, keeps=chunk.is_last)
        if not chunk.is_last:
            return output
        if settings.mtp_num_layers:
            head = head or _weight_used_again(tape, model, self)
            output = attach_losses(tape, model, output, decoded, labels, project)
        return token_losses(tape, model, project(output), labels)

    children = {}
    if chunk.has_embedding:
        children["embedding"] = embedding(model)
    if model.rotary_width:
        is_yarn = settings.position_embedding_type == "yarn"
        children["rotary_pos_emb"] = Module("YarnRotaryEmbedding" if is_yarn else "RotaryEmbedding")
    children["decoder"] = decoder(model, layers, chunk.has_final_norm, chunk.is_first)
    if mtp_layers:
        inner = decoder(model, mtp_layers) if settings.hybrid_layer_pattern else mtp_layers[0]
        children["mtp"] = multi_token_prediction(model, inner)
    if chunk.is_last:
        children["output_layer"] = _output_layer(model, chunk)
    return Module("HybridModel" if settings.hybrid_layer_pattern else "GPTModel", forward, (), children)


def _output_layer(model: Model, chunk: Chunk) -> Module:
    def forward(tape: Tape, _: Module, x: Tensor, weight: Parameter, *tied: Tensor) -> Tensor:
        logits = linear.local_column(tape, model, weight, x, False, *tied)
        if not model.settings.final_logit_softcapping:
            return logits
        # The hyperbolic tangent saves its result.
        return tape.op(logits.size, logits, saves=(tape.storage(logits.size),))

    is_tied = not model.settings.untie_embeddings_and_output_weights
    # Beside MTP's embedding, a tied output layer gets a table too, and never uses it.
    table = () if is_tied and chunk.is_first else (vocabulary_table(model, is_tied and not chunk.has_embedding),)
    return Module("ColumnParallelLinear", forward, table)


def _weight_used_again(tape: Tape, model: Model, gpt: Module) -> list[Tensor]:
    """A table of the vocabulary, whose gradients from several uses wait for each other until the first is reached."""
    tensor = Tensor(tape.storage(0), model.vocabulary * model.settings.hidden_size * model.item)
    owner = gpt.children.get("embedding") or gpt.children["output_layer"]
    tape.record((tensor,), (), (), pass_on, weights=owner.all_parameters()[:1])
    return [tensor]


def _keep_for_weight_gradient(tape: Tape, hidden: Tensor, logits: Tensor) -> Tensor:
    def backward(grads: list[object], saved: list[object]) -> list[object]:
        tape.left_over += grads + saved
        return grads

    watched = Tensor(logits.storage, logits.size)
    tape.record((watched,), (logits,), (hidden,), backward)
    return watched
