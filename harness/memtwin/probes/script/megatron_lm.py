"""What stands in for the data, tokenizer, checkpoints and trackers of a script that is built on `megatron.training`."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from memtwin.errors import InputError
from memtwin.megatron.job.argv import Flags
from memtwin.megatron.job.derive import vocabulary
from memtwin.megatron.job.flags import flag_table
from memtwin.megatron.job.versions import EARLIER_DEFAULTS, NULL_TOKENIZER_ADDS_ONE, Version, parse_version
from memtwin.probes import hooks
from memtwin.probes.loop import Loop
from memtwin.probes.request import Request
from memtwin.probes.script import data
from memtwin.probes.script.layout import Layout

_DROPPED = re.compile(
    # Data and tokenizer
    r"data-(path|args-path|cache-path)|per-dataset|dataloader-(fast|defer)|--fim-|--split$|-msc$|storage-cache"
    r"|phase-transition|num-workers|full-dataset|tokenizer|tiktoken|(vocab|merge)-file|chat-template|gigatoken"
    # Checkpoints, trackers and profilers
    r"|save|load(?!er)|checkpoint|ckpt(?!-format)|finetune|replication|upcycling"
    r"|--log-(?!params-norm)|tensorboard|wandb|logger|otel|profil|record-|snapshot|trace|dump"
    # Restarts, process groups and host memory
    r"|inprocess|adlr|-ft-|straggler|fault-|injection|sniff|weight-hash|rejected|-backend$(?<=distributed-backend)"
    r"|fake-process|lazy-mpu|nccl-communicator|cpu-initialization"
    # The length of the run
    r"|train-(iters|samples)|-lr\b|rampup|--exit-|eval-|validation|to-skip|loss-scale$"
)
"""Only flags that Megatron itself has, and that have no effect on a step's memory, are held against this."""
_UNSET = (
    "data_path train_data_path valid_data_path test_data_path data_cache_path load pretrained_checkpoint "
    "tensorboard_dir wandb_project train_samples step_batch_size_schedule"
)
_SET = dict.fromkeys(_UNSET.split()) | {
    "mock_data": True,
    "num_workers": 0,
    "tokenizer_type": "NullTokenizer",
    "enable_one_logger": False,
    "train_iters": 3,
    "lr": 1e-6,
    "eval_iters": 0,
    "eval_interval": 1000,
    "log_interval": 1000,
    "save_interval": 1000,
    "initial_loss_scale": 1.0,
}


def install(request: Request, loop: Loop, layout: Layout) -> None:
    hooks.wrap("megatron.training.arguments", "parse_args", partial(_parse, request, layout))
    hooks.wrap("megatron.training.arguments", "validate_args", partial(_validate, request, loop, layout))
    # A script may name its checkpoints in code, once the arguments are read.
    hooks.wrap("megatron.training.checkpointing", "load_checkpoint", lambda *_, **__: (0, 0))
    hooks.wrap("megatron.training.checkpointing", "save_checkpoint", lambda *_, **__: None)
    data.install(layout)


def _installed() -> Version:
    return parse_version(".".join(sys.modules["megatron.core"].__version__.split(".")[:2]))


def _meant(request: Request) -> Version:
    return parse_version(request.job.megatron_version) if request.job.megatron_version else _installed()


def _parse(
    request: Request,
    layout: Layout,
    parse: Callable[..., Any],
    extra_args_provider: Any = None,
    *rest: Any,
    **more: Any,
) -> Any:
    def adjusted(parser: Any) -> Any:
        parser = extra_args_provider(parser) if extra_args_provider else parser
        for dest, value, span in EARLIER_DEFAULTS:
            if span.covers(_meant(request)) and not span.covers(_installed()):
                parser.set_defaults(**{dest: value})
        sys.argv[1:] = _kept(sys.argv[1:], parser._option_string_actions, request.job.flags, layout)
        return parser

    args = parse(adjusted, *rest, **more)
    if args.use_checkpoint_args:
        raise InputError("A probe opens no checkpoint. Give the model's flags in place of --use-checkpoint-args.")
    args.vocab_size = request.job.vocab_size or args.vocab_size
    _redirect_save(args, layout)
    return args


def _redirect_save(args: Any, layout: Layout) -> None:
    """Scripts name their runs after --save, and write their own files there. Other paths would be read."""
    if args.save:
        args.save = layout.scratch
        layout.note("A temporary folder stood in for --save.")


def _kept(words: Sequence[str], parsed: Mapping[str, Any], flags: Flags, layout: Layout) -> Iterator[str]:
    dropped, keeps, name = [], True, ""
    for word in words:
        if word.startswith("--"):
            name = word.partition("=")[0]
            keeps = not _is_dropped(name, name in parsed)
            if not keeps:
                dropped.append(name)
        # A file gives `64 128` as one value. Only the parser knows whether that is a text or a list.
        is_list = name in parsed and parsed[name].nargs not in (None, "?", 1) and flags.get(name) == (word,)
        if keeps:
            yield from word.split() if is_list else [word]
    if dropped:
        layout.note(
            f"These flags were left out, so the script found their defaults, such as None: {' '.join(dropped)}."
        )


def _is_dropped(name: str, is_parsed: bool) -> bool:
    flag = flag_table().get(name)
    if flag is None or name == "--save":
        return False
    if is_parsed:
        return flag.effect == "none" and bool(_DROPPED.search(name))
    return flag.effect == "none" or flag.versions.until < _installed()


def _validate(
    request: Request, loop: Loop, layout: Layout, validate: Callable[..., Any], args: Any, defaults: Any = None
) -> Any:
    from memtwin.probes import arguments

    for name, value in (defaults or {}).items():
        if getattr(args, name, None) is None:
            setattr(args, name, value)
    tokens, global_batch = vocabulary(args, _meant(request)), args.global_batch_size
    vars(args).update(_SET, vocab_size=tokens - NULL_TOKENIZER_ADDS_ONE.covers(_installed()))
    _redirect_save(args, layout)
    arguments.validate_for_probe(validate, loop.warnings, request.capped, args)

    multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
    layout.read(
        args,
        args.world_size,
        args.use_tp_pp_dp_mapping,
        num_experts=args.num_experts,
        micro_batch_size=args.micro_batch_size,
        global_batch_size=global_batch or args.global_batch_size,
        packs_sequences=data.packs_sequences(args),
        padded_vocab_size=getattr(args, "padded_vocab_size", None) or -(-tokens // multiple) * multiple,
    )
    layout.note(f"NullTokenizer stood in for the tokenizer, with {tokens:,} tokens.")
    layout.note("No checkpoint was loaded or saved, and no tracker was started.")
    loop.begin(args)
    return args
