"""Whether tensors of any strides share an element. The kernels' own check sees only dense ones."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class _Layout(NamedTuple):
    """In bytes. An element's own bytes are the last dimension."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def end(self) -> int:
        pairs = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in pairs) + 1


def find_pair(tensors: Sequence[Tensor]) -> tuple[int, int] | None:
    """The indices of two tensors that do, in ascending order."""
    starts = [(t.get_device(), t.data_ptr(), at) for at, t in enumerate(tensors) if _has_memory(t)]
    # Each cluster has tensors whose ranges of addresses run into each other.
    clusters: list[list[int]] = []
    reach = (-2, 0)
    for device, start, index in sorted(starts):
        if (device, start) >= reach:
            clusters.append([])
        clusters[-1].append(index)
        tensor = tensors[index]
        end = start + tensor.nbytes if tensor.is_contiguous() else _layout_of(tensor, 0).end
        reach = max(reach, (device, end))

    for cluster in (cluster for cluster in clusters if len(cluster) > 1):
        origin = tensors[cluster[0]].data_ptr()
        layouts = tuple(_layout_of(tensors[index], origin) for index in cluster)
        if (later := _first_clash(layouts)) is not None:
            earlier = next(at for at in range(later) if _first_clash((layouts[at], layouts[later])))
            return min(cluster[earlier], cluster[later]), max(cluster[earlier], cluster[later])
    return None


def _has_memory(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and tensor.numel() > 0 and tensor.data_ptr() != 0


def _layout_of(tensor: Tensor, origin: int) -> _Layout:
    width = tensor.element_size()
    strides = (*(stride * width for stride in tensor.stride()), 1)
    return _Layout(tensor.data_ptr() - origin, (*tensor.shape, width), strides)


@functools.lru_cache(maxsize=4096)
def _first_clash(layouts: tuple[_Layout, ...]) -> int | None:
    """The first that lies on an earlier one. It marks off memory, so the answer is kept."""
    unit = math.gcd(*(each for layout in layouts for each in (layout.offset, layout.shape[-1])))
    taken = torch.zeros(max(each.end for each in layouts) // unit, dtype=torch.bool, device="cpu")
    for index, (offset, shape, strides) in enumerate(layouts):
        in_units = (*(stride // unit for stride in strides[:-1]), 1)
        own = taken.as_strided((*shape[:-1], shape[-1] // unit), in_units, offset // unit)
        if own.any():
            return index
        own.fill_(True)
    return None
