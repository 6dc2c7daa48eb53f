"""The environment variables that `srun`, `sbatch` and `torchrun` set. This module does not import torch."""

import math
import os
import time
from typing import NamedTuple

from jettag.errors import JettagError

# The variables for each field of RankInfo, from torchrun and from srun. A batch script that starts no other
# task also has SLURM_NTASKS, but not SLURM_STEP_NUM_TASKS.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # among the processes of one node


def get_rank_info() -> RankInfo:
    """Return this process's rank among the processes that were launched together."""
    for names in _RANK_VARIABLES:
        if names[0] in os.environ and names[1] in os.environ:
            return RankInfo(*map(_get_integer, names))
    return RankInfo()


def is_main_process() -> bool:
    """Whether this is rank 0, which prints and writes."""
    return get_rank_info().rank == 0


def get_array_task() -> tuple[int, int]:
    """Return this job's index in its Slurm array and the task count: (0, 1) outside an array."""
    task_count = _get_integer("SLURM_ARRAY_TASK_COUNT", 1)
    step = _get_integer("SLURM_ARRAY_TASK_STEP", 1)
    first_id = _get_integer("SLURM_ARRAY_TASK_MIN")
    last_id = first_id + step * (task_count - 1)
    if _get_integer("SLURM_ARRAY_TASK_MAX", last_id) != last_id:
        raise JettagError("The task ids of this Slurm array have gaps. Use a range such as --array=0-9.")
    return (_get_integer("SLURM_ARRAY_TASK_ID") - first_id) // step if task_count > 1 else 0, task_count


def get_worker_index() -> tuple[int, int]:
    """Return this process's index among all ranks of all tasks of a Slurm array, and their count."""
    task_index, task_count = get_array_task()
    rank, world_size, _ = get_rank_info()
    return task_index * world_size + rank, task_count * world_size


def get_cpu_count() -> int:
    """Return how many CPUs this process may use. Not every cluster sets a task's CPU affinity."""
    count_per_rank = max(1, (os.process_cpu_count() or 1) // _get_integer("LOCAL_WORLD_SIZE", 1))
    return min(count_per_rank, _get_integer("SLURM_CPUS_PER_TASK", count_per_rank))


def has_allocated_gpu() -> bool:
    """Whether Slurm allocated a GPU to this job."""
    return any(os.environ.get(name) for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS"))


def get_remaining_seconds() -> float:
    """Return the seconds until the Slurm job's time limit, or infinity outside a job."""
    return (_get_integer("SLURM_JOB_END_TIME") or math.inf) - time.time()


def _get_integer(name: str, default: int = 0) -> int:
    try:
        return int(os.environ.get(name) or default)
    except ValueError:
        raise JettagError(f"{name} is `{os.environ[name]}`. Set it to an integer, or unset it.") from None
