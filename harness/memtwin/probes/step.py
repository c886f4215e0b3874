"""Two steps of Megatron's own training loop on synthetic data. Both probes run exactly this."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.utils import get_batch_on_this_cp_rank
from megatron.training import argument_utils, global_vars, training

from memtwin.megatron.job import Job
from memtwin.probes import arguments, peers, stage_shapes, tuning
from memtwin.probes.loop import Loop
from memtwin.probes.meter import Meter
from memtwin.probes.phases import Phases
from memtwin.probes.recorder import unwrapped
from memtwin.probes.request import Outcome, Request


def run(request: Request, meter: Meter) -> Outcome:
    """A process can do this once."""
    job: Job = request.job
    loop = Loop(request, meter, job.settings.expert_imbalance)
    args = arguments.parse(job, loop.warnings, request.capped)
    model = argument_utils.hybrid_config_from_args if args.hybrid_layer_pattern else argument_utils.gpt_config_from_args
    config = argument_utils.pretrain_cfg_container_from_args(args, model(args))
    if job.settings.lora_rank or job.settings.freeze_parameters:
        config.model.pre_wrap_hooks.append(partial(tuning.tune, job.settings))
    if hasattr(global_vars, "set_run_config"):
        global_vars.set_run_config(config)
    # The wheel lacks the Makefile of the dataset helpers, and synthetic data needs none.
    dataset_utils.compile_helpers = lambda: None

    built: list[Phases] = []

    def prepare(model: Sequence[Any], optimizer: Any) -> None:
        built.append(Phases(meter, model, optimizer))
        if peers.are_absent() and job.settings.mtp_stage is not None:
            stage_shapes.announce(args, loop.chunks, job.settings.mtp_stage, args.dataloader_inter_document_masking)

    loop.preparations.append(prepare)
    loop.further_peaks = lambda: dict(built[0].peaks(job.settings, args, _forward))
    if args.dataloader_inter_document_masking:
        _send_single_rows(args)
    loop.begin(args)
    forward = partial(_forward, args)
    return loop.follow(partial(training.pretrain, config, _datasets, ModelType.encoder_or_decoder, forward))


def _send_single_rows(args: Any) -> None:
    """Tell the pipeline schedule the shape that a packed micro-batch has."""
    choose, shape = training.get_forward_backward_func, {"micro_batch_size": 1}
    shape["seq_length"] = args.micro_batch_size * args.seq_length

    def choose_packed(**groups: Any) -> Any:
        schedule = choose(**groups)
        return lambda **options: schedule(**options | shape)

    training.get_forward_backward_func = choose_packed


def _datasets(sizes: Any, vp_stage: int | None = None) -> Any:
    return itertools.repeat({}), None, None


_datasets.is_distributed = True  # type: ignore[attr-defined]


def _forward(args: Any, _batches: Any, model: Any, return_schedule_plan: bool = False) -> tuple[Any, Any]:
    """Where experts' communication is overlapped, the schedule asks for a plan, and runs the layers' parts itself."""
    batch = _batch(args, unwrapped(model))
    run = unwrapped(model).build_schedule_plan if return_schedule_plan else model
    output = run(
        batch.get("tokens"),
        batch.get("position_ids"),
        batch.get("attention_mask"),
        labels=batch.get("labels"),
        loss_mask=batch.get("loss_mask"),
        packed_seq_params=_documents(args) if args.dataloader_inter_document_masking else None,
    )
    return output, partial(_loss, batch.get("loss_mask"))


def _batch(args: Any, chunk: Any) -> dict[str, Any]:
    """The tensors that Megatron's GPT data path leaves on this chunk's GPU."""
    shape = (args.micro_batch_size, args.seq_length)
    predicts_ahead = getattr(chunk, "mtp_process", False)
    batch = {}
    if chunk.pre_process or predicts_ahead:
        batch["tokens"] = torch.randint(*_token_range(chunk), shape, device="cuda")
        batch["position_ids"] = torch.arange(args.seq_length, device="cuda").repeat(args.micro_batch_size, 1)
    if chunk.post_process or predicts_ahead:
        batch["labels"] = torch.randint(*_token_range(chunk), shape, device="cuda")
        batch["loss_mask"] = torch.ones(shape, device="cuda")
    if batch and args.create_attention_mask_in_dataloader:
        square = (args.micro_batch_size, 1, args.seq_length, args.seq_length)
        batch["attention_mask"] = torch.ones(square, dtype=torch.bool, device="cuda").triu_(1)
    batch = get_batch_on_this_cp_rank(batch, False, cp_group=parallel_state.get_context_parallel_group())
    return {name: rows.view(1, -1) for name, rows in batch.items()} if args.dataloader_inter_document_masking else batch


def _token_range(chunk: Any) -> tuple[int, int]:
    """A lone tensor rank draws from its own part of the vocabulary.

    Other tokens would embed as zeros, with no peer to add its share, and every norm multiplies the gradient of a row
    of zeros by 1/sqrt(epsilon), until it overflows.
    """
    if not peers.are_absent():
        return 0, chunk.vocab_size
    part = chunk.vocab_size // parallel_state.get_tensor_model_parallel_world_size()
    first = part * parallel_state.get_tensor_model_parallel_rank()
    return first, first + part


def _documents(args: Any) -> Any:
    """Each sequence is one document, the longest that there can be."""
    length = args.seq_length
    starts = torch.tensor([length * row for row in range(args.micro_batch_size + 1)], dtype=torch.int32, device="cuda")
    return PackedSeqParams("thd", starts, starts, max_seqlen_q=length, max_seqlen_kv=length)


def _loss(mask: Any, token_losses: Any) -> tuple[Any, Any, dict[str, Any]]:
    total = (token_losses.view(-1).float() * mask.view(-1)).sum()
    tokens = mask.sum().int()
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}
