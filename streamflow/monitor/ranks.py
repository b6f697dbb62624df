"""This process's place in a distributed job, from whatever started the job."""

import os
import sys
from typing import Any

# Of torchrun, Open MPI and MPICH.
_RANKS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")
_MOST_ON_A_HOST = 16


def rank_and_size() -> tuple[int, int] | None:
    """Return None if this process is alone."""
    if group := _process_group():
        rank, size = group.get_rank(), group.get_world_size()
    else:
        rank, size = _number(*_RANKS, "SLURM_PROCID"), _number(*_SIZES, "SLURM_STEP_NUM_TASKS")
    return (rank, size) if rank is not None and size and size > 1 else None


def local_rank() -> int:
    """Return a number that no other rank of this job has on this host."""
    if (rank := _number(*_LOCAL_RANKS)) is not None:
        return rank
    task = _number("SLURM_LOCALID")
    # One Slurm task may have spawned several ranks, which then share its number.
    if (group := _process_group()) and (task is None or _number("SLURM_NTASKS") != group.get_world_size()):
        return int(group.get_rank())
    return task or 0


def local_size() -> int:
    """Return how many ranks may be on this host."""
    _, size = rank_and_size() or (0, 1)
    return min(size, _number(*_LOCAL_SIZES) or _MOST_ON_A_HOST)


def _number(*names: str) -> int | None:
    return next((int(value) for name in names if (value := os.environ.get(name, "")).isdecimal()), None)


def _process_group() -> Any:
    distributed = sys.modules.get("torch.distributed")
    # Another thread may be halfway through importing it.
    return distributed if getattr(distributed, "is_initialized", bool)() else None
