"""How many CPU threads a call uses."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import torch

# Where launchers say how many ranks share this host.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
)

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


os.register_at_fork(after_in_child=_note_fork)


def is_forked() -> bool:
    """Whether this is a forked child, in which OpenMP would wait for its parent's threads."""
    return _forked


@contextlib.contextmanager
def torch_on_one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def thread_count(requested: int | None = None) -> int:
    if _forked:
        return 1
    if requested is not None:
        return requested
    threads = torch.get_num_threads()
    return _launcher_share() if threads == 1 else threads


@functools.cache
def _launcher_share() -> int:
    """This rank's share of the cores if a launcher chose one thread; 1 if the user did."""
    if os.environ.get("OMP_NUM_THREADS") != "1":
        return 1
    counts = [os.environ.get(name, "") for name in _LOCAL_RANKS]
    if "ACCELERATE_MIXED_PRECISION" in os.environ:  # `accelerate launch` with one process
        counts.append("1")
    ranks = next((int(count) for count in counts if count.isdecimal()), 0)
    return max(1, _allowed_cores() // ranks) if ranks else 1


def _allowed_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, quota // period)
    return cores
