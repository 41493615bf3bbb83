"""Where one parameter's state lives, and making tensors there."""

import math
from collections.abc import Sequence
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

    def new(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        dtype: torch.dtype,
        values: Tensor | None,
    ) -> Tensor:
        """A dense tensor that holds `values`, or zeros."""
        if self.arena is None:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
        else:
            tensor = self.arena.zeros(math.prod(shape), dtype).as_strided_(shape, strides)
        if values is not None:
            return tensor.copy_(values.detach().resolve_neg())
        return tensor if self.arena else tensor.zero_()
