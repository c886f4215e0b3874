"""The families that descend from GPT, each with a fused QKV weight."""

from collections.abc import Callable, Mapping
from functools import partial

from memtwin.deepspeed.tree import Model, Module, causal, embedding, group, linear, norm, rotary, stack


def _pair(name: str, type: str, first: str, second: str, hidden: int, wide: int, narrow: int, bias: bool) -> Module:
    return group(name, type, linear(first, hidden, wide, bias), linear(second, narrow, hidden, bias))


def _dropout(name: str) -> Module:
    return Module(name, "Dropout")


def _bloom(model: Model) -> Module:
    hidden = model.hidden
    fused, dense = linear("query_key_value", hidden, 3 * hidden, True), linear("dense", hidden, hidden, True)
    up, down = linear("dense_h_to_4h", hidden, model.ffn, True), linear("dense_4h_to_h", model.ffn, hidden, True)
    blocks = stack(
        "h",
        model,
        "BloomBlock",
        norm("input_layernorm", hidden),
        group("self_attention", "BloomAttention", fused, dense, _dropout("attention_dropout")),
        norm("post_attention_layernorm", hidden),
        group("mlp", "BloomMLP", up, Module("gelu_impl", "BloomGelu"), down),
    )
    words = embedding("word_embeddings", model.vocabulary, hidden), norm("word_embeddings_layernorm", hidden)
    return causal("Bloom", model, "transformer", *words, blocks, norm("ln_f", hidden))


def _gpt_neox(model: Model) -> Module:
    hidden, ffn, bias = model.hidden, model.ffn, model.config.switch("attention_bias", True)
    norms = norm("input_layernorm", hidden), norm("post_attention_layernorm", hidden)
    attention = _pair("attention", "GPTNeoXAttention", "query_key_value", "dense", hidden, 3 * hidden, hidden, bias)
    mlp = _pair("mlp", "GPTNeoXMLP", "dense_h_to_4h", "dense_4h_to_h", hidden, ffn, ffn, True)
    blocks = stack("layers", model, "GPTNeoXLayer", *norms, attention, mlp)
    body = embedding("embed_in", model.vocabulary, hidden), blocks
    tail = norm("final_layer_norm", hidden), rotary("GPTNeoX", model)
    return causal("GPTNeoX", model, "gpt_neox", *body, *tail, head="lm_head" if model.transformers_5 else "embed_out")


def _codegen(model: Model) -> Module:
    hidden, ffn = model.hidden, model.ffn
    attention = _pair("attn", "CodeGenAttention", "qkv_proj", "out_proj", hidden, 3 * hidden, hidden, False)
    mlp = _pair("mlp", "CodeGenMLP", "fc_in", "fc_out", hidden, ffn, ffn, True)
    blocks = stack("h", model, "CodeGenBlock", norm("ln_1", hidden), attention, mlp)
    angles = 4 * model.config.count("n_positions", 2048) * model.config.count("rotary_dim", 64)
    last = norm("ln_f", hidden)._replace(buffers=(angles,) * (1 if model.transformers_5 else model.layers))
    return causal("CodeGen", model, "transformer", embedding("wte", model.vocabulary, hidden), blocks, last, bias=True)


def _bigcode(model: Model) -> Module:
    hidden, ffn, positions = model.hidden, model.ffn, model.config.count("n_positions", 1024)
    keys = model.kv_heads * model.head_size
    attention = _pair("attn", "GPTBigCodeAttention", "c_attn", "c_proj", hidden, hidden + 2 * keys, hidden, True)
    mlp = _pair("mlp", "GPTBigCodeMLP", "c_fc", "c_proj", hidden, ffn, ffn, True)
    blocks = stack("h", model, "GPTBigCodeBlock", norm("ln_1", hidden), attention, norm("ln_2", hidden), mlp)
    table = embedding("wpe", positions, hidden)._replace(buffers=(positions**2,))
    words = embedding("wte", model.vocabulary, hidden)
    return causal("GPTBigCode", model, "transformer", words, table, blocks, norm("ln_f", hidden))


def _gpt2(model: Model) -> Module:
    hidden, ffn, positions = model.hidden, model.ffn, model.config.count("n_positions", 1024)

    def conv(name: str, inputs: int, outputs: int) -> Module:
        return Module(name, "Conv1D", ((inputs, outputs), (outputs,)))

    projections = conv("c_attn", hidden, 3 * hidden), conv("c_proj", hidden, hidden)
    attention = group("attn", "GPT2Attention", *projections, _dropout("attn_dropout"), _dropout("resid_dropout"))
    attention = attention._replace(buffers=() if model.transformers_5 else (positions**2, 4))
    pair = conv("c_fc", hidden, ffn), conv("c_proj", ffn, hidden)
    mlp = group("mlp", "GPT2MLP", *pair, Module("act", "NewGELUActivation"), _dropout("dropout"))
    blocks = stack("h", model, "GPT2Block", norm("ln_1", hidden), attention, norm("ln_2", hidden), mlp)
    tables = embedding("wte", model.vocabulary, hidden), embedding("wpe", positions, hidden)
    gpt2 = causal("GPT2", model, "transformer", *tables, _dropout("drop"), blocks, norm("ln_f", hidden))
    return gpt2._replace(type="GPT2LMHeadModel")


def _falcon(model: Model) -> Module:
    hidden, config = model.hidden, model.config

    def own(name: str, inputs: int, outputs: int) -> Module:
        return linear(name, inputs, outputs, config.switch("bias"))._replace(type="FalconLinear")

    fused = own("query_key_value", hidden, hidden + 2 * model.kv_heads * model.head_size)
    dropout = [] if model.transformers_5 else [_dropout("attention_dropout")]
    attention = group("self_attention", "FalconAttention", fused, own("dense", hidden, hidden), *dropout)
    up, down = own("dense_h_to_4h", hidden, model.ffn), own("dense_4h_to_h", model.ffn, hidden)
    mlp = group("mlp", "FalconMLP", up, Module("act", "GELUActivation"), down)
    norms = ["post_attention_layernorm", "input_layernorm"]
    if config.switch("parallel_attn", True):
        count = config.count("num_ln_in_parallel_attn", 2 if config.switch("new_decoder_architecture") else 1)
        norms = ["ln_attn", "ln_mlp"] if count == 2 else ["input_layernorm"]
    blocks = stack("h", model, "FalconDecoderLayer", attention, mlp, *(norm(name, hidden) for name in norms))
    words = embedding("word_embeddings", model.vocabulary, hidden)
    return causal("Falcon", model, "transformer", words, blocks, norm("ln_f", hidden), rotary("Falcon", model))


def _mpt(model: Model) -> Module:
    hidden, plain = model.hidden, partial(norm, width=model.hidden, bias=False)
    attention = _pair("attn", "MptAttention", "Wqkv", "out_proj", hidden, 3 * hidden, hidden, False)
    mlp = _pair("ffn", "MptMLP", "up_proj", "down_proj", hidden, model.ffn, model.ffn, False)
    blocks = stack("blocks", model, "MptBlock", plain("norm_1"), attention, plain("norm_2"), mlp)
    return causal("Mpt", model, "transformer", embedding("wte", model.vocabulary, hidden), blocks, plain("norm_f"))


def _chatglm(model: Model) -> Module:
    hidden, bias = model.hidden, model.config.switch("add_bias_linear")
    own = partial(norm, width=hidden, type="RMSNorm" if model.config.switch("rmsnorm", True) else "LayerNorm")
    rows = (model.heads + 2 * model.kv_heads) * model.head_size
    fused = linear("query_key_value", hidden, rows, bias or model.config.switch("add_qkv_bias"))
    dense = linear("dense", model.heads * model.head_size, hidden, bias)
    attention = group("self_attention", "SelfAttention", fused, dense)
    mlp = _pair("mlp", "MLP", "dense_h_to_4h", "dense_4h_to_h", hidden, 2 * model.ffn, model.ffn, bias)
    blocks = stack("layers", model, "GLMBlock", own("input_layernorm"), attention, own("post_attention_layernorm"), mlp)
    vocabulary = model.config.count("padded_vocab_size", model.vocabulary)
    words = group("embedding", "Embeddings", embedding("word_embeddings", vocabulary, hidden))
    encoder = group("encoder", "GLMTransformer", blocks, own("final_layernorm"))
    body = group("transformer", "ChatGLMModel", words, encoder, linear("output_layer", hidden, vocabulary))
    return group("", "ChatGLMForConditionalGeneration", body)


def _qwen(model: Model) -> Module:
    hidden, width, half = model.hidden, model.heads * model.head_size, model.ffn // 2
    rms = partial(norm, width=hidden, type="RMSNorm")
    fused, ups = linear("c_attn", hidden, 3 * width, True), (linear(name, hidden, half) for name in ("w1", "w2"))
    attention = group("attn", "QWenAttention", fused, linear("c_proj", width, hidden))
    mlp = group("mlp", "QWenMLP", *ups, linear("c_proj", half, hidden))
    blocks = stack("h", model, "QWenBlock", rms("ln_1"), attention, rms("ln_2"), mlp)
    return causal("QWen", model, "transformer", embedding("wte", model.vocabulary, hidden), blocks, rms("ln_f"))


FAMILIES: Mapping[str, Callable[[Model], Module]] = {
    "bloom": _bloom,
    "gpt_neox": _gpt_neox,
    "codegen": _codegen,
    "gpt_bigcode": _bigcode,
    "gpt2": _gpt2,
    "falcon": _falcon,
    "mpt": _mpt,
    "chatglm": _chatglm,
    "qwen": _qwen,
}
