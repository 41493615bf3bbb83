"""Deciding which parameters' state leaves their GPU, and who updates it."""

import math
import numbers
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _C, _formats, _groups, _shards, _tensors, _threads
from ._home import Home
from ._host_memory import Arena
from ._results import CPU
from ._staging import Staging

if TYPE_CHECKING:
    from ._optimizer import FusedOptimizer

StateDir = str | os.PathLike[str] | None

# The keywords of the classes that have a placement.
KEYS = ("offload_compute", "state_dir", "gpu_state_bytes")

# Tests turn this on, so that a machine with no GPU runs the pipeline through csrc/cpu/transfer_queue.cpp.
OFFLOADS_CPU_PARAMETERS = False

_ROUTES = {"auto": None, "cpu": _C.Route.HOST_STATE_CPU_UPDATE, "gpu": _C.Route.HOST_STATE_GPU_UPDATE}

# Bytes a second, from H100s on PCIe 5 and their Xeon hosts: over the link, both ways together, and
# through memory for each core.
_LINK_SPEED = 70e9
_CORE_SPEED = 8e9


def faster_route(state_bytes: float, weight_bytes: int, threads: int) -> _C.Route:
    """Given what each element has of state, and of weight."""
    if state_bytes < 8:  # narrow state is rounded at random, which is slow on a CPU
        return _C.Route.HOST_STATE_GPU_UPDATE
    # Gradients come down, and weights go both ways, over the link and again through the cores.
    through_cores = (2 * state_bytes + 3 * weight_bytes) / (threads * _CORE_SPEED)
    on_cpu = max(3 * weight_bytes / _LINK_SPEED, through_cores)
    return _C.Route.HOST_STATE_CPU_UPDATE if on_cpu < 2 * state_bytes / _LINK_SPEED else _C.Route.HOST_STATE_GPU_UPDATE


class Placement:
    """State stays on each GPU, in the groups' order, while it fits in `gpu_bytes`."""

    def __init__(self, compute: str, directory: StateDir, gpu_bytes: float | None) -> None:
        if not (isinstance(compute, str) and compute in _ROUTES):
            raise ValueError(f"Invalid offload_compute: {compute!r}; expected auto, cpu or gpu")
        if isinstance(gpu_bytes, bool) or not isinstance(gpu_bytes, numbers.Real | None):
            raise TypeError(f"gpu_state_bytes must be a number or None, not {gpu_bytes!r}")
        if gpu_bytes is not None and not gpu_bytes >= 0:
            raise ValueError(f"Invalid gpu_state_bytes: {gpu_bytes}; it must be at least 0")
        self._compute = compute
        if not isinstance(directory, str | os.PathLike | None):
            raise TypeError(f"state_dir must be a path or None, not {directory!r}")
        self._directory = None if directory is None else Path(directory).expanduser().absolute()
        self._gpu_bytes = math.inf if gpu_bytes is None else gpu_bytes
        self._arena: Arena | None = None
        # For each GPU parameter that has been decided on: its device, and the bytes granted there.
        # By id, because torch.utils.swap_tensors refuses a tensor that has a weak reference.
        self._grants: dict[int, tuple[torch.device, int]] = {}
        self._granted: Counter[torch.device] = Counter()

        self.homes = _C.StateLocations(directory is not None or OFFLOADS_CPU_PARAMETERS)
        self.staging = Staging()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._options

    @property
    def _options(self) -> tuple[str, Path | None, float]:
        return self._compute, self._directory, self._gpu_bytes

    def has_options_of(self, group: _groups.Group) -> bool:
        """Whether those of `KEYS` that the group has are the ones that this was made with."""
        given: list[Any] = [group.get(*pair) for pair in zip(KEYS, self._options, strict=True)]
        return Placement(*given)._options == self._options

    def check_directory(self) -> None:
        """Makes `state_dir`, or raises. Unpickling does not, as the state may only be read."""
        if self._directory is None:
            return
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._directory).close()
        except OSError as error:
            reason = f"{error.strerror}: state_dir must be a directory that can be written"
            raise OSError(error.errno, reason, str(self._directory)) from None

    def check_process(self) -> None:
        """Raises in a forked child, whose writes to the files would reach its parent."""
        if self._arena is not None and self._arena.process != os.getpid():
            raise RuntimeError(
                "this optimizer's state is in files or pinned memory of the process that this one "
                "was forked from. Make a new optimizer here, or use a copy.deepcopy of this one"
            )

    @property
    def takes_any_device(self) -> bool:
        """Parameters where no kernel runs are copied to the host for each step, and back."""
        return self._gpu_bytes == 0

    def home_of(self, optimizer: "FusedOptimizer", param: Tensor, group: _groups.Group) -> Home:
        device = Home.beside(param).device
        if not _may_offload(device):
            return Home(CPU, arena=self._arena_for(device) if self._directory else None)
        if self._stays(optimizer, param, group):
            return Home(device)
        route = _ROUTES[self._compute] or self._choose(optimizer, param, group)
        is_special = self._directory or route == _C.Route.HOST_STATE_GPU_UPDATE
        return Home(CPU, route, self._arena_for(device) if is_special else None)

    def record(self, param: Tensor, home: Home, built: Mapping[str, Tensor]) -> None:
        """Lets the next step take the state as it is, unless any of its arrays is replaced."""
        if not _tensors.is_native(_shards.local_part(param)):
            return
        gpu = _shards.local_part(param).get_device()
        arrays = (built[key] for key in built.keys() - {"step", _formats.RANDOM_ID})
        addresses = sum(_shards.local_part(a).data_ptr() for a in arrays) if home.arena else 0
        self.homes.set(param, gpu, home.route, addresses)

    def _arena_for(self, device: torch.device) -> Arena:
        self._arena = self._arena or Arena(self._directory, device.index)
        return self._arena

    def _choose(self, optimizer: "FusedOptimizer", param: Tensor, group: _groups.Group) -> _C.Route:
        if self._directory:  # files cannot be pinned
            return _C.Route.HOST_STATE_CPU_UPDATE
        names = optimizer._schema.buffers_for(group, optimizer.defaults)
        state_bytes = _formats.bytes_per_element(param, optimizer._precision_of(group), len(names))
        threads = _threads.thread_count(optimizer._settings.num_threads)
        return faster_route(state_bytes, param.element_size(), threads)

    def _stays(self, optimizer: "FusedOptimizer", param: Tensor, group: _groups.Group) -> bool:
        if self._gpu_bytes in (0, math.inf):
            return self._gpu_bytes > 0
        if id(param) not in self._grants and _groups.may_get_gradient(param):
            self._decide_all(optimizer)
        return self._decide(optimizer, param, group)

    def _decide_all(self, optimizer: "FusedOptimizer") -> None:
        """The first parameters get the room, even though backward reaches them last."""
        owned = (param for group in optimizer.param_groups for param in group["params"])
        ids = {id(param) for param in (*owned, *optimizer.state)}
        self._grants = {key: grant for key, grant in self._grants.items() if key in ids}
        self._granted.clear()
        for device, granted in self._grants.values():
            self._granted[device] += granted
        for group in optimizer.param_groups:
            for param in filter(_groups.may_get_gradient, group["params"]):
                if id(param) not in self._grants and _may_offload(_shards.local_part(param).device):
                    self._decide(optimizer, param, group)

    def _decide(self, optimizer: "FusedOptimizer", param: Tensor, group: _groups.Group) -> bool:
        device, granted = self._grants.get(id(param), (CPU, 0))
        self._granted[device] -= granted
        device = _shards.local_part(param).device
        format = _formats.format_for(param, optimizer._precision_of(group), "a parameter")
        names = optimizer._schema.buffers_for(group, optimizer.defaults)
        needed = _formats.entry_bytes(param, format, len(names))
        granted = needed if self._granted[device] + needed <= self._gpu_bytes else 0
        self._granted[device] += granted
        self._grants[id(param)] = (device, granted)
        return granted > 0


def _may_offload(device: torch.device) -> bool:
    return device.type != "cpu" or OFFLOADS_CPU_PARAMETERS
