"""DTensors, and this rank's part of them."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._runtime import torch_internals
from .._runtime.torch_internals import LOCAL_TENSOR, SPEC
from . import wrappers

_Indices = TypeVar("_Indices", range, Sequence[int])


class Cut(NamedTuple):
    """How one dimension of a mesh divides a tensor."""

    dim: int | None = None  # None: its ranks are replicas
    stretches: int = 1  # a strided shard takes a chunk from each


def sharded_type() -> type | None:
    """DTensor, which is slow to import, if it is in use."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(tensor: object) -> bool:
    return isinstance(tensor, sharded_type() or ())


def is_under_fsdp1(param: Tensor) -> bool:
    """Whether it is one of FSDP1's flat shards, which are plain tensors, or a view of one."""
    return any(hasattr(param, mark) for mark in torch_internals.FSDP1_MARKS)


def spec_of(tensor: Tensor) -> Any:
    """A DTensor's mesh and placements; None for any other tensor."""
    return getattr(tensor, SPEC, None)


def cuts_of(spec: Any) -> list[Cut]:
    """One for each dimension of the mesh."""
    return [
        Cut(getattr(placement, "dim", None), int(getattr(placement, "split_factor", 1)))
        for placement in spec.placements
    ]


def local_part(tensor: Any) -> Any:
    """This rank's shard of a DTensor, without any wrapper. Anything else is returned as it is."""
    return wrappers.inner(shard_of(tensor))


def part_to_write(param: Tensor) -> Tensor:
    """As `local_part`, for weights that are about to change."""
    part: Tensor = wrappers.for_writing(shard_of(param))
    return part


def shard_of(tensor: Any) -> Any:
    return getattr(tensor, LOCAL_TENSOR) if is_sharded(tensor) else tensor


def await_gradient(param: Tensor) -> None:
    """For a hook. Under CPUOffloadPolicy, FSDP2 may still be copying the gradient to the host."""
    if local_part(param).is_cpu and (spec := spec_of(param)) and spec.mesh.device_type == "cuda":
        torch.cuda.current_stream().synchronize()


def spread_like(param: Tensor, local: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """`local` as this rank's part of a tensor with the parameter's placements, on any device.

    The whole has the parameter's shape and order, or else is a row-major tensor of `shape`.
    """
    if not is_sharded(param):
        return local
    whole = param if shape is None else torch.empty(tuple(shape), device="meta")
    return torch_internals.make_dtensor(local, spec_of(param), whole.shape, whole.stride())


def as_base_class(tensor: Tensor) -> Tensor:
    """An instance of a subclass of DTensor as a DTensor. Anything else is returned as it is."""
    if not is_sharded(tensor) or type(tensor) is sharded_type():
        return tensor
    return torch_internals.alias_dtensor(tensor, sharded_type())


def own_indices(param: Tensor, shape: Sequence[int]) -> list[Sequence[int]]:
    """In each dimension, the indices that this rank has of `shape` when cut as the DTensor is."""
    spec = spec_of(param)
    if (coordinate := spec.mesh.get_coordinate()) is None:  # this rank has no part in it
        return [range(0)]
    indices: list[Sequence[int]] = [range(size) for size in shape]
    for cut, ranks, rank in zip(cuts_of(spec), spec.mesh.shape, coordinate, strict=True):
        if (dim := cut.dim) is not None:
            chunks = chunks_of(indices[dim], cut.stretches, ranks, rank)
            indices[dim] = chunks[0] if len(chunks) == 1 else [i for each in chunks for i in each]
    return indices


def chunks_of(indices: _Indices, stretches: int, ranks: int, rank: int) -> list[_Indices]:
    """A strided shard takes its chunk from each of several equal stretches. Others have one."""
    return [_chunk(_chunk(indices, stretches, at), ranks, rank) for at in range(stretches)]


def own_part(value: Tensor, param: Tensor) -> Tensor:
    """This rank's part of a tensor that is spread as the parameter is, or that it has whole."""
    if is_sharded(value) or not is_sharded(param):
        local: Tensor = local_part(value)
        return local
    if spec_of(param).mesh.get_coordinate() is None:
        return value.new_empty(0)
    for dim, indices in enumerate(own_indices(param, value.shape)):
        if isinstance(indices, range):
            value = value.narrow(dim, indices.start, len(indices))
        else:
            value = value.index_select(dim, value.new_tensor(indices, dtype=torch.int64))
    return value


def _chunk(indices: _Indices, count: int, at: int) -> _Indices:
    """As torch.chunk cuts them, with empty chunks at the end if need be."""
    size = -(-len(indices) // count)
    return indices[at * size : (at + 1) * size]
