"""Each rank's weights from the shapes in a BELLE HDF5 checkpoint. No tensor is read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from math import prod
from pathlib import Path

import h5py

from memtwin.errors import InputError
from memtwin.fastertransformer.job import ITEM_BYTES
from memtwin.inputs.values import MAX_LAYERS, read_flags
from memtwin.profile import Profile, RankProfile
from memtwin.version import __version__

_MAX_TENSORS = 200_000
_LAYER = re.compile(r"model\.layers\.([0-9]{1,9})\.(.+\.(?:weight|bias))(?:\.([0-9]{1,9}))?")
_OUTER = re.compile(r"model\.(wte|wpe|lm_head\.weight|(pre_decoder|final)_layernorm\.(weight|bias))")

Size = tuple[int, int]
"""A tensor's elements, and the bytes of one as it is stored."""


def import_checkpoint(path: Path, *, flags: Sequence[str] = (), world_size: int | None = None) -> Profile:
    warnings: list[str] = []
    given = read_flags(flags, ("--tensor-para-size", "--pipeline-para-size", "--data-type"), warnings)
    item = ITEM_BYTES[given.choice("--data-type", ITEM_BYTES)] if "--data-type" in given else None
    outer, layers = _sorted(path, _sizes(path), warnings)
    tensor = _tensor_ranks(path, layers)
    if given.count("--tensor-para-size", tensor) != tensor:
        raise InputError(f"--tensor-para-size must be {tensor}: {path} is split that many ways.")
    stages = given.count("--pipeline-para-size", max((world_size or 1) // tensor, 1), most=MAX_LAYERS)
    if world_size not in (None, tensor * stages):
        raise InputError(
            f"--world-size is {world_size}, not {path}'s {tensor} tensor ranks times --pipeline-para-size."
        )
    if len(layers) % stages:
        raise InputError(f"--pipeline-para-size is {stages}, which does not divide the {len(layers)} layers of {path}.")
    ranks, each = [], len(layers) // stages
    for rank in range(tensor * stages):
        stage, shard = divmod(rank, tensor)
        tensors = (shards for number in range(stage * each, (stage + 1) * each) for shards in layers[number].values())
        held = [*outer, *(shards.get(None) or shards[shard] for shards in tensors)]
        weights = sum(elements * (item or stored) for elements, stored in held)
        ranks.append(RankProfile(rank, stage, sum(elements for elements, _ in held), resident_bytes=weights))
    versions = {"memtwin": __version__}
    return Profile("recorded", "unknown", tuple(ranks), versions, warnings=tuple(warnings), system="fastertransformer")


def _sizes(path: Path) -> dict[str, Size]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            if len(file) > _MAX_TENSORS:
                raise InputError(f"{path} has {len(file):,} groups, beyond the limit of {_MAX_TENSORS:,}.")
            return {name: _size(path, file, name) for name in file}
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"Cannot read {path} as HDF5: {str(error)[:200]}") from None


def _size(path: Path, file: h5py.File, name: str) -> Size:
    found = file
    for step, kind in ((name, h5py.Group), ("weights", h5py.Dataset)):
        # Any other link could lead into another file.
        if not isinstance(found.get(step, getlink=True), h5py.HardLink) or not isinstance(found := found[step], kind):
            raise InputError(f"{path} is not a BELLE checkpoint: {name!r:.80} is not a group with a dataset `weights`.")
    return prod(found.shape or (0,)), found.dtype.itemsize


Layers = dict[int, dict[str, dict[int | None, Size]]]
"""By layer, tensor and tensor rank, which is None for a tensor that is not split."""


def _sorted(path: Path, sizes: dict[str, Size], warnings: list[str]) -> tuple[list[Size], Layers]:
    layers: Layers = defaultdict(lambda: defaultdict(dict))
    outer, strays = [], []
    for name, size in sizes.items():
        if match := _LAYER.fullmatch(str(name)):
            layers[int(match[1])][match[2]][int(match[3]) if match[3] else None] = size
        elif _OUTER.fullmatch(str(name)):
            outer.append(size)
        else:
            strays.append(name)
    if "model.wte" not in sizes or not layers:
        raise InputError(f"{path} is not a BELLE checkpoint: it needs the groups model.wte and model.layers.0.*.")
    if strays:
        warnings.append(f"{len(strays)} groups that the loader does not read are left out, such as {strays[0]!r:.80}.")
    return outer, dict(layers)


def _tensor_ranks(path: Path, layers: Layers) -> int:
    """How many ways the file is split, once it is seen to be complete."""
    count = 1 + max(shard or 0 for layer in layers.values() for shards in layer.values() for shard in shards)
    names = sorted(set.union(*map(set, layers.values())))
    for number in range(max(layers) + 1):
        for name in names:
            shards = layers.get(number, {}).get(name, {})
            if None not in shards and len(shards) < count:
                raise InputError(f"{path} lacks model.layers.{number}.{name}, or a shard of it. Is it complete?")
    return count
