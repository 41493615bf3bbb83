"""State that has a number for each row or column of its parameter, or one for the whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._runtime import torch_internals
from .._tensors import layouts, shards


def shape_of(space: _C.Space, shape: Sequence[int]) -> tuple[int, ...]:
    if space == _C.Space.TENSOR:
        return ()
    return tuple(1 if dim == _gone(space, len(shape)) else size for dim, size in enumerate(shape))


def outline(space: _C.Space, param: Tensor, strides: Sequence[int]) -> Tensor:
    """A tensor without values that has the state's shape, layout and placements.

    `strides` are those in which the kernels take this rank's part of the parameter. The ranks that
    share the reduced dimension each hold the same state, and a scalar is no DTensor.
    """
    local = shards.local_part(param)
    shape, stacked = shape_of(space, local.shape), range(local.ndim - 2)
    order = sorted(stacked, key=lambda dim: -strides[dim]) if local.numel() > 0 else stacked
    own = layouts.strides_in_order(shape, [*order, *range(len(order), len(shape))] if shape else [])
    part = torch.empty_strided(shape, own, dtype=param.dtype, device="meta")
    if space == _C.Space.TENSOR or not shards.is_sharded(param):
        return part
    whole = torch.empty(shape_of(space, param.shape), device="meta")
    spec = torch_internals.replicated_along(shards.spec_of(param), _gone(space, param.ndim))
    return torch_internals.make_dtensor(part, spec, whole.shape, whole.stride())


def _gone(space: _C.Space, ndim: int) -> int:
    return ndim - (1 if space == _C.Space.ROWS else 2)
