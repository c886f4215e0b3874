"""Two training steps of the real engine, driven as the Hugging Face Trainer drives it."""

import copy
import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import deepspeed
import networkx  # noqa: F401  (DeepSpeed imports it late, which would cost every fork a second.)
import torch
from deepspeed.module_inject import layers
from deepspeed.module_inject.containers.gptneox import DS_GPTNEOXContainer
from deepspeed.runtime.zero.linear import zero3_linear_wrap

from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.errors import MemtwinError, ProbeError
from memtwin.probes.deepspeed import group
from memtwin.probes.deepspeed.recorder import EngineRecorder, highest_rise, stretches
from memtwin.probes.huggingface import model as models
from memtwin.probes.huggingface.meter import StorageMeter
from memtwin.probes.meter import Meter
from memtwin.profile import RankProfile

_MEMORY_KEYS = ("tensor_parallel", "zero_optimization", "data_types", "bf16", "fp16", "gradient_clipping")
"""The rest of a user's config logs, writes files, compiles ops or moves no memory."""
_LEFT_OUT = {
    "zero_optimization": ("offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_param", "zenflow"),
    "tensor_parallel": ("dtype", "injection_policy_tuple", "replace_with_kernel_inject", "kernel_inject"),
}
_MAX_MICRO_BATCHES = 2
_UPSTREAM = "Upstream failure, not an error of the twin:"


def run(job: DeepSpeedJob, rank: int, probe: str) -> tuple[RankProfile, list[str]]:
    warnings = [f"The probe leaves out {' '.join(job.unmodelled)}."] if job.unmodelled else []
    checks_loss = job.check_loss and probe == "cpu"
    if job.check_loss and not checks_loss:
        warnings.append("--check-loss needs --probe cpu, and is ignored.")
    with group.joined(rank, job.world_size, real=checks_loss), _upstream():
        meter, device = models.start(probe)
        state = 20 * (job.world_size if checks_loss else 1) if probe == "cpu" else 4
        model = models.build(job.hf_config, job.dtype, job.attention, state)
        tokens = torch.randint(model.config.vocab_size, (job.micro_batch_size, job.seq_length), device=device)
        batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        expected = _loss(model, batch) if checks_loss else None
        if job.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        cuts = [stretches(meter, kind, "_tp_partition") for kind in _sharded_layers()]
        engine = _engine(job, model, real=checks_loss)
        phases = {}
        if isinstance(meter, StorageMeter):
            if job.parallel.tensor > 1:
                phases["sharding"] = highest_rise(meter, [stretch for found in cuts for stretch in found])
            warnings += _move_views(job, model)
            gc.collect()
            meter.restart()
        recorder = EngineRecorder(meter, rank)
        recorder.watch_engine(engine)
        try:
            _train(engine, batch, recorder, expected)
            if job.hybrid and job.model.family == "gpt_neox":
                phases |= _relayout(model, meter, recorder)
        except torch.OutOfMemoryError:
            return recorder.out_of_memory(), warnings
        figures = recorder.finish()
    return replace(figures, phase_peak_bytes=phases or None), warnings


@contextmanager
def _upstream() -> Iterator[None]:
    try:
        yield
    except MemtwinError:
        raise
    except Exception as problem:
        frames = [frame for frame in traceback.extract_tb(problem.__traceback__) if "/torch/" not in frame.filename]
        frames = [frame for frame in frames if frame.name != "__torch_dispatch__"]
        if "/memtwin/" in frames[-1].filename:
            raise
        traceback.print_exception(problem)
        place = f"{frames[-1].filename.rpartition('site-packages/')[2]}:{frames[-1].lineno}"
        message = " ".join(str(problem).split())[:400]
        raise ProbeError(f"{_UPSTREAM} {place} raised {type(problem).__name__}: {message}") from None


def _sharded_layers() -> list[type]:
    return [kind for kind in vars(layers).values() if isinstance(kind, type) and "_tp_partition" in vars(kind)]


def _loss(model: Any, batch: dict[str, Any]) -> float:
    model.eval()
    with torch.no_grad():
        return model(**batch).loss.item()


def _engine(job: DeepSpeedJob, model: Any, real: bool) -> Any:
    config = {key: copy.deepcopy(value) for key, value in job.ds_config.items() if key in _MEMORY_KEYS}
    for section, keys in _LEFT_OUT.items():
        config[section] = {key: value for key, value in config.get(section, {}).items() if key not in keys}
    # DeepSpeed's own Adam has to be compiled. torch's fused one holds the same tensors.
    kernel = "foreach" if job.optimizer == "foreach" else "fused"
    config |= {
        "train_micro_batch_size_per_gpu": job.micro_batch_size,
        "gradient_accumulation_steps": min(job.micro_batches, _MAX_MICRO_BATCHES),
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-6, "torch_adam": True, kernel: True}},
    }
    config["fp16"]["loss_scale"] = 1
    # DeepSpeed refuses fp16 on a CPU that would be slow at it.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    if job.zero.stage == 3 and config["zero_optimization"].get("memory_efficient_linear", True):
        # The Trainer builds the model under `zero.Init`, which leaves this in place.
        torch.nn.functional.linear = zero3_linear_wrap
    engine = deepspeed.initialize(model=model.train(), model_parameters=model.parameters(), config=config)[0]
    if not real:
        # These two ask the peers what they hold, and an absent peer can only repeat this rank's answer.
        if check := getattr(engine, "first_dataloader_check", None):
            check.remove()
        if hasattr(model.loss_function, "_resolve_metadata_once"):
            model.loss_function._resolve_metadata_once = lambda *_: model.config.vocab_size
    return engine


def _move_views(job: DeepSpeedJob, model: Any) -> list[str]:
    """Moving to a GPU copies each shard out of the whole weight that it is a view of. On the CPU nothing moves."""
    if not job.autotp.keeps_on_host or job.zero.stage:
        return []
    kept = sum(weight.untyped_storage().nbytes() - weight.nbytes for weight in model.parameters())
    for weight in model.parameters():
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    return [f"The shards were views that kept {kept:,} more bytes. The probe copied them, as moving to a GPU does."]


def _train(engine: Any, batch: dict[str, Any], recorder: EngineRecorder, expected: float | None) -> None:
    if expected is not None:
        found = _loss(engine, batch)
        if not abs(found - expected) <= (1e-5 if engine.get_data_types()[0] == torch.float32 else 1e-2):
            raise ProbeError(f"{_UPSTREAM} sharding changes the loss from {expected:.6f} to {found:.6f}.")
        engine.train()
    for step in range(2):
        recorder.begin_step()
        for _ in range(engine.gradient_accumulation_steps()):
            recorder.phase("forward")
            loss = engine(**batch).loss
            recorder.phase("backward")
            engine.backward(loss)
            del loss
            recorder.phase("optimizer")
            # DeepSpeed 0.18 writes into a view of its flat weights, which autograd allows only without gradients.
            with torch.no_grad():
                engine.step()
        if engine.skipped_steps:
            raise ProbeError("The optimizer skipped a step, since the gradients overflowed.")
        if step and engine.device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
        recorder.end_step()


def _relayout(model: Any, meter: Meter, recorder: EngineRecorder) -> dict[str, int]:
    """The hybrid engine's two transforms. The whole engine needs compiled kernels, so its container runs alone."""
    containers = []
    for layer in model.gpt_neox.layers:
        container, fused = object.__new__(DS_GPTNEOXContainer), layer.attention.query_key_value
        container.qkvw, container.qkvb = fused.weight, fused.bias
        container.num_attention_heads = getattr(fused.weight, "ds_shape", fused.weight.shape)[0] // (
            3 * layer.attention.head_size
        )
        containers.append(container)
    rises = {}
    for phase, transform in (("to_inference", "transform_for_inference"), ("to_training", "transform_for_training")):
        recorder.phase(phase)
        start = meter.position()
        with torch.no_grad():
            for container in containers:
                getattr(container, transform)()
        rises[phase] = highest_rise(meter, [(start, meter.position())])
    return rises
