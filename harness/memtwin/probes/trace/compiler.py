"""`torch.compile`. Dynamo and Inductor's partitioner decide what a function saves; each of its graphs is one kernel."""

import gc
import os
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from typing import Any

import torch
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table

from memtwin.probes.recorder import Recorder
from memtwin.probes.trace.dispatch import Tracer
from memtwin.probes.trace.values import tensors_in

# Dynamo must know torch's functions as they are before the trace replaces any.
_RULES = trace_rules.get_torch_obj_rule_map()


def _calls_child(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Such a method is several kernels, since the child breaks its graph."""
    children = args[0]._modules if args and isinstance(args[0], torch.nn.Module) else {}
    return any(name in function.__code__.co_names for name in children)


def install(tracer: Tracer) -> None:
    def as_one_kernel(graph: Any, _example_inputs: Any) -> Any:
        def run(inputs: list[Any]) -> Any:
            with tracer.ledger.one_kernel():
                arguments = inputs.copy()
                inputs.clear()
                return graph.forward(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    backend = aot_autograd(
        fw_compiler=as_one_kernel,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )

    def compile_(function: Callable[..., Any] | None = None, **_: Any) -> Any:
        if function is None:
            return compile_
        if isinstance(function, torch.nn.Module):
            module: Any = function
            module.forward = compile_(module.forward)
            return module
        partitioned = torch._dynamo.optimize(backend, dynamic=False)(function)

        @wraps(function)
        def compiled(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            inputs = tensors_in((args, [*kwargs.values()]))
            if (torch.is_grad_enabled() and any(each.requires_grad for each in inputs)) or _calls_child(function, args):
                frames = counters["frames"]["total"]
                result = partitioned(*args, **kwargs)
                if counters["frames"]["total"] > frames + 1:
                    # At a graph break Dynamo leaves inputs in cycles, which last until Python happens to collect them.
                    gc.collect()
                return result
            # Nothing is saved, so the compiler need not be asked, which takes a while.
            with tracer.ledger.one_kernel():
                return function(*args, **kwargs)

        return compiled

    # Each shape is compiled apart here. A real run turns to dynamic shapes, and so never falls back on eager code.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10_000
    trace_rules.get_torch_obj_rule_map = cache(lambda: _RULES)
    # The compiler works on fake tensors, which take no memory.
    convert_frame._compile = tracer.unseen(convert_frame._compile)
    # TE's modules break the graph of a compiled function that calls them, and the recorder's marks cannot be compiled.
    Recorder._call = torch.compiler.disable(Recorder._call)  # type: ignore[method-assign]
    # The first compilation imports and caches much, which every rank's fork would otherwise repeat.
    torch._dynamo.optimize(backend)(lambda x: x.relu())(torch.ones(1))
    # After it autograd starts threads, which in a fork would race each other to make torch's thread pool anew.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
    torch.compile = torch.jit.script = compile_
