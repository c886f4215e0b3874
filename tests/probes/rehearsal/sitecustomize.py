"""Python runs this as it starts, in every process of a rehearsal. Only those that would touch the GPU get one."""

import importlib.metadata
import json
import os
import sys

options = json.loads(os.environ["MEMTWIN_REHEARSAL"])

absent = ["apex", "deep_ep", "flash_attn", "fused_weight_gradient_mlp_cuda", "pynvml"]
absent += [f"scaled_{mask}softmax_cuda" for mask in ("", "masked_", "upper_triang_masked_")]
if not options.get("only_build"):
    absent.append("transformer_engine")
sys.modules.update(dict.fromkeys(absent))
find = importlib.metadata.distribution
importlib.metadata.distribution = lambda name: find("absent" if name.replace("-", "_") in absent else name)

if "-c" in sys.orig_argv or "memtwin.probes.worker" in sys.orig_argv:
    import cpu_as_gpu

    cpu_as_gpu.install(**options)
