"""The private parts of torch that the rest of the package needs, each behind a name of ours."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _python_dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
# Unlike `with mode`, these two change nothing but this thread's stack of modes.
push_dispatch_mode = _python_dispatch._push_mode
pop_dispatch_mode = _python_dispatch._pop_mode
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
# Where a DTensor keeps this rank's shard, and its mesh and placements.
LOCAL_TENSOR, SPEC = "_local_tensor", "_spec"
# FSDP1 sets one of these on each parameter that it manages.
FSDP1_MARKS = ("_fsdp_flattened", "_is_flat_param")


def running_autograd_node() -> Any:
    """The node that backward is running on this thread, or None."""
    return torch._C._current_autograd_node()


def after_this_backward(callback: Callable[[], None]) -> None:
    """Calls it when the innermost running backward pass ends, unless that fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_backward_run(node: Any) -> bool:
    return bool(torch._C._will_engine_execute_node(node))


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have no memory."""
    return bool(tensor._is_zerotensor())


def version_of(tensor: Tensor) -> int:
    """A number that each write in place advances."""
    return int(tensor._version)


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)
