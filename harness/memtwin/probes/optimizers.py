"""What it takes to run Megatron's other optimizers, and Megatron-FSDP, as the job means them."""

import importlib
import importlib.util
import os
import sys
from typing import Any

from memtwin.probes import peers

_FSDP = "megatron.core.distributed.fsdp"


def find_muon() -> None:
    """Comes before Megatron's import. 0.21 gives up on Muon unless SOAP has a name that no release gives it yet."""
    name = "emerging_optimizers"
    if importlib.util.find_spec(name) and not importlib.util.find_spec(f"{name}.legacy_soap"):
        sys.modules[f"{name}.legacy_soap"] = importlib.import_module(f"{name}.soap")


def allow_fsdp(args: Any) -> None:
    """Comes before Megatron's validation."""
    if args.use_megatron_fsdp:
        # It insists on several connections, for speed's sake.
        os.environ.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        if peers.are_absent():
            # It checks that the ranks' pieces of a parameter fit together, which those of clones do not.
            members = vars(importlib.import_module(f"{_FSDP}.src.megatron_fsdp.param_and_grad_buffer"))
            make = members["make_fsdp_dtensor"]
            members["make_fsdp_dtensor"] = lambda *values, **options: make(*values, **options | {"run_check": False})
            # Nor does a clone send the state of its random generators.
            for name in ("mcore_fsdp_adapter", "mcore_adapter_v1"):
                if adapter := sys.modules.get(f"{_FSDP}.{name}"):
                    vars(adapter)["_load_rng_state_dict"] = lambda _: None
