"""Allocating what a call returns, and gathering it from several devices."""

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .. import _C
from .._runtime import cuda_graphs

CPU = torch.device("cpu")
# Float64 values with a column for each of some parameters. A parameter may have several columns.
Columns = tuple[list[Tensor], Tensor]


@functools.cache
def device_of(gpu: int) -> torch.device:
    """The compiled module names a device by its CUDA ordinal, and the CPU by -1."""
    return CPU if gpu < 0 else torch.device("cuda", gpu)


def devices_of(call: _C.Call) -> list[torch.device]:
    """Where the call's tensors are. Refuses work that a CUDA graph would silently leave out."""
    gpus = call.devices()
    if -1 in gpus:
        cuda_graphs.refuse("work on CPU tensors")
    return [device_of(gpu) for gpu in gpus]


def total_norm(
    call: _C.Call, devices: list[torch.device], order: float, dtype: torch.dtype
) -> Tensor:
    """The norm of all the call's inputs, on the first device."""
    if not devices:
        return torch.zeros((), dtype=dtype, device=CPU)
    if len(devices) == 1:
        norm = torch.empty((), dtype=dtype, device=devices[0])
        call.norm(0, order, False, norm)
        return norm
    norms = [torch.empty((), dtype=torch.float64, device=device) for device in devices]
    for part, norm in enumerate(norms):
        call.norm(part, order, False, norm)
    total: Tensor = torch.linalg.vector_norm(torch.stack([n.to(devices[0]) for n in norms]), order)
    return total.to(dtype)


def norm_of_each(
    call: _C.Call,
    devices: list[torch.device],
    order: float,
    dtype: torch.dtype,
    known: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """The norm of each of the call's inputs, in their order, on the first device.

    `known` has the norms of any parts that need no measuring.
    """
    parts = []
    for part, device in enumerate(devices):
        if known and part in known:
            parts.append(known[part])
            continue
        parts.append(torch.empty(call.count(part), dtype=dtype, device=device))
        call.norm(part, order, True, parts[-1])
    return _in_callers_order(call, parts) if parts else torch.empty(0, dtype=dtype, device=CPU)


def _in_callers_order(call: _C.Call, parts: list[Tensor]) -> Tensor:
    """Joins the parts' rows, one for each tensor, in the order in which the caller gave them."""
    if len(parts) == 1:
        return parts[0]
    origins = [origin for part in range(len(parts)) for origin in call.origins(part)]
    order = torch.tensor(origins, device=CPU).argsort().to(parts[0].device)
    return torch.cat([part.to(parts[0].device) for part in parts])[order]


def table_of(parts: Sequence[Columns], params: list[Tensor]) -> Tensor:
    """A column for each of `params`: the sum of its columns in `parts`, which is not empty."""
    places = {id(param): at for at, param in enumerate(params)}
    first = next((values for _, values in parts if not values.is_cpu), parts[0][1])
    table = first.new_zeros(len(first), len(params) + 1)  # the last is for any other parameter
    for owners, values in parts:
        index = index_of([places.get(id(each), len(params)) for each in owners], table.device)
        values = values.to(table.device, non_blocking=True)
        if isinstance(index, slice):
            table[:, index] += values
        else:
            table.index_add_(1, index, values)
    return table[:, :-1]


def index_of(rows: list[int], device: torch.device) -> Tensor | slice:
    """An index of those rows, made without waiting for the GPU."""
    if rows and rows == list(range(rows[0], rows[0] + len(rows))):
        return slice(rows[0], rows[0] + len(rows))
    cuda_graphs.refuse("a sum across ranks of parameters that are sharded in several ways")
    return torch.tensor(rows, dtype=torch.int64, device=CPU).to(device, non_blocking=True)
