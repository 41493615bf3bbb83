"""A build that nobody has run on its hardware uses a GPU only once it has passed the self-check."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from .. import _C
from . import cuda_graphs
from .threads import ForkSafeLock

_lock = ForkSafeLock()
_this_thread = threading.local()
# By GPU and name of the check: the difference that it found, or "" if there was none.
_verdicts: dict[tuple[int, str], str] = {}
#: By name. The checks use every layer of the package, so they register themselves here.
CHECKS: dict[str, Callable[[torch.device], str]] = {}


def admit(gpu: int, check: str = "built_in_kernels") -> None:
    """Raises if the GPU differs from the CPU. The module calls this before any work on a GPU."""
    if not _C.GPU_IS_PORTABLE or getattr(_this_thread, "is_checking", False):
        return
    if (gpu, check) not in _verdicts:
        cuda_graphs.refuse("the self-check of a GPU's first use: take one step before capturing")
        # A new thread has none of the caller's modes, such as autocast or a default device.
        with _lock, ThreadPoolExecutor(1) as pool:
            if (gpu, check) not in _verdicts:
                _verdicts[gpu, check] = pool.submit(_run, gpu, check).result()
    if difference := _verdicts[gpu, check]:
        raise RuntimeError(
            f"fused-optim refuses cuda:{gpu} ({torch.cuda.get_device_name(gpu)}), which failed its "
            f"self-check: {difference}. Please report this. To update on the CPU instead, "
            "reinstall with -C cmake.define.FUSED_OPTIM_HIP=OFF, and pass offload='state'"
        )


def _run(gpu: int, check: str) -> str:
    _this_thread.is_checking = True
    with torch.cuda.device(gpu):
        return CHECKS[check](torch.device("cuda", gpu))
