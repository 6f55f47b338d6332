"""The processes of a run: one, or several under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank. Only rank 0 writes files."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def broadcast_value[T](self, value: T) -> T:
        """Return rank 0's `value`, so that all ranks take the same decisions."""
        objects = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(objects)
        return objects[0]

    def synchronize_ranks(self) -> None:
        """Block until every rank has reached this call."""
        if self.world_size > 1:
            dist.barrier()


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join the process group, if torchrun started this process.

    Args:
        device: Under torchrun, a CUDA device is replaced by that of the local rank.
    """
    if "LOCAL_RANK" not in os.environ:
        yield DistributedContext(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    owns_group = not dist.is_initialized()  # a calling program may have its own
    if owns_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
    finally:
        if owns_group:
            dist.destroy_process_group()
