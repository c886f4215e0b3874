"""Mock data for a script of Megatron-LM: its own under --mock-data, or else batches that are made here."""

import io
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from importlib.metadata import PathDistribution, distributions
from inspect import isgenerator
from itertools import chain
from typing import Any
from unittest.mock import patch

import torch

from memtwin.probes import hooks
from memtwin.probes.script import alone
from memtwin.probes.script.layout import Layout

_open = io.open


def install(layout: Layout) -> None:
    hooks.wrap("*training", "build_train_valid_test_data_loaders", partial(_build_loaders, layout))
    hooks.wrap("megatron.*.data_samplers", "build_pretraining_data_loader", _build_loader)
    hooks.wrap("megatron.core.datasets.gpt_dataset", "_get_ltor_masks_and_position_ids", _masks)
    hooks.after_import("megatron.core.datasets", _borrow_helpers)


def _borrow_helpers(package: Any) -> None:
    """A checkout lacks the compiled `helpers_cpp`, which the wheel has."""
    for wheel in distributions(name="megatron-core"):
        if isinstance(wheel, PathDistribution):
            package.__path__.append(str(wheel.locate_file("megatron/core/datasets")))


def _masks(make: Callable[..., Any], tokens: Any, *options: Any) -> Any:
    """Megatron makes the square mask through two matrices of floats, which would be most of a probe's own memory."""
    *options_before, wants_square = options
    _, *rest = make(tokens, *options_before, False)
    return _square(len(tokens)) if wants_square else None, *rest


def _square(length: int) -> Any:
    return torch.zeros((), dtype=torch.bool).expand(1, length, length)


def _build_loaders(layout: Layout, build: Callable[..., Any], provider: Any, /, *args: Any, **kwargs: Any) -> Any:
    @wraps(provider)
    def datasets(*sizes: Any, **options: Any) -> Any:
        try:
            train = alone.as_first_tensor_rank(_without_files, partial(provider, *sizes, **options))
            layout.note("The script's own datasets were built with --mock-data.")
        except Exception as problem:
            cause = f"{type(problem).__name__}: {problem}".partition("\n")[0].rstrip(".")
            layout.note(f"Mock GPT batches stood in for the script's datasets, which need real data ({cause}).")
            train = None
        return _batches() if train is None else train, None, None

    # Else the first rank would tell the others whether there is anything to train on.
    datasets.is_distributed = True  # type: ignore[attr-defined]
    return build(datasets, *args, **kwargs)


def _without_files(provider: Callable[[], Any]) -> Any:
    """The training set, if it can be built and gives a sample without opening a file of the user's."""

    def guarded(file: Any, *args: Any, **kwargs: Any) -> Any:
        name = str(file)
        if not (name.startswith((sys.prefix, sys.base_prefix, "/proc/", "/sys/")) or name.endswith(".py")):
            raise PermissionError(f"the probe does not open {name}")
        return _open(file, *args, **kwargs)

    with patch("builtins.open", guarded), patch("io.open", guarded):
        train = provider()[0]
        if isinstance(train, Iterator):
            return chain([next(train)], train)
        if isinstance(train, torch.utils.data.IterableDataset | torch.utils.data.DataLoader):
            next(iter(train))
        elif train is not None:
            train[0]
        return train


def _build_loader(build: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
    return dataset if isgenerator(dataset) else build(dataset, *args, **kwargs)


def packs_sequences(args: Any) -> bool:
    return bool(args.sft or getattr(args, "dataloader_inter_document_masking", False))


def _batches() -> Iterator[dict[str, Any]]:
    """As Megatron's GPT datasets give them. A packed sequence is one document, the longest that there can be."""
    from megatron.training import get_args

    args = get_args()
    rows, length = args.micro_batch_size, args.seq_length
    while True:
        positions = torch.arange(length).repeat(rows, 1)
        tokens = positions % args.make_vocab_size_divisible_by
        batch = {"tokens": tokens, "labels": tokens, "loss_mask": torch.ones(rows, length), "position_ids": positions}
        if packs_sequences(args):
            starts = torch.tensor([[0, length]] * rows, dtype=torch.int32)
            batch |= {"cu_seqlens": starts, "cu_seqlens_padded": starts, "max_seqlen": starts[:, 1].clone()}
        if args.create_attention_mask_in_dataloader:
            batch["attention_mask"] = _square(length).expand(rows, -1, -1, -1)
        yield batch
