"""Two training steps of the real engine, driven as the Hugging Face Trainer drives it."""

import copy
import gc
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import deepspeed
import deepspeed.runtime.zero.muon.original_muon  # DeepSpeed imports it late, which would cost every fork a second.
import torch
from deepspeed.module_inject import layers
from deepspeed.module_inject.containers.gptneox import GPTNEOXLayerPolicy
from deepspeed.runtime.zero.linear import zero3_linear_wrap

from memtwin.deepspeed.job import DeepSpeedJob
from memtwin.errors import MemtwinError, ProbeError
from memtwin.probes.deepspeed import cpu, group
from memtwin.probes.deepspeed.recorder import EngineRecorder, highest_rise, stretches
from memtwin.probes.huggingface import model as models
from memtwin.probes.huggingface.meter import StorageMeter
from memtwin.probes.meter import Meter
from memtwin.profile import RankProfile

_REPORTING = ("tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler", "autotuning", "scheduler")
"""The only keys that the probe drops. They write files, reach the network, or need the Trainer's count of steps."""
_MAX_MICRO_BATCHES = 2
_UPSTREAM = "Upstream failure, not an error of the twin:"


def run(job: DeepSpeedJob, rank: int, probe: str) -> tuple[RankProfile, list[str]]:
    warnings: list[str] = []
    checks_loss = job.check_loss and probe == "cpu"
    if job.check_loss and not checks_loss:
        warnings.append("--check-loss needs --probe cpu, and is ignored.")
    with group.joined(rank, job.world_size, real=checks_loss), _upstream():
        meter, device = models.start(probe)
        if isinstance(meter, StorageMeter):
            cpu.install(job.hybrid)
        state = 20 * (job.world_size if checks_loss else 1) if probe == "cpu" else 4
        model = models.build(job.hf_config, job.dtype, job.attention, state)
        tokens = torch.randint(model.config.vocab_size, (job.micro_batch_size, job.seq_length), device=device)
        batch = {"input_ids": tokens, "labels": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        expected = _loss(model, batch) if checks_loss else None
        if job.checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        cuts = [stretches(meter, kind, "_tp_partition") for kind in _sharded_layers()]
        warnings += _mend_for_hybrid_engine(job, model)
        engine = _engine(job, _config(job, warnings), model, real=checks_loss)
        phases = {}
        if isinstance(meter, StorageMeter):
            if job.parallel.tensor > 1:
                phases["sharding"] = highest_rise(meter, [stretch for found in cuts for stretch in found])
            warnings += _move_views(job, model)
            gc.collect()
            meter.restart()
            if job.zero.offloads_optimizer or job.zero.offloads_parameters:
                cpu.find_host(engine, meter)
                cpu.copy_from_host(meter)
        recorder = EngineRecorder(meter, rank)
        recorder.watch_engine(engine)
        try:
            _train(engine, batch, recorder, expected)
            if job.relayouts:
                phases |= _relayout(engine, meter, recorder)
        except torch.OutOfMemoryError:
            return recorder.out_of_memory(), warnings
        figures = recorder.finish()
        host = meter.host_bytes() if isinstance(meter, StorageMeter) else 0
    return replace(figures, phase_peak_bytes=phases or None, host_bytes=host or None), warnings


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


def _config(job: DeepSpeedJob, warnings: list[str]) -> dict[str, Any]:
    """The user's, for a run of two steps that leaves nothing behind."""
    config = {key: copy.deepcopy(value) for key, value in job.ds_config.items() if key not in _REPORTING}
    config.pop("train_batch_size", None)
    config["gradient_accumulation_steps"] = min(job.micro_batches, _MAX_MICRO_BATCHES)
    # The first steps would be skipped while the scale settles.
    config["fp16"]["loss_scale"] = 1
    if "dtype" in (config.get("tensor_parallel") or {}):
        # JSON cannot hold a torch.dtype.
        config["tensor_parallel"]["dtype"] = models.DTYPES[job.dtype]
    for key in ("offload_optimizer", "offload_param"):
        if (config["zero_optimization"].get(key) or {}).get("device") == "nvme":
            config["zero_optimization"][key]["device"] = "cpu"
            warnings.append(f"The probe writes nothing to NVMe, and gives zero_optimization.{key} the host's memory.")
    # The Trainer brings torch's AdamW, which Accelerate swaps for DeepSpeed's under offload.
    kernel = {} if job.zero.offloads_optimizer else {"torch_adam": True, job.optimizer: True}
    return {"optimizer": {"type": "AdamW", "params": {"lr": 1e-6, **kernel}}} | config


def _mend_for_hybrid_engine(job: DeepSpeedJob, model: Any) -> list[str]:
    if not job.relayouts:
        return []
    try:
        GPTNEOXLayerPolicy(model.gpt_neox.layers[0]).get_hidden_heads()
    except AttributeError as problem:
        for layer in model.gpt_neox.layers:
            vars(layer.attention).update(hidden_size=job.model.hidden, num_attention_heads=job.model.heads)
        return [f"{_UPSTREAM} deepspeed.initialize fails: {problem}. The probe added what it lacks, and went on."]
    return []


def _engine(job: DeepSpeedJob, config: dict[str, Any], model: Any, real: bool) -> Any:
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
            if isinstance(recorder.meter, StorageMeter):
                cpu.find_host(engine, recorder.meter)
            recorder.phase("optimizer")
            # DeepSpeed 0.18 writes into a view of its flat weights, which autograd allows only without gradients.
            with torch.no_grad():
                engine.step()
        if isinstance(recorder.meter, StorageMeter):
            cpu.find_host(engine, recorder.meter)
        if engine.skipped_steps:
            raise ProbeError("The optimizer skipped a step, since the gradients overflowed.")
        if step and engine.device.type == "cuda":
            torch._C._cuda_clearCublasWorkspaces()
        recorder.end_step()


def _relayout(engine: Any, meter: Meter, recorder: EngineRecorder) -> dict[str, int]:
    """The hybrid engine's two transforms, without the generation between them."""
    rises = {}
    for phase, transform in (("to_inference", "transform_for_inference"), ("to_training", "transform_for_training")):
        recorder.phase(phase)
        start = meter.position()
        with torch.no_grad():
            for container in engine._inference_containers:
                getattr(container, transform)()
        rises[phase] = highest_rise(meter, [(start, meter.position())])
    return rises
