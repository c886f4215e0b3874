"""The module tree of a chunk, with its parameters, in the order in which the real constructors register them."""

from typing import NamedTuple

from memtwin.twin.chunk import Chunk
from memtwin.twin.model import Model


class Parameter(NamedTuple):
    elements: int
    is_matrix: bool
    """Matrices have weight decay, and so an optimizer group of their own."""
    is_tied_across_stages: bool = False


class Module(NamedTuple):
    name: str
    type: str
    parameters: tuple[Parameter, ...] = ()
    children: tuple["Module", ...] = ()

    def all_parameters(self) -> tuple[Parameter, ...]:
        return sum((child.all_parameters() for child in self.children), self.parameters)


def _norm_parameters(model: Model, width: int) -> tuple[Parameter, ...]:
    return (Parameter(width, False),) * (1 if model.settings.normalization == "RMSNorm" else 2)


def _norm(model: Model, name: str, width: int, from_te: bool) -> Module:
    kind = model.settings.normalization
    return Module(name, kind if from_te or kind == "RMSNorm" else "FusedLayerNorm", _norm_parameters(model, width))


def _linear_parameters(rows: int, columns: int, bias: bool) -> tuple[Parameter, ...]:
    return (Parameter(rows * columns, True), Parameter(rows, False))[: 1 + bias]


def _column(model: Model, name: str, width: int, bias: bool) -> Module:
    hidden = model.settings.hidden_size
    parameters = _linear_parameters(width, hidden, bias)
    if model.uses_te:
        return Module(name, "TELayerNormColumnParallelLinear", _norm_parameters(model, hidden) + parameters)
    return Module(name, "ColumnParallelLinear", parameters)


def _row(model: Model, name: str, width: int) -> Module:
    parameters = _linear_parameters(model.settings.hidden_size, width, model.settings.add_bias_linear)
    return Module(name, "TERowParallelLinear" if model.uses_te else "RowParallelLinear", parameters)


_SOFTMAX = (Module("scale_mask_softmax", "FusedScaleMaskSoftmax"), Module("attention_dropout", "Dropout"))
_LOCAL_CORE = Module("core_attention", "DotProductAttention", (), _SOFTMAX)
_TE_BACKENDS = (
    Module("flash_attention", "FlashAttention"),
    Module("fused_attention", "FusedAttention"),
    Module("unfused_attention", "UnfusedDotProductAttention", (), _SOFTMAX),
)
_TE_CORE = Module("core_attention", "TEDotProductAttention", (), _TE_BACKENDS)
_NO_CROSS_ATTENTION = (
    Module("pre_cross_attn_layernorm", "IdentityOp"),
    Module("cross_attention", "IdentityOp"),
    Module("cross_attn_bda", "IdentityFuncOp"),
)


def layer(model: Model) -> Module:
    settings = model.settings

    def block_norm(name: str) -> Module:
        return Module(name, "IdentityOp") if model.uses_te else _norm(model, name, settings.hidden_size, False)

    attention = [
        _TE_CORE if model.uses_te else _LOCAL_CORE,
        _row(model, "linear_proj", model.heads * settings.kv_channels),
        _column(model, "linear_qkv", model.qkv_width, settings.add_qkv_bias),
    ]
    if settings.qk_layernorm:
        attention += [
            _norm(model, name, settings.kv_channels, model.uses_te) for name in ("q_layernorm", "k_layernorm")
        ]
    mlp = (
        _column(model, "linear_fc1", model.fc1_width, settings.add_bias_linear),
        _row(model, "linear_fc2", model.ffn_width),
    )
    children = (
        block_norm("input_layernorm"),
        Module("self_attention", "SelfAttention", (), tuple(attention)),
        *_NO_CROSS_ATTENTION,
        block_norm("pre_mlp_layernorm"),
        Module("mlp", "MLP", (), mlp),
    )
    return Module("", "TransformerLayer", (), children)


def _table(model: Model) -> tuple[Parameter, ...]:
    tied = not model.settings.untie_embeddings_and_output_weights and model.parallel.pipeline > 1
    return (Parameter(model.vocabulary * model.settings.hidden_size, True, tied),)


def before_layers(model: Model, chunk: Chunk) -> tuple[Module, ...]:
    settings, modules = model.settings, []
    if chunk.is_first:
        children = [Module("word_embeddings", "VocabParallelEmbedding", _table(model))]
        if model.learned_positions:
            table = Parameter(settings.max_position_embeddings * settings.hidden_size, True)
            children.append(Module("position_embeddings", "Embedding", (table,)))
        children.append(Module("embedding_dropout", "Dropout"))
        modules.append(Module("embedding", "LanguageModelEmbedding", (), tuple(children)))
    if model.rotary_width:
        modules.append(Module("rotary_pos_emb", "RotaryEmbedding"))
    return tuple(modules)


def after_layers(model: Model, chunk: Chunk) -> tuple[Module, ...]:
    """The final norm, which belongs to the decoder and is TE's in every case, and the output layer."""
    if not chunk.is_last:
        return ()
    borrows_table = chunk.is_first and not model.settings.untie_embeddings_and_output_weights
    return (
        _norm(model, "final_layernorm", model.settings.hidden_size, True),
        Module("output_layer", "ColumnParallelLinear", () if borrows_table else _table(model)),
    )


def tree(model: Model, chunk: Chunk) -> Module:
    template, after = layer(model), after_layers(model, chunk)
    layers = Module("layers", "ModuleList", (), tuple(template._replace(name=str(i)) for i in range(chunk.layers)))
    decoder = Module("decoder", "TransformerBlock", (), (layers, *after[:1]))
    return Module("", "GPTModel", (), (*before_layers(model, chunk), decoder, *after[1:]))
