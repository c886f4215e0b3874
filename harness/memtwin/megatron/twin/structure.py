"""The module tree of a chunk, with its parameters, in the order in which the real constructors register them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from memtwin.megatron.twin.layout import Chunk
from memtwin.megatron.twin.model import Model
from memtwin.megatron.twin.modules.experts import is_grouped, shared_width
from memtwin.megatron.twin.modules.layer import Kind, separate_norms
from memtwin.megatron.twin.routing import Experts


class Parameter(NamedTuple):
    elements: int
    is_matrix: bool
    """Matrices have weight decay, and so an optimizer group of their own."""
    is_tied_across_stages: bool = False
    is_expert: bool = False
    """It is replicated over the experts' data-parallel group, and so has buffers and an optimizer of its own."""
    rows: int = 0
    columns: int = 0
    """The shape of a whole matrix on this rank, outputs by inputs. 0 for vectors and the vocabulary's tables."""
    is_fp8: bool = False
    """It is kept in FP8 only."""


class Module(NamedTuple):
    name: str
    type: str
    parameters: tuple[Parameter, ...] = ()
    children: tuple["Module", ...] = ()

    def all_parameters(self) -> tuple[Parameter, ...]:
        return (
            sum([child.all_parameters() for child in self.children], self.parameters)
            if self.children
            else self.parameters
        )


def _norm_parameters(model: Model, width: int) -> tuple[Parameter, ...]:
    return (Parameter(width, False),) * (1 if model.settings.normalization == "RMSNorm" else 2)


def _norm(model: Model, name: str, width: int, from_te: bool) -> Module:
    kind = model.settings.normalization
    return Module(name, kind if from_te or kind == "RMSNorm" else "FusedLayerNorm", _norm_parameters(model, width))


def _linear_parameters(model: Model, rows: int, columns: int, bias: bool, from_te: bool) -> tuple[Parameter, ...]:
    is_fp8 = from_te and model.settings.fp8_param_gather and model.recipe is not None
    weight = Parameter(rows * columns, True, False, False, rows, columns, is_fp8)
    return (weight, Parameter(rows, False)) if bias else (weight,)


def _column(model: Model, name: str, width: int, bias: bool) -> Module:
    hidden = model.settings.hidden_size
    parameters = _linear_parameters(model, width, hidden, bias, model.uses_te)
    if model.uses_te:
        return Module(name, "TELayerNormColumnParallelLinear", _norm_parameters(model, hidden) + parameters)
    return Module(name, "ColumnParallelLinear", parameters)


def _row(model: Model, name: str, width: int) -> Module:
    parameters = _linear_parameters(
        model, model.settings.hidden_size, width, model.settings.add_bias_linear, model.uses_te
    )
    return Module(name, "TERowParallelLinear" if model.uses_te else "RowParallelLinear", parameters)


_SOFTMAX = (Module("scale_mask_softmax", "FusedScaleMaskSoftmax"), Module("attention_dropout", "Dropout"))
_LOCAL_CORE = Module("core_attention", "DotProductAttention", (), _SOFTMAX)
_TE_BACKENDS = (
    Module("flash_attention", "FlashAttention"),
    Module("fused_attention", "FusedAttention"),
    Module("unfused_attention", "UnfusedDotProductAttention", (), _SOFTMAX),
)
_TE_CORE = Module("core_attention", "TEDotProductAttention", (), _TE_BACKENDS)
_PADDING = (Module("quantization_padding", "Fp8Padding"), Module("quantization_unpadding", "Fp8Unpadding"))
_NO_CROSS_ATTENTION = (
    Module("pre_cross_attn_layernorm", "IdentityOp"),
    Module("cross_attention", "IdentityOp"),
    Module("cross_attn_bda", "IdentityFuncOp"),
)


def _bare_column(model: Model, name: str, channels: int, width: int) -> Module:
    kind = "TEColumnParallelLinear" if model.uses_te else "ColumnParallelLinear"
    return Module(name, kind, _linear_parameters(model, width, channels, False, model.uses_te))


def _attention(model: Model) -> Module:
    settings = model.settings
    children = [
        _TE_CORE if model.uses_te else _LOCAL_CORE,
        _row(model, "linear_proj", model.heads * model.value_channels),
    ]
    if settings.multi_latent_attention:
        return Module("self_attention", "MLASelfAttention", (), (*children, *_latent_projections(model)))
    children.append(_column(model, "linear_qkv", model.qkv_width, settings.add_qkv_bias))
    if settings.qk_layernorm:
        children += [_norm(model, name, settings.kv_channels, model.uses_te) for name in ("q_layernorm", "k_layernorm")]
    return Module("self_attention", "SelfAttention", (), tuple(children))


def _latent_projections(model: Model) -> Iterator[Module]:
    settings, hidden = model.settings, model.settings.hidden_size

    def up(name: str, channels: int, width: int) -> Module:
        bare = _bare_column(model, name, channels, model.heads * width)
        with_norm = Module(name, "TELayerNormColumnParallelLinear", _norm_parameters(model, channels) + bare.parameters)
        return with_norm if settings.qk_layernorm else bare

    def down_and_up(name: str, rank: int, extra: int, width: int) -> Iterator[Module]:
        yield Module(
            f"linear_{name}_down_proj", "TELinear", _linear_parameters(model, rank + extra, hidden, False, True)
        )
        yield up(f"linear_{name}_up_proj", rank, width)

    yield Module("rotary_pos_emb", "RotaryEmbedding" if settings.rope_type == "rope" else "YarnRotaryEmbedding")
    if settings.q_lora_rank:
        yield from down_and_up("q", settings.q_lora_rank, 0, model.key_channels)
    else:
        yield up("linear_q_proj", hidden, model.key_channels)
    pair_channels = settings.qk_head_dim + model.value_channels
    yield from down_and_up("kv", settings.kv_lora_rank, settings.qk_pos_emb_head_dim, pair_channels)
    if settings.q_lora_rank:
        yield Module("q_layernorm", "IdentityOp")
    yield Module("kv_layernorm", "IdentityOp")


def _moe(model: Model, experts: Experts) -> Module:
    settings, hidden = model.settings, model.settings.hidden_size
    router = Module(
        "router", "TopKRouter", _linear_parameters(model, experts.total, hidden, settings.add_bias_linear, False)
    )
    children = [router, _routed_experts(model, experts)]
    if width := shared_width(model):
        layers = _bare_column(model, "linear_fc1", hidden, width * model.gating), _row(model, "linear_fc2", width)
        gate = _linear_parameters(model, 1, hidden, False, False) * settings.moe_shared_expert_gate
        children.append(Module("shared_experts", "SharedExpertMLP", gate, layers))
    return Module("mlp", "MoELayer", (), tuple(children))


def _routed_experts(model: Model, experts: Experts) -> Module:
    hidden, parallel = model.settings.hidden_size, model.parallel
    apart = parallel.expert > 1 or parallel.expert_tensor != parallel.tensor
    prefix, suffix, copies = ("TE", "Grouped", experts.local) if is_grouped(model) else ("TE" * model.uses_te, "", 1)

    def linear(name: str, split: str, rows: int, columns: int) -> Module:
        each = _linear_parameters(model, rows, columns, model.settings.add_bias_linear, bool(prefix))
        parameters = tuple(parameter._replace(is_expert=apart) for parameter in each) * copies
        return Module(name, f"{prefix}{split}Parallel{suffix}Linear", parameters)

    layers = (
        linear("linear_fc1", "Column", experts.width * model.gating, hidden),
        linear("linear_fc2", "Row", hidden, experts.width),
    )
    if is_grouped(model):
        padding = _PADDING if model.settings.fp8 or model.settings.fp4 else ()
        return Module("experts", "TEGroupedMLP", (), layers + padding)
    each = tuple(Module(str(index), "MLP", (), layers) for index in range(experts.local))
    return Module("experts", "SequentialMLP", (), (Module("local_experts", "ModuleList", (), each),))


def layer(model: Model, kind: Kind) -> Module:
    if kind.stays_bf16:
        model = replace(model, recipe=None)
    settings = model.settings
    first_norm, second_norm = (
        _norm(model, name, settings.hidden_size, model.uses_te) if is_separate else Module(name, "IdentityOp")
        for name, is_separate in zip(("input_layernorm", "pre_mlp_layernorm"), separate_norms(model, kind), strict=True)
    )
    if model.experts and kind.is_sparse:
        mlp = _moe(model, model.experts)
    else:
        first = _column(model, "linear_fc1", model.fc1_width, settings.add_bias_linear)
        fused = settings.use_transformer_engine_op_fuser and not settings.num_experts
        mlp = Module("mlp", "TEFusedMLP" if fused else "MLP", (), (first, _row(model, "linear_fc2", model.ffn_width)))
    return Module("", "TransformerLayer", (), (first_norm, _attention(model), *_NO_CROSS_ATTENTION, second_norm, mlp))


def _prediction(model: Model, kind: Kind) -> Module:
    hidden = model.settings.hidden_size
    first, second, last = (_norm(model, name, hidden, model.uses_te) for name in ("enorm", "hnorm", "final_layernorm"))
    projection = _bare_column(model, "eh_proj", 2 * hidden, hidden // model.parallel.tensor)
    children = first, second, projection, layer(model, kind)._replace(name="mtp_model_layer"), last
    depths = range(model.settings.mtp_num_layers or 0)
    layers = tuple(Module(str(index), "MultiTokenPredictionLayer", (), children) for index in depths)
    return Module("mtp", "MultiTokenPredictionBlock", (), (Module("layers", "ModuleList", (), layers),))


def _table(model: Model, has_copies: bool) -> tuple[Parameter, ...]:
    return (Parameter(model.vocabulary * model.settings.hidden_size, True, has_copies and model.parallel.pipeline > 1),)


def before_layers(model: Model, chunk: Chunk) -> tuple[Module, ...]:
    settings, modules = model.settings, []
    if chunk.has_embedding:
        has_copies = bool(settings.mtp_num_layers) or not settings.untie_embeddings_and_output_weights
        children = [Module("word_embeddings", "VocabParallelEmbedding", _table(model, has_copies))]
        if model.learned_positions:
            table = _linear_parameters(model, settings.max_position_embeddings, settings.hidden_size, False, False)
            children.append(Module("position_embeddings", "Embedding", table))
        children.append(Module("embedding_dropout", "Dropout"))
        modules.append(Module("embedding", "LanguageModelEmbedding", (), tuple(children)))
    if model.rotary_width:
        modules.append(Module("rotary_pos_emb", "RotaryEmbedding"))
    return tuple(modules)


def after_layers(model: Model, chunk: Chunk) -> Iterator[Module]:
    """The final norm, which belongs to the decoder and is TE's in every dense model, then MTP and the output layer."""
    if chunk.has_final_norm:
        yield _norm(model, "final_layernorm", model.settings.hidden_size, model.uses_te or not model.experts)
    if chunk.predicts:
        yield _prediction(model, chunk.predicts)
    if chunk.is_last:
        is_tied = not model.settings.untie_embeddings_and_output_weights
        # Beside MTP's embedding, a tied output layer gets a table too, and never uses it.
        table = () if is_tied and chunk.is_first else _table(model, is_tied and not chunk.has_embedding)
        yield Module("output_layer", "ColumnParallelLinear", table)


def tree(model: Model, chunk: Chunk) -> Module:
    each = [template for kind, count in chunk.runs for template in [layer(model, kind)] * count]
    layers = Module("layers", "ModuleList", (), tuple(module._replace(name=str(i)) for i, module in enumerate(each)))
    after, norms = tuple(after_layers(model, chunk)), int(chunk.has_final_norm)
    decoder = Module("decoder", "TransformerBlock", (), (layers, *after[:norms]))
    return Module("", "GPTModel", (), (*before_layers(model, chunk), decoder, *after[norms:]))
