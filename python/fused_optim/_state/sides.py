"""State that has a number for each row or column of its parameter, or one for the whole."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._runtime import torch_internals
from .._tensors import layouts, shards

# The dimensions that count a parameter's rows, and those that count its columns.
Axes = tuple[tuple[int, ...], tuple[int, ...]]


def axes_of(param: Tensor, precision: _C.GroupPrecision) -> Axes:
    """A rank that is outside a DTensor's mesh holds an empty vector."""
    return precision.axes_of(param.shape[: shards.local_part(param).ndim])


def shape_of(space: _C.Space, shape: Sequence[int], axes: Axes) -> tuple[int, ...]:
    if space == _C.Space.TENSOR:
        return ()
    return tuple(1 if dim in reduced(space, axes) else size for dim, size in enumerate(shape))


def reduced(space: _C.Space, axes: Axes) -> tuple[int, ...]:
    """The dimensions of the matrices along which a value of that space is the same."""
    rows, columns = axes
    spaces = {_C.Space.ELEMENTS: (), _C.Space.ROWS: columns, _C.Space.COLUMNS: rows}
    return spaces.get(space, rows + columns)


def outline(
    space: _C.Space, param: Tensor, precision: _C.GroupPrecision, strides: Sequence[int]
) -> Tensor:
    """A tensor without values that has the state's shape, layout and placements.

    `strides` are those in which the kernels take this rank's part of the parameter. The ranks that
    share a reduced dimension each hold the same state, and a scalar is no DTensor.
    """
    local = shards.local_part(param)
    rows, columns = axes = axes_of(param, precision)
    shape = shape_of(space, local.shape, axes)
    stacked = [dim for dim in range(local.ndim) if dim not in rows + columns]
    order = sorted(stacked, key=lambda dim: -strides[dim]) if local.numel() > 0 else stacked
    own = layouts.strides_in_order(shape, [*order, *rows, *columns] if shape else [])
    part = torch.empty_strided(shape, own, dtype=param.dtype, device="meta")
    if space == _C.Space.TENSOR or not shards.is_sharded(param):
        return part
    axes = precision.axes_of(param.shape)
    whole = torch.empty(shape_of(space, param.shape, axes), device="meta")
    spec = torch_internals.replicated_along(shards.spec_of(param), reduced(space, axes))
    return torch_internals.make_dtensor(part, spec, whole.shape, whole.stride())
