"""Where one parameter's state lives, and making tensors there."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._runtime.host_memory import Arena
from .._tensors import layouts, shards


class Location(NamedTuple):
    device: torch.device
    route: _C.Route = _C.Route.RESIDENT
    # Where arrays must come from; None if any memory of the device will do.
    arena: Arena | None = None

    @classmethod
    def beside(cls, param: Tensor) -> "Location":
        return cls(layouts.kernel_device(shards.local_part(param)))

    def holds(self, array: Tensor) -> bool:
        return array.device == self.device and (self.arena is None or self.arena.holds(array))

    def zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        if self.arena is None:
            return torch.zeros(count, dtype=dtype, device=self.device)
        return self.arena.zeros(count, dtype)

    def new_like(self, param: Tensor, dtype: torch.dtype, zeroed: bool) -> Tensor:
        """A dense tensor in the parameter's layout, sharded as it is."""
        make = torch.zeros_like if zeroed and self.arena is None else torch.empty_like
        tensor = make(param.detach(), dtype=dtype, device=self.device)
        if self.arena is None:
            return tensor
        # `tensor` only shows the layout. It is never touched, so it takes no memory.
        model = shards.local_part(tensor)
        array = self.arena.zeros(model.numel(), dtype).as_strided_(model.shape, model.stride())
        return shards.with_local_part(tensor, array)
