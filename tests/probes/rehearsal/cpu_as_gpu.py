"""Gives a process a GPU that is really its CPU. This stands in for hardware, and adds no package that is absent."""

import importlib
import math
import os
import sys
from collections import defaultdict
from contextlib import nullcontext
from functools import partialmethod, wraps
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

import torch
import torch.distributed as dist
import triton

from memtwin.gpus import GPUS
from memtwin.probes.huggingface.meter import StorageMeter

FACTORIES = "arange empty empty_like full ones rand randint randn tensor zeros zeros_like"


def install(gpu="h100", gpus=1, capacities=(), only_build=False, whole_vocabulary=False, import_starts_cuda=False):
    """With `only_build`, TE is installed, tensors have no data, and the first step runs out of memory.

    Without it, tensors are real, TE is absent, and GPU n runs out past `capacities[n]` bytes.
    """
    # These look at the real machine as they are imported.
    for name in ("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"):
        importlib.import_module(name)
    torch.set_num_threads(1)
    torch.compile = lambda function=None, **_: function or (lambda function: function)
    driver = Driver(capacities)
    replace_cuda(driver, GPUS[gpu], gpus)
    redirect_tensors(driver, torch.device("meta" if only_build else "cpu"))
    start_group = dist.init_process_group
    dist.init_process_group = lambda backend, **options: start_group(backend.replace("nccl", "gloo"), **options)
    if only_build:
        leave_out_engines_kernels()
        triton.runtime.jit.KernelInterface.__getitem__ = lambda *_: nothing
        for name in ("cpu", "item", "tolist"):
            setattr(torch.Tensor, name, partialmethod(read_as_ones, getattr(torch.Tensor, name)))
        # Megatron-FSDP would take the weights for ones that it has yet to make.
        torch.Tensor.is_meta = False
        torch.cuda.CUDAGraph = run_out
        after_import("megatron.training.training", train_step=lambda _: run_out)
    else:
        after_import("megatron.training.training", train_step=with_finite_gradients)
    if import_starts_cuda:
        after_import("memtwin.probes.loop", STEPS=driver.start)
    if whole_vocabulary:
        after_import("memtwin.probes.step", _token_range=lambda _: lambda chunk: (0, chunk.vocab_size))


def after_import(name, **replacements):
    """Each replacement makes a module's new member from the one that it has."""
    execute = SourceFileLoader.exec_module

    def execute_and_replace(loader, module):
        execute(loader, module)
        if module.__name__ == name:
            for member, replace in replacements.items():
                setattr(module, member, replace(getattr(module, member)))

    SourceFileLoader.exec_module = execute_and_replace


def with_finite_gradients(train_step):
    """In bf16 Megatron would go on with an infinite norm, by clipping every gradient to zero."""

    def checked(*args, **options):
        result = train_step(*args, **options)
        skipped, norm = result[1], result[5]
        assert skipped or math.isfinite(norm), f"The gradient norm is {norm}."
        return result

    return checked


def leave_out_engines_kernels():
    """TE's compiled library loads only beside a GPU, so it is the one thing that is taken from the trace."""
    from memtwin.probes.trace.native.extension import Extension

    def load(framework):
        if framework != "torch":
            raise ImportError(framework)
        sys.modules["transformer_engine_torch"] = Extension()

    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    after_import("transformer_engine.common", load_framework_extension=lambda _: load)


def read_as_ones(tensor, read):
    """Before the first step, Megatron reads only clocks and counts from the GPU."""
    return read(torch.ones_like(tensor, device="cpu") if tensor.device.type == "meta" else tensor)


def nothing(*_, **__):
    return None


def run_out(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory.")


class Driver(StorageMeter):
    """Like CUDA, it starts at its first use and does not survive a fork. It answers in the allocator's formats."""

    def __init__(self, capacities):
        super().__init__()
        self.capacities, self.process, self.device = capacities, None, 0

    def start(self, answer=None):
        self.process = self.process or os.getpid()
        if self.process != os.getpid():
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
        return answer

    def select(self, device):
        self.device = self.start(device)

    def record(self, **_):
        # Not earlier, since TE's import evaluates `type[...]` with Tensor's members in scope.
        torch.Tensor.type = cuda_type
        self.__enter__()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        if self.capacities and self.allocated() > self.capacities[self.device]:
            run_out()
        return super().__torch_dispatch__(op, types, args, kwargs)

    def counts(self):
        allocated = (self.position() + len(self._alive)) // 2
        return {"allocation": {"all": {"allocated": allocated, "freed": self.position() - allocated}}}

    def snapshot(self):
        entries = [
            {
                "action": "alloc" if event.bytes > 0 else "free_requested",
                "addr": event.address,
                "size": abs(event.bytes),
            }
            for event in self.events()
        ]
        return {"device_traces": {self.device: entries}}


class Stream:
    """An event too."""

    __init__ = record = wait = wait_event = wait_stream = synchronize = nothing
    cuda_stream = 0

    def record_event(self):
        return self


class Generator(torch.Generator):
    def graphsafe_get_state(self):
        return self

    graphsafe_set_state = nothing


def replace_cuda(driver, gpu, gpus):
    generator = Generator()
    major, minor = gpu.capability
    properties = SimpleNamespace(
        name=gpu.device_name,
        major=major,
        minor=minor,
        total_memory=gpu.memory_bytes,
        multi_processor_count=gpu.sm_count,
    )
    members = dict.fromkeys(("_lazy_init", "init", "set_stream", "synchronize"), lambda *_: driver.start())
    members |= dict.fromkeys(("_lazy_call", "empty_cache", "manual_seed", "manual_seed_all", "set_rng_state"), nothing)
    members |= dict.fromkeys(("Event", "ExternalStream", "Stream", "current_stream", "default_stream"), Stream)
    members |= dict.fromkeys(("memory_allocated", "memory_reserved", "device_memory_used"), driver.allocated)
    members |= dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), driver.peak)
    members |= {
        "is_available": lambda: True,
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: gpus,
        "set_device": driver.select,
        "current_device": lambda: driver.start(driver.device),
        "get_device_properties": lambda device=None: driver.start(properties),
        "stream": nullcontext,
        "default_generators": [generator] * gpus,
        "get_rng_state": lambda *_, **__: driver.start(generator.get_state()),
        "memory_stats": lambda *_: defaultdict(int),
        "memory_stats_as_nested_dict": driver.counts,
    }
    vars(torch.cuda).update(members)
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.cuda.memory._record_memory_history = driver.record
    torch.cuda.memory._snapshot = driver.snapshot
    torch.accelerator.current_accelerator = nothing
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = nothing


def redirect_tensors(driver, target):
    def place(device):
        is_cuda = type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))
        return driver.start(target) if is_cuda else device

    def redirected(function):
        @wraps(function)
        def call(*args, pin_memory=False, **options):
            if "device" in options:
                options["device"] = place(options["device"])
            return function(*args, **options)

        return call

    for name in FACTORIES.split():
        setattr(torch, name, redirected(getattr(torch, name)))
    # The real one has no storage, which the meter would ask for.
    torch._efficientzerotensor = lambda shape, **options: torch.zeros((), **options).expand(shape)
    torch.Tensor.new_empty = redirected(torch.Tensor.new_empty)
    move = redirected(torch.Tensor.to)

    torch.Tensor.to = lambda tensor, *args, **options: move(tensor, *map(place, args[:1]), *args[1:], **options)
    torch.Tensor.cuda = lambda tensor, *_, **__: move(tensor, device="cuda")
    torch.Tensor.is_cuda = property(lambda tensor: True)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.Tensor.record_stream = nothing


def cuda_type(tensor, *args, **options):
    answer = torch._C.TensorBase.type(tensor, *args, **options)
    return "torch.cuda." + answer.rpartition(".")[2] if isinstance(answer, str) else answer
