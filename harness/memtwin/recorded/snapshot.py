"""A recording from `torch.cuda.memory._dump_snapshot`: the peak of its history, and who held the memory then."""

import io
import pickle
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, NamedTuple, NoReturn

from memtwin.errors import InputError
from memtwin.profile import Place, RankProfile, SourceLine
from memtwin.recorded.recording import Recording, Setting

MAX_BYTES = 2 * 2**30
MOST_LINES = 10
Frames = Sequence[Mapping[str, Any]]
"""A stack, innermost first."""

# Megatron's files, and the modules that they are the code of. The innermost frame that is one of these decides.
_MODULES = {
    r"distributed/(param_and_grad_buffer|distributed_data_parallel)\.py": "gradient and parameter buffers",
    r"/optim(izers?)?/": "optimizer",
    r"/peft/": "adapters",
    r"/ssm/|mamba_ssm/|/fla/": "mixer",
    r"cross_entropy\w*\.py": "loss",
    r"moe/experts\.py": "mlp.experts",
    r"moe/shared_experts\.py": "mlp.shared_experts",
    r"moe/router\.py": "mlp.router",
    r"moe/token_dispatcher\.py": "mlp.token_dispatcher",
    r"transformer/(mlp|moe/moe_layer)\.py": "mlp",
    r"dot_product_attention": "self_attention.core_attention",
    r"transformer/(multi_latent_)?attention\.py": "self_attention",
    r"embeddings/\w+\.py": "embedding",
    r"transformer/multi_token_prediction\.py": "mtp",
    r"transformer/transformer_layer\.py": "layer (norms and residuals)",
    r"transformer/transformer_block\.py": "decoder",
    r"gpt/gpt_model\.py": "output_layer",
    r"pipeline_parallel/p2p_communication\.py": "pipeline buffers",
}
_WITHOUT_FRAMES = "without Python frames: the backward pass"
_FROM_BEFORE = "from before the history: weights and other state"
# torch.compile writes its code to files that are named by a hash.
_GENERATED = re.compile(r"[a-z0-9]{52}\.py")
_LIBRARY = re.compile(r"(?:.*/)?(megatron/(?:core|training|bridge)/.*|transformer_engine/pytorch/.*|torch/.*)")


class _PlainUnpickler(pickle.Unpickler):
    """Without classes and functions, a pickle can only build lists, dictionaries, numbers and text."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and memtwin admits plain data only")


class _Allocation(NamedTuple):
    bytes: int
    frames: Frames
    is_earlier: bool = False


def from_snapshot(file: BinaryIO, path: Path) -> Recording:
    if (path.is_file() and path.stat().st_size > MAX_BYTES) or len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 2**30} GiB. Record it with a lower max_entries.")
    try:
        snapshot = _PlainUnpickler(io.BytesIO(content)).load()
    except Exception as error:  # Damaged input can make the unpickler raise nearly anything.
        raise InputError(f"{path} is not a whole memory snapshot: {str(error)[:200] or 'it is cut off'}.") from None
    try:
        return _recording(path.stem, snapshot)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is not a snapshot from torch.cuda.memory._dump_snapshot.") from None


def _recording(name: str, snapshot: Mapping[str, Any]) -> Recording:
    traces = list(snapshot.get("device_traces") or [[]])
    device = max(range(len(traces)), key=lambda index: len(traces[index]))
    events = traces[device]
    if not any(event["action"] == "alloc" for event in events):
        raise InputError("The snapshot has no history, and so no peak. Train with --record-memory-history.")
    segments = [segment for segment in snapshot["segments"] if segment.get("device", device) == device]
    held, frames = _held_at_peak(events, segments)

    modules, lines = Counter[str](), Counter[str]()
    for allocation in held:
        module = _module(allocation.frames)
        modules[_FROM_BEFORE if allocation.is_earlier and module == _WITHOUT_FRAMES else module] += allocation.bytes
        if line := _line(allocation.frames):
            lines[line] += allocation.bytes
    figures = RankProfile(
        0,
        peak_at=Place(_phase(frames), _module(frames) if _line(frames) else None),
        peak_lines=[SourceLine(*pair) for pair in lines.most_common(MOST_LINES)],
    )
    has_step = _has_step(events)
    if not has_step:
        figures = replace(figures, phase_peak_bytes={"build": modules.total()})
    elif _ends_after_first_step(events):
        figures = replace(figures, first_step_peak_bytes=modules.total())
    else:
        figures = replace(figures, peak_bytes=modules.total(), reserved_peak_bytes=_reserved_peak(events, segments))
    ran_out = any(event["action"] == "oom" for event in events)

    def for_rank(setting: Setting, warnings: list[str]) -> list[RankProfile]:
        if not has_step:
            warnings.append(
                "The snapshot has no training step: no forward or backward pass is in its history. Its peak is that of "
                "building the model and loading it, and training will need more."
            )
        if ran_out:
            warnings.append("Memory ran out during the snapshot's history, so the job's own peak is higher.")
        if setting.rank is None and setting.world_size != 1:
            warnings.append("A snapshot does not name its rank. It is taken as rank 0; --rank names another.")
        return [replace(figures, rank=setting.rank or 0)]

    return Recording(name, for_rank, peak_by_module=dict(modules.most_common()))


def _charged(size: int) -> int:
    return -(-int(size) // 512) * 512


def _held_at_peak(events: Sequence[Any], segments: Sequence[Any]) -> tuple[list[_Allocation], Frames]:
    """The history may start late. What was there before it is either released in it, or still there at its end."""
    actions = {event["action"] for event in events}
    release = next((action for action in ("free_requested", "free_completed") if action in actions), "free")
    moves = [event for event in events if event["action"] in ("alloc", release)]
    first_moves = {event["addr"]: event for event in reversed(moves)}
    alive = {
        address: _Allocation(_charged(event["size"]), (), is_earlier=True)
        for address, event in first_moves.items()
        if event["action"] == release
    }
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] == "active_allocated" and block.get("address", address) not in first_moves:
                size = _charged(block.get("requested_size", block["size"]))
                alive[block.get("address", address)] = _Allocation(size, block.get("frames", ()), is_earlier=True)
            address += block["size"]

    level = highest = steps_to_peak = 0
    for count, event in enumerate(moves, 1):
        level += _charged(event["size"]) * (1 if event["action"] == "alloc" else -1)
        if level > highest:
            highest, steps_to_peak = level, count
    frames: Frames = ()
    for event in moves[:steps_to_peak]:
        if event["action"] == "alloc":
            frames = event.get("frames", ())
            alive[event["addr"]] = _Allocation(_charged(event["size"]), frames)
        else:
            alive.pop(event["addr"], None)
    return list(alive.values()), frames


def _reserved_peak(events: Sequence[Any], segments: Sequence[Any]) -> int | None:
    signs = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}
    level = highest = sum(int(segment["total_size"]) for segment in segments)
    for event in reversed(events):
        level -= signs.get(event["action"], 0) * int(event.get("size", 0))
        highest = max(highest, level)
    return highest if segments else None


def _has_step(events: Sequence[Any]) -> bool:
    """A history that has no Python frames cannot show that it has none."""
    stacks = [event.get("frames", ()) for event in events if event["action"] == "alloc"]
    names = {frame["name"] for frames in stacks for frame in frames if frame["filename"].endswith(".py")}
    return not names or not names.isdisjoint(("forward", "forward_step", "backward", "backward_step"))


def _ends_after_first_step(events: Sequence[Any]) -> bool:
    """Adam makes its moments in its first step. Whether it did so with no forward pass afterwards."""
    released = set()
    for event in reversed(events):
        if event["action"].startswith("free"):
            released.add(event["addr"])
        elif event["action"] == "alloc":
            frames = event.get("frames", ())
            if _phase(frames) == "forward":
                return False
            if event["addr"] not in released and any(frame["filename"].endswith("adam.py") for frame in frames):
                return True
    return False


def _phase(frames: Frames) -> str:
    names = {frame["name"] for frame in frames if frame["filename"].endswith(".py")}
    if not names or names & {"backward", "backward_step"}:
        return "backward"
    return "forward" if "forward" in names else "optimizer" if "step" in names else "build"


def _module(frames: Frames) -> str:
    python = [frame for frame in frames if frame["filename"].endswith(".py")]
    for frame in python:
        for pattern, module in _MODULES.items():
            if re.search(pattern, frame["filename"]):
                is_weights = module != "optimizer" and "buffers" not in module and _phase(python) == "build"
                return f"{module} (weights)" if is_weights else module
    line = _line(python)
    return line.partition(":")[0] if line else _WITHOUT_FRAMES


def _line(frames: Frames) -> str | None:
    """The innermost line outside torch, without the folders of the user's machine."""
    for frame in frames:
        name = frame["filename"]
        short = library[1] if (library := _LIBRARY.fullmatch(name)) else PurePosixPath(name).name
        if name.endswith(".py") and not short.startswith("torch/") and not _GENERATED.fullmatch(short):
            return f"{short}:{int(frame['line'])}"
    return None
