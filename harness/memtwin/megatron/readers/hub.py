"""A model that is only named: by a folder, a built-in name or its name on the Hugging Face Hub."""

import os
from pathlib import Path

from memtwin.errors import InputError
from memtwin.inputs.files import read_json
from memtwin.inputs.hub import built_in_like, hub_config, is_hub_name
from memtwin.inputs.models import MODELS
from memtwin.megatron.readers.description import Description
from memtwin.megatron.readers.hugging_face import read_hugging_face


def read_named_model(name: str, beside: Path | None) -> Description:
    """`beside` is the file that names the model. Without one, only the built-in models are looked at."""
    for folder in (beside.parent, Path()) if beside else ():
        # os.path answers False for a name that is too long or out of reach, where pathlib raises.
        if os.path.isfile(config := folder / name / "config.json"):  # noqa: PTH113
            return read_hugging_face(read_json(config), str(config))
    if known := built_in_like(name):
        model = read_hugging_face(MODELS[known], known)
        guess = [] if is_hub_name(name) else [f"{name} is not here. By its name, it is taken for {known}."]
        return model._replace(warnings=[*model.warnings, *guess])
    if beside and is_hub_name(name):
        return read_hugging_face(read_json(hub_config(name)), name)
    where = "a folder here with a config.json, nor on the Hub" if beside else "looked up for pasted text"
    raise InputError(f"{name} is not a built-in model, and is not {where}.")
