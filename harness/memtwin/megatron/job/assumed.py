"""The training settings that are assumed for a model that comes without any."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import cycle, islice

from memtwin.inputs.limits import MAX_LAYERS
from memtwin.megatron.job.argv import Flags
from memtwin.megatron.job.experts import layer_pattern

LONGEST_ASSUMED_SEQUENCE = 4096
_MODEL_PARALLEL = ("--tensor-model-parallel-size", "--context-parallel-size", "--pipeline-model-parallel-size")
_LEADING_DENSE_LAYERS = re.compile(r"\[0\]\*([0-9]{1,9})\+\[1\]\*[1-9][0-9]*")
_PER_LAYER = {"--moe-layer-freq", "--linear-attention-freq", "--window-attn-skip-freq", "--no-rope-freq"}
_PER_LAYER |= {"--hybrid-layer-pattern"}
_CAUSAL_WINDOW = re.compile(r"([0-9]{1,9}),0")


def assume_training(given: Flags, mentioned: Collection[str]) -> Flags:
    """Add the usual settings to `given`, and return them. `mentioned` are the user's flags, even those set to false."""
    positions = number(given, "--max-position-embeddings", LONGEST_ASSUMED_SEQUENCE)
    usual: Flags = {
        "--seq-length": (str(min(positions, LONGEST_ASSUMED_SEQUENCE)),),
        "--micro-batch-size": ("1",),
        "--use-distributed-optimizer": (),
    }
    if "--fp16" not in given:
        usual["--bf16"] = ()
    tensor, context = number(given, "--tensor-model-parallel-size"), number(given, "--context-parallel-size")
    is_barred = "--distribute-saved-activations" in given or given.get("--transformer-impl") == ("local",)
    if tensor > 1 and not is_barred and number(usual | given, "--seq-length") % (tensor * context) == 0:
        usual["--sequence-parallel"] = ()
    assumed = {name: words for name, words in usual.items() if name not in mentioned}
    given |= assumed

    length = number(given, "--seq-length")
    if "--position-embedding-type" in given and "--max-position-embeddings" not in mentioned:
        given["--max-position-embeddings"] = (str(max(positions, length)),)
    if "--num-layers" in mentioned:
        for name in given.keys() & _PER_LAYER - set(mentioned):
            given[name] = (_to_depth(name, "".join(given[name]), min(number(given, "--num-layers"), MAX_LAYERS)),)
    window = _CAUSAL_WINDOW.fullmatch("".join(given.get("--window-size", ())))
    if window and int(window[1]) + 1 >= length and "--global-kv-channels" not in given:
        del given["--window-size"]
    return assumed


def _to_depth(name: str, text: str, layers: int) -> str:
    """A model that is cut in depth keeps its first layers, and one that is made deeper repeats them."""
    if name == "--hybrid-layer-pattern":
        return "".join(islice(cycle(text), layers))
    if leading := _LEADING_DENSE_LAYERS.fullmatch(text):
        dense = min(int(leading[1]), layers)
        return f"[0]*{dense}+[1]*{layers - dense}"
    if text.isdecimal():
        return text
    return f"[{','.join(map(str, islice(cycle(layer_pattern(name[2:], text)), layers)))}]"


def filling_batch(given: Flags, world_size: int | None) -> Flags:
    """Megatron's own default is a single micro-batch, which would hide what a full pipeline holds."""
    pipeline = number(given, "--pipeline-model-parallel-size")
    if pipeline == 1:
        return {}
    replica = math.prod(number(given, name) for name in _MODEL_PARALLEL)
    expert_tensor = number(given, "--expert-tensor-parallel-size", number(given, "--tensor-model-parallel-size"))
    experts = number(given, "--expert-model-parallel-size") * expert_tensor * pipeline
    data = max(1, (world_size or math.lcm(replica, experts)) // replica)
    return {"--global-batch-size": (str(2 * pipeline * number(given, "--micro-batch-size") * data),)}


def number(given: Mapping[str, Sequence[str]], name: str, default: int = 1) -> int:
    """A flag's count, or the default. What is no count is left to the flag's own parser to refuse."""
    text = "".join(given.get(name, ()))
    return (int(text) or default) if text.isdecimal() and len(text) < 16 else default
