"""From a Hugging Face config.json to the model's modules.

The families that have a forward function in this twin are listed in full. The others list what holds memory.
"""

from dataclasses import replace

from memtwin.deepspeed.families import gpt_like, llama_like
from memtwin.deepspeed.tree import Model
from memtwin.errors import InputError
from memtwin.inputs.values import MAX_LAYERS, Values

FAMILIES = {**llama_like.FAMILIES, **gpt_like.FAMILIES}
_KV_HEADS = {"mistral": 8, "mixtral": 8, "qwen2": 32, "qwen3": 32, "glm": 2}
"""What `transformers` takes where the config is silent and it is not the number of heads."""
_TIED = ("bloom", "gpt_bigcode", "mpt", "falcon", "gpt2")


def read_model(config: Values, transformers_5: bool) -> Model:
    family = config.choice("model_type", FAMILIES)
    hidden = config.count(config.first("hidden_size", "n_embd", "n_embed", "d_model"))
    heads_key = config.first("num_attention_heads", "n_head", "n_heads")
    heads = config.count(heads_key)
    kv_heads = config.count("num_key_value_heads", _KV_HEADS.get(family, heads))
    if family == "chatglm" and config.switch("multi_query_attention"):
        kv_heads = config.count("multi_query_group_num", 1)
    if family == "falcon" and config.switch("new_decoder_architecture"):
        kv_heads = config.count("num_kv_heads", heads)
    elif family in ("falcon", "gpt_bigcode"):
        kv_heads = 1 if config.switch("multi_query", True) else heads
    if heads % kv_heads:
        raise InputError(f"{config.name(heads_key)} is {heads}, which num_key_value_heads {kv_heads} does not divide.")
    size_key = config.first("head_dim", "kv_channels")
    if hidden % heads and size_key not in config and family not in ("qwen3", "glm"):
        raise InputError(f"{config.name(heads_key)} is {heads}, which does not divide the hidden size {hidden}.")
    ffn_key = config.first("intermediate_size", "ffn_hidden_size", "n_inner")
    four_wide = family in ("bloom", "codegen", "gpt_bigcode", "mpt", "falcon", "gpt2")
    model = Model(
        family=family,
        config=config,
        transformers_5=transformers_5,
        layers=config.count(config.first("num_hidden_layers", "n_layer", "n_layers", "num_layers"), most=MAX_LAYERS),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=config.count(size_key, 128 if family in ("qwen3", "glm") else hidden // heads),
        ffn=4 * hidden if family in ("bloom", "mpt") else config.count(ffn_key, 4 * hidden if four_wide else None),
        vocabulary=config.count(config.first("vocab_size", "padded_vocab_size")),
        tied=config.switch("tie_word_embeddings", family in _TIED),
    )
    return replace(model, tree=FAMILIES[family](model))


def as_llama(model: Model) -> Model:
    """A Llama of the same sizes."""
    llama = replace(model, family="llama", config=Values({}))
    return replace(llama, tree=FAMILIES["llama"](llama))
