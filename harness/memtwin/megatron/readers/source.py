"""Tells the form of a job by its content, and hands it to that form's reader."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from memtwin.errors import InputError
from memtwin.inputs.limits import MAX_FILE_BYTES
from memtwin.inputs.models import MODELS
from memtwin.megatron.readers.description import Description

Source = str | os.PathLike[str] | Mapping[str, object] | Description

_IN_FOLDER = ("model_config.yaml", "run_config.yaml", "config.json", "config.yaml", "wandb-metadata.json")
_DUMP, _ENTRY = r"- arguments -|_split +\.{5}", r"\w +\.{8}"
_BRIDGE_BANNER = r"- task configuration -|configuration summary \(non-default"
_BRIDGE_CONFIG = r"_target_: megatron\.bridge\.training\.config\.configcontainer"
_LOG_LINES = r"consumed samples:|iterations\) memory|using world size:|\w \.{10}|\[rank ?[0-9]+\]|nccl info"
_MODEL_ARGS = r"""(?m)(?:^|[{,])[ \t]*["']?model_args["']?[ \t]*:"""
_YAML_START = r"(?:[ \t]*(?:#.*|---)?\n)*+\w+:\s"
_COMMAND = "(?m)^#!|(?<![^\\s\"'(])[-\u2010-\u2015\u2212]{1,2}[a-z]|\\.py\\b|\\.s(?:h|batch|lurm)\\b"
_WHOLE_COMMAND = r"--num[-_]layers[ =]|megatron (?:sft|pt) "
_FORMS = (
    "It is no launch script, training log, Hugging Face config.json or Megatron-Bridge run config, and has no "
    "MODEL_ARGS: the key of a model_config.yaml under which Megatron's flags go, as in `--num-layers: 32`."
)


class _Origin(NamedTuple):
    name: str
    path: Path | None = None
    """None where no other file may be opened."""
    environ: Mapping[str, str] = {}
    script_args: Sequence[str] | None = None


def read_source(
    source: Source | None, environ: Mapping[str, str] | None = None, script_args: Sequence[str] | None = None
) -> Description:
    """`environ`, by default the shell's, and `script_args` are what a launch script would be started with.

    Each reader is imported when its form turns up, to keep the start quick.
    """
    if source is None or isinstance(source, Description):
        return source or Description()
    if isinstance(source, Mapping):
        return _from_mapping(source, _Origin("The job"))
    # os.path answers False for a name that is too long or out of reach, where pathlib raises.
    if os.fspath(source) != "-" and not os.path.exists(source or os.curdir):  # noqa: PTH110
        return _named(os.fspath(source))
    from memtwin.inputs.files import name_of, open_text

    path = Path(source)
    if path.is_dir():
        found = next((path / name for name in _IN_FOLDER if (path / name).is_file()), None)
        if not found:
            raise InputError(f"The folder {path} holds none of {', '.join(_IN_FOLDER)}. Name the job's file.")
        path = found
    if path.is_char_device() or path.is_block_device():
        raise InputError(f"{path} is a device, and no job. `-` reads standard input.")
    with open_text(path) as file:
        return _from_stream(file, _Origin(name_of(path), path, os.environ if environ is None else environ, script_args))


def read_pasted(text: str, name: str = "The pasted text") -> Description:
    """A job of any form from text that is not to be trusted with this machine.

    No file that the text names is opened, whether by `source`, as a model's folder or otherwise; nothing is fetched
    from the Hub; and no variable is taken from the shell. A built-in model may be named as on the Hub.
    """
    from io import StringIO

    from memtwin.megatron.readers.hub import read_named_model

    if re.fullmatch(r"\s*\w[\w./-]*\s*", text):
        return read_named_model(text.strip(), None)
    return _from_stream(StringIO(text.removeprefix("\ufeff"), newline=None), _Origin(name))._replace(ignores_shell=True)


def _from_stream(file: TextIO, origin: _Origin) -> Description:
    text = file.read(MAX_FILE_BYTES + 1)
    if not text.strip():
        raise InputError(f"{origin.name} is empty.")
    if re.match("\N{REPLACEMENT CHARACTER}[\x02-\x05]", text):
        raise InputError(
            f"{origin.name} is a pickle, and no job. `memtwin import {origin.name}` reads a memory snapshot."
        )
    lower = text.lower()
    if len(text) > MAX_FILE_BYTES and re.search(_MODEL_ARGS, lower) and not re.search(_DUMP, lower):
        raise InputError(f"{origin.name} is larger than {MAX_FILE_BYTES // 1024} KiB, which is the limit.")
    if _is_log(lower):
        from memtwin.megatron.readers.log import read_log

        return read_log(file, origin.name, head=text)
    is_script = lower.lstrip().startswith(("#!", "#sbatch"))
    if not is_script and re.search(_MODEL_ARGS, lower):
        return _from_model_config(text, origin.name)
    if re.match(r"\s*\{\s*[\"}]", text) or (text.lstrip().startswith("{") and not re.search(_COMMAND, lower)):
        from memtwin.inputs.files import parse_json

        return _from_mapping(parse_json(text, origin.name), origin)
    if not is_script and re.search(r"(?m)^(?:model|_wandb|wandb_version)[ \t]*:|^\w+:\n +(?:desc|value):", lower):
        from memtwin.inputs.yaml_document import YamlDocument

        document = YamlDocument(text, origin.name)
        return _from_mapping(document.content, origin, document.place)
    if "\0" in text or (text.count("\N{REPLACEMENT CHARACTER}") > len(text) / 10):
        raise InputError(f"{origin.name} is not text. Save it as UTF-8; `memtwin import` reads memory snapshots.")
    if is_script or re.search(_COMMAND, lower):
        from memtwin.megatron.readers.script import read_script

        return read_script(text, origin.name, origin.path, origin.environ, origin.script_args)
    raise InputError(f"{origin.name} is not a job. {_FORMS}")


def _is_log(lower: str) -> bool:
    has_dump = re.search(_DUMP, lower) and re.search(_ENTRY, lower)
    if has_dump or len(lower) > MAX_FILE_BYTES or re.search(_BRIDGE_BANNER, lower):
        return True
    has_log_lines = bool(re.search(_LOG_LINES, lower))
    if configs := re.findall(_BRIDGE_CONFIG, lower):
        return has_log_lines or len(configs) > 1 or not re.match(_YAML_START, lower)
    # A bug report may have a command, and after it some of what the command printed.
    return has_log_lines and not (lower.startswith("#!") or re.search(f"{_MODEL_ARGS}|{_WHOLE_COMMAND}", lower))


def _from_mapping(config: Mapping[str, Any], origin: _Origin, place: Any = None) -> Description:
    keys = {str(key).strip().lower() for key in config}
    if "model_args" in keys:
        return _from_model_config(config, origin.name)
    is_wandb = all(
        isinstance(entry, Mapping) and "value" in entry for key, entry in config.items() if key != "wandb_version"
    )
    if (is_wandb and keys) or config.keys() >= {"args", "program"}:
        from memtwin.megatron.readers.wandb import read_wandb_config, read_wandb_metadata

        return (read_wandb_config if is_wandb else read_wandb_metadata)(config, origin.name, origin.path)
    if "model_type" in keys:
        from memtwin.megatron.readers.hugging_face import read_hugging_face

        return read_hugging_face(config, origin.name)
    if "model" in keys:
        from memtwin.megatron.readers.bridge import read_bridge_config

        return read_bridge_config(config, origin.name, place)
    raise InputError(
        f"{origin.name} has no MODEL_ARGS, nor the model_type of a config.json, nor the model of a run config."
    )


def _from_model_config(source: str | Mapping[str, object], origin: str) -> Description:
    from memtwin.megatron.readers.model_config import read_model_config

    return read_model_config(source, [], origin)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def is_built_in(name: str) -> bool:
    return _plain(name) in map(_plain, MODELS)


def _named(name: str) -> Description:
    if is_built_in(name):
        return _built_in(name)
    from memtwin.inputs.hub import is_hub_name
    from memtwin.megatron.readers.hub import read_named_model

    # A path that is mistyped is not sent to the Hub.
    if is_hub_name(name) and not Path(name).parent.is_dir():
        return read_named_model(name, Path())
    if Path(name).suffix[1:].isalpha() or "/" in name:
        raise InputError(f"Cannot read {name}: No such file or directory.")
    raise InputError(f"Cannot read {name}: there is no such file, and the built-in models are {', '.join(MODELS)}.")


@cache
def _built_in(name: str) -> Description:
    """A built-in model is a constant, so it is turned into flags once."""
    known = next(known for known in MODELS if _plain(known) == _plain(name))
    return _from_mapping(MODELS[known], _Origin(known))
