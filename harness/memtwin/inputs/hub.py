"""A model's `config.json` by its name on the Hugging Face Hub. No other file is fetched."""

import re
from pathlib import Path

from memtwin.errors import InputError
from memtwin.inputs.models import MODELS

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,95}/[A-Za-z0-9][\w.-]{0,95}", re.ASCII)
_FILE_NAME = re.compile(r".*\.(?:ya?ml|json|sh|sbatch|slurm|txt|log|out|err|gz|py)", re.IGNORECASE)
_PUBLISHERS: tuple[str, ...] = (
    "meta-llama",
    "llm-research",
    "qwen",
    "mistralai",
    "deepseek-ai",
    "openai",
    "openai-community",
    "nvidia",
)
_PUBLISHERS += ("moonshotai", "zai-org", "zhipuai", "minimaxai", "google", "xiaomimimo")
# Releases of one shape, from the Hub's names to the built-in ones.
_SAME_SHAPE = {
    r"^(?:meta|nvidia)-": "",
    r"(?:[-_](?:instruct|it|pt|8k|chat|base|thinking|hf|mcore|bf16|v0\.1|2507|0324|0528|torch_dist))+$": "",
    r"^llama-?3\.[13]-(8b|70b)$": r"llama3-\1",
    r"^deepseek-(?:r1|v3\.1)$": "deepseek-v3",
    r"^(llama-?4-(?:scout|maverick))-17b-\d+e$": r"\1",
    r"^gpt2$": "gpt2-124m",
    r"^gpt2-xl$": "gpt2-1.5b",
}


def is_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not _FILE_NAME.fullmatch(name)


def built_in_like(name: str) -> str | None:
    """The built-in model of the shape that a Hub name, or a checkpoint's folder, is named for."""
    if is_hub_name(name) and name.partition("/")[0].lower() not in _PUBLISHERS:
        return None
    model = name.rstrip("/").rpartition("/")[2].lower()
    for spelling, plain in _SAME_SHAPE.items():
        model = re.sub(spelling, plain, model[:200])
    return next((known for known in MODELS if known.replace("-", "") == re.sub("[-_]", "", model)), None)


def hub_config(name: str) -> Path:
    """From the local cache if it is there."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json"))
    except errors.GatedRepoError:
        why = "it is gated. Accept its terms on the Hub and log in with `hf auth login`, or give its config.json"
    except errors.LocalEntryNotFoundError:
        why = "it is not in the local cache, and the Hub cannot be reached. Go online, or give its config.json"
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError):
        why = "there is no such file, and the Hub has no public model of that name with a config.json"
    except Exception as error:  # Its HTTP library's errors have no base in common with its own.
        why = f"the Hub did not give its config.json ({' '.join(str(error).split())[:200]})"
    raise InputError(f"Cannot read {name}: {why}.")
