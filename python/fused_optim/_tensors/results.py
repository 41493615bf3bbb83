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
    for worklist, norm in enumerate(norms):
        call.norm(worklist, order, False, norm)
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

    `known` has the norms of any worklists that need no measuring.
    """
    norms = []
    for worklist, device in enumerate(devices):
        if known and worklist in known:
            norms.append(known[worklist])
            continue
        norms.append(torch.empty(call.count(worklist), dtype=dtype, device=device))
        call.norm(worklist, order, True, norms[-1])
    return _in_callers_order(call, norms) if norms else torch.empty(0, dtype=dtype, device=CPU)


def _in_callers_order(call: _C.Call, norms: list[Tensor]) -> Tensor:
    """Joins the worklists' norms, in the order in which the caller gave the tensors."""
    if len(norms) == 1:
        return norms[0]
    origins = [origin for worklist in range(len(norms)) for origin in call.origins(worklist)]
    order = torch.tensor(origins, device=CPU).argsort().to(norms[0].device)
    return torch.cat([each.to(norms[0].device) for each in norms])[order]


def table_of(sources: Sequence[Columns], params: list[Tensor]) -> Tensor:
    """A column for each of `params`: the sum of its columns in `sources`, which is not empty."""
    places = {id(param): at for at, param in enumerate(params)}
    first = next((values for _, values in sources if not values.is_cpu), sources[0][1])
    table = first.new_zeros(len(first), len(params) + 1)  # the last is for any other parameter
    for owners, values in sources:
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
