"""How many CPU threads a call uses."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

import torch

from . import cores, openmp


class _ThisThread(threading.local):
    has_lost_its_workers = False


_this_thread = _ThisThread()


def _note_fork() -> None:
    _this_thread.has_lost_its_workers = openmp.this_thread_has_a_pool()
    _launcher_share.cache_clear()  # a launcher that forks gives the child another environment


os.register_at_fork(after_in_child=_note_fork)


def has_lost_its_workers() -> bool:
    """Whether this thread used OpenMP before it forked, so that a region would now hang."""
    return _this_thread.has_lost_its_workers


class ForkSafeLock:
    """A reentrant lock that is free in a forked child, where the thread that held it is gone."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # this very thread has forked
            self._lock.release()


@contextlib.contextmanager
def torch_on_one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def thread_count(requested: int | None = None) -> int:
    """The threads for one call on CPU tensors. None follows torch, or a launcher."""
    if has_lost_its_workers():
        return 1
    if requested is not None:
        return requested
    threads = torch.get_num_threads()
    return _launcher_share() if threads == 1 else threads


@functools.cache
def _launcher_share() -> int:
    """This rank's share of the cores if a launcher chose one thread; 1 if the user did."""
    return cores.share_of_this_rank() if os.environ.get("OMP_NUM_THREADS") == "1" else 1
