"""What stands in for the data, tokenizer, checkpoints and trackers of a Megatron-Bridge recipe."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from memtwin.errors import InputError
from memtwin.megatron.readers.source import read_source
from memtwin.probes import hooks, optimizers
from memtwin.probes.loop import Loop, capped_batch
from memtwin.probes.request import Request
from memtwin.probes.script.layout import Layout

_TRAINING = "megatron.bridge.training"


def install(request: Request, loop: Loop, layout: Layout) -> None:
    hooks.wrap(f"{_TRAINING}.config", "runtime_config_update", partial(_adjust, request, loop, layout))
    hooks.wrap(f"{_TRAINING}.setup", "setup", partial(_set_up, loop, layout))
    hooks.replace(
        f"{_TRAINING}.setup",
        checkpoint_exists=lambda _: True,
        _should_load_checkpoint=lambda *_: False,
        _load_checkpoint_from_path=lambda **_: None,
    )
    hooks.after_import("megatron.bridge.models.conversion.auto_bridge", _leave_weights)


def _leave_weights(module: Any) -> None:
    provide = module.AutoBridge.to_megatron_provider
    module.AutoBridge.to_megatron_provider = lambda bridge, *_, **__: provide(bridge, load_weights=False)


def _adjust(request: Request, loop: Loop, layout: Layout, update: Callable[[Any], None], config: Any) -> None:
    from megatron.bridge.training import config as sections

    model, train = config.model, config.train
    tokens = request.job.vocab_size or _vocabulary(config)
    config.tokenizer = sections.TokenizerConfig(
        tokenizer_type="NullTokenizer",
        vocab_size=tokens,
        use_tokenizer_vocab_size=config.tokenizer.use_tokenizer_vocab_size,
    )
    layout.note(f"NullTokenizer stood in for the tokenizer, with {tokens:,} tokens.")
    config.dataset = _mock(config.dataset, sections.GPTDatasetConfig, layout)
    # PEFT insists on a base model's checkpoint.
    config.checkpoint = sections.CheckpointConfig(pretrained_checkpoint=os.devnull if config.peft else None)
    config.logger, config.profiling = sections.LoggerConfig(log_interval=1000), sections.ProfilingConfig()
    config.ft = config.straggler = config.nvrx_straggler = config.tensor_inspect = config.inprocess_restart = None
    layout.note("No checkpoint was loaded or saved, and no tracker was started.")
    config.validation.eval_iters = 0
    if train.num_epochs:
        train.num_epochs, train.train_iters = None, 10**6
    model.use_cpu_initialization, train.rampup_batch_size = False, None
    optimizers.allow_fsdp(SimpleNamespace(use_megatron_fsdp=config.ddp.use_megatron_fsdp))

    global_batch, world_size = train.global_batch_size, request.job.world_size
    if request.capped:
        train.global_batch_size = capped_batch(model, world_size, train.micro_batch_size, global_batch)
    update(config)
    config.optimizer.initial_loss_scale = 1.0
    layout.read(
        model,
        world_size,
        config.dist.use_tp_pp_dp_mapping,
        num_experts=model.num_moe_experts,
        micro_batch_size=train.micro_batch_size,
        global_batch_size=global_batch,
    )
    with suppress(InputError):
        read = read_source(config.to_dict())
        layout.flags = [] if read.gaps else [word for name, words in read.flags for word in (name, *words)]
    loop.begin(model)


def _vocabulary(config: Any) -> int:
    tokenizer = config.tokenizer
    if tokens := tokenizer.vocab_size if tokenizer.tokenizer_type == "NullTokenizer" else config.model.vocab_size:
        return tokens
    raise InputError("The size of the vocabulary is not known: memtwin opens no tokenizer files. Add --vocab-size.")


def _mock(dataset: Any, gpt: Any, layout: Layout) -> Any:
    """Without a blend, Bridge's GPT dataset is its mock. Other models have mocks of their own, which stay."""
    if not isinstance(dataset, gpt) and "Mock" in type(dataset).__name__:
        layout.note(f"The data came from the recipe's own {type(dataset).__name__}.")
        return dataset
    layout.note(f"Mock GPT data of the full length stood in for the recipe's {type(dataset).__name__}.")
    return gpt(
        seq_length=dataset.seq_length,
        skip_getting_attention_mask_from_dataset=getattr(dataset, "skip_getting_attention_mask_from_dataset", True),
        random_seed=0,
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        dataloader_type="single",
        num_workers=0,
        persistent_workers=False,
    )


def _set_up(loop: Loop, layout: Layout, set_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    built = set_up(*args, **kwargs)
    layout.settings["padded_vocab_size"] = built.state.cfg.model.vocab_size
    loop.place(built.pg_collection.pp.rank())
    loop.watch(built.model, built.optimizer)
    return built
