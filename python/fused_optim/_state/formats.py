"""Which arrays a parameter's state has, as csrc/planner/state_format.h decides."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._tensors import shards
from . import geometry, sides

RANDOM_ID, AVERAGE, AVERAGE_COUNT = _C.RANDOM_ID.key, _C.AVERAGE.key, _C.AVERAGE_COUNT.key
# The keys of single numbers.
COUNTERS = frozenset(["step", RANDOM_ID, AVERAGE_COUNT])
# By the parameter's dtype.
MASTERS = {getattr(torch, name): array for name, array in _C.MASTERS.items()}
MASTER_KEYS = frozenset(array.key for array in MASTERS.values())

# The arrays that store one buffer: its values, followed by their scales if they are codes.
Encoding = list[_C.StateArray]


class Format(NamedTuple):
    buffers: dict[str, Encoding]
    others: list[_C.StateArray]  # the step count, and any master, random id, average and its count
    axes: sides.Axes

    @property
    def arrays(self) -> list[_C.StateArray]:
        return [*self.others, *(array for each in self.buffers.values() for array in each)]

    def with_average_of(self, entry: Mapping[str, Any]) -> "Format":
        """With an average, and its count, exactly if the entry has them."""
        others = [array for array in self.others if array.key not in (AVERAGE, AVERAGE_COUNT)]
        held = [each for each in (_C.AVERAGE, _C.AVERAGE_COUNT) if each.key in entry]
        return self._replace(others=others + held * (AVERAGE in entry))

    def bytes_for(self, param: Tensor) -> int:
        return sum(self._size_of(a, param) * dtype_of(a, param).itemsize for a in self.arrays)

    def _size_of(self, array: _C.StateArray, param: Tensor) -> int:
        """The elements of the array that this process holds."""
        shape: torch.Size = shards.local_part(param).shape
        if array.extent == _C.Extent.SIDE:
            return math.prod(sides.shape_of(array.space, shape, self.axes))
        if array.extent == _C.Extent.EACH_BLOCK:
            return -(-shape.numel() // _C.SCALE_BLOCK) * array.items_in_block
        return shape.numel() if array.extent == _C.Extent.EACH_ELEMENT else 1


def format_for(
    param: Tensor, precision: _C.GroupPrecision, what: str, buffers: tuple[str, ...] | None = None
) -> Format:
    """With the group's buffers, or with `buffers`. Raises if the parameter cannot have it."""
    dtype = "float64" if param.is_complex() else str(param.dtype).removeprefix("torch.")
    size = _C.UNKNOWN_SIZE if shards.is_under_fsdp1(param) else param.numel()
    has_blocks = precision.may_be_random and not precision.cuts_blocks(param.shape)
    blocks = geometry.block_order_of(param) if has_blocks else _C.BlockOrder.NONE
    names = precision.buffers_for(ndim_of(param, precision)) if buffers is None else buffers
    arrays = precision.describe_state(dtype, size, blocks, what, names)
    return Format(*arrays, sides.axes_of(param, precision))


def ndim_of(param: Tensor, precision: _C.GroupPrecision) -> int:
    """As the rule sees it. A rank that is outside a DTensor's mesh holds an empty vector."""
    return precision.dimensions_seen(param.shape[: shards.local_part(param).ndim])


def dtype_of(array: _C.StateArray, param: Tensor) -> torch.dtype:
    return vars(torch)[array.dtype] if array.dtype else plain_dtype(param)


def plain_dtype(param: Tensor) -> torch.dtype:
    return torch.promote_types(param.dtype, torch.float32)


@functools.cache
def encodings_of(name: str) -> list[Encoding]:
    """The plain one comes first."""
    return _C.encodings_of(name)


def encodings_in(entry: Mapping[str, Any], name: str) -> list[Encoding]:
    """One at most, once `without_replaced` has seen the entry."""
    found = {at for key, at in _encodings_by_key(name) if entry.get(key) is not None}
    return [encodings_of(name)[at] for at in sorted(found)]


@functools.cache
def _encodings_by_key(name: str) -> list[tuple[str, int]]:
    return [(array.key, at) for at, arrays in enumerate(encodings_of(name)) for array in arrays]


def without_replaced(entry: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """Leaves out each encoded buffer that a trainer has replaced, by writing its plain key."""
    written = [name for name in names if entry.get(name) is not None]
    replaced = {a.key for name in written for e in encodings_of(name)[1:] for a in e}
    if replaced.isdisjoint(entry):
        return entry
    return {key: value for key, value in entry.items() if key not in replaced}


def stored(entry: Mapping[str, Any], name: str) -> Tensor | None:
    """The buffer's values or codes."""
    encodings = encodings_in(entry, name)
    return entry[encodings[0][0].key] if encodings else None


def buffers_in(entry: Mapping[str, Any], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if encodings_in(entry, name))


@functools.cache
def keys_of(names: tuple[str, ...]) -> frozenset[str]:
    """Every key that state with these buffers may use."""
    buffers = (array for name in names for encoding in encodings_of(name) for array in encoding)
    return frozenset([*COUNTERS, AVERAGE, *(a.key for a in (*MASTERS.values(), *buffers))])


def check_names(names: tuple[str, ...]) -> None:
    """Raises if a rule's names for its buffers could be mistaken for other keys."""
    for index, name in enumerate(names):
        if name in keys_of(names[:index] + names[index + 1 :]) or re.search(
            r"_[a-z0-9]+v\d+$", name
        ):
            raise ValueError(f"a state cannot be named {name!r}: that key has another use")


def check_versions(entry: Mapping[str, Any], names: tuple[str, ...], what: str) -> None:
    """Raises if a key of the entry names a format that only a later release knows."""
    for key in entry.keys() - keys_of(names):
        stems = "|".join([*map(re.escape, names), "master", "random_id", "average"])
        if match := re.fullmatch(rf"(?:{stems})_([a-z0-9]+v\d+)(?:_\w+)?", str(key)):
            raise ValueError(
                f"the state of {what} has {key!r}, but this release does not know format "
                f"{match[1]}: upgrade fused-optim"
            )


def in_gigabytes(size: int) -> str:
    return f"{size / 1e9:.3g} GB"
