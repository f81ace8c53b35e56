"""How many cores this process may count on."""

from __future__ import annotations

import os
import re

import joblib
import torch

# Where torchrun, Open MPI, MPICH, MVAPICH and Slurm say how many ranks a node has.
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
# Where only the whole job's size is known, a node is taken to have up to this many of its ranks.
_USUAL_RANKS = 8


def for_this_rank() -> int:
    """This rank's share of the cores that its affinity and its cgroup's quota allow. It may be zero."""
    return int(joblib.cpu_count()) // _ranks_on_node()


def _ranks_on_node() -> int:
    # A launcher that starts one process for each node does not know of the ranks which that process starts.
    if (ranks := max(map(_count_in, _LOCAL_RANK_COUNTS))) > 1 or "LOCAL_WORLD_SIZE" in os.environ:
        return ranks
    grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
    return min(torch.distributed.get_world_size() if grouped else _count_in("WORLD_SIZE"), _USUAL_RANKS)


def _count_in(variable: str) -> int:
    """The number that a variable starts with, or else 1. Slurm writes "8(x2),4" for three nodes."""
    number = re.match(r"[1-9][0-9]*", os.environ.get(variable, "").strip())
    return int(number[0]) if number else 1
