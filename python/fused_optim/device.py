"""What a launcher or a training script asks about its accelerator: CUDA, an Ascend NPU, or none.

Nothing is detected until it is asked for.
"""

import importlib
import importlib.util
import logging
from typing import Any

import torch

from ._runtime.ascend import check_ipc_version_support, get_npu_versions
from ._runtime.torch_internals import set_allocator_settings as _set_allocator_settings

__all__ = [
    "auto_set_device",
    "check_ipc_version_support",
    "get_device_capability",
    "get_device_id",
    "get_device_name",
    "get_nccl_backend",
    "get_npu_versions",
    "get_resource_name",
    "get_torch_device",
    "get_visible_devices_keyword",
    "is_cuda_available",
    "is_npu_available",
    "is_support_ipc",
    "is_torch_npu_available",
    "set_expandable_segments",
]

# Computed on first access.
is_cuda_available: bool
is_npu_available: bool


def __getattr__(name: str) -> bool:
    if name not in ("is_cuda_available", "is_npu_available"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = torch.cuda.is_available() if name == "is_cuda_available" else is_torch_npu_available()
    globals()[name] = found
    return found


def _flag(name: str) -> bool:
    return bool(globals()[name]) if name in globals() else __getattr__(name)


def is_torch_npu_available(check_device: bool = True) -> bool:
    """Whether torch has Ascend's backend.

    Args:
        check_device: also require that an NPU is present.
    """
    if not hasattr(torch, "npu") and importlib.util.find_spec("torch_npu"):
        try:
            importlib.import_module("torch_npu")
        except (ImportError, OSError, RuntimeError):  # installed, but CANN is not
            return False
    npu = getattr(torch, "npu", None)
    return npu is not None and (not check_device or bool(npu.is_available()))


def get_device_name() -> str:
    """One of "cuda", "npu" and "cpu"."""
    if _flag("is_cuda_available"):
        return "cuda"
    return "npu" if _flag("is_npu_available") else "cpu"


def get_torch_device() -> Any:
    """torch.cuda, torch.npu or torch.cpu."""
    return getattr(torch, get_device_name())


def get_device_id() -> int | str:
    """The current device, as `Tensor.to` takes it: an ordinal, or "cpu"."""
    current: int | str = get_torch_device().current_device()
    return current


def get_device_capability(device_id: int = 0) -> tuple[int, int] | tuple[None, None]:
    """A CUDA device's compute capability, or (None, None) without CUDA.

    Args:
        device_id: the device's ordinal.
    """
    return (
        torch.cuda.get_device_capability(device_id) if get_device_name() == "cuda" else (None, None)
    )


def get_nccl_backend() -> str:
    """The backend for torch.distributed.init_process_group."""
    return {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}[get_device_name()]


def get_visible_devices_keyword() -> str:
    """The environment variable that chooses devices, even on a host that is shown none of them."""
    is_ascend = get_device_name() != "cuda" and is_torch_npu_available(check_device=False)
    return "ASCEND_RT_VISIBLE_DEVICES" if is_ascend else "CUDA_VISIBLE_DEVICES"


def get_resource_name() -> str:
    """Ray's name for the device."""
    return {"cuda": "GPU", "npu": "NPU", "cpu": "CPU"}[get_device_name()]


def set_expandable_segments(enable: bool) -> None:
    """Sets that option of CUDA's caching allocator. Elsewhere it does nothing.

    Args:
        enable: whether the allocator may grow its segments.
    """
    if get_device_name() == "cuda":
        _set_allocator_settings(f"expandable_segments:{bool(enable)}")


def auto_set_device(config: Any) -> None:
    """On a host with NPUs, sets `config.trainer.device` to "npu", unless it is "cpu".

    Args:
        config: a configuration such as verl's, which is changed in place.
    """
    trainer: Any = getattr(config, "trainer", None)
    if getattr(trainer, "device", "npu") not in ("cpu", "npu") and _flag("is_npu_available"):
        logging.getLogger("fused_optim").warning(
            "Changing trainer.device from %r to 'npu'", trainer.device
        )
        trainer.device = "npu"


def is_support_ipc() -> bool:
    """Whether processes can share device memory."""
    if get_device_name() == "npu":
        return check_ipc_version_support(*get_npu_versions())
    return get_device_name() == "cuda"


check_ipc_version_support.__module__ = get_npu_versions.__module__ = __name__  # for pickle
