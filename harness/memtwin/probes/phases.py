"""The phases outside a training step, run after the two steps with Megatron's own code, short of reading and writing.

Each is measured as a rise, since `torch.cuda.max_memory_allocated()` has by then seen the steps.
"""

import copy
import gc
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import dict_utils, mapping, state_dict_utils, utils
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training import training

from memtwin.megatron.job import Settings
from memtwin.probes.meter import Meter
from memtwin.probes.recorder import leaves, unwrapped


class Phases:
    """Made as soon as the model and the optimizer are built."""

    def __init__(self, meter: Meter, model: Sequence[Any], optimizer: Any) -> None:
        self._meter, self._model, self._optimizer = meter, model, optimizer
        self._built, self._build_peak = meter.allocated(), meter.peak()

    def peaks(self, settings: Settings, args: Any, forward: Callable[..., Any]) -> Iterator[tuple[str, int]]:
        """Evaluation is run only where a flag asks for it. Checkpoints are run only in Megatron's default format."""
        yield "build", self._build_peak
        if settings.eval_iters != "0" and (settings.eval_iters or settings.eval_interval):
            level, args = self._meter.allocated(), copy.copy(args)
            args.micro_batch_size = settings.eval_micro_batch_size or args.micro_batch_size
            yield "evaluation", level + self._rise(partial(self._evaluate, args, forward))
        if settings.ckpt_format not in (None, "torch_dist") or args.use_megatron_fsdp:
            return
        if settings.save:
            level = self._meter.allocated()
            yield "save", level + self._rise(partial(self._save, not settings.no_save_optim))
        if settings.load or settings.pretrained_checkpoint:
            for part in leaves(self._optimizer):
                if part.optimizer is not None:
                    part.optimizer.state.clear()
            resumes = bool(settings.load) and not (settings.finetune or settings.no_load_optim)
            yield "load", self._built + self._rise(partial(self._load, resumes))

    def _rise(self, action: Callable[[], None]) -> int:
        gc.collect()
        start = self._meter.position()
        action()
        return max(accumulate((event.bytes for event in self._meter.events()[start:]), initial=0))

    def _evaluate(self, args: Any, forward: Callable[..., Any]) -> None:
        for chunk in self._model:
            chunk.eval()
        with torch.no_grad():
            training.get_forward_backward_func()(
                forward_step_func=partial(forward, args),
                data_iterator=[None] * len(self._model),
                model=self._model,
                num_microbatches=get_num_microbatches(),
                seq_length=args.seq_length,
                micro_batch_size=args.micro_batch_size,
                forward_only=True,
            )

    def _state_dict(self, with_optimizer: bool, is_loading: bool) -> dict[Any, Any]:
        metadata = {
            "distrib_optim_sharding_type": "dp_reshardable",
            "singleton_local_shards": False,
            "chained_optim_avoid_prefix": True,
            "checkpoint_version": 3.1,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        chunks = map(unwrapped, self._model)
        state = {f"model{index}": chunk.sharded_state_dict(metadata=metadata) for index, chunk in enumerate(chunks)}
        if with_optimizer and not self._optimizer.is_stub_optimizer:
            state["optimizer"] = self._optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
        return state

    def _save(self, with_optimizer: bool) -> None:
        state_dict_utils.save_preprocess(self._state_dict(with_optimizer, False), validate_access_integrity=False)

    def _load(self, with_optimizer: bool) -> None:
        """The steps of `dist_checkpointing.load`, whose reading fills tensors in place, and of `load_checkpoint`."""
        wanted = self._state_dict(with_optimizer, True)
        utils.force_all_tensors_to_non_fp8(wanted)
        sharded, local, factories = state_dict_utils.load_preprocess(wanted)
        sharded, loaded = utils.extract_sharded_base(sharded)
        dict_utils.merge(loaded, local)
        dict_utils.merge(loaded, dict_utils.dict_list_map_outplace(lambda each: each.data, sharded))
        loaded = mapping.apply_factory_merges(loaded, factories)
        for index, chunk in enumerate(self._model):
            unwrapped(chunk).load_state_dict(loaded[f"model{index}"], strict=False)
        if "optimizer" in loaded:
            self._optimizer.load_state_dict(loaded["optimizer"])
        else:
            self._optimizer.reload_model_params()
