"""State that has a number for each row or column of its parameter, or one for the whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._runtime import torch_internals
from .._tensors import layouts, shards


def axes_of(param: Tensor, are_largest: bool) -> tuple[int, int]:
    """The dimensions that count its rows and its columns."""
    ndim = shards.local_part(param).ndim
    return _C.largest_two(param.shape[:ndim]) if are_largest else (ndim - 2, ndim - 1)


def shape_of(space: _C.Space, shape: Sequence[int], axes: tuple[int, int]) -> tuple[int, ...]:
    if space == _C.Space.TENSOR:
        return ()
    return tuple(1 if dim == _gone(space, axes) else size for dim, size in enumerate(shape))


def outline(schema: _C.Schema, name: str, param: Tensor, strides: Sequence[int]) -> Tensor:
    """A tensor without values that has the state's shape, layout and placements.

    `strides` are those in which the kernels take this rank's part of the parameter. The ranks that
    share the reduced dimension each hold the same state, and a scalar is no DTensor.
    """
    local = shards.local_part(param)
    space, axes = schema.side_spaces[name], axes_of(param, bool(schema.least_factored))
    shape = shape_of(space, local.shape, axes)
    stacked = [dim for dim in range(local.ndim) if dim not in axes]
    order = sorted(stacked, key=lambda dim: -strides[dim]) if local.numel() > 0 else stacked
    own = layouts.strides_in_order(
        shape, [*order, *(dim for dim in axes if dim >= 0)] if shape else []
    )
    part = torch.empty_strided(shape, own, dtype=param.dtype, device="meta")
    if space == _C.Space.TENSOR or not shards.is_sharded(param):
        return part
    whole_axes = axes if local.ndim == param.ndim else (param.ndim - 2, param.ndim - 1)
    whole = torch.empty(shape_of(space, param.shape, whole_axes), device="meta")
    spec = torch_internals.replicated_along(shards.spec_of(param), _gone(space, whole_axes))
    return torch_internals.make_dtensor(part, spec, whole.shape, whole.stride())


def _gone(space: _C.Space, axes: tuple[int, int]) -> int:
    return axes[space == _C.Space.ROWS]
