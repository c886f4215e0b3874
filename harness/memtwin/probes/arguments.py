"""Hands the user's flags to Megatron's own parser, changed only so that two short steps run on synthetic data."""

import argparse
import io
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stderr, suppress
from functools import partial
from typing import Any

import megatron.core
from megatron.training import arguments

from memtwin.errors import CannotRunHere, InputError
from memtwin.megatron.job import Job
from memtwin.megatron.job.probe_flags import flags_for_probe, flags_that_the_twin_ignores
from memtwin.probes import needs, optimizers
from memtwin.probes.loop import capped_batch

_RUN_FLAGS = (
    "--train-iters 3 --lr 1e-6 --eval-iters 0 --eval-interval 1000 --log-interval 1000 --initial-loss-scale 1 "
    "--tokenizer-type NullTokenizer --mock-data --dataloader-type external --num-workers 0"
)


def validate_for_probe(validate: Callable[..., Any], warnings: list[str], capped: bool, args: Any, *more: Any) -> Any:
    """Megatron's `validate_args`, on a shorter step. What was lifted to pass it is added to `warnings`."""
    if capped and args.global_batch_size and args.micro_batch_size:
        args.global_batch_size = capped_batch(args, args.world_size, args.micro_batch_size, args.global_batch_size)
    optimizers.allow_fsdp(args)
    implementation = args.cross_entropy_fusion_impl
    if _refuses_te_cross_entropy(args):
        warnings.append(
            f"Megatron {megatron.core.__version__} refuses --cross-entropy-fusion-impl te for its numerics; "
            "the probe lifted the refusal."
        )
        args.cross_entropy_fusion_impl = "native"
    overlaps = args.tp_comm_overlap
    if overlaps and args.deterministic_mode:
        warnings.append("The probe lifted Megatron's refusal of --tp-comm-overlap with --deterministic-mode.")
        args.tp_comm_overlap = False
    validate(args, *more)
    args.tp_comm_overlap = overlaps
    args.cross_entropy_fusion_impl = implementation
    # TE reads this setting from the environment, and Megatron refuses to start unless the two agree.
    os.environ["NVTE_APPLY_QK_LAYER_SCALING"] = str(int(args.apply_query_key_layer_scaling))
    return args


def parse(job: Job, warnings: list[str], capped: bool) -> Any:
    """Megatron's validated `args`."""
    arguments.validate_args = partial(validate_for_probe, arguments.validate_args, warnings, capped)
    installed = ".".join(megatron.core.__version__.split(".")[:2])
    ignored = _known_to_parser(flags_that_the_twin_ignores(job, installed))
    sys.argv = ["memtwin", *ignored, *flags_for_probe(job, installed), *_RUN_FLAGS.split()]
    try:
        with redirect_stderr(io.StringIO()) as usage:
            return arguments.parse_and_validate_args()
    except SystemExit:
        cause = usage.getvalue().strip().rpartition("error: ")[2]
        raise CannotRunHere(f"Megatron {megatron.core.__version__} does not know this job's flags: {cause}") from None
    except (AssertionError, ValueError) as refusal:
        needs.blame_machine(refusal)
        raise InputError(f"Megatron {megatron.core.__version__} refuses this job: {refusal}") from refusal


def _known_to_parser(flags: list[list[str]]) -> list[str]:
    """memtwin does not record which versions have a flag that it ignores, nor which values."""
    if not flags:
        return []
    parser = argparse.ArgumentParser(allow_abbrev=False)
    arguments.add_megatron_arguments(parser)

    def parses(words: list[str]) -> bool:
        with suppress(SystemExit), redirect_stderr(io.StringIO()):
            return bool(parser.parse_args(words))
        return False

    everything = [word for words in flags for word in words]
    return everything if parses(everything) else [word for words in filter(parses, flags) for word in words]


def _refuses_te_cross_entropy(args: Any) -> bool:
    wanted = args.cross_entropy_loss_fusion and args.cross_entropy_fusion_impl == "te"
    return wanted and not (_megatron_at_least(0, 21) and megatron.core.utils.is_te_min_version("2.19.0"))


def _megatron_at_least(*version: int) -> bool:
    return tuple(map(int, megatron.core.__version__.split(".")[:2])) >= version
