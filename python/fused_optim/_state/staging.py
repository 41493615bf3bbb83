"""The rings of buffers that offloaded chunks pass through."""

import torch
from torch import Tensor

from .. import _C
from .._runtime import host_memory
from .._runtime.weak import WeakValues
from .._tensors import results

# The most in one chunk. On 16 Xeon cores a step is 11% slower with 16 MiB than with 8, and 19%
# with 2. The GPU's route is much the same from 16 MiB to 64.
CHUNK_BYTES = {_C.Route.HOST_STATE_CPU_UPDATE: 8 << 20, _C.Route.HOST_STATE_GPU_UPDATE: 16 << 20}
_SMALLEST_CHUNK = 64 << 10

# One ring for each GPU. All optimizers share it, and it is freed with the last of them.
_host_rings = WeakValues[Tensor]()


class Staging:
    """Keeps alive the shared rings that one optimizer uses."""

    def __init__(self) -> None:
        self._held: dict[int, Tensor] = {}

    @property
    def host_bytes(self) -> int:
        return sum(ring.nbytes for ring in self._held.values())

    def queue(self, gpu: int, route: _C.Route) -> object:
        """What makes the copies (csrc/torch/python_queue.h), or None for that GPU's own streams."""
        return None

    def ring(self, gpu: int, route: _C.Route, travelling_bytes: int) -> Tensor:
        """The buffers, as one tensor on the side that computes. One on the GPU lasts for a step."""
        chunk = max(1 << (travelling_bytes // _C.RING_BUFFERS).bit_length(), _SMALLEST_CHUNK)
        size = _C.RING_BUFFERS * min(chunk, CHUNK_BYTES[route])
        device = results.device_of(gpu)
        if route == _C.Route.HOST_STATE_GPU_UPDATE:
            return torch.empty(size, dtype=torch.uint8, device=device)
        ring = _host_rings.get(gpu)
        if ring is None or ring.nbytes < size:
            ring = _host_rings[gpu] = host_memory.Arena(gpu=device.index).zeros(size, torch.uint8)
        self._held[gpu] = ring
        return ring
