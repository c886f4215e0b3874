"""Tells the form of a job by its content, and hands it to that form's reader."""

import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_FILE_BYTES
from memtwin.inputs.models import MODELS
from memtwin.megatron.readers.description import Description

Source = str | os.PathLike[str] | Mapping[str, object] | Description

_IN_FOLDER = ("model_config.yaml", "run_config.yaml", "config.json")
_LOG_SETTINGS = r"- arguments -|- task configuration -|configuration summary \(non-default|_split +\.{5}"
_LOG_LINES = r"consumed samples:|iterations\) memory|using world size:|\w \.{10}|\[rank ?[0-9]+\]|nccl info"
_MODEL_ARGS = r"""(?m)(?:^|[{,])[ \t]*["']?model_args["']?[ \t]*:"""
_COMMAND = r"^#!|(?<!\S)[-\N{EN DASH}\N{EM DASH}]{1,2}[a-z]|\.py\b"
_FORMS = (
    "It is no training log, pasted command, Hugging Face config.json or Megatron-Bridge run config, and has no "
    "MODEL_ARGS: the key of a model_config.yaml under which Megatron's flags go, as in `--num-layers: 32`."
)


def read_source(source: Source | None) -> Description:
    """Each reader is imported when its form turns up, to keep the start quick."""
    if source is None or isinstance(source, Description):
        return source or Description()
    if isinstance(source, Mapping):
        return _from_mapping(source, "The job")
    # os.path answers False for a name that is too long or out of reach, where pathlib raises.
    if not os.path.exists(source or os.curdir):  # noqa: PTH110
        return _built_in(os.fspath(source))
    path = Path(source)
    if path.is_dir():
        found = next((path / name for name in _IN_FOLDER if (path / name).is_file()), None)
        if not found:
            raise InputError(f"The folder {path} holds none of {', '.join(_IN_FOLDER)}. Name the job's file.")
        path = found
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, and memtwin reads a job twice. Save it to a file first.")
    return _from_file(path)


def _from_file(path: Path) -> Description:
    from memtwin.inputs.files import open_text, read_json

    with open_text(path) as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    lower, large = text.lower(), len(text) > MAX_FILE_BYTES
    has_settings = re.search(_LOG_SETTINGS, lower)
    is_script = lower.startswith("#!") and not large and not has_settings
    if not is_script and not has_settings and re.search(_MODEL_ARGS, lower):
        return _from_model_config(path, [])
    if large or has_settings or (re.search(_LOG_LINES, lower) and not is_script):
        from memtwin.megatron.readers.log import read_log

        return read_log(path)
    if text.lstrip().startswith("{"):
        return _from_mapping(read_json(path), str(path))
    if not is_script and re.search(r"^model[ \t]*:", lower, re.MULTILINE):
        from memtwin.inputs.yaml_document import YamlDocument

        return _from_mapping(YamlDocument(text, str(path)).content, str(path))
    if re.search(_COMMAND, lower):
        from memtwin.megatron.readers.command import read_command

        return read_command(text, str(path))
    if "\N{REPLACEMENT CHARACTER}" in text or "\0" in text:
        raise InputError(f"{path} is not text. Save it as UTF-8, and unpack it if it is compressed.")
    raise InputError(f"{path} is not a job. {_FORMS}")


def _from_mapping(config: Mapping[str, Any], origin: str) -> Description:
    keys = {str(key).strip().lower() for key in config}
    if "model_args" in keys:
        return _from_model_config(config, [])
    if "model_type" in keys:
        from memtwin.megatron.readers.hugging_face import read_hugging_face

        return read_hugging_face(config, origin)
    if "model" in keys:
        from memtwin.megatron.readers.bridge import read_bridge_config

        return read_bridge_config(config, origin)
    raise InputError(f"{origin} has no MODEL_ARGS, nor the model_type of a config.json, nor the model of a run config.")


def _from_model_config(source: Path | Mapping[str, object], warnings: list[str]) -> Description:
    from memtwin.megatron.readers.model_config import read_model_config

    return read_model_config(source, warnings)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def is_built_in(name: str) -> bool:
    return _plain(name) in map(_plain, MODELS)


@cache
def _built_in(name: str) -> Description:
    """A built-in model is a constant, so it is turned into flags once."""
    for known, config in MODELS.items():
        if _plain(known) == _plain(name):
            return _from_mapping(config, known)
    if Path(name).suffix[1:].isalpha():
        raise InputError(f"Cannot read {name}: No such file or directory.")
    raise InputError(f"Cannot read {name}: there is no such file, and the built-in models are {', '.join(MODELS)}.")
