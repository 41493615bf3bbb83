"""How many of the host's cores are this rank's, under a launcher that starts several."""

import math
import os
import re

from . import cgroups

# Where torchrun, Open MPI and MPICH say how many ranks share this host.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def share_of_this_rank() -> int:
    """1 if no launcher is known. Cores that are bound to this rank alone are not divided again."""
    own = os.sched_getaffinity(0)
    accelerate = "ACCELERATE_MIXED_PRECISION" in os.environ
    # Outside srun, `accelerate launch` has the cores of all the tasks that a batch job asked for.
    is_alone = accelerate and "SLURM_STEP_TASKS_PER_NODE" not in os.environ
    if ranks := _number_in(*_LOCAL_RANKS):
        share = _cores_of_launcher(own) // ranks
    elif not is_alone and (ranks := _slurm_tasks_on_this_node()):
        of_job = _number_in("SLURM_CPUS_ON_NODE") or _cores_of_launcher(own)
        share = _number_in("SLURM_CPUS_PER_TASK") or of_job // ranks
    else:  # `accelerate launch` with one process, or no launcher
        ranks, share = 1, len(own) if accelerate else 1
    return max(1, int(min(share, len(own), _quota() / ranks)))


def ranks_on_this_host() -> int:
    return _number_in(*_LOCAL_RANKS) or _slurm_tasks_on_this_node() or 1


def _number_in(*variables: str) -> int:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _slurm_tasks_on_this_node() -> int:
    """0 outside Slurm. The list "2(x3),1" means two tasks on each of three nodes, and then one."""
    # The step's list comes first, because a step may have fewer tasks or nodes than its job.
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    listed = next(filter(None, map(os.environ.get, names)), "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number_in("SLURM_NODEID")
    return tasks[node] if node < len(tasks) else max(tasks, default=0)


def _cores_of_launcher(own: set[int]) -> int:
    """The launcher is the parent process, and has all the cores that it shares out."""
    try:
        return len(own | os.sched_getaffinity(os.getppid()))
    except OSError:
        return len(own)


def _quota() -> float:
    """In cores: the smallest of this process's control group and of those around it."""
    least = math.inf
    for group in cgroups.folders("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        match cgroups.numbers(*(group / name for name in files)):
            case [quota, period]:  # a group with no limit has only a period
                least = min(least, quota / period)
    return least
