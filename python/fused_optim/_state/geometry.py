"""Where a parameter's elements lie, in memory and among ranks, as far as its state depends on it.

Random words follow each element's place in the memory of the whole tensor, and so do the blocks of
coded state. A shard therefore gets the very bits that its elements would have without sharding.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .. import _C
from .._tensors import layouts, shards

BlockOrder = _C.BlockOrder


def block_order_of(param: Tensor) -> BlockOrder:
    """NONE if the parameter cannot have coded state. All ranks get the same answer."""
    if param.layout != torch.strided or shards.is_under_fsdp1(param):
        return BlockOrder.NONE
    order = _memory_order(param)
    for blocks in (BlockOrder.ROW_MAJOR, BlockOrder.CHANNELS_LAST):
        if order == [dim for dim in _dimensions(blocks, param.ndim) if param.shape[dim] > 1]:
            return blocks if has_whole_blocks(param, blocks) else BlockOrder.NONE
    return BlockOrder.NONE


def coded_tensor(param: Tensor, codes: Tensor) -> Tensor:
    """What the codes stand for: the parameter, or its whole shape if they are not sharded."""
    return param if shards.is_sharded(codes) else torch.empty(param.shape, device="meta")


def has_whole_blocks(tensor: Tensor, blocks: BlockOrder) -> bool:
    """False if the tensor has no such order, or if a block could lie on two ranks."""
    if blocks == BlockOrder.CHANNELS_LAST and tensor.ndim not in (4, 5):
        return False
    if not (shards.is_sharded(tensor) and (parts := _parts_of_dimensions(tensor))):
        return True
    shape, last = _divided(tensor, blocks)
    # A cut of dimension 0 through blocks is refused even where it happens to fall between them,
    # because the format would then change with the number of data-parallel ranks.
    if last == 0 or max(parts) > (last if blocks == BlockOrder.ROW_MAJOR else 0):
        return False
    each, rest = divmod(shape[last], parts.get(last, 1))
    return not rest and _holds_blocks([each, *shape[last + 1 :]])


def shape_by_blocks(tensor: Tensor, array: _C.StateArray) -> tuple[int, ...]:
    """The whole shape of an array that has items for each of the tensor's blocks.

    It has the tensor's leading dimensions, so that a DTensor's own placements cut it rightly. Its
    last dimension stands for the fewest trailing dimensions that hold whole blocks, or for all.
    """
    shape, last = _divided(tensor, array.blocks)
    if array.encoding == _C.Encoding.INT8 and not shards.is_sharded(tensor):
        last = 0  # as q8v1 specifies
    return (*shape[:last], -(-math.prod(shape[last:]) // _C.SCALE_BLOCK) * array.items_in_block)


def own_shape(param: Tensor, whole: tuple[int, ...]) -> tuple[int, ...]:
    """This rank's part of a shape, when that is cut as the parameter is."""
    return tuple(map(len, shards.own_indices(param, whole))) if shards.is_sharded(param) else whole


def strides_for_blocks(shape: Sequence[int], blocks: BlockOrder) -> tuple[int, ...]:
    return layouts.strides_in_order(shape, _dimensions(blocks, len(shape)))


def kernel_strides(param: Tensor, may_be_random: bool) -> tuple[int, ...]:
    """The dense layout in which the kernels take this rank's part of a parameter and its state."""
    local = shards.local_part(param)
    if may_be_random and shards.is_sharded(param) and local.numel() > 0:
        return layouts.strides_in_order(local.shape, _memory_order(param))
    return layouts.dense_strides(local)


def describe_shard(param: Tensor) -> _C.ShardGeometry:
    """What the planner needs to know of a DTensor. csrc/core/shard.h explains the levels."""
    local, order = shards.local_part(param), _memory_order(param)
    strides = layouts.strides_in_order(param.shape, order)
    indices = shards.own_indices(param, param.shape)
    first, run, span, levels = 0, 1, 1, []
    for dim in reversed(order) if all(indices) else ():
        first += indices[dim][0] * strides[dim]
        for count, step in _as_nested_loops(indices[dim]):
            if skip := step * strides[dim] - span:
                levels.append((run, skip % 2**64))
            run, span = run * count, count * step * strides[dim]
    levels = [*levels, *[(0, 0)] * _C.MAP_LEVELS][: _C.MAP_LEVELS]
    is_in_order = layouts.has_strides(local, kernel_strides(param, may_be_random=True))
    return _C.ShardGeometry(param.numel(), block_order_of(param), is_in_order, first, levels)


def _memory_order(param: Tensor) -> list[int]:
    """The dimensions of more than one element, from the outermost. Gaps are left out of account."""
    strides = param.stride() if shards.is_sharded(param) else layouts.dense_strides(param)
    return sorted((d for d, size in enumerate(param.shape) if size > 1), key=lambda d: -strides[d])


def _dimensions(blocks: BlockOrder, ndim: int) -> list[int]:
    is_moved = blocks == BlockOrder.CHANNELS_LAST and ndim > 1
    return [0, *range(2, ndim), 1] if is_moved else list(range(ndim))


def _divided(tensor: Tensor, blocks: BlockOrder) -> tuple[list[int], int]:
    """Its shape in the blocks' order, and the last dimension from which that has whole blocks."""
    shape = [tensor.shape[dim] for dim in _dimensions(blocks, tensor.ndim)]
    return shape, max((d for d in range(len(shape)) if _holds_blocks(shape[d:])), default=0)


def _holds_blocks(shape: Sequence[int]) -> bool:
    return math.prod(shape) % _C.SCALE_BLOCK == 0


def _parts_of_dimensions(tensor: Tensor) -> dict[int, int]:
    """For each dimension of a DTensor that is cut, into how many stretches."""
    spec, parts = shards.spec_of(tensor), dict[int, int]()
    for cut, ranks in zip(shards.cuts_of(spec), spec.mesh.shape, strict=True):
        if cut.dim is not None:
            parts[cut.dim] = parts.get(cut.dim, 1) * ranks * cut.stretches
    return parts


def _as_nested_loops(indices: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The count and the step of each loop that goes through the indices, from the innermost."""
    while len(indices) > 1:
        step, count = indices[1] - indices[0], len(indices)
        if not isinstance(indices, range):
            count = next((i for i in range(count) if indices[i] != indices[0] + i * step), count)
        yield count, step
        indices = indices[::count]
