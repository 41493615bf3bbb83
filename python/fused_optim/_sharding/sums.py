"""Combining the sums of a rule's passes over the ranks that hold the other parts of each tensor."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _C
from .._options.tables import Tables
from .._state import formats, sides
from .._tensors import shards

# Of one parameter: the index of the tensor that holds its sums, and the first and count of each.
Places = tuple[int, Sequence[tuple[int, int]]]


class _Collective(NamedTuple):
    group: Any
    device_type: str
    is_max: bool


class _Sum(NamedTuple):
    position: int  # among the parameter's sums in this exchange
    dims: Sequence[int]  # the dimensions of the parameter that it has a number for
    param: Tensor


class SumExchange:
    """It has a collective for each process group that cuts through a sum, and another for maxima.

    Each collective has room for every parameter, whichever of them have gradients.
    """

    replicas: Sequence[tuple[Any, str]] = ()

    def __init__(self, number: int, schema: _C.Schema, tables: Tables | None) -> None:
        """`tables` is None if they have no DTensor."""
        self._number = number
        self._sums: dict[_Collective, list[_Sum]] = {}
        known: dict[object, list[tuple[_Collective, int, list[int]]]] = {}
        for param, ndim in _sharded_in(schema, tables) if tables else ():
            spec = shards.spec_of(param)
            axes = (
                None if schema.flattens(ndim) else sides.axes_of(param, bool(schema.least_factored))
            )
            if (key := (id(spec.mesh), spec.placements, param.ndim, ndim, axes)) not in known:
                known[key] = list(_crossings(schema.sums_for(ndim, number), spec, param.ndim, axes))
            for collective, position, dims in known[key]:
                self._sums.setdefault(collective, []).append(_Sum(position, dims, param))
        self.is_shared = bool(known)
        for members in self._sums.values():  # as the module lays out the sums over whole tensors
            members.sort(key=operator.attrgetter("position"))

    def attach(self, plan: _C.Step) -> None:
        plan.exchange_sums()

    def run(self, plan: _C.Step) -> None:
        if self._sums:
            self._add_up(plan.sums(), plan.places(self._number))
        plan.resume(self._number)

    def join_with_nothing(self) -> None:
        self._add_up([], {})

    def _add_up(self, sums: Sequence[Tensor | None], places: Mapping[int, Places]) -> None:
        for collective, members in self._sums.items():
            _combine(collective, members, sums, places)


def _sharded_in(schema: _C.Schema, tables: Tables) -> Iterable[tuple[Tensor, int]]:
    """Each DTensor, with the number of dimensions that the rule sees in it."""
    for at, group in enumerate(tables.groups):
        precision = (
            schema.precision_of(group, tables.defaults, at) if schema.least_factored else None
        )
        for param in filter(shards.spec_of, group["params"]):
            yield param, formats.ndim_of(param, precision) if precision else param.ndim


def _crossings(
    sums: list[tuple[_C.Space, _C.Slot]], spec: Any, ndim: int, axes: tuple[int, int] | None
) -> Iterable[tuple[_Collective, int, list[int]]]:
    mesh = spec.mesh
    for position, (passed, slot) in enumerate(() if mesh.get_coordinate() is None else sums):
        kept = _dimensions(slot.space, ndim, axes)
        for at, cut in enumerate(shards.cuts_of(spec)):
            if (
                cut.dim in _dimensions(passed, ndim, axes)
                and cut.dim not in kept
                and mesh.size(at) > 1
            ):
                is_max = slot.fold == _C.Fold.MAX
                yield _Collective(mesh.get_group(at), mesh.device_type, is_max), position, kept


def _dimensions(space: _C.Space, ndim: int, axes: tuple[int, int] | None) -> list[int]:
    """Those along which a value of that space differs. Without axes, the first has the rows."""
    if axes is None and space == _C.Space.ROWS:
        return [0]
    rows, columns = axes or (-1, -1)
    gone = {_C.Space.ROWS: [columns], _C.Space.COLUMNS: [rows], _C.Space.MATRICES: [rows, columns]}
    return (
        [] if space == _C.Space.TENSOR else [d for d in range(ndim) if d not in gone.get(space, ())]
    )


def _combine(
    collective: _Collective,
    members: list[_Sum],
    sums: Sequence[Tensor | None],
    places: Mapping[int, Places],
) -> None:
    kind, identity = collective.device_type, -math.inf if collective.is_max else 0.0
    moved = {at: each.to(kind) for at, each in enumerate(sums) if each is not None}
    runs: list[tuple[int | None, int, int]] = []  # of sums that are neighbours in one tensor
    for position, dims, param in members:
        if found := places.get(id(param)):
            source, (first, count) = found[0], found[1][position]
            if runs and runs[-1][0] == source and sum(runs[-1][1:]) == first:
                _, first, earlier = runs.pop()
                count += earlier
            runs.append((source, first, count))
        else:
            runs.append((None, 0, math.prod(shards.local_part(param).shape[dim] for dim in dims)))
    views = [
        torch.full((count,), identity, dtype=torch.float64, device=kind)
        if holder is None
        else moved[holder].narrow(0, first, count)
        for holder, first, count in runs
    ]

    values = torch.cat(views)
    if collective.is_max:  # a collective's maximum may drop a NaN, so those travel as flags
        both = torch.stack(
            [values.nan_to_num(-math.inf, math.inf, -math.inf), values.isnan().double()]
        )
        dist.all_reduce(both, dist.ReduceOp.MAX, collective.group)
        values = both[0].masked_fill(both[1] > 0, math.nan)
    else:
        dist.all_reduce(values, group=collective.group)
    torch.split_with_sizes_copy(values, [view.numel() for view in views], out=views)
    for at, own in enumerate(sums):
        if own is not None and moved[at] is not own:
            own.copy_(moved[at])
