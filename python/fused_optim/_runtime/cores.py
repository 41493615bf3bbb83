"""How many of the host's cores are this rank's, under a launcher that starts several."""

import contextlib
import math
import os
from pathlib import Path, PurePosixPath

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

# Where torchrun, Open MPI and MPICH say how many ranks share this host.
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def share_of_this_rank() -> int:
    """1 if no launcher is known. Cores that are bound to this rank alone are not divided again."""
    own = os.sched_getaffinity(0)
    if ranks := _number_in(*_LOCAL_RANKS):
        share = _cores_of_launcher(own) // ranks
    elif ranks := _number_in("SLURM_NTASKS_PER_NODE"):
        of_job = _number_in("SLURM_CPUS_ON_NODE") or _cores_of_launcher(own)
        share = _number_in("SLURM_CPUS_PER_TASK") or of_job // ranks
    else:  # `accelerate launch` with one process, or no launcher
        ranks, share = 1, len(own) if "ACCELERATE_MIXED_PRECISION" in os.environ else 1
    return max(1, int(min(share, len(own), _quota() / ranks)))


def _number_in(*variables: str) -> int:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), 0)


def _cores_of_launcher(own: set[int]) -> int:
    """The launcher is the parent process, and has all the cores that it shares out."""
    try:
        return len(own | os.sched_getaffinity(os.getppid()))
    except OSError:
        return len(own)


def _quota() -> float:
    """In cores: the smallest of this process's control group and of those around it."""
    folders = [(_CGROUP_ROOT, "/"), (_CGROUP_ROOT / "cpu", "/")]
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                folders.append((_CGROUP_ROOT / ("cpu" if controllers else ""), path))
    return min(
        _quota_in(root / each.relative_to("/"))
        for root, path in folders
        for each in (PurePosixPath(path), *PurePosixPath(path).parents)
    )


def _quota_in(folder: Path) -> float:
    for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            quota, period = map(
                int, " ".join((folder / name).read_text() for name in files).split()
            )
            if quota > 0:
                return quota / period
    return math.inf
