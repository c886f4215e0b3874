"""A model from a Hugging Face config.json, or from FasterTransformer's own config.ini."""

import configparser
import re
from pathlib import Path

from memtwin.errors import InputError
from memtwin.inputs.files import read_text
from memtwin.inputs.values import MAX_LAYERS, Values

_SHARED_SECTIONS = ("structure", "request", "ft_instance_hyperparameter")


def from_hugging_face(config: Values) -> Values:
    """The config under the keys of a config.ini."""
    bloom = config.choice("model_type", ("gpt2", "bloom")) == "bloom"
    hidden = config.count(config.first("hidden_size", "n_embd", "n_embed"))
    heads_key = config.first("n_head", "num_attention_heads")
    heads = config.count(heads_key)
    if hidden % heads:
        raise InputError(f"{config.name(heads_key)} is {heads}, which does not divide the hidden size {hidden}.")
    keys = {
        "model_variant": "bloom" if bloom else "gpt",
        "num_layer": config.count(config.first("n_layer", "num_hidden_layers"), most=MAX_LAYERS),
        "head_num": heads,
        "size_per_head": hidden // heads,
        "inter_size": 4 * hidden if bloom else config.count("n_inner", 4 * hidden),
        "vocab_size": config.count("vocab_size"),
        "max_pos_seq_len": config.count(config.first("n_positions", "max_position_embeddings"), 1024),
        "tie_word_embeddings": config.switch("tie_word_embeddings", True),
    }
    return Values(keys, config.origin)


def read_ini(path: Path) -> Values:
    """The model's section, over the sections of the C++ example's file that say how to run it."""
    text = read_text(path)
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        # An indented line would continue the one before it.
        parser.read_file((line.strip() for line in text.splitlines()), str(path))
    except configparser.Error as error:
        raise InputError(f"{path} is not a config.ini: {' '.join(str(error).split())[:200]}") from None
    sections = {
        name.strip().lower(): {key: value.strip("\"'") or None for key, value in parser[name].items()}
        for name in parser.sections()
    }
    shared = {key: value for name in _SHARED_SECTIONS for key, value in sections.get(name, {}).items()}
    models = [name for name, section in sections.items() if "head_num" in section]
    chosen = models[0] if len(models) == 1 else str(shared.get("model_name")).lower()
    if chosen not in models:
        found = f"has the models {', '.join(models)}, and model_name names none" if models else "has no head_num"
        raise InputError(f"{path} {found}. FasterTransformer's converters write one section, such as [gpt].")
    keys = shared | sections[chosen]
    keys["model_variant"] = keys.get("model_variant") or f"{chosen} {keys.get('model_name')}"
    return Values(keys, str(path))


def layer_numbers(values: Values, key: str, layers: int) -> frozenset[int]:
    words = re.findall(r"[^\s,\[\]]+", str(values.content[key]) if key in values else "")
    if not all(re.fullmatch("[0-9]{1,9}", word) and int(word) < layers for word in words):
        values.refuse(key, f"a list of layer numbers from 0 to {layers - 1}")
    return frozenset(map(int, words))
