"""Refusing to offload more than the host can hold, which would get the process killed."""

import math
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._options.groups import Group, may_get_gradient
from .._options.offload import Offload
from .._options.tables import Tables
from .._state.formats import in_gigabytes
from .._state.smaller import COMMAND, SMALLER, as_typed
from .._tensors import shards
from .._weights import weight

# The bytes of state that a parameter would have in a group.
Measure = Callable[[Tensor, Group], int]
# Whether the state and the gradients of parameters on a device go to the host.
Leaves = Callable[[torch.device], bool]


class _Need(NamedTuple):
    state: int
    gradients: int


def check(offload: Offload, tables: Tables, measure: Measure, leaves: Leaves, room: int) -> None:
    """Raises MemoryError unless what the optimizer has yet to make fits in `room` bytes."""
    need = _need(offload, tables, measure, leaves, {})
    if sum(need) <= room:
        return
    options = []
    for changes in SMALLER:
        narrow = _need(offload, tables, measure, leaves, changes)
        if 0 < narrow.state < need.state:  # not every dtype can have such state
            options.append((as_typed(changes), sum(narrow)))
    if not weight.among(tables):
        options.append(("offload='state'", need.state))
    fitting = [f"{option} needs {in_gigabytes(size)}" for option, size in options if size <= room]
    has_gpus = any(leaves(_device_of(param)) for param in tables.params())
    if need.gradients <= room and has_gpus and _on_each_gpu(offload) < math.inf:
        budget = int(_on_each_gpu(offload)) + sum(need) - room
        fitting.append(f"gpu_state_bytes={budget} keeps the excess on the GPU")
    fitting.append("state_dir keeps everything in files")
    parts = f"{in_gigabytes(need.state)} of state and {in_gigabytes(need.gradients)} of gradients"
    raise MemoryError(
        f"Offload needs {sum(need)} bytes of host memory ({parts}), but there is room for only "
        f"{in_gigabytes(room)}. What would fit: {'; '.join(fitting)}. {COMMAND}"
    )


def _need(
    offload: Offload, tables: Tables, measure: Measure, leaves: Leaves, changes: Group
) -> _Need:
    state: Counter[torch.device] = Counter()
    gradients = 0
    for group in tables.groups:
        changed = group | changes
        for param in filter(may_get_gradient, group["params"]):
            if tables.state.get(param) or (device := _device_of(param)).type == "meta":
                continue
            state[device] += measure(param, changed)
            if (offload.gradients and leaves(device)) or (weight.of(param) and param.grad is None):
                width = (param.grad_dtype or param.dtype).itemsize
                gradients += shards.local_part(param).numel() * width
    budget = _on_each_gpu(offload)
    on_host = (max(size - budget, 0) if leaves(device) else size for device, size in state.items())
    return _Need(int(sum(on_host)), gradients)


def _on_each_gpu(offload: Offload) -> float:
    """The most state that stays there. "auto" itself sends the host no more than it can hold."""
    budget = offload.gpu_state_bytes
    return math.inf if budget is None or budget == "auto" else budget


def _device_of(param: Tensor) -> torch.device:
    device: torch.device = shards.local_part(param).device
    return device
