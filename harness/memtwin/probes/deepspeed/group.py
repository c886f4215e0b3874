"""The process group of a measured rank: absent peers, or real ones on the loopback interface."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.runtime.zero import utils
from torch.utils._python_dispatch import _disable_current_modes

from memtwin.errors import ProbeError
from memtwin.probes import peers

MAX_REAL_RANKS = 8

# Otherwise DeepSpeed compiles a C++ op as it starts, and hangs for good if that is ever interrupted.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def _all_gather(output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False) -> peers.Work:
    """ZeRO 3 gathers in place into fresh memory, so the absent peers' parts need values even then."""
    for part in output_tensor.data.view(dist.get_world_size(group), input_tensor.numel()):
        if part.data_ptr() != input_tensor.data_ptr():
            part.copy_(input_tensor.data.view(-1))
    return peers.Work()


def _reduce_a_copy(
    all_reduce: Any, tensor: Any, op: Any = dist.ReduceOp.SUM, group: Any = None, **_: Any
) -> peers.Work:
    """Gloo's thread lets go of a tensor some time after the call returns, so it gets one that the meter never sees."""
    with _disable_current_modes():
        copy = tensor.detach().clone()
        all_reduce(copy, op, group)
        tensor.data.copy_(copy)
    return peers.Work()


@contextmanager
def joined(rank: int, world_size: int, real: bool) -> Iterator[None]:
    """With `real`, every other rank is a fork of this process, which runs the same block and ends with it."""
    os.environ.update(WORLD_SIZE=str(world_size), RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    if not real:
        peers.install()
        dist.all_gather_into_tensor = dist.all_gather_single = _all_gather
        peers.join(rank, world_size)
        # ZeRO 3 checks its order of parameters against rank 0's, which is absent.
        utils.assert_lst_len_same_as_other_ranks = utils.get_lst_from_rank0 = list
        yield
        return
    if world_size > MAX_REAL_RANKS:
        raise ProbeError(f"--check-loss starts every rank, and {world_size} are more than {MAX_REAL_RANKS}.")
    dist.all_reduce = partial(_reduce_a_copy, dist.all_reduce)
    with tempfile.TemporaryDirectory() as folder:
        store, children = str(Path(folder) / "store"), []
        for other in (other for other in range(world_size) if other != rank):
            if child := os.fork():
                children.append(child)
                continue
            try:
                os.environ["RANK"] = str(other)
                dist.init_process_group(
                    "gloo", store=dist.FileStore(store, world_size), rank=other, world_size=world_size
                )
                yield
                dist.barrier()
            finally:
                os._exit(0)
        try:
            dist.init_process_group("gloo", store=dist.FileStore(store, world_size), rank=rank, world_size=world_size)
            yield
            dist.barrier()
        finally:
            for child in children:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
