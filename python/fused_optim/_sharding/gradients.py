"""Bringing a DTensor's gradient to the placements of its parameter."""

from typing import Any

from torch import Tensor

from .._runtime.torch_internals import awaited
from .._tensors import shards, wrappers


def needs_collectives(param: Any, grad: Any) -> bool:
    """Tensor parallelism leaves some gradients as partial sums, or cut otherwise."""
    if not (shards.is_sharded(param) and shards.is_sharded(grad)):
        return False
    is_possible = grad.device_mesh == param.device_mesh and not _is_partial(param)
    return bool(is_possible and grad.placements != param.placements)


def redistributed(param: Any, grad: Any) -> Any:
    """All ranks must call this for the same parameters, in the same order."""
    if not needs_collectives(param, grad):
        return grad
    return grad.detach().redistribute(placements=param.placements)


def local_gradient(param: Any, grad: Any, what: str) -> Tensor:
    """This rank's part of a gradient that `redistributed` has returned."""
    if shards.is_sharded(param):
        if _is_partial(param):
            raise ValueError(
                f"{what} has placements {param.placements}; a weight cannot be partial"
            )
        if getattr(grad, "device_mesh", None) != param.device_mesh:
            raise ValueError(f"{what} is a DTensor, but its gradient is not one on the same mesh")
        grad = shards.local_part(grad)
    local: Tensor = wrappers.inner(awaited(grad))
    return local


def _is_partial(param: Any) -> bool:
    return any(placement.is_partial() for placement in param.placements)
