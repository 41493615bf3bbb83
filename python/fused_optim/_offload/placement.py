"""Deciding which parameters' state leaves their GPU, and who updates it."""

import functools
import os
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from .. import _C
from .._options.groups import Group, may_get_gradient
from .._options.offload import Offload
from .._options.rule_spec import RuleSpec
from .._options.tables import Tables
from .._runtime import meminfo
from .._runtime.host_memory import INHERITED, Arena
from .._runtime.threads import thread_count
from .._state import formats
from .._state.location import Location
from .._state.placement import Placement
from .._state.staging import Staging
from .._state.traffic import Pass, passes_of
from .._tensors import layouts, shards
from .._tensors.results import CPU
from . import room, routes

_ROUTES = {
    "auto": None,
    "cpu": _C.Route.HOST_STATE_CPU_UPDATE,
    "gpu": _C.Route.HOST_STATE_GPU_UPDATE,
}

# With fewer elements than this in all, measuring the host would cost more than a step.
_ELEMENTS_WORTH_MEASURING = 100_000_000


class Offloaded(Placement):
    """State stays on each GPU, in the groups' order, while it fits in the budget."""

    def __init__(self, offload: Offload, spec: RuleSpec, num_threads: int | None) -> None:
        self.offload: Offload = offload
        self._spec, self._num_threads = spec, num_threads
        self._has_room = False
        self._measures_rates: bool | None = None
        self._route = _ROUTES[offload.compute]
        self._directory = Path(offload.state_dir) if offload.state_dir else None
        self.takes_any_device = offload.gpu_state_bytes == 0
        self.is_split = offload.gpu_state_bytes not in (None, 0)
        self._locations = _C.StateLocations(bool(self._directory) or self.may_offload(CPU))
        self.locations = self._locations
        self.staging = Staging()
        self._arena: Arena | None = None
        # For each GPU parameter that has been decided on: its device, and the bytes granted there.
        # By id, because torch.utils.swap_tensors refuses a tensor that has a weak reference.
        self._grants: dict[int, tuple[torch.device, int]] = {}
        self._granted: Counter[torch.device] = Counter()

    @staticmethod
    def may_offload(device: torch.device) -> bool:
        return device.type != "cpu"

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
        """Raises in a forked child, which may neither write nor read its parent's state."""
        if self._is_inherited():
            raise RuntimeError(INHERITED)

    def expect_more(self) -> None:
        self._has_room = False

    def check_room(self, tables: Tables) -> None:
        """Raises unless the host's free memory can hold what has yet to be made."""
        if not self._has_room and self._directory is None:
            measure = functools.partial(self._bytes_of, tables)
            available = meminfo.free_bytes() + meminfo.free_swap_bytes()
            room.check(self.offload, tables, measure, self.may_offload, available)
            self._has_room = True

    def takes_gradients_from(self, device: torch.device) -> bool:
        return (
            self.may_offload(device) or self._directory is not None
        ) and not self._is_inherited()

    def arena_for(self, device: torch.device) -> Arena:
        self._arena = self._arena or Arena(self._directory, device.index)
        return self._arena

    def locate(self, param: Tensor, group: Group, tables: Tables) -> Location:
        self.check_room(tables)
        device = Location.beside(param).device
        if not self.may_offload(device):
            return Location(CPU, arena=self.arena_for(device) if self._directory else None)
        if self._stays(param, group, tables):
            return Location(device)
        route = self._route_for(param, group, tables)
        is_special = self._directory or route == _C.Route.HOST_STATE_GPU_UPDATE
        return Location(CPU, route, self.arena_for(device) if is_special else None)

    def record(self, param: Tensor, location: Location, built: Mapping[str, Tensor]) -> None:
        """Lets the next step take the state as it is, unless any of its arrays is replaced."""
        if not layouts.is_native(shards.local_part(param)):
            return
        gpu = shards.local_part(param).get_device()
        arrays = (built[key] for key in built.keys() - formats.COUNTERS)
        addresses = sum(shards.local_part(a).data_ptr() for a in arrays) if location.arena else 0
        self._locations.set(param, gpu, location.route, addresses)

    def _is_inherited(self) -> bool:
        return self._arena is not None and self._arena.process != os.getpid()

    def _precision_of(self, tables: Tables, group: Group) -> _C.GroupPrecision:
        return self._spec.schema.precision_of(group, tables.defaults, 0)

    def _bytes_of(self, tables: Tables, param: Tensor, group: Group) -> int:
        """0 for a parameter that cannot have such state, which the step will name."""
        try:
            format = formats.format_for(param, self._precision_of(tables, group), "a parameter")
            return format.bytes_for(param)
        except (TypeError, ValueError, RuntimeError):
            return 0

    def _bytes_on_gpu(self, tables: Tables, param: Tensor, group: Group) -> int:
        """What a parameter takes of the budget, if its state stays."""
        return self._bytes_of(tables, param, group)

    def _route_for(self, param: Tensor, group: Group, tables: Tables) -> _C.Route:
        if self._route:
            return self._route
        if self._directory:  # files cannot be pinned
            return _C.Route.HOST_STATE_CPU_UPDATE
        # The size must have no say, or a model's tensors would be split between the routes.
        shape = (1 << 20,) if param.ndim < 2 else (1,) * (param.ndim - 2) + (1 << 10, 1 << 10)
        large = torch.empty(shape, dtype=param.dtype, device="meta")
        precision = self._precision_of(tables, group)
        encodings = formats.format_for(large, precision, "a parameter").buffers.values()
        width = min((formats.dtype_of(each[0], large).itemsize for each in encodings), default=4)
        passes = [
            Pass(*(size / large.numel() for size in each))
            for each in passes_of(large, precision, "a parameter")
        ]
        traffic = routes.Traffic(passes, self.offload.gradients, width)
        return routes.faster_route(traffic, self._rates(shards.local_part(param).device, tables))

    def _rates(self, device: torch.device, tables: Tables) -> routes.Rates:
        """A measurement must not decide any bit of the weights, since it does not repeat."""
        if self._measures_rates is None:
            elements = sum(shards.local_part(param).numel() for param in tables.params())
            is_large = elements >= _ELEMENTS_WORTH_MEASURING
            self._measures_rates = is_large and self._spec.has_same_bits_everywhere
        threads = thread_count(self._num_threads)
        if self._measures_rates and device.type == "cuda":
            return routes.measured_rates(device, threads)
        return routes.usual_rates(threads)

    def _stays(self, param: Tensor, group: Group, tables: Tables) -> bool:
        if self.offload.gpu_state_bytes in (None, 0):
            return self.offload.gpu_state_bytes is None
        if id(param) not in self._grants and may_get_gradient(param):
            self._decide_all(tables)
        return self._decide(param, group, tables)

    def _decide_all(self, tables: Tables) -> None:
        """The first parameters get the room, even though backward reaches them last."""
        ids = {id(param) for param in (*tables.params(), *tables.state)}
        self._grants = {key: grant for key, grant in self._grants.items() if key in ids}
        self._granted.clear()
        for device, granted in self._grants.values():
            self._granted[device] += granted
        for group in tables.groups:
            for param in (p for p in group["params"] if may_get_gradient(p) or p in tables.state):
                if id(param) not in self._grants and self.may_offload(
                    shards.local_part(param).device
                ):
                    self._decide(param, group, tables)

    def _gpu_bytes(self, device: torch.device, tables: Tables) -> float:
        return float(self.offload.gpu_state_bytes or 0)

    def _decide(self, param: Tensor, group: Group, tables: Tables) -> bool:
        needed = self._bytes_on_gpu(tables, param, group)
        device, granted = self._grants.get(id(param), (CPU, 0))
        self._granted[device] -= granted
        device = shards.local_part(param).device
        granted = needed if self._granted[device] + needed <= self._gpu_bytes(device, tables) else 0
        self._granted[device] += granted
        self._grants[id(param)] = (device, granted)
        return granted > 0
