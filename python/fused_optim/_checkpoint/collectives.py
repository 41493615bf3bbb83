"""Making a sharded optimizer's state dict fit for torch's collectives, which have no int16.

Masters and scales are int16. A DTensor of them stays so in the state and in a sharded checkpoint,
and becomes float32 when torch gathers it. The values are the same, so torch may cast either way.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .._runtime import torch_internals
from .._tensors import shards


def gatherable(array: Tensor, param: Tensor) -> Tensor:
    """Takes an array of the parameter's state, and copies it only if it is no DTensor."""
    if shards.is_under_fsdp1(param):  # which joins all of a parameter's arrays into one
        return array.to(torch.promote_types(array.dtype, torch.float32))
    return _gatherable(array)


def _gatherable(array: Tensor) -> Tensor:
    if array.dtype != torch.int16:
        return array
    if shards.is_sharded(array):
        return torch_internals.alias_dtensor(array, _widening_class())
    return array.float()


@functools.cache
def _widening_class() -> type:
    from torch.distributed.tensor import DTensor

    class GatheredAsFloat32(DTensor):
        """An int16 DTensor in all else, and of that very class once pickled."""

        def redistribute(self, *args: Any, **kwargs: Any) -> Any:
            return self.float().redistribute(*args, **kwargs)  # type: ignore[attr-defined]

        @classmethod
        def __torch_function__(
            cls, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
        ) -> Any:
            args, kwargs = torch_internals.map_instances(cls, shards.as_base_class, (args, kwargs))
            result = function(*args, **(kwargs or {}))
            return _gatherable(result) if shards.is_sharded(result) else result

    return GatheredAsFloat32
