"""What the jobs share: their signature, their precision and their process group.

A job is a function that builds everything and returns its step. It passes to `variant.adapt` the parts
that a user would give to torch.compile. Libraries are imported on use, since each takes seconds.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from bench.harness.variants import Variant

# Runs one whole iteration, and returns its loss or its output.
Step = Callable[[], torch.Tensor]
# From the variant, the device, and whether to be small.
Build = Callable[[Variant, torch.device, bool], Step]


def low_precision(device: torch.device) -> torch.dtype:
    """Most CPUs only emulate bfloat16."""
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def join_group_of_one(device: torch.device) -> None:
    """The store is in this process, and the backend listens on loopback alone."""
    if dist.is_initialized():
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    os.environ[f"{backend.upper()}_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
