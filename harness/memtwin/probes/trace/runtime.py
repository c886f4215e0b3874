"""`torch.cuda` for a GPU that is not there: its properties, streams, events, generators and counters."""

import itertools
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from memtwin.gpus import Gpu
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.tensors import CUDA

CUDNN_VERSION = 92100

_NO_OPS = "_lazy_call _lazy_init init manual_seed manual_seed_all set_device set_rng_state set_stream synchronize"


def nothing(*_: Any, **__: Any) -> None:
    return None


def always(value: Any) -> Any:
    return lambda *_, **__: value


def shared_memory_bytes(gpu: Gpu) -> int:
    """The most that one block can ask for."""
    major, minor = gpu.capability
    if major in (9, 10):
        return 227 * 1024
    return 163 * 1024 if (major, minor) == (8, 0) else 99 * 1024


class Event:
    __init__ = record = wait = synchronize = nothing
    query = always(True)
    elapsed_time = always(1.0)


class Stream:
    device = CUDA
    priority = 0
    wait_stream = wait_event = synchronize = nothing
    query = always(True)
    _numbers = itertools.count()

    def __init__(self, *_: Any, **__: Any) -> None:
        self.cuda_stream = next(self._numbers)

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


class _Generator(torch.Generator):
    """The host's generator, with what CUDA graphs ask of a GPU's."""

    def clone_state(self) -> "_Generator":
        return self

    graphsafe_get_state, graphsafe_set_state = clone_state, nothing


class _Engine:
    """Autograd's engine, telling the tracer when backward runs."""

    def __init__(self, tracer: Tracer, engine: Any) -> None:
        self._tracer, self._engine = tracer, engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        self._tracer.backward_depth += 1
        try:
            return self._engine.run_backward(*args, **kwargs)
        finally:
            self._tracer.backward_depth -= 1


def install(tracer: Tracer) -> None:
    # Only an offloaded optimizer is torch's own. Its step takes nothing on the GPU, and would fill the host here.
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        optimizer.step = lambda *_: None
    gpu, ledger = tracer.gpu, tracer.ledger
    ledger.capacity = gpu.memory_bytes
    streams = [Stream()]
    generator = _Generator()

    class StreamContext:
        def __init__(self, stream: Stream | None) -> None:
            self.stream = stream

        def __enter__(self) -> None:
            streams.append(self.stream or streams[-1])
            tracer.stream = ledger.stream = streams[-1].cuda_stream

        def __exit__(self, *_: Any) -> None:
            streams.pop()
            tracer.stream = ledger.stream = streams[-1].cuda_stream

    class DeviceContext(nullcontext[Any]):
        """A class, because torch uses `torch.cuda.device` in `isinstance`."""

    properties = SimpleNamespace(
        name=gpu.device_name,
        major=gpu.capability[0],
        minor=gpu.capability[1],
        total_memory=gpu.memory_bytes,
        multi_processor_count=gpu.sm_count,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=shared_memory_bytes(gpu),
    )
    members: dict[str, Any] = dict.fromkeys(_NO_OPS.split(), nothing) | {
        # torch's compiler would go on to ask the driver.
        "is_available": lambda: not tracer.inside,
        "is_initialized": always(True),
        "is_bf16_supported": always(True),
        "is_current_stream_capturing": always(False),
        "device_count": always(1),
        "current_device": always(0),
        "device": DeviceContext,
        "get_device_properties": always(properties),
        "get_device_capability": always(gpu.capability),
        "get_device_name": always(gpu.device_name),
        "Event": Event,
        "Stream": Stream,
        "ExternalStream": Stream,
        "stream": StreamContext,
        "current_stream": lambda *_, **__: streams[-1],
        "default_stream": always(streams[0]),
        "default_generators": (generator,),
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "empty_cache": ledger.empty_cache,
        "memory_stats": lambda *_, **__: defaultdict(int),
        "memory_allocated": lambda *_: ledger.allocated(),
        "memory_reserved": lambda *_: ledger.allocated(),
        "max_memory_allocated": lambda *_: ledger.peak(),
        "max_memory_reserved": lambda *_: ledger.peak(),
        "device_memory_used": lambda *_: ledger.allocated(),
        "mem_get_info": always((gpu.memory_bytes, gpu.memory_bytes)),
    }
    for name, member in members.items():
        setattr(torch.cuda, name, member)
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = nothing
    torch.backends.cudnn.version = always(CUDNN_VERSION)
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(tracer, variable._execution_engine)
