"""A build that nobody has run on its hardware uses a GPU only once it has passed the self-check."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from .. import _C
from . import cuda_graphs
from .threads import ForkSafeLock

_lock = ForkSafeLock()
_this_thread = threading.local()
# By GPU and name of the check: the difference that it found, or "" if there was none.
_verdicts: dict[tuple[int, str], str] = {}


def admit(gpu: int, check: str = "built_in_kernels") -> None:
    """Raises if the GPU differs from the CPU. `check` names a function of fused_optim._self_check.

    The module calls this whenever it plans work for a GPU.
    """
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
    # By name, because the checks use every layer of the package.
    find_difference = getattr(importlib.import_module("fused_optim._self_check"), check)
    with torch.cuda.device(gpu):
        difference: str = find_difference(torch.device("cuda", gpu))
    return difference
