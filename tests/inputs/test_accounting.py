"""Megatron-Bridge's config classes, read from its source, against what the reader of its run configs accounts for."""

import ast
from importlib.util import find_spec
from pathlib import Path

import pytest

from memtwin.megatron.readers import bridge
from memtwin.megatron.readers.accounting import OFF, is_listed
from memtwin.megatron.readers.bridge import read_bridge_config

MODEL = {"num_layers": 2, "vocab_size": 8}
# The classes that make up each section, Megatron-Core's among them.
CLASSES = {
    "model": [
        "bridge/models/gpt_provider.py GPTModelProvider",
        "core/transformer/transformer_config.py TransformerConfig",
        "core/transformer/transformer_config.py MLATransformerConfig",
        "core/model_parallel_config.py ModelParallelConfig",
    ],
    "optimizer": ["core/optimizer/optimizer_config.py OptimizerConfig"],
    "ddp": ["core/distributed/distributed_data_parallel_config.py DistributedDataParallelConfig"],
    "dist": [
        "bridge/training/config.py DistributedInitConfig",
        "training/config/common_config.py DistributedInitConfig",
    ],
    "train": ["bridge/training/config.py TrainingConfig", "training/config/training_config.py TrainingConfig"],
    "mixed_precision": ["bridge/training/mixed_precision.py MixedPrecisionConfig"],
    "comm_overlap": ["bridge/training/comm_overlap.py CommOverlapConfig"],
}


def source(name):
    spec = find_spec("megatron")
    found = [
        path for folder in (spec.submodule_search_locations if spec else ()) if (path := Path(folder, name)).exists()
    ]
    if not found:
        pytest.skip("needs the megatron-bridge and megatron-core packages")
    return ast.parse(found[0].read_text()).body


def defaults(where):
    """A default that is no literal is None: a function, a dtype or a factory."""
    file, name = where.split()
    (body,) = (node.body for node in source(file) if isinstance(node, ast.ClassDef) and node.name == name)
    values = {}
    for field in (node for node in body if isinstance(node, ast.AnnAssign)):
        value = next(
            (word.value for word in getattr(field.value, "keywords", ()) if word.arg == "default"), field.value
        )
        values[field.target.id] = value.value if isinstance(value, ast.Constant) else None
    return values


def test_every_section_is_accounted_for():
    config = dict.fromkeys(defaults("bridge/training/config.py ConfigContainer"), {"_target_": ".lora"})  # noqa: RUF024
    assert read_bridge_config(config | {"model": MODEL, "teacher": {"a": 1}}, "x").unknown.keys() == {"teacher"}
    assert CLASSES.keys() == set(bridge.ACCOUNTED)


@pytest.mark.parametrize("section", CLASSES)
def test_no_default_is_unknown(section):
    values = {name: value for where in CLASSES[section] for name, value in defaults(where).items()}
    assert len(values) > 10
    assert read_bridge_config({"model": MODEL, section: values | {"novelty": 1}}, "x").unknown.keys() == {
        f"{section}.novelty"
    }


def test_what_is_not_followed_of_lora_is_off_by_default():
    values = defaults("bridge/peft/lora.py LoRA") | defaults("bridge/peft/module_matcher.py ModuleMatcher")
    printed = {name.lower(): str(value).lower() for name, value in values.items()}
    assert [name for name, value in printed.items() if value not in OFF and not is_listed("peft", name, value)] == []


def test_every_precision_recipe_is_known():
    functions = [node for node in source("bridge/training/mixed_precision.py") if isinstance(node, ast.FunctionDef)]
    recipes = [function for function in functions if function.decorator_list]
    assert len(recipes) > 10
    for recipe in recipes:
        fields = {}
        assert bridge._apply_recipe(fields, recipe.name), recipe.name
        own = {
            node.targets[0].attr: node.value.value
            for node in recipe.body
            if isinstance(node, ast.Assign) and hasattr(node.targets[0], "attr")
        }
        assert {name: str(own[name]).lower() for name in own.keys() & fields.keys()}.items() <= fields.items()
